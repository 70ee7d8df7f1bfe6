import copy
import itertools
import pickle

import pytest
import torch
from support import memory_of, same_bits
from torch import nn

import slimgrad

PADDINGS = [
    {"padding": p, "padding_mode": m} for p in (1, "same") for m in ("zeros", "reflect", "replicate", "circular")
]
NORMS = [{}, {"momentum": None}, {"momentum": 0.0, "eps": 0.1}, {"affine": False}, {"track_running_stats": False}]
TRANSPOSED = [{}, {"stride": 2, "padding": 1, "output_padding": 1}, {"groups": 2, "dilation": 2, "bias": False}]
POOLS = [{}, {"stride": 2, "padding": 1, "ceil_mode": True}, {"dilation": 2, "return_indices": True}]
FAMILIES = [
    ("Conv", (4, 6, 2), [*PADDINGS, {"padding": "valid", "stride": 2}, {"groups": 2, "dilation": 2, "bias": False}]),
    ("ConvTranspose", (4, 6, 3), TRANSPOSED),
    ("BatchNorm", (4,), NORMS),
    ("MaxPool", (3,), POOLS),
]
CASES = [
    *((f"{family}{n}d", args, options, n) for family, args, all_ in FAMILIES for options in all_ for n in (1, 2, 3)),
    *(("ReLU", (inplace,), {}, 2) for inplace in (False, True)),
    *(("Dropout", (p, inplace), {}, 2) for p in (0.0, 0.13, 1.0) for inplace in (False, True)),
]
EXAMPLES = {name: (args, n) for name, args, _, n in CASES}


def everything_after(layer, x, **keywords):
    """Two steps' results and gradients, then the layer's state and the generator's."""
    torch.manual_seed(1)
    seen = []
    for scale in (1, 2):
        result = layer(x * scale, **keywords)
        y, *indices = result if isinstance(result, tuple) else (result,)
        wanted = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]
        seen += [y, *indices, *(torch.autograd.grad(y, wanted, torch.randn_like(y)) if wanted else ())]
    return [*seen, *layer.state_dict().values(), torch.get_rng_state()]


def assert_same(ours, plain, x, **keywords):
    pairs = zip(everything_after(ours, x, **keywords), everything_after(plain, x, **keywords), strict=True)
    assert all(itertools.starmap(same_bits, pairs))


def network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout(0.13)),
        nn.ConvTranspose2d(8, 2, 2),
        nn.Flatten(),
    )


def ours_in(model):
    return [name for name, layer in model.named_modules() if type(layer).__module__.startswith("slimgrad")]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("name", "args", "options", "dimensions"), CASES, ids=str)
def test_a_layer_equals_torchs(name, args, options, dimensions):
    ours, plain = (getattr(package, name)(*args, **options) for package in (slimgrad.nn, nn))
    assert isinstance(ours, type(plain)) and repr(ours) == repr(plain)
    ours.load_state_dict(plain.state_dict())
    batches = [(2,)] if name.startswith("BatchNorm") else [(2,), ()]
    for training, input_grad, weight_grad, batch in itertools.product(*[(True, False)] * 3, batches):
        for layer in (ours, plain):
            layer.train(training).requires_grad_(weight_grad)
        assert_same(ours, plain, torch.randn(*batch, 4, *(7, 6, 5)[:dimensions], requires_grad=input_grad))


def test_a_transposed_convolution_takes_an_output_size():
    plain = nn.ConvTranspose2d(2, 2, 3, stride=2, dilation=2)
    ours = slimgrad.nn.MemSaveConvTranspose2d.from_nn_ConvTranspose2d(plain)
    assert_same(ours, plain, torch.randn(1, 2, 4, 4, requires_grad=True), output_size=[12, 11])


def test_a_batch_norm_that_stops_tracking_leaves_its_statistics():
    ours, plain = slimgrad.nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    ours.track_running_stats = plain.track_running_stats = False
    for training in (True, False):
        assert_same(ours.train(training), plain.train(training), torch.randn(3, 4))
    with pytest.raises(ValueError, match=r"BatchNorm1d: the input has the shape \(4,\)"):
        ours(torch.randn(4))


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_frozen_layer_keeps_next_to_nothing(name):
    args, dimensions = EXAMPLES[name]
    layer = getattr(slimgrad.nn, name)(*((0.5,) if name == "Dropout" else args)).requires_grad_(False)
    layer.train(name == "Dropout")
    x = torch.randn(8, 4, *[round(4096 ** (1 / dimensions))] * dimensions, requires_grad=True)
    held = []
    _, kept = memory_of(lambda: held.append(layer(x + 1).sum()))
    assert kept <= x.nbytes / 10


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_layer_has_its_other_name_and_a_stable_pickle(name):
    kind = getattr(slimgrad.nn, name)
    assert getattr(slimgrad.nn, f"MemSave{name}") is kind
    assert pickle.dumps(kind, protocol=0).startswith(f"cslimgrad.nn\n{name}\n".encode())
    layer = kind(*EXAMPLES[name][0])
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert type(twin) is kind and repr(twin) == repr(layer)


