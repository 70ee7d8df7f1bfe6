import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn.init import orthogonal_, trunc_normal_

import slimgrad

LAYERS = {
    "Linear": (3, 4),
    "Bilinear": (2, 3, 4),
    **{f"Conv{kind}{n}d": (2, 4, 3) for kind in ("", "Transpose") for n in (1, 2, 3)},
    **{f"{kind}Norm{n}d": (4, 1e-5, 0.1, True) for kind in ("Batch", "Instance") for n in (1, 2, 3)},
    **{f"{kind}{cell}": (3, 4) for kind in ("RNN", "GRU", "LSTM") for cell in ("", "Cell")},
    "Embedding": (5, 4, 0),
    "EmbeddingBag": (5, 4),
    "LayerNorm": (4,),
    "GroupNorm": (2, 4),
    "RMSNorm": (4,),
    "PReLU": (),
    "MultiheadAttention": (8, 2, 0.0, True, True, False, 4, 6),
    "Transformer": (8, 2, 2, 2, 16),
    "AdaptiveLogSoftmaxWithLoss": (16, 10, [3, 6]),
}
INIT_ARGUMENTS = {"constant": (3.0,), "sparse": (0.5,)}
INITS = [name for name in nn.init.__all__ if name != "calculate_gain"]


def marked(*shape, requires_grad=True):
    return nn.Parameter(torch.full(shape, 7.0), requires_grad)


def untouched(tensor):
    return bool((tensor == 7).all())


def skips_now():
    return untouched(nn.init.zeros_(marked(2)))


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", LAYERS)
def test_torchs_layers_draw_no_random_numbers(name):
    state = torch.get_rng_state()
    with slimgrad.skip_init():
        layer = getattr(nn, name)(*LAYERS[name])
    assert torch.equal(torch.get_rng_state(), state)
    layer.load_state_dict(getattr(nn, name)(*LAYERS[name]).state_dict())
    assert all(parameter.requires_grad and parameter.is_cpu for parameter in layer.parameters())


@pytest.mark.parametrize("requires_grad", [True, False])
@pytest.mark.parametrize("name", INITS)
def test_every_init_function_is_skipped_on_a_parameter_and_runs_on_a_buffer(name, requires_grad):
    shape = (4, 4, 3) if name.startswith("dirac") else (4, 4)
    function, arguments = getattr(nn.init, name), INIT_ARGUMENTS.get(name.rstrip("_"), ())
    weight, buffer, expected = marked(*shape, requires_grad=requires_grad), torch.empty(shape), torch.empty(shape)
    state = torch.get_rng_state()
    with warnings.catch_warnings(), slimgrad.skip_init():
        warnings.simplefilter("ignore", FutureWarning)
        assert function(weight, *arguments) is weight
        assert torch.equal(torch.get_rng_state(), state)
        function(buffer, *arguments)
    torch.set_rng_state(state)
    getattr(nn.init, name.rstrip("_") + "_")(expected, *arguments)
    assert untouched(weight)
    assert weight._version == 0
    assert torch.equal(buffer, expected)


def test_a_skipped_init_function_still_checks_its_arguments():
    with slimgrad.skip_init(), pytest.raises(ValueError, match="divisible by groups"):
        nn.init.dirac_(marked(5, 4, 3), 2)


def test_names_imported_earlier_keywords_and_slices_are_skipped_too():
    weight, state = marked(4, 4), torch.get_rng_state()
    with slimgrad.skip_init(), torch.device("cpu"):
        trunc_normal_(tensor=weight, a=1.0, b=1.1)
        orthogonal_(weight[:2])
        nn.init.uniform_(tensor=weight)
        assert not weight.is_meta
    assert untouched(weight)
    assert torch.equal(torch.get_rng_state(), state)


def test_fills_of_trainable_leaves_are_skipped_and_other_writes_are_not():
    leaf, product = torch.full((2, 2), 7.0, requires_grad=True), marked(2, 2)
    with slimgrad.skip_init(), torch.no_grad():
        assert leaf.normal_().uniform_().zero_().fill_(1).bernoulli_().exponential_() is leaf
        assert untouched(leaf)
        leaf.copy_(torch.ones(2, 2))
        torch.mm(torch.ones(2, 0), torch.ones(0, 2), out=product)  # a kernel that clears its output
    assert torch.equal(leaf, torch.ones(2, 2))
    assert torch.equal(product, torch.zeros(2, 2))


def test_factories_buffers_and_ties_come_out_as_usual():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head, self.norm = nn.Embedding(5, 4), nn.Linear(4, 5), nn.BatchNorm1d(4)
            self.head.weight = self.embedding.weight
            self.scale = nn.Parameter(torch.ones(4))
            self.register_buffer("frequencies", 1 / 100 ** (torch.arange(4) / 4), persistent=False)
            self.register_buffer("mask", torch.empty(3, 3).fill_(1).tril_())

    plain = Model()
    with slimgrad.skip_init():
        model = Model()
        assert torch.equal(model.scale, plain.scale)
        assert all(torch.equal(a, b) for a, b in zip(model.buffers(), plain.buffers(), strict=True))
        model.load_state_dict(plain.state_dict())
    assert model.head.weight is model.embedding.weight
    assert all(torch.equal(a, b) for a, b in zip(model.parameters(), plain.parameters(), strict=True))


def test_it_nests_is_reusable_and_ends_on_an_exception():
    context = slimgrad.skip_init()
    with context:
        with pytest.raises(KeyError), context:
            raise KeyError
        assert skips_now()
    assert not skips_now()
    with torch.no_grad():
        assert not untouched(marked(2).zero_())
    assert context(skips_now)()


def test_it_is_per_thread():
    seen = []
    with slimgrad.skip_init():
        thread = threading.Thread(target=lambda: seen.extend([skips_now(), slimgrad.skip_init()(skips_now)()]))
        thread.start()
        thread.join()
        assert skips_now()
    assert seen == [False, True]
