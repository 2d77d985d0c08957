"""Recomputing, by the pipeline or by the model's own checkpoints, changes no gradient, buffer or draw."""

import copy
import itertools
import threading
import warnings
from collections import Counter
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pipehelper import Chunks
from tests.support import (
    WIDTH,
    LanguageModel,
    assert_trains_like_unsplit,
    gradients,
    language_loss,
    pairs,
    squared_error,
    tokens,
)
from tests.training.tools import (
    Apply,
    Stack,
    assert_close,
    effects_of_steps,
    jitter,
    layers_with,
    pipeline,
)


@pytest.fixture
def coupled_or_stateful():
    """These warnings have tests of their own."""
    warnings.filterwarnings("ignore", "BatchNorm|The model changes")


def assert_changes_nothing(build, devices, plain, recomputing, batches=None, differentiable=False, **options):
    """Build a model twice, with `plain` and with `recomputing` as (its arguments, the pipeline's)."""
    batches, effects = batches or [pairs(12)] * 2, []
    for arguments, more in (plain, recomputing):
        torch.manual_seed(0)
        pipe = pipeline(build(*arguments), devices, **options, **more)
        effects.append(effects_of_steps(pipe, batches, differentiable=differentiable))
    assert any(gradient is not None for gradient in effects[0][0].gradients.values())
    assert_close(effects[1], effects[0])


def assert_ours_changes_nothing(build, devices, **options):
    assert_changes_nothing(build, devices, ((), {}), ((), {"recompute": True}), **options)


def assert_its_own_changes_nothing(build, devices, reentrant, recompute=False, **options):
    """`build(wrap)` makes a model that calls `wrap(function, x)` where it may checkpoint."""
    plain, wrap = (lambda function, x: function(x)), partial(checkpoint, use_reentrant=reentrant)
    options.setdefault("batches", [(torch.randn(12, WIDTH, requires_grad=True), torch.randn(12, WIDTH))] * 2)
    assert_changes_nothing(build, devices, ((plain,), {}), ((wrap,), {"recompute": recompute}), **options)


# Which layers


@pytest.mark.parametrize(
    ("choose", "expected"),
    [
        (lambda model: False, []),
        (lambda model: True, [0, 1, 2, 3, 4, 5]),
        (lambda model: 3, [0, 3]),
        (lambda model: [1, "2", model[5]], [1, 2, 5]),
    ],
    ids=["none", "all", "every third", "chosen"],
)
def test_the_chosen_layers_run_twice_and_only_in_training(devices, choose, expected):
    calls = []
    probes = (Apply(lambda x, index=index: calls.append(index) or x.tanh()) for index in range(6))
    model = layers_with(lambda: [next(probes)], 6)
    pipe = assert_trains_like_unsplit(model, devices, pairs(), squared_error, recompute=choose(model))

    calls.clear()
    pipe.forward_backward(pairs(), squared_error)
    assert Counter(calls) == {index: 8 if index in expected else 4 for index in range(6)}
    calls.clear()
    with torch.no_grad():
        pipe.forward_backward(pairs(), squared_error)
    assert Counter(calls) == dict.fromkeys(range(6), 4)


def test_layers_are_recomputed_one_at_a_time_and_last_first():
    events = []

    def probe(index, x):
        events.append(("forward", index))
        y = x.tanh()
        y.register_hook(lambda _: events.append(("backward", index)))
        return y.tanh()

    probes = (Apply(partial(probe, index)) for index in range(4))
    pipe = pipeline(layers_with(lambda: [next(probes)]), ["cpu"] * 2, chunks=1, recompute=True)
    pipe.forward_backward(pairs(), squared_error)
    assert events[4:] == [(kind, index) for index in (3, 2, 1, 0) for kind in ("forward", "backward")]


@pytest.mark.parametrize("count", [1, 2])
def test_adapters_learn_behind_a_frozen_embedding(devices, count):
    model = LanguageModel(4).requires_grad_(False)
    model.layers[0].up.requires_grad_()
    assert_trains_like_unsplit(model, devices[:count], tokens(), language_loss, recompute=True)


