"""Peak memory and time of a training step on public models, beside plain PyTorch and hand-placed checkpoints.

The methods share one process and one set of weights, and take steps in turn. A peak is read from PyTorch's profiler,
with gradients already allocated. A time is the median over the rounds of a step's time over plain's.
"""

import argparse
import contextlib
import ctypes
import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import peft
import torch
import torchvision
import transformers
from torch.utils.checkpoint import checkpoint

import slimgrad

Context = Callable[[], AbstractContextManager[Any]]


class Task(NamedTuple):
    model: torch.nn.Module
    loss: Callable[[], torch.Tensor]
    block: str  # the class that one would checkpoint
    tight: float  # a budget near the least, as a share of plain's peak


def images(model: torch.nn.Module, block: str, tight: float, train: bool = True) -> Task:
    model.train(train).requires_grad_(train)
    pixels, classes = torch.randn(16, 3, 224, 224, requires_grad=not train), torch.arange(16)
    return Task(model, lambda: torch.nn.functional.cross_entropy(model(pixels), classes), block, tight)


def text(model: Any, block: str, tight: float) -> Task:
    tokens = torch.randint(40_000, (2, 512))
    return Task(model.train(), lambda: model(input_ids=tokens, labels=tokens, use_cache=False).loss, block, tight)


def small_llama_with_lora() -> Any:
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(vocab_size=49152, num_hidden_layers=30, tie_word_embeddings=True, **sizes)
    return peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig(target_modules="all-linear"))


TASKS: dict[str, Callable[[], Task]] = {
    "ResNet-50": lambda: images(torchvision.models.resnet50(), "Bottleneck", 0.2),
    "ResNet-101-frozen": lambda: images(torchvision.models.resnet101(), "Bottleneck", 0.15, train=False),
    "EfficientNet-B0": lambda: images(torchvision.models.efficientnet_b0(), "MBConv", 0.25),
    "ViT-S": lambda: images(torchvision.models.VisionTransformer(224, 16, 12, 6, 384, 1536), "EncoderBlock", 0.12),
    "GPT-2": lambda: text(transformers.GPT2LMHeadModel(transformers.GPT2Config()), "GPT2Block", 0.18),
    "Llama-LoRA": lambda: text(small_llama_with_lora(), "LlamaDecoderLayer", 0.2),
}


@contextlib.contextmanager
def checkpointed_blocks(task: Task) -> Iterator[None]:
    blocks = [module for module in task.model.modules() if type(module).__name__ == task.block]
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    yield
    for block in blocks:
        del block.forward


def in_scope(budget: int | None) -> Context:
    scope = slimgrad.Scope(budget)
    return lambda: scope


def seconds_of_step(task: Task, context: Context) -> float:
    start = time.perf_counter()
    with context():
        loss = task.loss()
    loss.backward()
    return time.perf_counter() - start


def peak_of_step(task: Task, context: Context) -> int:
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        seconds_of_step(task, context)
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return int(torch.tensor([change for _, change in changes]).cumsum(0).max())


def compare(name: str, rounds: int) -> str:
    task = TASKS[name]()
    methods: list[Context] = [contextlib.nullcontext, lambda: checkpointed_blocks(task)]
    seconds_of_step(task, methods[0])  # allocates the gradients
    peaks = [peak_of_step(task, method) for method in methods]
    for budget in (None, peaks[1], int(task.tight * peaks[0])):
        methods.append(in_scope(budget))
        seconds_of_step(task, methods[-1])  # the step that it learns from
        peaks.append(peak_of_step(task, methods[-1]))

    times = [[seconds_of_step(task, method) for method in methods] for _ in range(rounds)]
    ratios = [statistics.median(row[index] / row[0] for row in times) for index in range(len(methods))]
    cells = [f"{peak / peaks[0]:.2f}, {ratio:.2f}" for peak, ratio in zip(peaks[1:], ratios[1:], strict=True)]
    plain = f"{peaks[0] / 2**20:,.0f} MiB, {statistics.median(row[0] for row in times):.1f} s"
    return f"| {name} | {plain} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.models) - set(TASKS):
        parser.error(f"no model is called {unknown.pop()}")

    # No method pays for page faults, and none gains by the page pool: glibc keeps all that it gets.
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)
    os.environ.update(SLIMGRAD_PAGE_POOL="0", KINETO_LOG_LEVEL="6")
    transformers.logging.set_verbosity_error()
    print("| Model | Plain | Checkpointed blocks | No budget | At the checkpoints' peak | Tight budget |")
    print("|---|---|---|---|---|---|")
    for name in args.models:
        print(compare(name, args.rounds), flush=True)


if __name__ == "__main__":
    main()
