"""Random programs over a few square matrices, and a way to shrink one that fails.

A program is a list of (instruction, a, b), where a and b pick among whatever tensors exist by then. So any part of a
program is a program too.
"""

import contextlib
import random

import numpy as np
import torch
import torch.nn.functional as F
from exactness import differences, never_replayed, outcome, scope_for
from support import memory_of
from torch.utils.checkpoint import checkpoint

import slimgrad

SIDE = 40


class Machine:
    def __init__(self):
        self.weights = [torch.randn(SIDE, SIDE).div(4).requires_grad_(index < 2) for index in range(3)]
        self.kernels = [torch.randn(4, 4, 3, 3).div(4).requires_grad_(index == 0) for index in range(2)]
        self.array = np.ones(SIDE, np.float32)
        self.bias = torch.from_numpy(self.array)  # writes to the array show nowhere
        self.running = torch.zeros(SIDE), torch.ones(SIDE)
        self.generator = torch.Generator().manual_seed(1)
        self.tensors = [self.weights[0] * 1]
        self.losses = []
        self.results = []

    def pick(self, index):
        return self.tensors[-1 - index % len(self.tensors)]


def image(x):
    return x.reshape(1, 4, SIDE // 2, SIDE // 2)


def in_bfloat16(m, a, b):
    with torch.autocast("cpu", torch.bfloat16):
        return (m.pick(a) @ m.weights[b % 3]).tanh().float()


class ByPointer(torch.autograd.Function):
    """Its forward writes by pointer, so only a second run of it can recompute its result."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        result = x.new_empty(x.shape)
        if not x.is_cpu:  # NumPy can't reach it, but a scope must take any pointer for a write
            result.data_ptr()
            return result.copy_(x.sin())
        result.numpy()[...] = x.sin().numpy()
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class Counting(ByPointer):
    """The same with a side effect, so it must never run twice."""

    @staticmethod
    def forward(ctx, x, results):
        results.append(torch.tensor(len(results)))
        return ByPointer.forward(ctx, x)

    @staticmethod
    def backward(ctx, grad):
        return ByPointer.backward(ctx, grad), None


@torch.library.custom_op("random_programs::noisy", mutates_args=())
def noisy(x: torch.Tensor) -> torch.Tensor:
    return x + torch.rand(x.shape)


noisy.register_autograd(lambda ctx, grad: grad)


def in_pieces(m, a, b):
    out = torch.empty(SIDE, SIDE, device=m.pick(a).device)
    out[:, : b + 1], out[:, b + 1 :] = m.pick(a)[:, : b + 1], m.pick(b)[:, b + 1 :]
    return out


def without_grad(m, a, b):
    with torch.no_grad():
        scale = m.pick(b).cos()
    return m.pick(a) * scale


def drop(m, a, b):
    if len(m.tensors) > 1:
        del m.tensors[a % len(m.tensors)]


def backward(m, a, b):
    m.pick(a).sin().sum().backward(retain_graph=True)


def penalty(m, a, b):
    return torch.autograd.grad(m.pick(a).sin().sum(), m.weights[0], create_graph=True)[0]


def scale_array(m, a, b):
    m.array *= 1.5


def through_numpy(m, a, b):
    m.pick(a).detach().numpy()[b % SIDE] += 1


MAKERS = {
    "sin": lambda m, a, b: m.pick(a).sin(),
    "tanh": lambda m, a, b: m.pick(a).tanh(),
    "relu": lambda m, a, b: m.pick(a).relu(),
    "scale": lambda m, a, b: m.pick(a) * 0.75,
    "add": lambda m, a, b: m.pick(a) + m.pick(b),
    "mul": lambda m, a, b: m.pick(a) * m.pick(b),
    "add_bias": lambda m, a, b: m.pick(a) + m.bias,
    "add_weight": lambda m, a, b: m.pick(a) + m.weights[b % 3],
    "product": lambda m, a, b: m.pick(a) @ m.weights[b % 3],
    "autocast": in_bfloat16,
    "softmax": lambda m, a, b: m.pick(a).softmax(b % 2),
    "batch_norm": lambda m, a, b: F.batch_norm(m.pick(a), *m.running, training=b % 2 == 0),
    "convolve": lambda m, a, b: F.conv2d(image(m.pick(a)), m.kernels[b % 2], padding=1).reshape(SIDE, SIDE),
    "pool": lambda m, a, b: F.max_pool2d(image(m.pick(a)), 3, 1, 1).reshape(SIDE, SIDE),
    "sort": lambda m, a, b: m.pick(a).sort().values,
    "dropout": lambda m, a, b: F.dropout(m.pick(a), 0.3),
    "noise": lambda m, a, b: m.pick(a) * torch.empty(SIDE, SIDE).normal_(generator=m.generator),
    "transpose": lambda m, a, b: m.pick(a).t(),
    "expand": lambda m, a, b: m.pick(a)[b % SIDE].expand(SIDE, SIDE) * 1,
    "detach": lambda m, a, b: m.pick(a).detach() + m.weights[1],
    "penalty": penalty,
    "scan": lambda m, a, b: m.pick(a).cumsum(b % 2) / 8,
    "fft": lambda m, a, b: torch.fft.irfft(torch.fft.rfft(m.pick(a)).conj()),
    "index_add": lambda m, a, b: m.pick(a).index_add(0, torch.arange(SIDE) // (b + 1), m.pick(b)),
    "racing": lambda m, a, b: never_replayed(m.pick(a)),
    "randn_like": lambda m, a, b: m.pick(a) + torch.randn_like(m.pick(a)),
    "in_pieces": in_pieces,
    "no_grad": without_grad,
    "by_pointer": lambda m, a, b: ByPointer.apply(m.pick(a)),
    "counting": lambda m, a, b: Counting.apply(m.pick(a), m.results),
    "extension": lambda m, a, b: noisy(m.pick(a)),
    "checkpoint": lambda m, a, b: checkpoint(lambda x: F.dropout(x.sin()).tanh(), m.pick(a), use_reentrant=False),
}
WRITERS = {
    "add_": lambda m, a, b: m.pick(a).add_(m.pick(b) * 0.5),
    "relu_": lambda m, a, b: m.pick(a).relu_(),
    "silu_": lambda m, a, b: F.silu(m.pick(a), inplace=True),
    "write_rows": lambda m, a, b: m.pick(a)[b % SIDE :: 3].mul_(2),
}
# These also run between forward and backward.
MEDDLERS = {
    "write_data": lambda m, a, b: m.pick(a).data.mul_(1.5),
    "write_numpy": through_numpy,
    "write_weight": lambda m, a, b: m.weights[a % 3].data.add_(0.01),
    "write_array": scale_array,
    "write_seen": lambda m, a, b: m.pick(a).detach().add_(1),
}
OTHERS = {"drop": drop, "backward": backward, "loss": lambda m, a, b: m.losses.append(m.pick(a).sin().sum())}
INSTRUCTIONS = MAKERS | WRITERS | MEDDLERS | OTHERS


def generate(seed):
    """A forward, what happens before backward, and a budget."""
    rng = random.Random(seed)

    def draw(names, count):
        return [(rng.choice(names), int(rng.expovariate(0.9)), rng.randrange(6)) for _ in range(count)]

    names = [*MAKERS] * 2 + [*WRITERS, *MEDDLERS] + ["drop", "loss"] * 5 + ["backward"]
    mode = rng.choice(["free", "min", "everything", "everything", rng.randrange(5, 30) * 4 * SIDE * SIDE])
    return draw(names, rng.randrange(5, 40)), draw([*MEDDLERS], rng.randrange(3)), mode


def execute(forward, meddling, scope, stops_before_backward=False):
    """What the program computes. An instruction that PyTorch refuses is skipped; its error is part of the result."""
    m = Machine()

    def attempt(action, *arguments):
        try:
            return action(*arguments)
        except RuntimeError as error:
            assert "slimgrad" not in str(error), error
            m.results.append(torch.tensor(hash(str(error)[:40])))
            return None

    with scope:
        for name, a, b in forward:
            made = attempt(INSTRUCTIONS[name], m, a, b)
            if name in MAKERS and made is not None:
                m.tensors.append(made)
            del made
        m.losses.append(m.pick(0).sin().sum())
        m.tensors = m.tensors[-1 :: -max(len(m.tensors) // 2, 1)]
    if stops_before_backward:
        return m
    for name, a, b in meddling:
        attempt(INSTRUCTIONS[name], m, a, b)
    for loss in m.losses:
        attempt(lambda loss=loss: loss.backward(retain_graph=loss is not m.losses[-1]))
    gradients = [weight.grad for weight in m.weights + m.kernels]
    return [*m.results, *m.losses, *m.tensors, *gradients, *m.running, m.generator.get_state()]


def fails(forward, meddling, mode, **options):
    def program(scope):
        return execute(forward, meddling, scope)

    expected = outcome(program, contextlib.nullcontext())
    scope = scope_for(mode, **options)
    try:
        return any(differences(expected, outcome(program, scope)) for _ in range(2))
    except slimgrad.BudgetError as error:
        return fails(forward, meddling, error.needed_bytes, **options)
    except AssertionError:
        return True


def share_held_for_backward(seeds, mode):
    """What the programs hold between forward and backward in a scope, as a share of what they hold without one."""

    def held_bytes(make_scope):
        machines = []
        programs = [generate(seed)[0] for seed in seeds]
        return memory_of(lambda: machines.extend(execute(p, [], make_scope(), True) for p in programs))[1]

    return held_bytes(lambda: scope_for(mode)) / held_bytes(contextlib.nullcontext)


def shrink(forward, meddling, mode, **options):
    """Takes out stretches of instructions, and makes them pick later tensors, while the program still fails."""
    while True:
        smaller = [
            ([*forward[:i], (name, a - 1, b), *forward[i + 1 :]], meddling)
            for i, (name, a, b) in enumerate(forward)
            if a > 0
        ]
        smaller += [(forward[:i] + forward[i + n :], meddling) for n in (1, 2, 3, 8) for i in range(len(forward))]
        smaller += [(forward, meddling[:i] + meddling[i + 1 :]) for i in range(len(meddling))]
        found = next((candidate for candidate in reversed(smaller) if fails(*candidate, mode, **options)), None)
        if found is None:
            return forward, meddling, mode
        forward, meddling = found


def first_failure(seeds, **options):
    """The first program that fails, shrunk, or None."""
    return next((shrink(*each, **options) for each in map(generate, seeds) if fails(*each, **options)), None)
