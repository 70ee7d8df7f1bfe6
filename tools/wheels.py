"""Builds a wheel for this Python that holds a compiled extension for each of the given versions of PyTorch.

Only PyTorch's own package is downloaded, from the index that pip is set to: its headers and libraries are all that a
build needs. The wheel holds the sources too, so beside any other PyTorch it compiles at the first import.
"""

import argparse
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORK = ROOT / "build/wheels"


def run(*command: object) -> None:
    if subprocess.run([str(part) for part in command]).returncode != 0:
        sys.exit(f"wheels.py: this failed: {' '.join(map(str, command))}")


def download_torch(version: str, folder: Path) -> Path:
    if not (folder / "torch").is_dir():
        options = "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"
        run(sys.executable, "-m", "pip", "install", *options, "--target", folder, f"torch=={version}")
    return folder / "torch"


def build_extension(version: str, jobs: int, prebuilt: Path) -> None:
    folder = WORK / f"torch-{version}-{sys.implementation.cache_tag}"
    torch, build = download_torch(version, folder / "site"), folder / "build"
    identity = [sys.executable, str(ROOT / "python/slimgrad/_build/identity.py"), str(torch)]
    name = subprocess.check_output(identity, text=True).strip()
    options = {"PYTHON": "ON", "PACKAGE": "ON", "JOBS": jobs, "TORCH_DIR": torch}
    defines = [f"-DSLIMGRAD_{option}={value}" for option, value in options.items()]
    run("cmake", "-S", ROOT, "-B", build, "-GNinja", f"-DPython_EXECUTABLE={sys.executable}", *defines)
    run("cmake", "--build", build, "--target", "_C", "--parallel", jobs)
    run("cmake", "--install", build, "--component", "python", "--strip", "--prefix", prebuilt / name)


def pack(prebuilt: Path, versions: list[str], out: Path) -> None:
    settings = {
        f"wheel.force-include.{prebuilt.relative_to(ROOT)}": "slimgrad/_prebuilt",
        "wheel.platlib": "true",
        "wheel.build-tag": "_".join(["1", *(f"torch{version.replace('+', '.')}" for version in versions)]),
    }
    options = [f"--config-settings={name}={value}" for name, value in settings.items()]
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", out, *options, ROOT)


def torch_version(text: str) -> str:
    if not re.fullmatch(r"\d+\.\d+\.\d+[\w.+]*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole version, such as 2.13.0 or 2.13.0+cpu")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("versions", nargs="+", type=torch_version, metavar="TORCH_VERSION")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    prebuilt = WORK / "prebuilt"
    shutil.rmtree(prebuilt, ignore_errors=True)
    for version in arguments.versions:
        build_extension(version, arguments.jobs, prebuilt)
    pack(prebuilt, arguments.versions, ROOT / "dist")


if __name__ == "__main__":
    main()
