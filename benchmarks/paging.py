"""What a whole training process takes with paging: building a Llama, forward, backward, clipping and stock AdamW.

Each run has a process of its own. Growth is the kernel's high-water mark of resident memory, above that after the
imports and a warm-up. The times and the disk's traffic are those of the last step.
"""

import argparse
import contextlib
import dataclasses
import hashlib
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import slimgrad

MIB = 2**20


@dataclasses.dataclass
class Job:
    vocabulary: int
    width: int
    hidden_width: int
    layers: int
    tokens: int
    batches: int = 1  # to a step
    steps: int = 2
    room_mib: int = 0
    has_adapters: bool = False
    fits_memory: bool = True

    def build(self) -> Any:
        config = transformers.LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.width,
            intermediate_size=self.hidden_width,
            num_hidden_layers=self.layers,
            num_attention_heads=self.width // 64,
            num_key_value_heads=4,
            use_cache=False,
        )
        return transformers.LlamaForCausalLM(config)


JOBS = {
    "full": Job(8192, 1024, 2816, 16, tokens=1024, batches=2, steps=3, room_mib=384),
    "lora": Job(32000, 2048, 5632, 22, tokens=1024, room_mib=512, has_adapters=True),
    "beyond": Job(32000, 2560, 6912, 27, tokens=256, room_mib=1280, fits_memory=False),
}


def number_in(file: str, key: str) -> int:
    return next(int(line.split()[1]) for line in Path(file).read_text().splitlines() if line.startswith(f"{key}:"))


def counters() -> list[float]:
    traffic = [number_in("/proc/self/io", key) / MIB for key in ("read_bytes", "write_bytes")]
    return [time.perf_counter(), time.process_time(), *traffic]


def train(model: Any, job: Job) -> list[float]:
    """By how much the counters rose in the last step."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-4)
    for _ in range(job.steps):
        before = counters()
        for ids in torch.randint(job.vocabulary, (job.batches, 1, job.tokens)):
            model(input_ids=ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return [now - then for now, then in zip(counters(), before, strict=True)]


def save_weights(job: Job, folder: str) -> None:
    job.build().save_pretrained(Path(folder, "weights"))


def run(job: Job, folder: str, is_paged: bool) -> tuple[list[float], str]:
    warm_up = Job(256, 256, 256, 1, tokens=64, steps=1)
    train(warm_up.build(), warm_up)
    Path("/proc/self/clear_refs").write_text("5")  # the high-water mark starts afresh
    start_kib = number_in("/proc/self/status", "VmRSS")
    torch.manual_seed(0)
    with slimgrad.paged(folder) if is_paged else contextlib.nullcontext():
        if job.has_adapters:
            model = transformers.AutoModelForCausalLM.from_pretrained(Path(folder, "weights"))
            model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
        else:
            model = job.build()
    if is_paged:
        slimgrad.slim(model, limit=start_kib * 1024 + job.room_mib * MIB, offload=folder)
    figures = train(model.train(), job)
    growth_mib = (number_in("/proc/self/status", "VmHWM") - start_kib) / 1024
    digest = hashlib.sha256()
    for weight in model.parameters():
        if weight.requires_grad:
            digest.update(weight.detach().numpy())
    return [growth_mib, *figures], digest.hexdigest()[:8]


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", nargs="?", default="full", choices=list(JOBS), help="beyond takes 33 GB of the disk")
    parser.add_argument("--folder", default="/var/tmp")
    args = parser.parse_args()
    job = JOBS[args.job]

    print(f"| {args.job} | Growth, MiB | Seconds | CPU seconds | Read, MiB | Written, MiB | Weights |\n{'|---' * 7}|")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        if job.has_adapters:
            in_new_process(save_weights, job, folder)
        for is_paged in [False, True] if job.fits_memory else [True]:
            figures, digest = in_new_process(run, job, folder, is_paged)
            cells = " | ".join(f"{figure:,.1f}" for figure in figures)
            print(f"| {'Paged' if is_paged else 'Plain'} | {cells} | {digest} |", flush=True)


if __name__ == "__main__":
    main()
