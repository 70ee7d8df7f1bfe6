"""Takes one training step plain and one within a budget, and prints how they compare."""

import torch

import slimgrad

model = torch.nn.Sequential(torch.nn.Linear(64, 64), *(torch.nn.Tanh() for _ in range(24)))
batch = torch.randn(4096, 64)  # 1 MiB
expected = torch.autograd.grad(model(batch).sum(), model[0].weight)[0]

slimgrad.slim(model, budget="12MiB")(batch).sum().backward()
stats = slimgrad.scope_of(model).stats()
print(f"same gradient: {torch.equal(model[0].weight.grad, expected)}".lower())
print(f"within budget: {stats.peak_bytes <= 12 << 20}".lower())
print(f"recomputed: {stats.recomputed_ops > 0}".lower())
