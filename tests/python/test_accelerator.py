"""Runs tests/accelerator in a process of its own, since loading the test accelerator changes the whole process."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_on_the_test_accelerator():
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/accelerator"],
        cwd=ROOT,
        env={**os.environ, "SLIMGRAD_TEST_DEVICE": "testdev"},
        capture_output=True,
        text=True,
    )
    summary = run.stdout.strip().rpartition("\n")[2]
    assert run.returncode == 0 and "skipped" not in summary, run.stdout + run.stderr
