"""The distributed example, run as a user would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]


def torchrun(folder, *arguments):
    # The launcher and the ranks meet through files, because a TCP store listens on every interface.
    launcher = ["--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
    example = ["examples/train_distributed.py", f"--init-method=file://{folder}/ranks", *arguments]
    command = [sys.executable, "-m", "torch.distributed.run", *launcher, f"--rdzv-endpoint={folder}/launcher", *example]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | settings, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        try:
            output, _ = process.communicate(timeout=180)
        finally:
            process.terminate()  # the launcher then stops its ranks, which it couldn't if it were killed
    return process.returncode, output


@pytest.mark.parametrize("strategy", ["fsdp", "ddp"])
def test_example_trains_to_the_weights_of_plain(tmp_path, strategy, full):
    if strategy == "ddp" and not full:
        pytest.skip("one launch is enough for a quick run")
    status, output = torchrun(tmp_path, "LICENSE", f"--strategy={strategy}", "--steps=3")
    assert status == 0, output
    assert "weights identical on every rank: yes" in output
    for rank in range(2):
        peak, saved = map(
            float, re.search(rf"rank {rank}: peak (\S+) MiB, where plain saves (\S+) MiB", output).groups()
        )
        assert peak <= 14 < 0.6 * saved
