"""Fine-tunes every weight of GPT-2 with stock AdamW, in less memory than its weights, gradients and state take.

python examples/finetune_paged.py README.md --limit 1500MiB --folder /var/tmp --compare
"""

import argparse
import contextlib
import hashlib
import resource
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import slimgrad


def finetune(tokens: torch.Tensor, args: argparse.Namespace, is_paged: bool) -> str:
    """A digest of the trained weights."""
    torch.manual_seed(0)
    with slimgrad.paged(args.folder) if is_paged else contextlib.nullcontext():
        model = AutoModelForCausalLM.from_pretrained(args.model).train()
    if is_paged:
        slimgrad.slim(model, limit=args.limit, offload=args.folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    for step in range(args.steps):
        ids = tokens[torch.randint(len(tokens) - args.length + 1, (1, 1)) + torch.arange(args.length)]
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}/{args.steps}  loss {loss.item():.6f}", flush=True)

    if is_paged:
        stats = slimgrad.scope_of(model).stats()
        print(f"{stats.paged_bytes >> 20} MiB were paged out, and a step wrote {stats.paged_written_bytes >> 20} MiB")
    print(f"the process has held {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MiB at most\n")
    digest = hashlib.sha256()
    for weight in model.parameters():
        digest.update(weight.detach().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a text file in UTF-8")
    parser.add_argument("--limit", default="1500MiB", help="for the whole process, Python and its libraries included")
    parser.add_argument("--folder", default="/var/tmp", help="on a disk, with room for four times the weights")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--length", type=int, default=256, help="tokens in a step")
    parser.add_argument("--compare", action="store_true", help="then train without a limit, and compare the weights")
    args = parser.parse_args()
    try:
        slimgrad.Scope(limit=args.limit, offload=args.folder)  # a typo shouldn't show only after the download
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        parser.error(str(error))

    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    if len(tokens) < args.length:
        parser.error(f"{args.text} is too short: it has {len(tokens)} tokens, and one step takes {args.length}")

    try:
        paged = finetune(tokens, args, is_paged=True)
    except slimgrad.BudgetError as error:
        sys.exit(str(error))
    if args.compare:
        is_same = paged == finetune(tokens, args, is_paged=False)
        print(f"weights identical: {'yes' if is_same else 'NO'}")
        sys.exit(not is_same)


if __name__ == "__main__":
    main()