# Ours


def test_dropout_masks_survive_under_every_schedule(devices, schedule):
    build = partial(layers_with, lambda: [nn.Dropout(0.5), nn.Tanh()])
    assert_ours_changes_nothing(build, devices[:2], chunks=3, schedule=schedule)


class Counting(nn.Module):
    """Its result depends on how often it was called, which it keeps in a buffer or in a plain attribute."""

    def __init__(self, how):
        super().__init__()
        self.how = how
        if how == "attribute":
            self.calls = 0
        else:
            self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        if self.how == "in place":
            self.calls += 1
        elif self.how == "through data":  # as the moving averages of vector quantisers are
            self.calls.data.add_(1)
        else:
            self.calls = self.calls + 1
        return (x * (1 + self.calls / 4)).tanh()


class OwnNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return (x * torch.rand(x.shape, generator=self.generator).to(x.device)).tanh()


LAYERS = {
    "batch norm": lambda: [nn.BatchNorm1d(WIDTH), nn.Tanh()],
    "spectral norm": lambda: [nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH))],
    "old spectral norm": lambda: [nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH))],
    "in place": lambda: [nn.Dropout(0.3, inplace=True), nn.ReLU(inplace=True)],
    "random slopes": lambda: [nn.RReLU(0.1, 0.9)],
    "host noise": lambda: [Apply(lambda x: (x * torch.rand(x.shape).to(x.device)).tanh())],
    "buffer written": lambda: [Counting("in place")],
    "buffer rebound": lambda: [Counting("rebound")],
    "buffer written through data": lambda: [Counting("through data")],
    "own generator": lambda: [OwnNoise()],
    "attribute rebound": lambda: [Counting("attribute")],
}


@pytest.mark.usefixtures("coupled_or_stateful")
@pytest.mark.parametrize(
    ("devices", "form"),
    [("cpu", "one chunk"), ("cpu", "differentiable"), ("accelerators", "step")],
    indirect=["devices"],
)
@pytest.mark.parametrize("kind", LAYERS)
def test_layers_with_side_effects(devices, kind, form):
    assert_ours_changes_nothing(
        partial(layers_with, LAYERS[kind], 2),
        devices[:2],
        chunks=1 if form == "one chunk" else 2,
        differentiable=form == "differentiable",
    )


@pytest.mark.usefixtures("coupled_or_stateful")
def test_a_layer_whose_own_hook_computes_its_weight(devices):
    def build():
        return nn.Sequential(*(nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)) for _ in range(2)))

    assert_ours_changes_nothing(build, devices[:2], differentiable=True)


def test_layers_that_overwrite_their_input(devices):
    def build():
        kinds = [
            partial(nn.Linear, WIDTH, WIDTH),
            partial(nn.Dropout, 0.3, True),
            partial(nn.ELU, inplace=True),
        ]
        return nn.Sequential(*(make() for make in kinds * 3))

    assert_ours_changes_nothing(build, devices, balance=[1, 3, 1, 4])


def test_an_input_that_the_model_overwrites_after_the_layer(devices):
    def run(model, x):
        x = x.clone()
        for layer in model.layers:
            x += layer(x)
        return x

    def build():
        return Stack((nn.Sequential(nn.Tanh(), nn.Linear(WIDTH, WIDTH)) for _ in range(4)), run)

    assert_ours_changes_nothing(build, devices[:2])


class Remembering(nn.Linear):
    def forward(self, x, memory):
        memory.append(super().forward(x).tanh())
        return torch.stack(memory).mean(0).sin()


def test_a_layer_that_appends_to_its_argument(devices):
    def run(model, x):
        memory = []
        for layer in model.layers:
            x = layer(x, memory)
        return x + len(memory)

    model = Stack((Remembering(WIDTH, WIDTH) for _ in range(4)), run)
    assert_trains_like_unsplit(model, devices, pairs(), squared_error, recompute=True)


