"""Fine-tunes distilgpt2 on a text file twice, plain and within a budget, and compares the losses.

python examples/finetune_gpt2.py README.md --budget 700MiB
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import slimgrad


def finetune(name: str, tokens: torch.Tensor, budget: str | None, steps: int, batch: int, length: int) -> list[float]:
    """The loss of each step."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name).train()
    if budget is not None:
        slimgrad.slim(model, budget=budget)  # the only line that differs
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

    losses = []
    for step in range(steps):
        starts = torch.randint(len(tokens) - length + 1, (batch, 1))
        ids = tokens[starts + torch.arange(length)]
        optimizer.zero_grad()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        print(f"{budget or 'plain':>10}  step {step + 1}/{steps}  loss {losses[-1]:.6f}", flush=True)
    if budget is not None:
        print(f"\n{slimgrad.scope_of(model).stats(worst=True)}\n")
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a text file in UTF-8")
    parser.add_argument("--budget", default="700MiB", help="the weights' gradients take 313 MiB of it")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=256, help="tokens in a sample")
    args = parser.parse_args()
    try:
        slimgrad.Scope(args.budget)  # a typo shouldn't show only after the download
        text = args.text.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        parser.error(f"{args.text} is not UTF-8: {error}")
    except (OSError, ValueError) as error:
        parser.error(str(error))

    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    if len(tokens) < args.length:
        parser.error(f"{args.text} is too short: it has {len(tokens)} tokens, and one sample takes {args.length}")

    try:
        slim = finetune(args.model, tokens, args.budget, args.steps, args.batch, args.length)
    except slimgrad.BudgetError as error:
        sys.exit(str(error))
    plain = finetune(args.model, tokens, None, args.steps, args.batch, args.length)
    print(f"losses identical: {'yes' if slim == plain else 'NO'}")
    sys.exit(slim != plain)


if __name__ == "__main__":
    main()
