"""Runs clang-tidy on all C++ code: python tools/tidy.py [JOBS]

PyTorch's headers take most of the time, so the files of each program are checked together, as one translation unit.
"""

import importlib.util
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def programs() -> list[list[Path]]:
    """The largest first."""
    folders = [
        ROOT / "src",
        ROOT / "tests/cpp",
        ROOT / "python/bindings",
        ROOT / "tests/accelerator",
        ROOT / "tests/downstream",
    ]
    folders += (ROOT / "examples").glob("*/")
    groups = [sorted(folder.rglob("*.cpp")) for folder in folders]
    groups += [[benchmark] for benchmark in (ROOT / "benchmarks").glob("*.cpp")]
    without_torch = [[path for path in group if path.parent.name == "plan"] for group in groups]
    with_torch = [[path for path in group if path.parent.name != "plan"] for group in groups]
    return [group for group in with_torch + without_torch if group]


def compiler_flags() -> list[str]:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit("tidy.py: torch is not installed")
    roots = [Path(spec.origin).parent / "include", Path(sys.base_prefix) / "include"]  # pip's, conda's
    torch = next(root for root in roots if (root / "ATen/ATen.h").exists())
    system = [torch, torch / "torch/csrc/api/include", sysconfig.get_path("include")]
    own = [ROOT / folder for folder in ("include", "src", "tests/cpp", "examples")]
    return [
        "-std=c++20",
        "-DSLIMGRAD_WITH_CUDA",
        "-DSLIMGRAD_XXH3=XXH3_64bits_withSeed",
        *(f"-isystem{path}" for path in system),
        *(f"-I{path}" for path in own),
    ]


def check(files: list[Path]) -> bool:
    with tempfile.NamedTemporaryFile("w", suffix=".cpp") as unit:
        unit.writelines(f'#include "{path}"\n' for path in files)
        unit.flush()
        options = ["--quiet", f"--config-file={ROOT / '.clang-tidy'}", "--header-filter=.*"]
        run = subprocess.run(
            ["clang-tidy", *options, unit.name, "--", *compiler_flags()], capture_output=True, text=True
        )
    clean = f"clang-tidy: {len(files)} clean, from {files[0].relative_to(ROOT)} on"
    print(run.stdout + run.stderr if run.returncode else clean, flush=True)
    return run.returncode == 0


if __name__ == "__main__":
    with ThreadPoolExecutor(int(sys.argv[1]) if sys.argv[1:] else 1) as pool:
        sys.exit(not all(list(pool.map(check, programs()))))
