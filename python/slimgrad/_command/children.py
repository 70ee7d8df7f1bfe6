"""The command's scope in the processes that a script starts, as `torch.multiprocessing.spawn` and Lightning do.

A forked process has it already. A new interpreter inherits only the environment, so the options go there, and
`startup/sitecustomize.py` on its path imports slimgrad right after PyTorch.
"""

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._scope import Scope, _to_place
from .forwards import around_forwards

_OPTIONS = "_SLIMGRAD_RUN_OPTIONS"
_PREFIX = "_SLIMGRAD_RUN_PREFIX"
_inherited = contextlib.ExitStack()


@contextlib.contextmanager
def passed_to_children(options: Sequence[object]) -> Iterator[None]:
    """`options` are the arguments of a `Scope`, in order."""
    _inherited.close()  # this command's options replace those of a command around it
    budget, limit, offload, *rest = options
    if (place := _to_place(offload)) and place != b"cpu":
        offload = os.path.abspath(os.fsdecode(place))  # the script may change folder
    folders = str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")
    added = {
        _OPTIONS: json.dumps([budget, limit, offload, *rest]),
        _PREFIX: sys.prefix,
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
    }
    before = {name: os.environ[name] for name in added if name in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
        os.environ.update(before)


def join_parents_run() -> None:
    """Call it once slimgrad has been imported."""
    if _OPTIONS in os.environ and os.environ.get(_PREFIX) == sys.prefix:
        _inherited.enter_context(around_forwards(Scope(*json.loads(os.environ[_OPTIONS])), is_quiet=True))
