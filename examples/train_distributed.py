"""Trains a small GPT on a text file over several ranks, plain and within a budget, and compares the weights.

torchrun --standalone --nproc-per-node 2 examples/train_distributed.py README.md --strategy fsdp
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import slimgrad

WIDTH, DEPTH, HEADS, LENGTH, BATCH = 64, 6, 4, 128, 8


class ByteGpt(nn.Module):
    """Takes rows of LENGTH + 1 bytes, and returns the loss of predicting each from those before it."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(DEPTH)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, rows.device)
        x = self.embedding(rows[:, :-1]) + self.positions
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), rows[:, 1:].flatten())


def distribute(model: ByteGpt, strategy: str) -> nn.Module:
    if strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    for module in (*model.blocks, model):
        fully_shard(module)
    return model


def train(text: torch.Tensor, strategy: str, budget: str | None, steps: int) -> list[torch.Tensor]:
    """This rank's share of the final weights."""
    torch.manual_seed(0)
    model = distribute(ByteGpt().to(text.device), strategy)
    if budget is not None:
        slimgrad.slim(model, budget=budget)  # the only line that differs
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    torch.manual_seed(1 + dist.get_rank())
    for step in range(steps):
        rows = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
        optimizer.zero_grad()
        loss = model(rows)
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"{budget or 'plain':>10}  step {step + 1}/{steps}  loss {loss.item():.6f}", flush=True)
    if budget is not None:
        stats = slimgrad.scope_of(model).stats(worst=True)
        peak, saved = stats.peak_bytes / 2**20, stats.plain_saved_bytes / 2**20
        print(f"rank {dist.get_rank()}: peak {peak:.1f} MiB, where plain saves {saved:.1f} MiB\n", end="", flush=True)
    return [weight.to_local() if isinstance(weight, DTensor) else weight for weight in model.parameters()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="any file")
    parser.add_argument("--strategy", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--budget", default="14MiB", help="for each rank")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--init-method", default="env://", help="how the ranks meet, as for init_process_group")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with torchrun, as --help shows")
    try:
        slimgrad.Scope(args.budget)
        content = args.text.read_bytes()
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if len(content) <= LENGTH:
        parser.error(f"{args.text} is too short: it has {len(content)} bytes, and one sample takes {LENGTH + 1}")

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    if device.type != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, args.init_method, rank=rank, world_size=world_size)
    text = torch.tensor(list(content), device=device)
    try:
        slim = train(text, args.strategy, args.budget, args.steps)
    except slimgrad.BudgetError as error:
        sys.exit(str(error))  # torchrun stops the other ranks
    plain = train(text, args.strategy, None, args.steps)

    identical = torch.tensor(int(all(map(torch.equal, slim, plain))), device=device)
    dist.all_reduce(identical, dist.ReduceOp.MIN)
    if rank == 0:
        print(f"weights identical on every rank: {'yes' if identical else 'NO'}", flush=True)
    dist.destroy_process_group()
    # FSDP keeps gloo's threads alive even so, and one that frees a tensor while Python shuts down aborts the process.
    os._exit(not identical)


if __name__ == "__main__":
    main()
