import copy
import dataclasses
import io
import pickle
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from support import same_bits
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import slimgrad

CPU, META = torch.device("cpu"), torch.device("meta")
Pair = namedtuple("Pair", "x label")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    label: str = "cat"


class Encoding(UserDict):
    def to(self, device):
        self.data = {key: value.to(device) for key, value in self.items()}
        return self


class Echo(nn.Module):
    def forward(self, *inputs, **keywords):
        return inputs, keywords


def holding(parameters=(), buffers=()):
    module = nn.Module()
    for index, tensor in enumerate(buffers):
        module.register_buffer(f"b{index}", tensor)
    module.child = nn.ParameterList(nn.Parameter(tensor, requires_grad=False) for tensor in parameters)
    return module


def zero(dtype=torch.float32, device="cpu"):
    return torch.zeros(1, dtype=dtype, device=device)


@pytest.mark.parametrize(
    ("module", "device", "dtype"),
    [
        (holding(), None, None),
        (holding(buffers=[zero(torch.half, "meta")]), META, torch.half),
        (holding([zero(torch.double)], [zero(torch.half, "meta")]), CPU, torch.double),
        (holding([zero(torch.int8), zero(torch.cfloat), zero(torch.half)]), CPU, torch.half),
        (holding([zero(torch.int8)], [zero(torch.bfloat16)]), CPU, torch.bfloat16),
        (holding([zero(torch.int8)]), CPU, None),
        (holding([zero(torch.float8_e4m3fn), zero()]), CPU, torch.float8_e4m3fn),
    ],
)
def test_a_modules_device_and_dtype(module, device, dtype):
    assert slimgrad.get_module_device(module) == device
    assert slimgrad.get_module_dtype(module) == dtype


@pytest.mark.parametrize(
    ("a", "b", "inside", "outside"),
    [
        (torch.half, torch.half, (torch.float, torch.float), torch.half),
        (torch.half, torch.bfloat16, (torch.float, torch.float), torch.float),
        (torch.double, torch.half, (torch.double, torch.float), torch.double),
        (torch.long, torch.bfloat16, (torch.long, torch.float), torch.bfloat16),
        (torch.long, torch.bool, (torch.long, torch.bool), torch.float),
        (torch.float8_e4m3fn, torch.half, (torch.float, torch.float), torch.half),
        (torch.float8_e4m3fn, torch.float8_e5m2, (torch.float, torch.float), torch.bfloat16),
    ],
)
def test_promote_dtype_raises_arguments_and_restores_results(a, b, inside, outside):
    @slimgrad.promote_dtype
    def f(x, name, *, nested):
        return {"seen": (x.dtype, nested[0].dtype), "pair": Pair(zero(), name), "count": zero(torch.long)}

    result = f(zero(a), "cat", nested=[zero(b)])
    assert result["seen"] == inside
    assert (result["pair"].x.dtype, result["pair"].label, result["count"].dtype) == (outside, "cat", torch.long)
    assert f.__name__ == "f"


def test_promote_dtype_is_differentiable():
    x = torch.randn(33, dtype=torch.bfloat16, requires_grad=True)
    ours = slimgrad.promote_dtype(torch.logsumexp, torch.double)(x, dim=0)
    plain = x.double().logsumexp(0).bfloat16()
    assert same_bits(ours, plain)
    assert same_bits(*(torch.autograd.grad(y, x)[0] for y in (ours, plain)))


def test_the_wrappers_compile_to_one_graph():
    f, x = slimgrad.promote_dtype(slimgrad.AutoDeviceModule(nn.Linear(2, 3), "cpu")), torch.randn(2).half()
    assert same_bits(torch.compile(f, backend="eager", fullgraph=True)(x), f(x))


def test_promote_dtype_refuses_an_integer_minimum():
    with pytest.raises(ValueError, match=r"promote_dtype.*torch\.int32"):
        slimgrad.promote_dtype(torch.sin, torch.int32)


