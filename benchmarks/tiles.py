"""A language model with a large vocabulary: peak memory against sequence length, with tiles and with a chunked loss."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import peft
import torch
import torch.nn.functional as F
import transformers
from tasks import Task, level_the_field, peak_of_step, time_ratios
from torch.utils.checkpoint import checkpoint

import slimgrad

WORDS, CHUNK_TOKENS = 151_936, 128
HeadLoss = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def chunked_by_hand(hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    def loss(rows: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(F.linear(rows, weight), targets, reduction="sum")

    chunks = zip(hidden.split(CHUNK_TOKENS), labels.split(CHUNK_TOKENS), strict=True)
    return torch.stack([checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks]).sum() / len(labels)


def chunked_by_pytorch(hidden: torch.Tensor, weight: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    # The size that it would choose for so narrow a model is several times slower.
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=CHUNK_TOKENS, chunking_method=None)
    return F.linear_cross_entropy(hidden, weight, labels, options=options)


def measure(model: Any, length: int, rounds: int) -> dict[str, tuple[int, float]]:
    """Each method's peak, and its time over plain's."""
    tokens = torch.randint(WORDS, (1, length))

    def rewritten(head_loss: HeadLoss, _: object) -> torch.Tensor:
        hidden = model.get_base_model().model(input_ids=tokens, use_cache=False).last_hidden_state
        return head_loss(hidden[0, :-1], model.lm_head.weight, tokens[0, 1:])

    task = Task(model, lambda run: run(input_ids=tokens, labels=tokens, use_cache=False).loss, "Qwen2DecoderLayer")
    methods = {"Plain": task.plain, "Checkpoints": task.checkpointed()}
    for name, head_loss in ("a chunked loss", chunked_by_hand), ("`linear_cross_entropy`", chunked_by_pytorch):
        methods[f"Checkpoints and {name}"] = task._replace(loss=functools.partial(rewritten, head_loss)).checkpointed()
    peaks = [peak_of_step(forward) for forward in methods.values()]
    for name, budget in (
        ("Tiles at the lower of those two", min(peaks)),
        ("Tiles at 0.02 of plain's peak", peaks[0] // 50),
    ):
        methods[name] = task.within(slimgrad.Scope(budget, exact=False))
        peaks.append(peak_of_step(methods[name]))
    _, ratios = time_ratios(task.plain, list(methods.values())[1:], rounds)
    return dict(zip(methods, zip(peaks, [1, *ratios], strict=True), strict=True))


def plot(rows: dict[int, dict[str, tuple[int, float]]], path: Path) -> None:
    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    for name in next(iter(rows.values())):
        peaks = [row[name][0] / 2**20 for row in rows.values()]
        axes.loglog(list(rows), peaks, "o-" if name.startswith("Tiles") else "x--", label=name.replace("`", ""))
    axes.set(xlabel="Tokens", ylabel="Peak (MiB)")
    axes.set_xticks(list(rows), [f"{length:,}" for length in rows])
    axes.set_xticks([], minor=True)
    figure.legend(loc="outside right center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=[512, 1024, 2048])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=Path("build/bench/tiles.png"))
    args = parser.parse_args()
    level_the_field()
    sizes = {"hidden_size": 256, "intermediate_size": 1408, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(vocab_size=WORDS, num_hidden_layers=8, **sizes))
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    rows = {length: measure(adapted, length, args.rounds) for length in args.lengths}
    print("| Method |", " | ".join(f"{length:,} tokens" for length in rows), "|\n" + "|---" * (len(rows) + 1) + "|")
    for name in rows[args.lengths[0]]:
        print(f"| {name} |", " | ".join(f"{r[name][0] / 2**20:,.0f} MiB, {r[name][1]:.2f}" for r in rows.values()), "|")
    plot(rows, args.plot)


if __name__ == "__main__":
    main()
