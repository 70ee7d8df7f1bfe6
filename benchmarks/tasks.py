"""Training steps on public, unmodified models, and how to measure one."""

import ctypes
import functools
import os
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import peft
import torch
import torchvision
import transformers
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import slimgrad

Forward = Callable[[], torch.Tensor]


def selectively() -> dict[str, Any]:
    """The options of a checkpoint that keeps products, convolutions and attention."""
    attentions = "flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention"
    names = "mm", "addmm", "bmm", "convolution", *(f"_scaled_dot_product_{name}" for name in attentions)
    kept = [getattr(torch.ops.aten, name).default for name in names]
    return {"context_fn": functools.partial(create_selective_checkpoint_contexts, kept)}


class Task(NamedTuple):
    model: torch.nn.Module
    loss: Callable[[Callable[..., Any]], torch.Tensor]  # runs the model that it is given
    block: str  # the class that one would checkpoint
    tight: float = 0  # a budget near the least, as a share of plain's peak

    def plain(self) -> torch.Tensor:
        return self.loss(self.model)

    def checkpointed(self, **options: Any) -> Forward:
        blocks = [module for module in self.model.modules() if type(module).__name__ == self.block]

        def forward() -> torch.Tensor:
            for block in blocks:
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, **options)
            try:
                return self.plain()
            finally:
                for block in blocks:
                    del block.forward

        return forward

    def within(self, scope: slimgrad.Scope) -> Forward:
        def forward() -> torch.Tensor:
            with scope:
                return self.plain()

        return forward


def _images(
    model: torch.nn.Module, block: str, tight: float, train: bool = True, batch: tuple[int, int] = (16, 224)
) -> Task:
    model.train(train).requires_grad_(train)
    count, side = batch
    pixels, classes = torch.randn(count, 3, side, side, requires_grad=not train), torch.arange(count)
    return Task(model, lambda run: torch.nn.functional.cross_entropy(run(pixels), classes), block, tight)


def _text(model: Any, block: str, tight: float, batch: tuple[int, int] = (2, 512)) -> Task:
    tokens = torch.randint(min(model.config.vocab_size, 40_000), batch)
    return Task(model.train(), lambda run: run(input_ids=tokens, labels=tokens, use_cache=False).loss, block, tight)


def _small_llama_with_lora() -> Any:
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


def _in_bfloat16(task: Task) -> Task:
    def loss(run: Callable[..., Any]) -> torch.Tensor:
        with torch.autocast(next(task.model.parameters()).device.type, torch.bfloat16):
            return task.loss(run)

    return task._replace(loss=loss)


def accelerator_tasks(is_rehearsal: bool) -> dict[str, Callable[[], Task]]:
    """At sizes that suit an H100, or for a rehearsal without a GPU, at sizes that suit the test accelerator."""

    def size(real: int, rehearsed: int) -> int:
        return rehearsed if is_rehearsal else real

    def llama() -> Task:
        config = transformers.LlamaConfig(
            vocab_size=size(32000, 256),
            num_hidden_layers=size(16, 8),
            hidden_size=size(2048, 64),
            intermediate_size=size(5504, 176),
            num_attention_heads=size(16, 2),
        )
        model = peft.get_peft_model(
            transformers.LlamaForCausalLM(config).bfloat16(), peft.LoraConfig(target_modules="all-linear")
        )
        return _text(model, "LlamaDecoderLayer", 0.12, (size(4, 2), size(2048, 128)))

    def gpt2() -> Task:
        small = {"vocab_size": 256, "n_embd": 64, "n_head": 2, "n_layer": 8, "bos_token_id": 0, "eos_token_id": 0}
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**(small if is_rehearsal else {})))
        return _in_bfloat16(_text(model, "GPT2Block", 0.3, (size(16, 2), size(1024, 128))))

    def vit() -> Task:
        model = torchvision.models.VisionTransformer(
            size(224, 128), 16, 12, size(12, 2), size(768, 64), size(3072, 256)
        )
        torch.nn.init.normal_(model.heads.head.weight, std=0.02)  # its zeros would give all other weights no gradient
        return _in_bfloat16(_images(model, "EncoderBlock", 0.12, batch=(size(256, 4), size(224, 128))))

    def resnet() -> Task:
        return _images(torchvision.models.resnet50(), "Bottleneck", 0.2, batch=(size(128, 4), size(224, 64)))

    return {"Llama-LoRA": llama, "GPT-2": gpt2, "ViT": vit, "ResNet-50": resnet}


def gradients_of_step(task: Task, forward: Forward) -> torch.Tensor:
    """From a fixed seed, as one vector."""
    torch.manual_seed(0)
    task.model.zero_grad(set_to_none=False)
    forward().backward()
    return torch.cat([p.grad.flatten().cpu() for p in task.model.parameters() if p.grad is not None])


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
