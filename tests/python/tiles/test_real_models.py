"""Unmodified models of Transformers in tiles, under DDP, and the advice that leads there."""

import copy
import re

import peft
import pytest
import torch
import transformers
from support import peak_of
from tiled_programs import BUDGET, PROGRAMS, Layers, assert_as_precise_as_plain, results_of
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from two_ranks import on_two_ranks

import slimgrad

WORDS, IDS = 8192, torch.randint(8192, (2, 160), generator=torch.Generator().manual_seed(0))
LOGITS_BYTES = IDS.numel() * WORDS * 4
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "soft_capped": lambda: transformers.Gemma2Config(**SIZES, num_key_value_heads=1, head_dim=16),
    "scaled": lambda: transformers.CohereConfig(**SIZES, bos_token_id=1, eos_token_id=2),
    "divided": lambda: transformers.GraniteConfig(**SIZES, logits_scaling=3.0),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=WORDS, n_embd=32, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2
    ),
}


def language_model(name="llama", **options):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name](), **options)


def step(model, ids=IDS, **options):
    """The output is held through backward, as most loops hold it."""
    torch.manual_seed(1)
    output = model(input_ids=ids, labels=ids, use_cache=False, **options)
    output.loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def check(model, budget, **options):
    precise, plain = step(copy.deepcopy(model).double(), **options), step(copy.deepcopy(model), **options)
    slimgrad.slim(model, budget, exact=False)
    for _ in range(2):
        model.zero_grad()
        assert peak_of(lambda: step(model, **options)) <= budget
    found = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
    assert_as_precise_as_plain(found, plain, precise)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_head_fits_in_half_of_its_logits(name, dtype):
    check(language_model(name, dtype=dtype), LOGITS_BYTES // 2, num_items_in_batch=1000)


def test_written_out_attention_with_adapters():
    adapters = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    ids = IDS.repeat(1, 6)[:1]
    model = peft.get_peft_model(language_model(attn_implementation="eager"), adapters)
    check(model, 2 * 4 * ids.numel() ** 2 * 3 // 2, ids=ids)  # one and a half of a layer's scores


def test_a_refusal_says_what_tiles_would_reach_and_their_own_refusal_a_budget_that_works():
    model = language_model().requires_grad_(False)
    model.model.layers.requires_grad_()
    with pytest.raises(slimgrad.BudgetError, match="exact=False") as refusal:
        step(slimgrad.slim(model, "1MiB"))
    advised = re.search(r"a budget of about (.*?) would do", str(refusal.value))[1]
    step(slimgrad.slim(model, advised, exact=False))
    assert slimgrad.scope_of(model).stats().peak_bytes < refusal.value.needed_bytes / 4

    model.zero_grad()
    with pytest.raises(slimgrad.BudgetError) as refusal:
        step(slimgrad.slim(model, "256KiB", exact=False))
    assert "exact=False" not in str(refusal.value)
    slimgrad.slim(model, refusal.value.needed_bytes, exact=False)
    assert peak_of(lambda: step(model)) <= refusal.value.needed_bytes < LOGITS_BYTES / 2


def test_a_refusal_is_silent_on_tiles_where_they_would_not_help():
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    with pytest.raises(slimgrad.BudgetError) as refusal:
        slimgrad.slim(model, "1KiB")(torch.ones(1024, 256))
    assert "exact" not in str(refusal.value)


def test_float16_under_a_gradient_scaler():
    def gradients(model):
        scaler = torch.amp.GradScaler("cpu")
        with torch.autocast("cpu", torch.float16):
            loss = model(PROGRAMS["cross_entropy"]) / 100
        scaler.scale(loss).backward()
        return model.mix.weight.grad

    model = slimgrad.slim(Layers(), BUDGET, exact=False)
    assert_close(gradients(model), gradients(Layers()), rtol=1e-2, atol=1e-2)
    stats = slimgrad.scope_of(model).stats()
    assert stats.peak_bytes <= BUDGET and stats.tiled_bytes > 0


@pytest.mark.parametrize("find_unused_parameters", [False, True])
@on_two_ranks
def test_ddp(find_unused_parameters):
    def gradients(model):
        wrapped = DistributedDataParallel(model, find_unused_parameters=find_unused_parameters)
        for _ in range(2):
            found = step(wrapped, IDS.roll(torch.distributed.get_rank()))
        return found

    model = slimgrad.slim(language_model(), LOGITS_BYTES // 2, exact=False)
    assert_close(gradients(model), gradients(language_model()))
    assert slimgrad.scope_of(model).stats().tiled_bytes >= LOGITS_BYTES


def test_steps_leave_nothing_behind():
    model, scope = Layers(), slimgrad.Scope(2 * BUDGET, exact=False)

    def steps(count):
        for _ in range(count):
            results_of(model, PROGRAMS["gated_mlp"], scope)
            with scope:
                model.logits()  # never read

    peak_of(lambda: steps(1))  # the profiler sees only those frees whose allocations it has seen
    assert peak_of(lambda: steps(12)) <= peak_of(lambda: steps(2)) + 2**18
