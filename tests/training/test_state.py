"""State that overlapping chunks would share is found, and makes them run one at a time."""

import copy
import dataclasses
import functools
import itertools
import threading
import time
import types
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.support import (
    WIDTH,
    assert_same_gradients,
    assert_trains_like_unsplit,
    pairs,
    squared_error,
)
from tests.training.stateful import assert_steps_like_a_loop, keeping, slow_layers, warns_once
from tests.training.tools import (
    Apply,
    Stack,
    assert_close,
    assert_trains_like_a_loop,
    chunks_of,
    layers_with,
    loop,
    pipeline,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("schedule", ["auto", "sequential", "gpipe", "zb-v"])
def test_shared_state_is_named_and_the_gradient_is_right(devices, schedule):
    model = keeping(lambda m, x: m.stack.append(x), lambda m: m.stack.pop())
    if schedule == "sequential":  # nothing overlaps, so there is nothing to say
        assert_trains_like_unsplit(model, devices[:2], pairs(), squared_error, schedule=schedule)
    else:
        with warns_once("changes stack during a call.*harmless_state"):
            assert_trains_like_unsplit(model, devices[:2], pairs(), squared_error, schedule=schedule)


def put(table, x):
    table["skip"] = x


PLACES = {
    "table.skip": (lambda m, x: m.table.update(skip=x), lambda m: m.table.pop("skip")),
    "context.skip": (lambda m, x: setattr(m.context, "skip", x), lambda m: m.context.skip),
    "scratch": (lambda m, x: m.scratch.copy_(x.detach()), lambda m: m.scratch.clone()),
    "pair.0.skip": (lambda m, x: put(m.pair[0], x), lambda m: m.pair[0]["skip"]),
    "bound.0.skip": (lambda m, x: m.bound(x), lambda m: m.bound.args[0]["skip"]),
    "past": (lambda m, x: vars(m).update(past=x), lambda m: m.past),
}


@pytest.mark.parametrize("name", PLACES)
def test_state_is_found_wherever_it_is_kept(devices, name):
    model = keeping(*PLACES[name])
    model.pair, model.bound = ({},), functools.partial(put, {})
    with warns_once(f"changes {name} during"):
        assert_trains_like_a_loop(model, devices, pairs(8))


def through_data(layer, x):
    layer.scale.data.mul_(0.5).add_(x.detach().abs().mean(0))
    return x / layer.scale


def by_a_native_kernel(layer, x):
    layer.scale.numpy()[:] += x.detach().abs().mean(0).numpy()
    return x / layer.scale


def to_a_parameter(layer, x):
    with torch.no_grad():
        layer.weight.copy_(functional.normalize(layer.weight))
    return x


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(scale)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0], None


def only_saved(layer, x):
    layer.scale.data.mul_(0.5)
    return Scaled.apply(x, layer.scale)


def read_by_a_gradient_hook(layer, x):
    layer.scale.mul_(0.5)
    x = x.view_as(x)
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * layer.scale)
    return x


class Writing(nn.Linear):
    def __init__(self, write):
        super().__init__(WIDTH, WIDTH)
        self.write = write
        self.register_buffer("scale", torch.ones(WIDTH))

    def forward(self, x):
        return super().forward(self.write(self, x))


@pytest.mark.parametrize(
    "write", [through_data, by_a_native_kernel, to_a_parameter, only_saved, read_by_a_gradient_hook]
)
def test_a_tensor_that_is_written_and_that_the_backward_pass_needs(devices, write):
    if write is by_a_native_kernel and devices[0].type != "cpu":
        pytest.skip("NumPy stands for the kernel, and works on the host only")
    model = nn.Sequential(*(Writing(write) for _ in range(4)))
    with warns_once(r"changes \d\.(scale|weight).*one at a time"):
        assert_trains_like_a_loop(model, devices[:2], pairs(8), schedule="gpipe")


