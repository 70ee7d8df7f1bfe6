"""The bytes that the operations keep, and their peaks."""

import pytest
import torch
from support import memory_of, peak_of, same_bits
from sweeps import DTYPES, LAYOUTS, PLAIN, SLIM, bytes_saved_by, laid_out, subsets, values


def held_by_graph(call):
    """The bytes that stay allocated for the graph of `call()`, once its result is gone."""
    nodes = []
    return memory_of(lambda: nodes.append(call().grad_fn))[1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_bits_and_positions(dtype, layout):
    x = laid_out(values(3, 5, 14, 14, dtype=dtype), layout).requires_grad_()
    bits = (x.numel() + 7) // 8
    for inplace in [False, True]:
        assert bytes_saved_by(lambda inplace=inplace: SLIM.relu(x.clone() if inplace else x, inplace)) == bits
        assert (
            bytes_saved_by(lambda inplace=inplace: SLIM.dropout(x.clone() if inplace else x, inplace=inplace)) == bits
        )
    for return_indices in [False, True]:
        assert bytes_saved_by(lambda r=return_indices: SLIM.max_pool2d(x, 2, return_indices=r)) == x.numel() // 4
        assert bytes_saved_by(lambda r=return_indices: SLIM.max_pool1d(x[0, 0], 2, return_indices=r)) == 14 * 7
        assert bytes_saved_by(lambda r=return_indices: SLIM.max_pool3d(x[None], 2, return_indices=r)) == 3 * 2 * 7 * 7


def test_nothing_is_held_behind_the_hooks_back():
    x, weight, stats = values(4, 8, 32, 32).requires_grad_(), values(8, 8, 3, 3), values(8).abs()
    assert held_by_graph(lambda: SLIM.relu(x + 1)) - held_by_graph(lambda: x + 1) == x.numel() // 8
    assert held_by_graph(lambda: SLIM.dropout(x.clone())) == x.numel() // 8
    assert held_by_graph(lambda: SLIM.max_pool2d(x.clone(), 16)) == x.numel() // 256
    assert held_by_graph(lambda: SLIM.max_pool2d(x.clone(), 32)) == 4 * x.numel() // 1024
    assert held_by_graph(lambda: SLIM.batch_norm(SLIM.conv2d(x.clone(), weight), stats, stats)) == 0


@pytest.mark.parametrize("trained", subsets(3))
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_convolution_keeps_each_factor_for_the_other(name, trained):
    tensors = values(2, 4, 9, 9), values(4, 4, 3, 3), values(4)
    x, weight, bias = (tensor.requires_grad_(flag) for tensor, flag in zip(tensors, trained, strict=True))
    expected = x.nbytes * weight.requires_grad + weight.nbytes * x.requires_grad
    assert bytes_saved_by(lambda: getattr(SLIM, name)(x, weight, bias)) == expected
    with torch.autocast("cpu", torch.bfloat16):
        assert bytes_saved_by(lambda: getattr(SLIM, name)(x, weight, bias)) == expected // 2


@pytest.mark.parametrize("trained", subsets(3)[1:])
def test_batch_norm_keeps_its_input_for_the_weight(trained):
    tensors = values(2, 4, 9, 9), values(4), values(4)
    x, weight, bias = (tensor.requires_grad_(flag) for tensor, flag in zip(tensors, trained, strict=True))
    saved = bytes_saved_by(lambda: SLIM.batch_norm(x, torch.zeros(4), torch.ones(4), weight, bias))
    assert saved == x.nbytes * weight.requires_grad + 3 * weight.nbytes


def test_dropout_needs_no_more_than_its_result_and_its_bits():
    x = values(1 << 18).requires_grad_()
    assert peak_of(lambda: SLIM.dropout(x)) <= x.nbytes + x.numel() // 8 + 64


class TestCrossEntropy:
    ROWS, CLASSES = 256, 8191
    BYTES = ROWS * CLASSES * 4

    @pytest.fixture(autouse=True)
    def problem(self):
        self.hidden, self.head = values(2, self.ROWS // 2, 4).requires_grad_(), values(4, self.CLASSES)
        self.target = torch.randint(self.CLASSES, (self.ROWS,))

    def logits(self):
        return (self.hidden @ self.head).view(-1, self.CLASSES)

    def plain_gradient(self):
        return torch.autograd.grad(PLAIN.cross_entropy(self.logits(), self.target), self.hidden)[0]

    @pytest.mark.parametrize(
        "options", [{}, {"label_smoothing": 0.1, "weight": torch.linspace(1, 2, CLASSES), "reduction": "sum"}]
    )
    def test_a_step_holds_one_tensor_of_the_logits_size(self, options):
        assert peak_of(lambda: PLAIN.cross_entropy(self.logits(), self.target, **options).backward()) >= 3 * self.BYTES
        expected, self.hidden.grad = self.hidden.grad, None
        assert peak_of(lambda: SLIM.cross_entropy(self.logits(), self.target, **options).backward()) < 1.3 * self.BYTES
        assert same_bits(self.hidden.grad, expected)

    def test_logits_from_a_hook_are_overwritten_too(self):
        def step():
            with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x):
                loss = SLIM.cross_entropy(self.logits(), self.target)
            loss.backward()

        assert peak_of(step) < 1.3 * self.BYTES
        assert same_bits(self.hidden.grad, self.plain_gradient())

    @pytest.mark.parametrize(
        "hold",
        [lambda x: x, lambda x: x.detach()[3:], lambda x: x.detach().numpy(), lambda x: x.untyped_storage()],
        ids=["tensor", "view", "numpy", "storage"],
    )
    def test_logits_that_someone_holds_are_left_alone(self, hold):
        def contents(held):
            return torch.empty(0).set_(held) if isinstance(held, torch.UntypedStorage) else torch.as_tensor(held)

        logits = self.logits()
        held = hold(logits)
        loss = SLIM.cross_entropy(logits, self.target)
        del logits
        assert self.BYTES <= peak_of(loss.backward) < 1.3 * self.BYTES
        assert same_bits(contents(held), contents(hold(self.logits())))
        assert same_bits(self.hidden.grad, self.plain_gradient())

    def test_borrowed_memory_is_left_alone(self):
        array = self.logits().detach().numpy()
        before = array.copy()

        class Borrow(torch.autograd.Function):
            forward = staticmethod(lambda context, hidden: torch.from_numpy(array))
            backward = staticmethod(lambda context, grad: None)

        SLIM.cross_entropy(Borrow.apply(self.hidden), self.target).backward()
        assert (array == before).all()

    def test_logits_that_an_earlier_operator_saved_are_left_alone(self):
        def gradient(F):
            return torch.autograd.grad(F.cross_entropy(self.logits().tanh(), self.target), self.hidden)[0]

        assert same_bits(gradient(SLIM), gradient(PLAIN))
