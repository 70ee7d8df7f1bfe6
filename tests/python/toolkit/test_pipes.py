import copy
import logging
import math
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import slimgrad
from slimgrad import Select, accumulators, callbacks, device, iterations, steps


class Append(slimgrad.Operation):
    def __init__(self, letter):
        self.letter = letter

    def forward(self, data):
        return data + self.letter


class Record(slimgrad.Operation):
    def __init__(self):
        self.seen = []

    def forward(self, data):
        self.seen.append(data)
        return data


class Forward:
    def forward(self, module, sample):
        return self.criterion(module(sample)), sample.sum()


class TrainStep(Forward, steps.Train):
    pass


class EvalStep(Forward, steps.Eval):
    pass


class Echo(steps.Train):
    def forward(self, module, sample):
        return sample


def echoing(data):
    return iterations.Train(Echo(None), nn.Identity(), data)


def test_chains_run_left_to_right_however_they_group_and_change_neither_side():
    a, b, c = map(Append, "abc")
    assert (a**b**c)("") == ((a**b) ** c)("") == "abc"
    assert (a**str.upper**a)("x") == "XAa"
    assert a("") == "a"


def test_each_statement_adds_one_branch():
    step, first, second, third = Echo(None), Record(), Record(), Record()
    step ** Append("a") ** first
    (step ** Append("b")) ** second
    step **= third
    assert step(None, "x") == "x"
    assert (first.seen, second.seen, third.seen) == (["xa"], ["xb"], ["x"])
    assert not Echo(None).branches


@pytest.mark.parametrize("other", [3, device.CPU, Echo(None)])
def test_only_operations_can_be_chained(other):
    with pytest.raises(TypeError, match="can't chain"):
        device.CPU() ** other


def test_select():
    assert Select(last=-1)((1, 2, 3)) == 3
    assert Select(b=1, a=0)((1, 2, 3)) == [2, 1]
    assert Select(loss="loss")({"loss": 4}) == 4
    with pytest.raises(IndexError, match=r"Select.*accuracy=2"):
        Select(accuracy=2)((1, 2))
    with pytest.raises(ValueError, match="Select: nothing"):
        Select()


def test_an_iteration_yields_results_and_logs_once_a_pass(caplog):
    model, data = nn.Linear(2, 1).eval(), [torch.ones(2), torch.zeros(2)]
    epoch = iterations.Train(TrainStep(torch.sum, "cpu"), model, data)
    epoch ** Select(accuracy=1) ** device.CPU() ** accumulators.List() ** callbacks.Logger("Accuracy")
    with caplog.at_level(logging.INFO):
        for passes in range(2):
            for (loss, _), sample in zip(epoch(), data, strict=True):
                assert loss.requires_grad and torch.equal(loss, model(sample).sum())
                assert len(caplog.records) == passes
    assert caplog.record_tuples == [("slimgrad.callbacks", logging.INFO, "Accuracy: [tensor(2.), tensor(0.)]")] * 2
    assert model.training and model.weight.grad is None


def test_evaluation_turns_gradients_off_only_inside_the_step():
    model = nn.Linear(2, 1)
    results = [(loss, torch.is_grad_enabled()) for loss, _ in iterations.Eval(EvalStep(sum), model, [torch.ones(2)])()]
    assert [(loss.requires_grad, enabled) for loss, enabled in results] == [(False, True)]
    assert not model.training
    with torch.no_grad():
        assert TrainStep(sum)(model, torch.ones(2))[0].requires_grad


def test_a_pass_that_is_cut_short_leaves_nothing_behind():
    epoch, record, total = echoing([1, 2, 3]), Record(), accumulators.Sum()
    epoch.step ** accumulators.Mean() ** record
    epoch**total
    next(epoch())
    assert list(epoch()) == [1, 2, 3]
    assert (record.seen, total.calculate()) == ([2], 6)


def test_accumulators_of_nothing():
    epoch, record = echoing([]), Record()
    for accumulator in (accumulators.List, accumulators.Sum, accumulators.Mean):
        epoch ** accumulator() ** record
    assert not list(epoch())
    assert record.seen[:2] == [[], 0] and math.isnan(record.seen[2])


@pytest.mark.parametrize("accumulator", [accumulators.List, accumulators.Sum, accumulators.Mean])
def test_neither_an_accumulator_nor_its_iteration_keeps_a_graph(accumulator):
    weight, saved = torch.ones(3, requires_grad=True), []

    def step(module, sample):
        factor = torch.full((3,), sample)
        saved.append(weakref.ref(factor.untyped_storage()))
        return (weight * factor).sum()

    epoch = iterations.Train(step, nn.Identity(), [1.0, 2.0])
    epoch ** accumulator()
    results = epoch()
    loss = next(results)
    assert saved[0]() is not None
    del loss
    assert saved[0]() is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint8, torch.bool, torch.float32])