def test_a_tied_embedding_that_renormalises_its_rows(devices):
    def run(model, ids):
        return functional.linear(model.layers[1](model.layers[0](model.table(ids))), model.table.weight)

    model = Stack(slow_layers()[:2], run)
    model.table = nn.Embedding(WIDTH * 5, WIDTH, max_norm=1.0)
    batch = torch.arange(WIDTH * 5).view(8, 5), torch.randn(8, 5, WIDTH * 5)
    with warns_once("table.weight"):
        assert_trains_like_a_loop(model, devices[:2], batch, schedule="gpipe")


def test_a_counter_that_the_loss_reads_too(devices):
    model = nn.Sequential(*(Writing(lambda layer, x: (layer.scale.add_(1), x)[1]) for _ in range(4)))

    def compute_loss(model, chunk):
        return squared_error(model, chunk) * float(model[0].scale[0])

    with warns_once(r"changes 0\.scale during"):
        assert_trains_like_a_loop(model, devices[:2], pairs(8), compute_loss)


def test_a_value_that_the_next_chunk_reads_before_this_one_has_written_it(devices):
    def run(model, x):
        x = x * model.gain
        for layer in model.layers:
            x = layer(x)
        model.gain = 1 + float(x.detach().mean())
        return x

    model = Stack(slow_layers(), run)
    model.gain = 1.0
    with warns_once("changes gain during"):
        assert_trains_like_a_loop(model, devices, pairs(8))


def test_shared_state_in_the_differentiable_form_and_in_evaluation(devices):
    model, batch = keeping(*PLACES["table.skip"]), pairs()
    reference, pipe = copy.deepcopy(model), pipeline(model, devices)
    with warns_once("skip"):
        for _ in range(2):
            squared_error(pipe, batch).backward()
            squared_error(reference, batch).backward()
            with torch.no_grad():
                assert_close(pipe(batch[0]), reference(batch[0]))
    assert_same_gradients(model, reference)


@pytest.mark.parametrize("on", ["the model", "a teacher"])
def test_a_dict_that_a_hook_fills_for_the_loss(devices, on):
    features, model, teacher = {}, slow_layers(), nn.Linear(WIDTH, WIDTH).requires_grad_(False)
    reference = copy.deepcopy(model)
    for hooked in (model[0], reference[0]) if on == "the model" else (teacher,):
        hooked.register_forward_hook(lambda module, args, output: features.update(first=output))

    def compute_loss(model, chunk):
        teacher(chunk[0].cpu())
        return (model(chunk[0]) - features["first"]).square().mean()

    with warns_once("changes features during"):
        assert_steps_like_a_loop(pipeline(model, devices), reference, compute_loss)


def test_a_table_built_on_first_use_is_no_state(devices):
    def store(model, x):
        if not model.table:
            model.table["gain"] = torch.linspace(1, 2, WIDTH, device=x.device)

    assert_trains_like_unsplit(keeping(store, lambda m: m.table["gain"]), devices, pairs(), squared_error)


def test_an_attribute_set_between_steps_is_no_state(devices):
    model, batch = keeping(lambda m, x: None, lambda m: m.gain * m.scratch[0]), pairs()
    reference, pipe = copy.deepcopy(model), pipeline(model, devices)
    for gain in (1.0, 2.0, 3.0):
        for each in (model, reference):
            each.gain = gain
            each.scratch.add_(1)
        assert_close(pipe.forward_backward(batch, squared_error).loss, squared_error(reference, batch))


def test_state_that_appears_late_is_reported_and_safe_from_then_on(devices):
    kept = []

    def store(model, x):
        if kept:
            model.skip = x.detach().mean()

    model, batch = keeping(store, lambda m: getattr(m, "skip", 1)), pairs()
    reference, pipe = copy.deepcopy(model), pipeline(model, devices)
    pipe.forward_backward(batch, squared_error)
    kept.append(True)
    with warns_once("skip.*this step may be wrong"):
        pipe.forward_backward(batch, squared_error)
    assert_close(pipe.forward_backward(batch, squared_error).loss, loop(reference, chunks_of(batch)))


