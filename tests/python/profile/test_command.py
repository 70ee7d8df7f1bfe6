import os
import re
import shlex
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

# An argument is a step: its rows, then how often the model repeats them ("x100") or how it fails ("!memory").
RAGGED = """
import sys, torch
from torch import nn

class Model(nn.Sequential):
    def forward(self, x):
        loss = super().forward(x.repeat(int(repeats or 1), 1)).square().mean()
        if failure:
            raise {"memory": torch.OutOfMemoryError, "key": KeyError}[failure]()
        return loss

model = Model(*(layer for _ in range(16) for layer in (nn.Linear(64, 64), nn.GELU())))
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
for begun, step in enumerate(sys.argv[1:], 1):
    rows, _, failure = step.partition("!")
    rows, _, repeats = rows.partition("x")
    optimizer.zero_grad()
    model(torch.randn(int(rows), 64)).backward()
    optimizer.step()
"""

LBFGS = """
import torch

model, batch = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh()), torch.randn(512, 32)
optimizer = torch.optim.LBFGS(model.parameters(), max_iter=5)

def closure():
    optimizer.zero_grad()
    loss = (model(batch) - batch.sin()).square().mean()
    loss.backward()
    return loss

optimizer.step(closure)
"""

LOOK = """
import torch, slimgrad

model, seen = torch.nn.Linear(4, 4), []
model.register_forward_hook(lambda *_: seen.extend(repr(e.scope()) for e in slimgrad._C.scope.entered_on_this_thread()))
model(torch.ones(4))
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
    assert "the only one" in capsys.readouterr().err
    assert 'id="timeline"' in Path("out.html").read_text()


def reports_of(capsys):
    return capsys.readouterr().err.split("slimgrad: ")[1:]


def peak_in(report):
    return slimgrad._C.scope.parse_bytes(re.search(r"peak(?:ed| about) (.*?) above", report)[1])


def test_run_ends_with_the_peak_and_the_saving(script, capsys):
    main(["run", "--budget", "3MiB", script, "2", "usual"])
    (line,) = capsys.readouterr().err.splitlines()
    sizes = re.fullmatch(r"slimgrad: the largest step peaked at (.*), and did without (.*) of the (.*) that .*", line)
    peak, spared, saved = map(slimgrad._C.scope.parse_bytes, sizes.groups())
    assert saved - spared < peak <= 3 * 2**20 < spared and "recomputed" in line


def test_inexact_reaches_the_scope(script):
    Path("look.py").write_text(LOOK)
    main(["run", "--budget", "1g", "--inexact", "look.py"])
    assert sys.modules["__main__"].seen == ["Scope(budget='1g', exact=False)"]


@pytest.mark.parametrize("rows", ["4000 40 40 40", "40 40 40 40 4000 40", "40 40 40 40 4000"])
def test_profile_follows_the_largest_step_and_its_line_works(script, capsys, rows):
    Path("my train.py").write_text(RAGGED)
    main(["profile", "my train.py", "4000", "4000", "4000"])
    (measured,) = reports_of(capsys)
    main(["profile", "my train.py", *rows.split()])
    report = reports_of(capsys)[-1]
    assert report.startswith(f"Step {rows.split().index('4000') + 1}, the largest so far, was run at the least budget")
    assert peak_in(report) == pytest.approx(peak_in(measured), rel=0.1)
    assert "Activations are 9" in report

    command, *arguments = shlex.split(report.splitlines()[-1], comments=True)
    assert (command, arguments[:2], arguments[3:]) == ("slimgrad", ["run", "--budget"], ["my train.py", *rows.split()])
    budget = slimgrad._C.scope.parse_bytes(arguments[2])
    assert budget < peak_in(measured) / 2
    assert peak_of(lambda: main(arguments)) < budget + 2**21  # weights, optimiser state and batches come on top


def test_the_limit_that_the_profile_names_works(script):
    Path("ragged.py").write_text(RAGGED)
    environment = os.environ | {"PYTHONPATH": str(Path(slimgrad.__file__).parents[1])}

    def printed_by(*options):
        command = [sys.executable, "-W", "error:slimgrad", "-m", "slimgrad", *options, "ragged.py", "40000", "40000"]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr

    report = printed_by("profile")
    peak = re.search(r"peaked at (.*?),", printed_by("run", *report.rpartition("# or ")[2].split()))[1]
    assert slimgrad._C.scope.parse_bytes(peak) < 0.6 * peak_in(report)


def test_a_step_that_grows_by_itself_gets_no_stale_forecast(script, capsys):
    Path("ragged.py").write_text(RAGGED)
    main(["profile", "ragged.py", "40", "40", "40", "40x100", "40"])
    first, last = reports_of(capsys)
    assert last.startswith("Step 4, the largest so far, took") and peak_in(last) > 20 * peak_in(first)
    assert "predicted peak" not in last and "--budget min" in last.splitlines()[-1]


@pytest.mark.parametrize(
    ("rows", "said", "line"),
    [
        ("4000 4000!memory", "Step 2 was cut short when it ran out of memory", r"--budget \d"),
        ("40 40 40 40!memory", "Step 4 was cut short when it ran out of memory", "slimgrad run"),
        ("4000!memory", "already at the least budget", "--offload ./offload --inexact"),
        ("4000 4000!key", "Step 2 was cut short by an exception", r"--budget \d"),
    ],
)
def test_profile_says_that_a_step_was_cut_short(script, capsys, rows, said, line):
    Path("ragged.py").write_text(RAGGED)
    with pytest.raises((torch.OutOfMemoryError, KeyError)):
        main(["profile", "ragged.py", *rows.split()])
    report = reports_of(capsys)[-1]
    assert said in report and re.search(line, report.splitlines()[-1])


@pytest.mark.parametrize("steps", [1, 2, 5])
def test_steps_stops_the_script(script, capsys, steps):
    Path("ragged.py").write_text(RAGGED)
    with pytest.raises(SystemExit) as stop:
        main(["profile", "--steps", str(steps), "ragged.py", *["400"] * 9])
    assert not stop.value.code and sys.modules["__main__"].begun == steps
    (report,) = reports_of(capsys)
    assert "predicted peak" in report


def test_each_closure_of_lbfgs_is_a_step(script, capsys):
    Path("lbfgs.py").write_text(LBFGS)
    main(["profile", "lbfgs.py"])
    (report,) = reports_of(capsys)
    assert report.startswith("Step 3,") and "predicted peak" in report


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
        ("profile --steps 0 train.py", "not a positive whole number"),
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


WIDE = """
import sys, torch
from torch import nn

