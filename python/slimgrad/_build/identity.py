"""Names the PyTorch and the Python that a compiled extension fits.

It is also a script, which prints the name for a PyTorch that needn't be importable: python identity.py TORCH_FOLDER
"""

import hashlib
import runpy
import sys
import sysconfig
from pathlib import Path


def name_of_build(version: str, commit: str, folder: Path) -> str:
    """Such as "torch-2.13.0+cu130-cpython-312-x86_64-linux-gnu-1f0c93a2".

    Nightlies differ by their commit. Conda's variants and local builds may share that too, but not their sizes.
    """
    libraries = (folder / "lib" / f"lib{name}.so" for name in ("c10", "torch_cpu", "torch_python"))
    sizes = [library.stat().st_size for library in libraries if library.exists()]
    digest = hashlib.sha256(repr((commit, sizes)).encode()).hexdigest()
    return f"torch-{version}-{sysconfig.get_config_var('SOABI')}-{digest[:8]}"


if __name__ == "__main__":
    facts = runpy.run_path(str(Path(sys.argv[1], "version.py")))
    print(name_of_build(facts["__version__"], facts["git_version"], Path(sys.argv[1])))
