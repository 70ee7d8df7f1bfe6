#!/bin/sh
# test_oldest_torch.sh PYTHON TORCH_VERSION TORCHVISION_VERSION
# Installs slimgrad as a user would, beside that version of PyTorch, and runs the tests of the code that hears of writes,
# which differs before 2.13. All other packages, NVIDIA's libraries among them, are borrowed from PYTHON's environment.
set -eu
python=$1 version=$2 vision=$3 env=$PWD/build/oldest-torch

if [ ! -f "$env/torch-$version.stamp" ]; then
  "$python" -m venv --clear "$env"
  "$env/bin/python" -m pip install --quiet --no-deps --no-compile "torch==$version" "torchvision==$vision"
  site=$("$env/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  "$python" -c '
import importlib.util, pathlib
for name in "pytest", "torch":
    print(pathlib.Path(importlib.util.find_spec(name).origin).parents[1])' >"$site/borrowed.pth"
  ln -s "$(tail -n 1 "$site/borrowed.pth")/nvidia" "$site/nvidia"  # PyTorch looks for them beside itself
  touch "$env/torch-$version.stamp"
fi

unset PYTHONPATH
export SLIMGRAD_CACHE_DIR="$env/cache" OMP_WAIT_POLICY=passive
"$env/bin/python" -m pip install --quiet .
"$env/bin/slimgrad" doctor
"$env/bin/python" -m pytest -q -o pythonpath=tests/python tests/python/tape/test_programs.py \
  tests/python/tape/test_checksums.py tests/python/tape/test_storages.py