def test_sums_neither_stall_nor_wrap_nor_change_their_input(dtype):
    total, mean, one = accumulators.Sum(), accumulators.Mean(), torch.ones((), dtype=dtype)
    for _ in range(300):
        total(one)
        mean(one)
    assert (total.calculate().item(), mean.calculate().item(), one.item()) == (300, 1, 1)
    with pytest.raises(TypeError, match=r"Sum.*tuple.*Select"):
        total((one, one))


def test_cpu_applies_a_memory_format_where_it_fits():
    images, labels = torch.randn(2, 3, 4, 5), torch.arange(2)
    assert device.CPU()(images) is images
    cast = device.CPU(torch.channels_last)((images, labels, "name"))
    assert cast[0].is_contiguous(memory_format=torch.channels_last) and torch.equal(cast[0], images)
    assert cast[1] is labels and cast[2] == "name"
    assert device.CPU(torch.contiguous_format)(torch.ones(2, 3).t()).is_contiguous()


def test_device_takes_what_to_takes_and_any_object_with_a_to():
    class Box:
        def to(self, target):
            return f"on {target}"

    assert device.Device(torch.half)(torch.ones(1)).dtype == torch.half
    assert device.Device(torch.ones(1, device="meta"))(torch.ones(1)).is_meta
    assert device.Device("meta")(nn.Linear(1, 1)).weight.is_meta
    assert device.CPU()([Box()]) == ["on cpu"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
@pytest.mark.parametrize(("index", "name"), [(None, "cuda"), (-1, "cuda"), (1, "cuda:1"), ("cuda:0", "cuda:0")])
def test_cuda_without_cuda_is_a_clear_error(index, name):
    torch.compile(torch.sin, backend="eager")(torch.ones(1))  # which leaves a pretend GPU behind
    cast = device.CUDA(index)
    with pytest.raises(RuntimeError, match=f"device.CUDA: the device '{name}' doesn't exist: CUDA is not available"):
        cast(torch.ones(1))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_round_trip_through_cuda():
    x = torch.randn(1 << 20)
    there = device.CUDA(-1, non_blocking=True)(x)
    assert there.device == torch.device("cuda", torch.cuda.current_device())
    assert torch.equal(device.CPU()(there), x)


def test_wrong_devices_are_named():
    with pytest.raises(RuntimeError, match=r"device\.Device: the device 'gpu'"):
        device.Device("gpu")
    with pytest.raises(RuntimeError, match=r"device\.Device: the device 'cuda:99'"):
        device.Device("cuda:99")(torch.ones(1))
    with pytest.raises(ValueError, match=r"device\.CUDA: 'cpu'"):
        device.CUDA("cpu")


@pytest.mark.parametrize("cast", [device.CPU, device.CUDA])
def test_a_cast_keeps_its_memory_format_under_the_protocol_of_torch_save(cast):
    pickled = pickle.dumps(cast(memory_format=torch.channels_last), torch.serialization.DEFAULT_PROTOCOL)
    assert vars(pickle.loads(pickled)) == vars(cast(memory_format=torch.channels_last))


def test_chains_pickle_and_copy():
    chain = Select(x=0) ** device.CPU(torch.channels_last) ** device.Device("meta") ** callbacks.Logger("x")
    for twin in (copy.deepcopy(chain), pickle.loads(pickle.dumps(chain))):
        assert repr(twin) == repr(chain)
        assert twin([torch.ones(1)]).is_meta


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("device", ["CPU", "CUDA", "Device"]),
        ("accumulators", ["List", "Sum", "Mean"]),
        ("callbacks", ["Logger"]),
        ("steps", ["Train", "Eval"]),
        ("iterations", ["Train", "Eval"]),
    ],
)
def test_the_paths_in_pickles_stay_valid(module, names):
    for name in names:
        pickled = f"cslimgrad.{module}\n{name}\np0\n.".encode()
        assert pickle.dumps(pickle.loads(pickled), protocol=0) == pickled


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int8, np.float16])
@pytest.mark.parametrize("shape", [None, (2,)])
def test_numpy_numbers_are_summed_in_a_wide_type(dtype, shape):
    total, mean = accumulators.Sum(), accumulators.Mean()
    one = dtype(1) if shape is None else np.ones(shape, dtype)
    for _ in range(4096):
        total(one), mean(one)
    assert np.all(total.calculate() == 4096)
    assert np.all(mean.calculate() == 1)


@pytest.mark.parametrize("validated", ["whole", "part"])
def test_training_resumes_in_training_mode_after_a_validation(validated):
    model = nn.Sequential(nn.Dropout())
    validation = iterations.Eval(lambda module, _: module.training, model if validated == "whole" else model[0], [0])
    for is_training in iterations.Train(lambda module, _: module[0].training, model, range(3))():
        assert is_training
        assert list(validation()) == [False]


def test_layer_that_the_program_freezes_stays_frozen():
    model, modes = nn.Sequential(nn.BatchNorm1d(2)), []
    for is_training in iterations.Train(lambda module, _: module[0].training, model, range(3))():
        modes.append(is_training)
        model[0].eval()
    assert modes == [True, False, False]
