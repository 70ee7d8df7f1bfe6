"""What a program can do to a storage while it is watched for writes. Before PyTorch 2.13 the watch takes its memory."""

import io

import pytest
import torch
from exactness import MODES, assert_exact, scope_for
from support import memory_of, peak_of

N = 160


def same_size(storage):
    storage.resize_(storage.nbytes())


def grow(storage):
    storage.resize_(2 * storage.nbytes())


def make_a_sibling(storage):
    sibling = storage.new().resize_(storage.nbytes()).fill_(1)
    assert sibling.data_ptr() != storage.data_ptr()


def save(storage):
    torch.save(storage, io.BytesIO())


ACTIONS = [same_size, grow, make_a_sibling, save, torch.UntypedStorage.share_memory_, torch.UntypedStorage.clone]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("action", ACTIONS, ids=lambda action: action.__name__)
def test_a_write_afterwards_is_still_noticed(action, mode):
    def program(scope):
        x = torch.randn(N, N, requires_grad=True)
        with scope:
            h = x * 2
            loss = (h + 1).sin().sum()
            action(h.untyped_storage())
            h.detach().numpy()[:] += 1
            loss = loss + h.cos().sum()
            del h
        return torch.autograd.grad(loss, x)

    assert_exact(program, mode)


@pytest.mark.parametrize("owner", ["torch", "numpy", "shared memory"])
def test_a_weight_stays_where_it_is(owner):
    weight = torch.randn(N, N)
    if owner == "numpy":
        weight = torch.from_numpy(weight.numpy().copy())
    elif owner == "shared memory":
        weight.share_memory_()
    address = weight.data_ptr()
    with scope_for("everything"):
        loss = (torch.randn(N, N, requires_grad=True).exp() @ weight).sin().sum()
    assert weight.is_shared() == (owner == "shared memory")
    assert weight.data_ptr() == address
    loss.backward()
    assert weight.data_ptr() == address


def test_freed_weights_give_their_memory_back_during_forward():
    x = torch.randn(4, 512, requires_grad=True)
    weight_bytes = 512 * 512 * 4

    def forward():
        with scope_for("everything"):
            h = x.exp()
            for _ in range(8):
                block = [torch.full((512, 512), 1e-3) for _ in range(20)]
                for weight in block:
                    h = (h @ weight).sin()
                for weight in block:
                    weight.untyped_storage().resize_(0)
                h = h.cos()

    assert memory_of(forward)[0] < 25 * weight_bytes


def test_tied_embedding_table_is_not_copied_when_the_output_layer_lets_go_of_it():
    table, tokens = torch.nn.Parameter(torch.randn(4096, 256), requires_grad=False), torch.arange(64)
    scale = torch.nn.Parameter(torch.ones(256))

    def step():
        with scope_for("everything"):
            h = (torch.nn.functional.embedding(tokens, table) * scale).sin().sin()
            loss = (h @ table.T).sum()
        loss.backward()

    assert peak_of(step) < table.nbytes // 2


@pytest.mark.filterwarnings("ignore:Warning only once")  # that a kernel is replaced
def test_a_tensor_that_is_sent_has_its_allocators_own_pointer():
    """NCCL calls the allocator's `recordStream` first, which ignores any other."""
    looks_shared = []

    def send(tensors, *_):
        looks_shared.append(torch._C._is_cow_tensor(tensors[0]))
        raise InterruptedError

    with scope_for("everything"):
        h = torch.randn(N, N, requires_grad=True).exp()
    group = torch.distributed.ProcessGroup(0, 1).boxed()
    with torch.library._scoped_library("c10d", "IMPL") as library, pytest.raises(InterruptedError):
        library.impl("send", send, "CPU")
        torch.ops.c10d.send([h.detach()], group, 0, 0)
    assert looks_shared == [False]