class Head(nn.Sequential):
    def forward(self, x):
        return nn.functional.cross_entropy(super().forward(x), x)

if sys.argv[1] == "weights":
    model, batch = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16))), torch.ones(8, 1024)
else:
    model, batch = Head(nn.Embedding(8000, 32), nn.Tanh(), nn.Linear(32, 8000)), torch.arange(1024)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    optimizer.zero_grad()
    model(batch).mean().backward()
    optimizer.step()
"""


def test_the_line_that_pages_works(script):
    Path("wide.py").write_text(WIDE)
    environment = os.environ | {"PYTHONPATH": str(Path(slimgrad.__file__).parents[1])}

    def printed_by(*arguments):
        command = [sys.executable, "-W", "error:slimgrad", "-m", *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr

    line = printed_by("slimgrad", "profile", "wide.py", "weights").strip().splitlines()[-1]
    assert "--offload" in line and "paged out" in printed_by(*shlex.split(line))


def test_a_large_loss_gets_forecasts_and_a_line_with_tiles_that_works(script, capsys):
    Path("wide.py").write_text(WIDE)
    main(["profile", "wide.py", "logits"])
    (measured,) = reports_of(capsys)
    with pytest.raises(SystemExit):
        main(["profile", "--steps", "1", "wide.py", "logits"])
    (estimated,) = reports_of(capsys)
    assert "predicted peak" in measured and peak_in(estimated) == pytest.approx(peak_in(measured), rel=0.1)
    line, _, alternative = measured.splitlines()[-1].partition("# or ")
    assert "--inexact" in alternative
    main(shlex.split(line)[1:])
    assert "in tiles" in capsys.readouterr().err


def test_inexact_reaches_evaluation(script):
    Path("look.py").write_text(LOOK.replace("model(torch", "torch.no_grad()(model)(torch"))
    main(["run", "--budget", "1g", "--inexact", "look.py"])
    assert sys.modules["__main__"].seen == ["Scope(budget='1g', exact=False)"]
