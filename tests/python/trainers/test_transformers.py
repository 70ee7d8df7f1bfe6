"""transformers' Trainer, with PEFT, trains a slimmed model to the same bits in less memory."""

import functools

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from training import Run, documented, slimmed
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

VOCABULARY = 512
PROMPT = torch.arange(1, 9).view(1, -1)


def llama(vocabulary=VOCABULARY):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, pad_token_id=0, **sizes))


def with_lora(model):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False)
    return get_peft_model(model, config)


def build(mode, order="peft_first"):
    return with_lora(slimmed(llama(), mode)) if order == "slim_first" else slimmed(with_lora(llama()), mode)


def samples(lengths):
    generator = torch.Generator().manual_seed(1)
    rows = [torch.randint(1, VOCABULARY, (length,), generator=generator) for length in lengths]
    # Trainer drops the last column if it can read the signature of `forward`.
    return [{"input_ids": row, "labels": row, "source": "a book"} for row in rows]


def pad(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    assert all("source" not in row for row in rows)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


class MeasuringTrainer(Trainer):
    def __init__(self, model, folder, data=None, **options):
        defaults = {"max_steps": 2, "per_device_train_batch_size": 4, "learning_rate": 1e-2, "save_strategy": "no"}
        arguments = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, report_to=[], **defaults | options)
        data = data or samples(range(64, 128, 4))
        super().__init__(model, arguments, pad, data, eval_dataset=data[:4])
        self.run = Run()

    def training_step(self, *args, **kwargs):
        loss = self.run.measure(functools.partial(super().training_step, *args, **kwargs))
        self.run.note(loss)
        return loss

    def finish(self, **options):
        self.train(**options)
        self.run.note(*self.model.state_dict().values())
        return self.run


def assert_exact_and_smaller(run_in, shares):
    """`shares` gives, for each mode, the most of plain's peak that a step may take. "budget" is that share of it."""
    plain = run_in("plain")
    for mode, share in shares.items():
        budget = int(share * max(plain.peaks))
        run = run_in(budget if mode == "budget" else mode)
        run.assert_same_as(plain, mode)
        run.assert_within([budget if mode == "budget" else share * peak for peak in plain.peaks], mode)
    return plain


@pytest.mark.filterwarnings("error:slimgrad")
@pytest.mark.parametrize("order", ["slim_first", "peft_first"])
def test_accumulation_over_varying_lengths_with_evaluation_and_generate(tmp_path, order):
    def run_in(mode):
        options = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
        trainer = MeasuringTrainer(build(mode, order), tmp_path, **options)
        run = trainer.finish()
        losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
        assert len(losses) == 2
        run.note(torch.tensor(losses), trainer.model.generate(input_ids=PROMPT, max_new_tokens=4, do_sample=True))
        return run

    plain = assert_exact_and_smaller(run_in, {"budget": 0.5, "min": 0.4})
    assert len(set(plain.peaks)) > 2, "the batches should differ in length"


def test_documented_fine_tuning(tmp_path):
    def weights_after(finetune):
        model, config = llama(), LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        options = {"max_steps": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "report_to": []}
        finetune(model, config, TrainingArguments(tmp_path, **options), samples([32] * 4))
        return Run(list(model.parameters()))

    def plain(model, config, arguments, dataset):
        Trainer(get_peft_model(model, config), arguments, train_dataset=dataset).train()

    weights_after(documented("trainers_1", "finetune")).assert_same_as(weights_after(plain), "documented")


def test_saving_and_resuming(tmp_path):
    def trainer(mode, folder):
        return MeasuringTrainer(build(mode), tmp_path / folder, save_strategy="steps", save_steps=1)

    plain = trainer("plain", "plain").finish()
    trainer("min", "slim").finish()
    saved = [load_file(tmp_path / name / "checkpoint-2/adapter_model.safetensors") for name in ("plain", "slim")]
    torch.testing.assert_close(*saved, rtol=0, atol=0)
    PeftModel.from_pretrained(llama(), tmp_path / "slim/checkpoint-2")

    resumed = trainer("min", "resumed").finish(resume_from_checkpoint=str(tmp_path / "slim/checkpoint-1"))
    resumed.assert_same_as(Run(plain.tensors[1:]), "resumed")
    resumed.assert_within([0.4 * plain.peaks[1]], "resumed")


def test_whole_model_saves_and_loads_as_plain(tmp_path):
    trainer = MeasuringTrainer(slimmed(llama(), "min"), tmp_path)
    run, plain = trainer.finish(), MeasuringTrainer(llama(), tmp_path).finish()
    run.assert_same_as(plain, "min")
    run.assert_within([0.45 * peak for peak in plain.peaks], "min")
    trainer.save_model(tmp_path / "final")
    loaded = LlamaForCausalLM.from_pretrained(tmp_path / "final")
    torch.testing.assert_close(loaded.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_its_own_gradient_checkpointing(tmp_path, reentrant):
    def run_in(mode):
        options = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
        trainer = MeasuringTrainer(slimmed(with_lora(llama(4 * VOCABULARY)), mode), tmp_path, **options)
        run = trainer.finish()
        assert trainer.model.is_activation_checkpointing
        return run

    # The blocks are then PyTorch's, and what is left to save is the loss, which a large vocabulary makes the peak.
    assert_exact_and_smaller(run_in, {"free": 0.6, "budget": 0.6})


@pytest.mark.parametrize("order", ["slim_first", "peft_first"])
def test_bf16(tmp_path, order):
    def run_in(mode):
        return MeasuringTrainer(build(mode, order), tmp_path, bf16=True).finish()

    assert_exact_and_smaller(run_in, {"free": 0.8} if order == "slim_first" else {"budget": 0.55})


@pytest.mark.filterwarnings("error:slimgrad")
def test_auto_find_batch_size_lowers_it_until_the_budget_is_met(tmp_path):
    class Reseed(TrainerCallback):  # the forwards that are refused draw random numbers
        def on_train_begin(self, *args, **kwargs):
            torch.manual_seed(1)

    def trainer_for(mode, **options):
        trainer = MeasuringTrainer(
            build(mode), tmp_path, samples([128] * 16), train_sampling_strategy="sequential", **options
        )
        trainer.add_callback(Reseed)
        return trainer

    budget = 3 * 2**20
    trainer = trainer_for(budget, per_device_train_batch_size=5, auto_find_batch_size=True)
    run = trainer.finish()
    assert 1 < trainer._train_batch_size < 5
    run.assert_within([budget] * 2, budget)
    plain = trainer_for("plain", per_device_train_batch_size=trainer._train_batch_size).finish()
    assert min(plain.peaks) > 2 * budget
    run.assert_same_as(plain, budget)