def test_a_model_called_twice(devices):
    def twice(model, batch):
        return functional.mse_loss(model(model(batch[0])), batch[1])

    model, batch, effects = layers_with(lambda: [nn.Dropout(0.3), nn.Tanh()]), pairs(), []
    for recompute in (False, True):
        pipe = pipeline(copy.deepcopy(model), devices[:2], recompute=recompute)
        effects.append(effects_of_steps(pipe, [batch] * 2, twice))
    assert_close(*effects)


# The model's own checkpoints


def noisy_layers(count=4):
    return layers_with(lambda: [nn.Dropout(0.3), nn.Tanh(), jitter(0)], count)


def around_each_layer(wrap, layers=noisy_layers):
    def run(model, x):
        for layer in model.layers:
            x = wrap(layer, x)
        return x

    return Stack(layers(), run)


def inside_each_layer(wrap, layers=noisy_layers):
    return nn.Sequential(*(Stack([layer], lambda own, x: wrap(own.layers[0], x)) for layer in layers()))


def across_stages(wrap):
    """One checkpoint holds three layers, two changes of device, and code between them that draws too."""

    def segment(model, x):
        for layer in model.layers[1:]:
            x = functional.dropout(x + layer(functional.dropout(x, 0.2)), 0.2)
        return x

    return Stack(noisy_layers(), lambda model, x: wrap(partial(segment, model), model.layers[0](x)))


def around_the_head(wrap):
    def run(model, x):
        for layer in model.layers:
            x = layer(x)
        return wrap(lambda x: functional.dropout(model.head(functional.dropout(x, 0.2)), 0.2).tanh(), x)

    model = Stack(noisy_layers(), run)
    model.head = nn.Linear(WIDTH, WIDTH)
    return model


def one_layer_twice(wrap):
    """Each checkpoint calls its layer twice, and there are two checkpoints for each layer."""

    def run(model, x):
        for layer in model.layers:
            for _ in range(2):
                x = wrap(lambda x, layer=layer: layer(layer(x)), x)
        return x

    return Stack(noisy_layers(2), run)


def one_module_in_two_stages(wrap):
    def segment(model, x):
        for layer in model.layers:
            x = layer(x)
        return x

    shared = nn.Tanh()
    layers = [layer for _ in range(3) for layer in (nn.Linear(WIDTH, WIDTH), shared)]
    return Stack(layers, lambda model, x: wrap(partial(segment, model), x))


def nested(wrap):
    warnings.filterwarnings("ignore", "None of the inputs")  # the outer one's first pass has no gradients
    inner = inside_each_layer(wrap)
    return around_each_layer(wrap, lambda: inner)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        around_each_layer,
        inside_each_layer,
        across_stages,
        around_the_head,
        nested,
        one_layer_twice,
        one_module_in_two_stages,
    ],
)
def test_the_models_own_checkpoints_keep_their_masks(devices, build, reentrant):
    assert_its_own_changes_nothing(build, devices[:3], reentrant, chunks=3, schedule="1f1b")


def test_the_models_own_checkpoints_under_every_schedule(devices, schedule):
    reentrant = schedule in ("gpipe", "zb-v", "auto")
    assert_its_own_changes_nothing(across_stages, devices[:2], reentrant, chunks=2, schedule=schedule)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("build", [around_each_layer, inside_each_layer])
@pytest.mark.parametrize(
    "options", [{"recompute": True}, {"differentiable": True}], ids=lambda o: next(iter(o))
)
def test_the_models_own_checkpoints_combine(devices, build, reentrant, options):
    assert_its_own_changes_nothing(build, devices[:2], reentrant, chunks=2, **options)


