#!/bin/sh
# on_gpu.sh DEVICE PYTHON BUILD_DIR JOBS ARGUMENT...
# Builds the extension for that interpreter's PyTorch and runs it with the arguments, or says why not. It downloads and
# installs nothing.
set -eu
device=$1
shift
python=$(command -v "$1") || { echo "There is no interpreter named $1." >&2; exit 1; }
build=$2 jobs=$3
shift 3

reason=$("$python" -c '
try:
    import torch
except ModuleNotFoundError:
    print("it has no PyTorch; PYTHON= names another interpreter")
else:
    import sys

    if sys.argv[1] == "cuda" and not torch.cuda.is_available():
        print(f"its PyTorch {torch.__version__} sees no CUDA GPU")' "$device")
if [ -n "$reason" ]; then
  echo "SKIPPED: nothing ran on a GPU. For $python, $reason."
  exit 0
fi

targets=_C flags=
if [ "$device" = testdev ]; then targets="_C test_accelerator" flags=-DSLIMGRAD_DEVELOP=ON; fi

PATH=$(dirname "$python"):$PATH  # pip's cmake and ninja
if [ ! -f "$build/build.ninja" ] && [ ! -f "$build/Makefile" ]; then
  if command -v ninja >/dev/null; then export CMAKE_GENERATOR=Ninja; fi
  # shellcheck disable=SC2086
  cmake -S . -B "$build" -DPython_EXECUTABLE="$python" -DSLIMGRAD_PYTHON=ON $flags ${CMAKE_FLAGS:-}
fi
# shellcheck disable=SC2086
cmake --build "$build" -j "$jobs" --target $targets
SLIMGRAD_BUILD_DIR=$(realpath "$build")
export SLIMGRAD_BUILD_DIR SLIMGRAD_TEST_DEVICE="$device"
PYTHONPATH=$PWD/python${PYTHONPATH:+:$PYTHONPATH} exec "$python" "$@"
