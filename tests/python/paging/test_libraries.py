"""Paging under Transformers, PEFT and `Trainer`."""

import contextlib

import peft
import pytest
import torch
import transformers
from paging_support import MIB, digest, is_in, limit_with, peak_bytes

import slimgrad

pytestmark = pytest.mark.filterwarnings("error:slimgrad")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A Llama of 66 MiB, whose head is its embedding."""
    config = transformers.LlamaConfig(
        vocab_size=1024,
        hidden_size=512,
        intermediate_size=2048,
        num_hidden_layers=4,
        num_attention_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    folder = tmp_path_factory.mktemp("checkpoint")
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_lora_on_a_pretrained_model(dtype, checkpoint, tmp_path):
    def run(limit):
        torch.manual_seed(0)
        with slimgrad.paged(tmp_path) if limit else contextlib.nullcontext():
            model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype)
            model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"]))
        if limit:
            slimgrad.slim(model, limit=limit, offload=tmp_path)
        optimizer = torch.optim.AdamW(weight for weight in model.parameters() if weight.requires_grad)
        for ids in torch.randint(1024, (2, 1, 16)):
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    expected = digest(run(None).parameters())
    limit = limit_with()
    model = run(limit)
    assert peak_bytes() <= limit
    assert digest(model.parameters()) == expected
    assert is_in(tmp_path, model.get_input_embeddings().weight)
    assert slimgrad.scope_of(model).stats().paged_bytes > 16 * MIB


@pytest.mark.alone  # for the thread that unmaps what saving touches
def test_trainer_saves_and_resumes(checkpoint, tmp_path):
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1024, (4, 16))]

    def run(name, limit, resume=None):
        arguments = transformers.TrainingArguments(
            tmp_path / name,
            max_steps=2,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            save_steps=1,
            use_cpu=True,
            disable_tqdm=True,
            report_to=[],
        )
        with slimgrad.paged(tmp_path) if limit else contextlib.nullcontext():
            model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
        if limit:
            slimgrad.slim(model, limit=limit, offload=tmp_path)
        with slimgrad.paged(tmp_path) if resume else contextlib.nullcontext():
            transformers.Trainer(model, arguments, train_dataset=rows).train(resume)

    def saved(name):
        return (tmp_path / name / "checkpoint-2/model.safetensors").read_bytes()

    run("plain", None)
    limit = limit_with(144)
    run("paged", limit)
    assert peak_bytes() <= limit
    limit = limit_with(144)
    run("resumed", limit, str(tmp_path / "paged/checkpoint-1"))
    assert peak_bytes() <= limit
    assert saved("paged") == saved("resumed") == saved("plain")
