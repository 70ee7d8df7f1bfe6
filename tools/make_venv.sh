#!/bin/sh
# Makes .venv from the interpreter $1, with the build tools, PyTorch, and this source tree on its path.
set -eu
python=$1

[ -x .venv/bin/python ] || "$python" -m venv .venv
site=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

# A path file, unlike --system-site-packages, also works when that interpreter is itself in a virtual environment.
torch_site=$("$python" -c '
import importlib.util, pathlib
spec = importlib.util.find_spec("torch")
print(pathlib.Path(spec.origin).parents[1] if spec and spec.origin else "")')
if [ -z "$torch_site" ]; then
  echo "Installing PyTorch into .venv; this takes a few minutes."
  .venv/bin/python -m pip install --quiet --no-compile -r requirements-torch.txt
elif [ "$torch_site" != "$site" ]; then
  echo "$torch_site" >"$site/slimgrad-torch.pth"
  # pip won't install again what that interpreter has, so its programs are borrowed as well.
  scripts=$("$python" -c 'import sysconfig; print(sysconfig.get_path("scripts"))')
  mkdir -p .venv/borrowed
  for tool in cmake ctest ninja clang-format clang-tidy ruff mypy; do
    [ ! -x "$scripts/$tool" ] || ln -sf "$scripts/$tool" .venv/borrowed/
  done
fi
.venv/bin/python -m pip install --quiet -r requirements-build.txt

# Later installs must leave this PyTorch in place.
.venv/bin/python -c 'from importlib.metadata import version; print("torch==" + version("torch"))' >.venv/torch-version.txt
echo "$PWD/python" >"$site/slimgrad-source.pth"
