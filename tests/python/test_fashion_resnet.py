"""The C++ example, on tiny generated files."""

import gzip
import os
import re
import struct
import subprocess
from pathlib import Path

import pytest
import torch

PROGRAM = Path(os.environ.get("SLIMGRAD_BUILD_DIR", "build/release")) / "examples" / "fashion_resnet"
IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"

pytestmark = pytest.mark.skipif(
    "CI" not in os.environ and not PROGRAM.exists(), reason="the example isn't built: it needs CLI11 and zlib"
)


def header(*sizes):
    return struct.pack(f">4B{len(sizes)}I", 0, 0, 8, len(sizes), *sizes)


def idx(tensor):
    return header(*tensor.shape) + bytes(tensor.flatten().tolist())


def blank(*sizes):
    return idx(torch.zeros(sizes, dtype=torch.uint8))


def with_wrong_checksum(packed):
    return packed[:-8] + bytes([packed[-8] ^ 1]) + packed[-7:]


@pytest.fixture
def folder(tmp_path):
    """Eight images that are easy to tell apart: stripes one way or the other."""
    stripes = (torch.arange(28) // 2 % 2 * 255).expand(28, 28)
    for split in ("train", "t10k"):
        (tmp_path / f"{split}-images-idx3-ubyte").write_bytes(idx(torch.stack([stripes, stripes.t()] * 4)))
        (tmp_path / f"{split}-labels-idx1-ubyte").write_bytes(idx(torch.tensor([3, 9] * 4)))
    return tmp_path


def run(*arguments):
    return subprocess.run([PROGRAM, *arguments], capture_output=True, text=True, timeout=120, check=False)


@pytest.mark.parametrize("gzipped", [False, True])
def test_it_learns_and_shows_its_progress(folder, gzipped):
    for path in list(folder.iterdir()) if gzipped else []:
        path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    result = run(folder, "--epochs", "40")
    assert result.returncode == 0, result.stderr
    assert re.search(r"epoch 40/40 \[#+\] 1/1.*\nmean loss: .*\ntest accuracy: 100.00%\n$", result.stdout)


WRONG_FILES = {
    "missing": (IMAGES, None, "is missing"),
    "empty": (IMAGES, b"", "is truncated: it ends within its header"),
    "truncated": (IMAGES, blank(8, 28, 28)[:-1], "is truncated: it has 6271 of the 6272 bytes"),
    "truncated gzip": (IMAGES, gzip.compress(blank(8, 28, 28))[:-4], "is truncated"),
    "damaged gzip": (LABELS, with_wrong_checksum(gzip.compress(blank(8))), "is damaged"),
    "too long": (LABELS, blank(8) + b"\0", "is longer than its header says"),
    "a huge promise": (IMAGES, header(2**32 - 1, 28, 28), "is truncated: it has 0 of"),
    "an impossible promise": (IMAGES, header(2**31, 2**31, 2**31), "more bytes than a file can hold"),
    "a web page": (IMAGES, b"<html>Not found</html>", "isn't an IDX file"),
    "labels for images": (IMAGES, blank(8), "has 1 dimension(s), not 3"),
    "other images": (IMAGES, blank(8, 32, 32), "has images of 32 x 32"),
    "too few labels": (LABELS, blank(7), "has 7 labels"),
    "other labels": (LABELS, idx(torch.full((8,), 10)), "has the label 10"),
}


@pytest.mark.parametrize("case", WRONG_FILES)
def test_a_wrong_file_is_named(folder, case):
    name, content, message = WRONG_FILES[case]
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_bytes(content)
    result = run(folder)
    assert result.returncode == 1
    assert name in result.stderr and message in result.stderr
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("arguments", [("--epochs", "0"), ("--fast",)])
def test_a_wrong_argument_is_named(arguments):
    result = run(*arguments)
    assert result.returncode != 0 and arguments[0] in result.stderr