CONTAINERS = {
    "named tuple": (lambda x: Pair(x, "cat"), lambda batch: batch.x),
    "frozen dataclass": (Frozen, lambda batch: batch.x),
    "nested": (lambda x: [("cat", {"x": x})], lambda batch: batch[0][1]["x"]),
    "ordered dict": (lambda x: OrderedDict(x=x), lambda batch: batch["x"]),
    "default dict": (lambda x: defaultdict(list, x=x), lambda batch: batch["x"]),
    "read-only mapping": (lambda x: MappingProxyType({"x": x}), lambda batch: batch["x"]),
    "dictionary with a to": (lambda x: Encoding(x=x), lambda batch: batch["x"]),
    "deque": (lambda x: deque([x], maxlen=3), lambda batch: batch[0]),
    "namespace": (lambda x: SimpleNamespace(x=x), lambda batch: batch.x),
    "structured result": (lambda x: x.max(0), lambda batch: batch.indices),
    "packed sequence": (lambda x: pack_sequence([x[:1], x], enforce_sorted=False), lambda batch: batch.sorted_indices),
}
MOVES = {
    "positional": lambda batch: slimgrad.AutoDeviceModule(Echo(), META)(batch)[0][0],
    "keyword": lambda batch: slimgrad.AutoDeviceModule(Echo(), META)(batch=batch)[1]["batch"],
    "pipe": slimgrad.device.Device(META),
}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("container", CONTAINERS)
def test_a_moved_batch_keeps_its_type_and_the_original_is_untouched(container, move):
    wrap, unwrap = CONTAINERS[container]
    batch = wrap(torch.ones(2, 3))
    moved = MOVES[move](batch)
    assert type(moved) is type(batch)
    assert (unwrap(moved).device, unwrap(batch).device) == (META, CPU)


def test_auto_device_module_passes_the_rest_on():
    rest = ("text", None, 3, [], {"cache": [zero(device="meta")]}, nn.Linear(1, 1), Frozen)
    inputs, _ = slimgrad.AutoDeviceModule(Echo(), "meta")(*rest)
    assert all(a is b for a, b in zip(inputs, rest, strict=True))
    assert rest[5].weight.is_cpu


def test_auto_device_module_follows_every_move():
    linear = nn.Linear(2, 3)
    wrapper = slimgrad.AutoDeviceModule(linear, "cpu")
    assert (wrapper.module, wrapper.device) == (linear, CPU)
    assert list(wrapper.state_dict()) == ["module.weight", "module.bias"]
    assert not list(wrapper.buffers())
    wrapper.set_device("meta")
    assert wrapper.double().device == linear.weight.device == wrapper(torch.ones(2).double()).device == META
    assert wrapper.to_empty(device="cpu").device == CPU
    nn.Sequential(wrapper).to("meta")
    assert wrapper.device == META
    assert slimgrad.AutoDeviceModule(Echo(), "meta").cpu().device == CPU


def test_auto_device_module_pickles_and_copies():
    wrapper, x = slimgrad.AutoDeviceModule(nn.Linear(2, 3), "cpu"), torch.randn(2)
    for twin in (copy.deepcopy(wrapper), pickle.loads(pickle.dumps(wrapper))):
        assert torch.equal(twin(x), wrapper(x))
        assert (twin.to("meta").device, wrapper.device) == (META, CPU)
    file = io.BytesIO()
    torch.save(wrapper, file)
    assert torch.load(io.BytesIO(file.getvalue()), map_location="meta", weights_only=False).device == META


@pytest.mark.parametrize("device", ["cuda:99", "cuda:256", "gpu", "xla"])
def test_a_device_that_does_not_exist_is_named(device):
    wrapper = slimgrad.AutoDeviceModule(nn.Linear(2, 3), "cpu")
    with pytest.raises(RuntimeError, match=f"AutoDeviceModule: the device '{device}' doesn't exist"):
        wrapper.set_device(device)
    assert wrapper.device == CPU


class Promoting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 1, bias=False)
        inner = self.layer, self.layer.forward, slimgrad.checkpoint(self.layer), slimgrad.promote_dtype(self.layer)
        self.promoted = [slimgrad.promote_dtype(each) for each in inner]

    @slimgrad.promote_dtype
    @slimgrad.checkpoint
    def forward(self, x):
        return self.layer(x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_of_a_promoted_layer_runs_its_own_weights(duplicate):
    clone = duplicate(Promoting())
    nn.init.ones_(clone.layer.weight)
    assert [f(torch.ones(4).half()).item() for f in (clone, *clone.promoted)] == [4] * 5