@pytest.mark.usefixtures("coupled_or_stateful")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    ("build", "kind"),
    [
        (around_each_layer, "batch norm"),
        (inside_each_layer, "batch norm"),
        (around_each_layer, "spectral norm"),
    ],
)
def test_the_models_own_checkpoints_move_buffers_once(devices, build, kind, reentrant):
    build = partial(build, layers=partial(layers_with, LAYERS[kind], 2))
    assert_its_own_changes_nothing(build, devices[:2], reentrant, chunks=2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_that_checkpoints_only_long_inputs(devices, reentrant):
    """The first chunk, from which the pipeline learns, is short."""

    def build(wrap):
        return around_each_layer(lambda layer, x: wrap(layer, x) if x.shape[1] > 2 else layer(x))

    chunks = [(torch.randn(2, n, WIDTH, requires_grad=True), torch.randn(2, n, WIDTH)) for n in (2, 5, 6, 2)]
    assert_its_own_changes_nothing(build, devices[:2], reentrant, batches=[Chunks(chunks)] * 2)


@pytest.mark.parametrize("how", ["ours", "reentrant", "not reentrant"])
def test_the_placed_model_may_be_called_without_the_pipeline(devices, how):
    def gradients_with(wrap, recompute):
        torch.manual_seed(0)
        model = pipeline(around_each_layer(wrap), devices[:2], recompute=recompute).model
        squared_error(model, (torch.randn(9, WIDTH, requires_grad=True), torch.randn(9, WIDTH))).backward()
        return gradients(model)

    plain, own = (lambda function, x: function(x)), partial(checkpoint, use_reentrant=how == "reentrant")
    # The same layer is recomputed in both, since only such a model's direct calls are seeded on the CPU.
    found = gradients_with(plain, True) if how == "ours" else gradients_with(own, [0])
    assert_close(found, gradients_with(plain, [0]))


# What a replay costs


class Experts(nn.Module):
    """Of many experts it uses one, whose slope is an attribute."""

    def __init__(self, count=16):
        super().__init__()
        pairs = (nn.ModuleList([nn.Linear(WIDTH, WIDTH), nn.LeakyReLU(0.1)]) for _ in range(count))
        self.experts = nn.ModuleList(pairs)

    def forward(self, x):
        linear, activation = self.experts[3]
        return activation(linear(x)).tanh()


def test_idle_experts_cost_a_recomputed_layer_nothing():
    def calls_on_workers(experts):
        counter = itertools.count()
        threading.setprofile(lambda *_: next(counter))
        try:
            model = nn.Sequential(Experts(experts), Experts(experts))
            pipe = pipeline(model, ["cpu"], schedule="gpipe", recompute=True, layers=model)
            pipe.forward_backward(pairs(), squared_error)
            before = next(counter)
            pipe.forward_backward(pairs(), squared_error)
            return next(counter) - before
        finally:
            threading.setprofile(None)

    assert calls_on_workers(200) < 1.05 * calls_on_workers(8)


def test_an_expert_that_is_changed_before_the_callers_backward(devices):
    model, x = nn.Sequential(Experts(), Experts()), pairs()[0]
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2], recompute=True, layers=model)
    reference(x).sum().backward()
    output = pipe(x)
    for layer in model:
        layer.experts[3][1].negative_slope = 0.9
    output.sum().backward()
    assert_close(gradients(model), gradients(reference))
    assert model[0].experts[3][1].negative_slope == 0.9


def test_a_narrow_view_of_a_wide_tensor_is_kept_at_its_own_size(virtual, accelerators):
    class Adding(nn.Linear):
        def forward(self, x, column):
            return super().forward(x + column).tanh()

    def run(model, x):
        wide = x.unsqueeze(1).repeat(1, 16, 1)
        for index, layer in enumerate(model.layers):
            x = layer(x, wide[:, index])
        return x

    model, batch = Stack([Adding(WIDTH, WIDTH) for _ in range(16)], run), pairs(1024)
    pipe = assert_trains_like_unsplit(model, accelerators[:1], batch, squared_error, chunks=1, recompute=True)
    torch.accelerator.reset_peak_memory_stats(0)
    pipe.forward_backward(batch, squared_error)
    assert torch.accelerator.max_memory_allocated(0) < 5 * 16 * batch[0].nbytes


def test_autograd_grad_through_the_models_own_checkpoints(devices):
    found = []
    for wrap in (lambda function, x: function(x), partial(checkpoint, use_reentrant=False)):
        torch.manual_seed(0)
        pipe = pipeline(across_stages(wrap), devices[:3])
        found.append(torch.autograd.grad(squared_error(pipe, pairs()), list(pipe.model.parameters())))
    assert_close(*found)
