"""`slimgrad run` around a script that trains in processes of its own."""

import subprocess
import sys

SCRIPT = """
import multiprocessing, subprocess, sys

def train():
    import torch
    try:
        torch.nn.Linear(64, 64)(torch.ones(64, 64))
    except torch.OutOfMemoryError as error:
        print(type(error).__name__, flush=True)

if __name__ == "__main__" and len(sys.argv) > 1:
    train()
elif __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=train)
    child.start()
    child.join()
    subprocess.run([sys.executable, __file__, "child"], check=True)
    subprocess.run([sys.executable, "-c", "import sys; print('torch' in sys.modules)"], check=True)
"""


def test_the_budget_reaches_them(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "slimgrad", "run", "--budget", "1KiB", script]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    assert run.stdout.split() == ["BudgetError", "BudgetError", "False"], run.stderr
