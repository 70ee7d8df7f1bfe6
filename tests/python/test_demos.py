"""The examples of the main job, run as a user would."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BYTE_GPT = Path(os.environ.get("SLIMGRAD_BUILD_DIR", ROOT / "build/release")) / "examples/byte_gpt"
FINETUNE = [sys.executable, ROOT / "examples/finetune_gpt2.py"]


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


def test_byte_gpt_trains_in_half_the_memory_without_python():
    result = run(BYTE_GPT, "LICENSE", "5")
    assert result.returncode == 0, result.stderr
    share, first, last = re.search(r"slimgrad +[\d.]+ MiB +([\d.]+)x.* ([\d.]+) -> ([\d.]+)", result.stdout).groups()
    assert float(share) <= 0.5
    assert float(last) < float(first)
    assert result.stdout.endswith("final weights identical: yes\n")
    assert "python" not in " ".join(line.split()[0] for line in run("ldd", BYTE_GPT).stdout.splitlines())


@pytest.mark.parametrize(("content", "problem"), [(None, "does not exist"), ("", "is empty"), ("Hi.", "is too short")])
def test_byte_gpt_names_a_bad_file(tmp_path, content, problem):
    path = tmp_path / "my text.txt"
    if content is not None:
        path.write_text(content)
    result = run(BYTE_GPT, path)
    assert result.returncode == 2
    assert f"{path} {problem}" in result.stderr


def test_finetuning_gives_the_losses_of_plain():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError as error:
        pytest.skip(f"the pretrained model can't be fetched: {error}")
    result = run(*FINETUNE, "LICENSE", "--steps=2", "--batch=2", "--length=256", "--budget=620MiB")
    assert result.returncode == 0, result.stderr
    assert re.search(r"over budget +0 B", result.stdout)
    assert result.stdout.endswith("losses identical: yes\n")
