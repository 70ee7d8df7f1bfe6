"""Training steps on public, unmodified models, and how to measure one."""

import ctypes
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torchvision
import transformers

import slimgrad

Forward = Callable[[], torch.Tensor]


class Task(NamedTuple):
    model: torch.nn.Module
    loss: Callable[[Callable[..., Any]], torch.Tensor]  # runs the model that it is given
    block: str  # the class that one would checkpoint
    tight: float = 0  # a budget near the least, as a share of plain's peak

    def plain(self) -> torch.Tensor:
        return self.loss(self.model)

    def within(self, scope: slimgrad.Scope) -> Forward:
        def forward() -> torch.Tensor:
            with scope:
                return self.plain()

        return forward


def _images(model: torch.nn.Module, block: str, tight: float, train: bool = True) -> Task:
    model.train(train).requires_grad_(train)
    pixels, classes = torch.randn(16, 3, 224, 224, requires_grad=not train), torch.arange(16)
    return Task(model, lambda run: torch.nn.functional.cross_entropy(run(pixels), classes), block, tight)


def _text(model: Any, block: str, tight: float) -> Task:
    tokens = torch.randint(40_000, (2, 512))
    return Task(model.train(), lambda run: run(input_ids=tokens, labels=tokens, use_cache=False).loss, block, tight)


def _small_llama_with_lora() -> Any:
    import peft  # only here: many machines with a GPU lack it

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(vocab_size=49152, num_hidden_layers=30, tie_word_embeddings=True, **sizes)
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig(target_modules="all-linear"))


TASKS: dict[str, Callable[[], Task]] = {
    "ResNet-50": lambda: _images(torchvision.models.resnet50(), "Bottleneck", 0.2),
    "ResNet-101-frozen": lambda: _images(torchvision.models.resnet101(), "Bottleneck", 0.15, train=False),
    "EfficientNet-B0": lambda: _images(torchvision.models.efficientnet_b0(), "MBConv", 0.28),
    "ViT-S": lambda: _images(torchvision.models.VisionTransformer(224, 16, 12, 6, 384, 1536), "EncoderBlock", 0.12),
    "GPT-2": lambda: _text(transformers.GPT2LMHeadModel(transformers.GPT2Config()), "GPT2Block", 0.18),
    "Llama-LoRA": lambda: _text(_small_llama_with_lora(), "LlamaDecoderLayer", 0.2),
}


def level_the_field() -> None:
    """No method pays for page faults, and none gains by the page pool: glibc keeps all that it gets."""
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)
    os.environ.update(SLIMGRAD_PAGE_POOL="0", KINETO_LOG_LEVEL="6")
    transformers.logging.set_verbosity_error()


def seconds_of_step(forward: Forward) -> float:
    start = time.perf_counter()
    loss = forward()
    loss.backward()
    if not loss.is_cpu:
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def peak_of_step(forward: Forward, device: str = "cpu") -> int:
    """Of a second step, so that gradients exist and a scope has a plan. PyTorch does the counting."""
    seconds_of_step(forward)
    if device != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        seconds_of_step(forward)
        return torch.accelerator.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        seconds_of_step(forward)
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return int(torch.tensor([change for _, change in changes]).cumsum(0).max())


def time_ratios(plain: Forward, others: Sequence[Forward], rounds: int) -> tuple[float, list[float]]:
    """Plain's seconds, and each other's time over plain's. They take steps in turn, and the median round counts."""
    times = [[seconds_of_step(forward) for forward in (plain, *others)] for _ in range(rounds)]
    ratios = [statistics.median(row[index] / row[0] for row in times) for index in range(1, 1 + len(others))]
    return statistics.median(row[0] for row in times), ratios
