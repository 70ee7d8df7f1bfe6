import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from exactness import differences
from support import peak_of

import slimgrad
from slimgrad.__main__ import main

TRAIN = """
import contextlib, sys, torch, slimgrad
from torch import nn
from torch.utils.checkpoint import checkpoint

steps, style = int(sys.argv[1]), sys.argv[2]
torch.manual_seed(0)
model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.GELU(), nn.Dropout(0.1))))
optimizer = None if style == "by-hand" else torch.optim.Adam(model.parameters())
transform, criterion = nn.Identity(), nn.MSELoss()
scope = slimgrad.Scope("5MiB") if style == "scope" else contextlib.nullcontext()
forward = torch.compile(model, backend="eager") if style == "compile" else model
for _ in range(steps):
    model.zero_grad()
    for _ in range(2 if style == "accumulate" else 1):
        batch = transform(torch.randn(1024, 64))
        with scope:
            output = checkpoint(model, batch, use_reentrant=False) if style == "checkpoint" else forward(batch)
            loss = criterion(output, batch)
        loss.backward()
    if optimizer:
        optimizer.step()
print("loss", loss.item())
results = [*model.parameters(), *(weight.grad for weight in model.parameters())]
"""

ECHO = """
import atexit, os, pickle, sys, beside

class Mine:
    pass

atexit.register(lambda: print(len(pickle.dumps(Mine()))))
print(__name__, __file__, sys.argv, sys.stdin.read())
print("trouble", file=sys.stderr)
sys.exit(7)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """The command takes over these three, as the interpreter would have set them."""
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(TRAIN)
    return "train.py"


def plain_results(*arguments):
    sys.argv = ["train.py", *arguments]
    names = {}
    exec(TRAIN, names)
    return names["results"]


def test_arguments_output_and_status_pass_through(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/echo.py").write_text(ECHO)
    (tmp_path / "folder/beside.py").touch()
    environment = os.environ | {"PYTHONPATH": str(Path(slimgrad.__file__).parents[1])}

    def outcome(*prefix):
        command = [sys.executable, *prefix, "folder/echo.py", "--budget", "a b", "--", "-h", ""]
        run = subprocess.run(command, cwd=tmp_path, env=environment, input="typed", capture_output=True, text=True)
        return run.returncode, run.stdout, run.stderr

    expected = outcome()
    assert expected[0] == 7
    assert outcome("-m", "slimgrad", "run", "--budget", "2GiB") == expected


@pytest.mark.filterwarnings("error:slimgrad")
def test_run_keeps_the_budget_and_the_bits(script):
    expected = []
    plain_peak = peak_of(lambda: expected.extend(plain_results("2", "usual")))
    peak = peak_of(lambda: main(["run", "--budget", "3MiB", script, "2", "usual"]))
    assert differences(expected, sys.modules["__main__"].results) == []
    assert peak < 4.5 * 2**20 < plain_peak / 2  # weights, optimiser state and batches come on top
    with pytest.raises(slimgrad.BudgetError):
        main(["run", "--budget", "100KiB", script, "2", "usual"])


@pytest.mark.parametrize("style", ["checkpoint", "compile"])
def test_run_steps_aside(script, style):
    expected = plain_results("2", "usual")
    assert main(["run", "--budget", "min", script, "2", style]) == 0
    assert differences(expected, sys.modules["__main__"].results) == []


@pytest.mark.parametrize(
    ("steps", "style"), [("5", "usual"), ("2", "usual"), ("4", "by-hand"), ("4", "accumulate"), ("4", "scope")]
)
def test_profile_reports_once_and_the_script_goes_on(script, capsys, steps, style):
    expected = plain_results(steps, style)
    output = capsys.readouterr().out
    assert main(["profile", "--html", "out.html", script, steps, style]) == 0
    assert differences(expected, sys.modules["__main__"].results) == []
    printed = capsys.readouterr()
    assert printed.out == output
    assert printed.err.count("predicted peak") == 1
    assert ("with slimgrad" in printed.err) == (style == "scope")
    assert "weights" in printed.err and ("optimiser state" in printed.err) == (style != "by-hand")
    assert 'id="budgets"' in Path("out.html").read_text()


def test_profile_under_a_budget_and_of_a_single_step(script, capsys):
    main(["profile", "--budget", "3MiB", script, "3", "usual"])
    assert "with slimgrad, and peaked 2." in capsys.readouterr().err.replace("3 MiB", "2.99 MiB")
    main(["profile", "--html", "out.html", script, "1", "usual"])
    assert "ran only one" in capsys.readouterr().err
    assert 'id="timeline"' in Path("out.html").read_text()


@pytest.mark.parametrize("command", ["run", "profile"])
def test_scripts_that_fail_or_train_nothing(script, capsys, command):
    plain_call = torch.nn.Module.__call__
    with pytest.raises(ValueError, match="many"):
        main([command, script, "many", "usual"])
    assert torch.nn.Module.__call__ is plain_call
    Path("idle.py").write_text("print('hello')")
    assert main([command, "idle.py"]) == 0
    assert "trained no torch.nn.Module" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required"),
        ("run", "needs a script"),
        ("run missing.py", "no script missing.py"),
        ("run --budget 1,5GB train.py", "not a size"),
        ("run --budget 1g --limit 2g train.py", "not allowed with"),
        ("profile --html missing/out.html train.py", "folder that exists"),
    ],
)
def test_bad_command_lines(script, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


def test_doctor(capsys, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", False)
    assert main(["doctor"]) == 0
    lines = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert torch.__version__ in lines["torch"] and "threads" in lines["cpu"]
    assert lines["SIMD"] == {"AVX512": "AVX-512", "AVX2": "AVX2"}.get(
        torch.backends.cpu.get_cpu_capability(), "portable"
    )
    assert lines["exactness"].startswith("ok")
    monkeypatch.setenv("SLIMGRAD_DISABLE", "1")
    assert main(["doctor"]) == 1
    assert "FAILED" in capsys.readouterr().out
