"""What the tests of paging share: a model with more state than room, its loop, and the process's real memory."""

import ctypes
import gc
import hashlib
import os
from pathlib import Path

import torch
from torch import nn

import slimgrad

MIB = 2**20
# A limit keeps 48 MiB of this free. With gradients and AdamW's state, `mlp()` is 128 MiB.
ROOM_MIB = 88


def status_bytes(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))


def limit_with(room_mib=ROOM_MIB):
    """A limit that leaves so much. The kernel's record of the peak starts afresh."""
    gc.collect()
    slimgrad.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return status_bytes("VmRSS") + room_mib * MIB


def peak_bytes():
    return status_bytes("VmHWM")


def mlp(depth=8, width=1024):
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))


def loss_of(model, rows=16):
    first = next(model.parameters())
    return model(torch.randn(rows, first.shape[1], dtype=first.dtype)).float().square().mean()


def train(model, optimizer, steps=2, batches=1):
    for _ in range(steps):
        for _ in range(batches):
            loss_of(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        optimizer.zero_grad()


def digest(tensors):
    """Of their bits. Plain's own tensors would take the memory that a test measures."""
    found = hashlib.sha256()
    for tensor in tensors:
        assert not tensor.isnan().any()
        found.update(tensor.detach().contiguous().flatten().view(torch.uint8).numpy())
    return found.hexdigest()


def is_in(folder, tensor):
    """Whether the middle of the tensor's memory is a mapping of a file in that folder."""
    address = tensor.untyped_storage().data_ptr() + tensor.untyped_storage().nbytes() // 2
    for line in Path("/proc/self/maps").read_text().splitlines():
        begin, end = (int(each, 16) for each in line.split()[0].split("-"))
        if begin <= address < end:
            return f"{folder}/#" in line
    return False


def open_files_in(folder):
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return [link for link in links if os.readlink(link).startswith(f"{folder}/")]
