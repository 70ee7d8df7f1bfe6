"""Programs with a wide tensor, and how to hold a tiled run of one against plain PyTorch and float64."""

import contextlib
import copy

import torch
import torch.nn.functional as F
from torch import nn

import slimgrad

BATCH, TOKENS, WIDTH, CLASSES = 3, 171, 16, 1001
NODES, EDGES = 200, 16_001
BUDGET = 2**20  # each program's wide tensor has about 2 MiB in float32


class Layers(nn.Module):
    """All that the programs use. Calling it runs one of them."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mix = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head, self.gate, self.down = (
            nn.Linear(WIDTH, CLASSES),
            nn.Linear(WIDTH, CLASSES),
            nn.Linear(CLASSES, WIDTH),
        )
        self.adapter = nn.Sequential(nn.Linear(CLASSES, 4, bias=False), nn.Linear(4, WIDTH, bias=False))
        self.message, self.bias = nn.Linear(WIDTH, 32), nn.Parameter(torch.randn(2, 1, TOKENS))
        self.register_buffer("ids", torch.randint(CLASSES, (BATCH, TOKENS)))
        self.register_buffer("labels", self.ids.roll(1, 1).masked_fill(torch.rand(BATCH, TOKENS) < 0.2, -100))
        self.register_buffer("edges", torch.randint(NODES, (2, EDGES)))
        self.register_buffer("weights", torch.rand(CLASSES))
        self.register_buffer("edge_weights", torch.rand(EDGES, 1))
        self.labels[1] = -100  # so that whole tiles are ignored

    def forward(self, program):
        return program(self)

    def hidden(self):
        return self.mix(self.embed(self.ids)).tanh()

    def logits(self):
        return self.head(self.hidden())

    def nodes(self):
        return self.message(self.embed.weight[:NODES])

    def loss(self, logits, **options):
        return F.cross_entropy(logits.reshape(-1, CLASSES), self.labels.view(-1), **options)


def at_least_float(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def shifted(m):
    logits = at_least_float(m.logits())[:, :-1].contiguous()
    return F.cross_entropy(logits.view(-1, CLASSES), m.labels[:, 1:].reshape(-1))


def scaled_in_place(m):
    logits = m.logits()
    logits /= 0.7
    return m.loss(logits.masked_fill_(m.weights < 0.1, -30))


def log_probs(m):
    return (m.logits()[:, :-1] / 0.9).log_softmax(-1).gather(-1, m.ids[:, 1:, None]).squeeze(-1)


def log_probs_as_trl(m):
    logits = m.logits()
    picked = logits.gather(-1, m.ids[..., None]).squeeze(-1)
    return picked - torch.stack([row.logsumexp(-1) for row in logits])


def distilled(m):
    with torch.no_grad():
        teacher = m.gate(m.hidden()).log_softmax(-1)
    mask = m.labels != -100
    return F.kl_div(m.logits().log_softmax(-1)[mask], teacher[mask], log_target=True, reduction="batchmean")


def entropy(m):
    chunks = [chunk.log_softmax(-1) for chunk in m.logits().reshape(-1, CLASSES).split(128)]
    return torch.cat([-(chunk.exp() * chunk).sum(-1) for chunk in chunks])


def gated_mlp(m):
    x = m.hidden()

    def adapted(wide):
        return m.down(wide) + 2 * m.adapter(wide)

    return x + adapted(F.silu(m.gate(x)) * m.head(x))


def halved_mlp(m):
    gate, up = m.head(m.hidden())[..., 1:].chunk(2, -1)
    return F.linear(F.gelu(gate) * up, m.down.weight[:, :500])


def attention(m, p=0.0):
    x = m.hidden().repeat(3, 1, 1).view(-1, TOKENS, 2, WIDTH // 2).transpose(1, 2)
    scores = x @ x.cos().transpose(-2, -1) * 0.3 + m.bias
    future = torch.ones(TOKENS, TOKENS, dtype=torch.bool, device=x.device).triu(1)
    return F.dropout(scores.masked_fill(future, -torch.inf).softmax(-1), p) @ x.sin()


def graph_convolution(m):
    x = m.nodes()
    messages = m.edge_weights * x.index_select(0, m.edges[0])
    return messages.new_zeros(NODES, 32).scatter_add_(0, m.edges[1, :, None].expand_as(messages), messages)


def edge_network(m):
    x = m.nodes()
    messages = torch.cat([x[m.edges[0]], x[m.edges[1]] - x[m.edges[0]]], -1).tanh()
    return messages.new_zeros(NODES, 64).index_add(0, m.edges[1], messages, alpha=0.1)


def distances(m):
    x = m.hidden()[0]
    return (x[:, None] - x.roll(1, 1)[None]).square().sum(-1)


PROGRAMS = {
    "cross_entropy": lambda m: m.loss(m.logits()),
    "sum_over_items": lambda m: m.loss(m.logits(), reduction="sum") / 777,
    "each_row": lambda m: m.loss(m.logits(), reduction="none"),
    "smoothed_and_weighted": lambda m: m.loss(m.logits(), label_smoothing=0.1, weight=m.weights),
    "classes_in_the_middle": lambda m: F.cross_entropy(m.logits().transpose(1, 2), m.labels),
    "soft_targets": lambda m: F.cross_entropy(m.logits().flatten(0, 1), m.gate(m.hidden()).flatten(0, 1).softmax(-1)),
    "negative_log_likelihood": lambda m: F.nll_loss(m.logits().log_softmax(-1).flatten(0, 1), m.labels.view(-1)),
    "soft_capped": lambda m: m.loss(torch.tanh(m.logits() / 3) * 3),
    "tied": lambda m: m.loss(at_least_float(F.linear(m.hidden(), m.embed.weight))),
    "indexed_pairs": lambda m: m.logits().log_softmax(-1).flatten(0, 1)[torch.arange(BATCH * TOKENS), m.ids.view(-1)],
    "squared_error": lambda m: F.mse_loss(m.logits(), m.gate(m.hidden())),
    "top_k": lambda m: m.logits().topk(3).values,
    "mlp": lambda m: m.down(m.logits().relu_()),
    "mlp_with_dropout": lambda m: m.down(F.dropout(F.gelu(m.logits()), 0.25)),
    "attention_with_dropout": lambda m: attention(m, 0.25),
    **{
        program.__name__: program
        for program in (
            *(shifted, scaled_in_place, log_probs, log_probs_as_trl, distilled, entropy, gated_mlp, halved_mlp),
            *(attention, graph_convolution, edge_network, distances),
        )
    },
}


def results_of(model, program, scope=None, autocast=False):
    """The program's result and the gradients, with a weight on each element of the result."""
    model.zero_grad()
    torch.manual_seed(1)
    device = model.bias.device.type
    with scope or contextlib.nullcontext(), torch.autocast(device, torch.bfloat16, enabled=autocast):
        result = model(program)
        weights = torch.arange(1, result.numel() + 1).remainder(7).add(1).view(result.shape).to(result)
        loss = (result * weights).sum()
    loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return {"result": result.detach(), **gradients}


def assert_as_precise_as_plain(tiled, plain, precise):
    """The error against float64 is at most twice plain's, or than one rounding where plain was lucky."""
    assert tiled.keys() == plain.keys()
    for name, truth in precise.items():
        assert (tiled[name].dtype, tiled[name].shape) == (plain[name].dtype, plain[name].shape), name
        ours, plains = ((each[name].cpu().double() - truth).norm() for each in (tiled, plain))
        assert ours <= max(2 * plains, torch.finfo(plain[name].dtype).eps * truth.norm()), name


def check_program(program, dtype=torch.float32, device="cpu", autocast=False, budget=BUDGET, model=None):
    """Returns the statistics of the tiled step."""
    model = (model or Layers()).to(dtype)
    precise = results_of(copy.deepcopy(model).double(), program)
    plain = results_of(model.to(device), program, autocast=autocast)
    random_state = torch.get_rng_state()
    scope = slimgrad.Scope(budget, exact=False, on_overflow="warn")
    tiled = results_of(model, program, scope, autocast)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert_as_precise_as_plain(tiled, plain, precise)
    return scope.stats()