def test_the_sequential_schedule_is_safe_for_state_outside_modules(devices):
    stack = []
    model = keeping(lambda m, x: stack.append(x), lambda m: stack.pop())
    assert_trains_like_unsplit(model, devices, pairs(), squared_error, schedule="sequential")


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object = 1


LATE = {
    "attribute": (lambda m, x: setattr(m, "gain", x), lambda m: m.gain),
    "list": (lambda m, x: m.gains.__setitem__(0, x), lambda m: m.gains[0]),
    "slot": (lambda m, x: setattr(m.slotted, "value", x), lambda m: m.slotted.value),
    "object": (lambda m, x: setattr(m.context, "gain", x), lambda m: m.context.gain),
    "layer": (lambda m, x: setattr(m.layers[1], "gain", x), lambda m: m.layers[1].gain),
}


@pytest.mark.parametrize("place", LATE)
@pytest.mark.parametrize("recompute", [False, True])
def test_late_state_that_is_put_back(devices, place, recompute):
    store, fetch = LATE[place]

    def run(model, x):
        if x[0, 0] > 2:
            store(model, x[:, 1:2])
        for layer in model.layers:
            x = layer(x) * fetch(model)
        store(model, 1)
        return x

    model, batch = Stack(slow_layers(), run), (torch.rand(8, WIDTH), torch.rand(8, WIDTH))
    model.gains, model.slotted, model.context = [1], Slotted(), types.SimpleNamespace()
    store(model, 1)
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2], recompute=recompute)
    assert_steps_like_a_loop(pipe, reference, batch=batch)
    batch[0][2:, 0] = 3
    with warns_once("this step may be wrong"):
        pipe.forward_backward(batch, squared_error)
    assert_steps_like_a_loop(pipe, reference, batch=batch)


@contextmanager
def switched(get, set_, value):
    before = get()
    set_(value)
    yield
    set_(before)


SWITCHES = {
    "sdpa_kernel": lambda: sdpa_kernel(SDPBackend.MATH),
    "torch.backends.cudnn": lambda: torch.backends.cudnn.flags(enabled=False),
    "torch.set_default_dtype": lambda: switched(
        torch.get_default_dtype, torch.set_default_dtype, torch.double
    ),
}


def switching(block):
    def function(x):
        with block():
            time.sleep(0.002)
            return x.tanh()

    return layers_with(lambda: [Apply(function)])


def settings():
    return torch.backends.cuda.flash_sdp_enabled(), torch.backends.cudnn.enabled, torch.get_default_dtype()


@pytest.mark.parametrize("name", SWITCHES)
def test_a_process_wide_switch_inside_a_layer(name):
    before = settings()
    with warns_once(f"switches {name}.*one at a time"):
        assert_trains_like_a_loop(switching(SWITCHES[name]), ["cpu", "cpu"], pairs(8))
    assert settings() == before


@pytest.mark.parametrize("declared", [False, True])
def test_a_race_leaves_no_switch_changed(declared):
    """The second chunk enters its block while the first is in one, and leaves it last."""
    is_racing, entered, left = [], [threading.Event(), threading.Event()], threading.Event()
    calls = itertools.count()

    def first(x):
        if is_racing and next(calls) == 1:
            assert entered[0].wait(20)
            with sdpa_kernel(SDPBackend.MATH):
                entered[1].set()
                assert left.wait(20)
        return x

    def second(x):
        if is_racing and not left.is_set():
            with sdpa_kernel(SDPBackend.MATH):
                entered[0].set()
                assert entered[1].wait(20)
            left.set()
        return x

    model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), Apply(f)) for f in (first, second)))
    pipe = pipeline(model, ["cpu", "cpu"], harmless_state=["sdpa_kernel"] * declared)
    before, x = settings(), torch.randn(8, WIDTH)
    pipe(x)
    is_racing.append(True)
    with nullcontext() if declared else warns_once("sdpa_kernel.*may be wrong"):
        pipe(x)
    assert settings() == before
