"""TRL's trainers replace a model's `forward` or call its backbone, and the budget holds all the same."""

import functools

import pytest
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from training import Run, slimmed
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import slimgrad

pytestmark = pytest.mark.filterwarnings("ignore", "error:slimgrad")
WORDS = 64
LABEL_BYTES = 16 * 1024  # the labels and masks that a trainer makes before it calls the model, and the step begins


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=WORDS, pad_token_id=0, eos_token_id=1, bos_token_id=None, **sizes))


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(WORDS)}, unk_token="w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")


def texts(seed):
    rows = torch.randint(3, WORDS, (4, 48), generator=torch.Generator().manual_seed(seed))
    return ["".join(f" w{index}" for index in row) + " " for row in rows.tolist()]


def sft(model, **options):
    data = Dataset.from_dict({"prompt": texts(0), "completion": texts(1)})
    return SFTTrainer(model, SFTConfig(**options), train_dataset=data, processing_class=tokenizer())


def dpo(model, **options):
    data = Dataset.from_dict({"prompt": texts(0), "chosen": texts(1), "rejected": texts(2)})
    return DPOTrainer(model, llama(), DPOConfig(**options), train_dataset=data, processing_class=tokenizer())


@pytest.mark.parametrize("make_trainer", [sft, dpo])
def test_budget_holds(tmp_path, monkeypatch, make_trainer):
    # Its loss takes a buffer of 32,768 logits for each token, which would dwarf so small a model.
    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", WORDS)

    def train(mode):
        quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "save_strategy": "no"}
        options = {"max_steps": 2, "per_device_train_batch_size": 4, "bf16": False, "activation_checkpointing": False}
        trainer, run = make_trainer(slimmed(llama(), mode), output_dir=tmp_path, **quiet, **options), Run()
        step = trainer.training_step
        trainer.training_step = lambda *arguments: run.measure(functools.partial(step, *arguments))
        trainer.train()
        run.note(*trainer.model.state_dict().values())
        return run, trainer.model

    plain, _ = train("plain")
    budget = int(0.6 * max(plain.peaks))
    run, model = train(budget)
    run.assert_same_as(plain, budget)
    run.assert_within([LABEL_BYTES + budget] * 2, budget)
    assert 0 < slimgrad.scope_of(model).stats(worst=True).peak_bytes <= budget
