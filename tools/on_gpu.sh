#!/bin/sh
# on_gpu.sh PYTHON BUILD_DIR JOBS ARGUMENT...
# Builds the extension for that interpreter's PyTorch and runs it with the arguments, or says why not. It downloads and
# installs nothing.
set -eu
python=$(command -v "$1") || { echo "There is no interpreter named $1." >&2; exit 1; }
build=$2 jobs=$3
shift 3

reason=$("$python" -c '
try:
    import torch
except ModuleNotFoundError:
    print("it has no PyTorch; PYTHON= names another interpreter")
else:
    if not torch.cuda.is_available():
        print(f"its PyTorch {torch.__version__} sees no CUDA GPU")')
if [ -n "$reason" ]; then
  echo "Skipped for $python: $reason."
  exit 0
fi

PATH=$(dirname "$python"):$PATH  # pip's cmake and ninja
if [ ! -f "$build/build.ninja" ] && [ ! -f "$build/Makefile" ]; then
  if command -v ninja >/dev/null; then export CMAKE_GENERATOR=Ninja; fi
  # shellcheck disable=SC2086
  cmake -S . -B "$build" -DPython_EXECUTABLE="$python" -DSLIMGRAD_PYTHON=ON ${CMAKE_FLAGS:-}
fi
cmake --build "$build" -j "$jobs" --target _C
PYTHONPATH=$PWD/python${PYTHONPATH:+:$PYTHONPATH} exec "$python" "$@"
