"""Running a script in this process, as `python SCRIPT ARGS` would."""

import builtins
import sys
import types
from pathlib import Path


def run_script(command: list[str]) -> None:
    # Not runpy, which takes `__main__` away again while the script's threads and exit handlers may still need it.
    path = Path(command[0]).absolute()
    module = types.ModuleType("__main__")
    vars(module).update(__file__=str(path), __builtins__=builtins)
    sys.modules["__main__"] = module
    sys.argv = command
    if not getattr(sys.flags, "safe_path", False) and not sys.flags.isolated:
        sys.path[0] = str(path.resolve().parent)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