def test_from_nn_shares_tensors_and_nothing_else():
    plain = nn.BatchNorm2d(2).eval()
    ours = slimgrad.nn.MemSaveBatchNorm2d.from_nn_BatchNorm2d(plain)
    assert ours.weight is plain.weight and ours.running_var is plain.running_var and not ours.training
    ours.bias = None
    assert plain.bias is not None
    with pytest.raises(TypeError, match="Dropout: can't convert a BatchNorm2d"):
        slimgrad.nn.MemSaveDropout.from_nn_dropout(plain)


@pytest.mark.parametrize("clone_params", [False, True])
def test_conversion_gives_an_equal_copy(clone_params):
    model = network()
    model[0].requires_grad_(False)
    state = torch.get_rng_state()
    converted = slimgrad.convert_to_memory_saving(model, clone_params=clone_params)
    assert torch.equal(torch.get_rng_state(), state)
    assert (ours_in(converted), ours_in(model)) == (["0", "1", "2.0", "2.1", "2.2", "3"], [])
    for ours, plain in zip(converted.parameters(), model.parameters(), strict=True):
        assert (ours is plain) == (ours.data_ptr() == plain.data_ptr()) == (not clone_params)
    assert_same(converted, model, torch.randn(2, 3, 8, 8, requires_grad=True))
    assert converted[1].num_batches_tracked == 2


@pytest.mark.parametrize(
    ("flag", "left"),
    [("conv2d", {"0", "3"}), ("batchnorm2d", {"1"}), ("relu", {"2.0"}), ("maxpool2d", {"2.1"}), ("dropout", {"2.2"})],
)
def test_a_flag_leaves_its_layers_alone(flag, left, capsys):
    names = ours_in(slimgrad.nn.convert_to_memory_saving(network(), verbose=True, **{flag: False}))
    assert set(names) == {"0", "1", "2.0", "2.1", "2.2", "3"} - left
    assert capsys.readouterr().out.splitlines() == [f"replaced {name}" for name in names]


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_conversion_keeps_subclasses_ties_and_hooks():
    class Doubled(nn.ReLU):
        def forward(self, input):
            return 2 * super().forward(input)

    conv = nn.utils.weight_norm(nn.Conv1d(2, 2, 1))
    model = nn.Sequential(conv, Doubled(), conv)
    converted = slimgrad.convert_to_memory_saving(model)
    assert type(converted[0]) is slimgrad.nn.Conv1d and type(converted[1]) is Doubled and converted[2] is converted[0]
    assert_same(converted, model, torch.randn(1, 2, 5))
    assert type(slimgrad.convert_to_memory_saving(nn.Conv3d(1, 1, 1))) is slimgrad.nn.Conv3d
    assert type(slimgrad.convert_to_memory_saving(nn.Conv3d(1, 1, 1), conv3d=False)) is nn.Conv3d


def test_lazy_layers_are_converted_by_their_first_forward():
    def build():
        return nn.Sequential(nn.LazyConv2d(3, 3), nn.LazyBatchNorm2d(), nn.ReLU(), nn.Flatten(), nn.LazyLinear(2))

    def first_step(model):
        torch.manual_seed(0)
        model(torch.randn(2, 2, 5, 5)).square().sum().backward()
        return [*model.buffers(), *(parameter.grad for parameter in model.parameters())]

    original = build()
    converted = slimgrad.convert_to_memory_saving(original)
    assert all(map(same_bits, first_step(converted), first_step(build())))
    assert [type(layer) for layer in converted[:2]] == [slimgrad.nn.Conv2d, slimgrad.nn.BatchNorm2d]
    assert converted[0].weight is original[0].weight
    first_step(original)


def test_fx_keeps_converted_layers_whole():
    layers = nn.Conv2d(2, 2, 1), nn.ConvTranspose2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2)
    plain, x = nn.Sequential(*layers, nn.Dropout()), torch.randn(2, 2, 4, 4)
    traced = torch.fx.symbolic_trace(slimgrad.convert_to_memory_saving(plain))
    assert [node.op for node in traced.graph.nodes] == ["placeholder", *["call_module"] * 6, "output"]
    for training in (True, False):
        results = [(torch.manual_seed(0), model.train(training)(x))[1] for model in (plain, traced)]
        assert same_bits(*results)


def test_layer_made_from_a_slimmed_one_runs_as_itself():
    plain = slimgrad.slim(nn.Dropout())
    assert slimgrad.nn.Dropout.from_nn_dropout(plain).eval().forward(torch.ones(64)).tolist() == [1] * 64
