"""Lightning trains a slimmed model to the same bits in less memory."""

import functools
from unittest import mock

import lightning
import pytest
import torch
from lightning.pytorch.loops.optimization.automatic import Closure
from lightning.pytorch.tuner import Tuner
from support import peak_of
from training import Run, Tower, batch, slimmed

import slimgrad

pytestmark = pytest.mark.filterwarnings("ignore", "error:slimgrad")


class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Tower()

    def forward(self, x):
        return self.model(x)

    def training_step(self, x):
        loss = self(x)
        self.log("loss", loss)
        return loss

    def validation_step(self, x):
        self.log("validation_loss", self(x))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


class CallsItsChild(Task):
    def training_step(self, x):
        return self.model(x)


def fit(mode, where, folder, epochs=2, checkpoint=None, **options):
    torch.manual_seed(0)
    task, run, data = CallsItsChild() if where == "parent" else Task(), Run(), [batch(512), batch(448)]
    slimmed(task.model if where == "model" else task, mode)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, default_root_dir=folder, **quiet, **options)
    closure = Closure.closure  # one batch's forward and backward
    with mock.patch.object(Closure, "closure", lambda self: run.measure(lambda: closure(self))):
        trainer.fit(task, loader(data), loader(data[:1]), ckpt_path=checkpoint)
    run.note(trainer.callback_metrics["validation_loss"], *task.state_dict().values())
    return run


def loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)


@pytest.mark.parametrize(
    ("where", "precision"), [("task", "32-true"), ("parent", "32-true"), ("model", "32-true"), ("model", "bf16-mixed")]
)
def test_fit_with_accumulation_and_validation(tmp_path, where, precision):
    run_in = functools.partial(fit, where=where, folder=tmp_path, precision=precision, accumulate_grad_batches=2)
    plain = run_in("plain")
    budget = int(0.7 * max(plain.peaks))
    for mode, limits in {budget: [budget] * 4, "min": [0.55 * peak for peak in plain.peaks]}.items():
        run = run_in(mode)
        run.assert_same_as(plain, mode)
        run.assert_within(limits, mode)


def test_checkpoints_pass_between_slimmed_and_plain(tmp_path):
    def resumed(first, second):
        fit(first, "task", tmp_path / first, epochs=1)
        return fit(second, "task", tmp_path / first, checkpoint=next((tmp_path / first).rglob("*.ckpt")))

    run, plain = resumed("plain", "min"), resumed("min", "plain")
    run.assert_same_as(plain, "min")
    run.assert_within([0.5 * peak for peak in plain.peaks], "min")


def test_budget_error_reaches_the_caller(tmp_path):
    with pytest.raises(slimgrad.BudgetError):
        fit(1000, "model", tmp_path)


def test_batch_size_finder_stops_at_the_budget(tmp_path):
    class Sized(CallsItsChild):
        batch_size, validation_step = 256, None

        def train_dataloader(self):
            return torch.utils.data.DataLoader(batch(2**14), self.batch_size)

    task, budget = slimgrad.slim(Sized(), "4MiB"), 4 * 2**20
    trainer = lightning.Trainer(accelerator="cpu", default_root_dir=tmp_path, logger=False, enable_progress_bar=False)
    rows = Tuner(trainer).scale_batch_size(task, steps_per_trial=1, init_val=256)
    task.zero_grad()
    x = batch(rows)
    assert peak_of(lambda: task(x).backward()) <= budget
    with pytest.raises(slimgrad.BudgetError):
        task(batch(2 * rows))
