"""State that costs no overlap: each chunk has its own, or a single stage sees the chunks in order."""

import contextvars
import copy
import dataclasses
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pipehelper import Chunks
from pipehelper.runtime.state.subject import is_declared
from tests.support import (
    WIDTH,
    assert_same_gradients,
    pairs,
    squared_error,
)
from tests.training.stateful import assert_steps_like_a_loop, keeping, meeting, slow_layers, warns_once
from tests.training.tools import (
    Stack,
    assert_close,
    assert_trains_like_a_loop,
    buffers,
    layers_with,
    loop,
    pipeline,
)

pytestmark = pytest.mark.filterwarnings("error")


def assert_right_and_overlapping(model, devices, compute_loss=squared_error, **options):
    """The model's layers are `nn.Sequential`s, two for each of two stages. Returns the loop's model."""
    reference = copy.deepcopy(model)
    overlapping = meeting(model.layers[0][0], model.layers[2][0])
    pipe = pipeline(model, devices[:2], balance=[2, 2], **options)
    assert_steps_like_a_loop(pipe, reference, compute_loss)
    with overlapping():
        assert_steps_like_a_loop(pipe, reference, compute_loss, steps=1)
    assert not pipe.fallbacks
    return reference


def in_turn(model, x):
    for layer in model.layers:
        x = layer(x)
    return x


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("load", torch.zeros(WIDTH))
        self.register_buffer("average", torch.zeros(WIDTH))
        self.tokens, self.lengths = 0, []

    def forward(self, x):
        self.load += functional.one_hot(x.argmax(-1), WIDTH).sum(0)
        self.average = 0.5 * self.average + x.detach().mean(0)
        self.tokens += len(x)
        if torch._C._current_graph_task_id() == -1:  # no replay rewinds a list
            self.lengths.append(len(x))
        return x.tanh() * (1 + self.tokens % 5) + self.average


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("schedule", ["auto", "gpipe", "1f1b"])
@pytest.mark.distinct_devices(2)  # on one card, recomputed layers take turns at its generator
def test_statistics_that_a_layer_keeps_for_itself(devices, schedule, recompute):
    model = Stack(layers_with(lambda: [Counting()]), in_turn)
    reference = assert_right_and_overlapping(model, devices, schedule=schedule, recompute=recompute)
    assert_close(buffers(model), buffers(reference))
    assert [(layer[1].tokens, layer[1].lengths) for layer in model.layers] == [(48, [3] * 16)] * 4


def test_chunks_of_unequal_size_keep_their_order(devices):
    model = Stack(layers_with(lambda: [Counting()]), in_turn)
    reference, pipe = copy.deepcopy(model), pipeline(model, devices)
    chunks = [pairs(rows) for rows in (1, 9, 2, 30, 1, 12)]
    for _ in range(5):
        assert_close(pipe.forward_backward(Chunks(chunks), squared_error).loss, loop(reference, chunks))
    assert model.layers[3][1].lengths == reference.layers[3][1].lengths


@dataclasses.dataclass(slots=True)
class Slotted:
    skip: object = None


class Keeper:
    skip = None

    def __call__(self, x):
        self.skip = x


def take(model):
    skip = model.skip
    del model.skip
    return skip


PLACES = {
    "attribute": (lambda m, x: setattr(m, "skip", x), lambda m: m.skip),
    "deleted": (lambda m, x: setattr(m, "skip", x), take),
    "in a layer": (lambda m, x: setattr(m.layers[3][0], "skip", x), lambda m: m.layers[3][0].skip),
    "slot": (lambda m, x: setattr(m.slotted, "skip", x), lambda m: m.slotted.skip),
    "callable": (lambda m, x: m.keeper(x), lambda m: m.keeper.skip),
    "new list": (lambda m, x: setattr(m, "stack", [x]), lambda m: m.stack.pop()),
}


@pytest.mark.parametrize("place", PLACES)
def test_each_chunk_reads_what_it_wrote_itself(devices, place):
    model = keeping(*PLACES[place])
    model.slotted, model.keeper = Slotted(), Keeper()
    classes = {kind: dict(vars(kind)) for kind in (Stack, nn.Linear, Slotted, Keeper)}
    assert_right_and_overlapping(model, devices, schedule="gpipe")
    assert all(vars(kind).get("skip") is before.get("skip") for kind, before in classes.items())


class Balanced(nn.Module):
    def forward(self, x):
        self.aux_loss = x.square().mean()
        return x.tanh()


def with_auxiliary_losses(model, chunk):
    return squared_error(model, chunk) + sum(layer[1].aux_loss for layer in model.layers)


def checkpointed(model, x):
    for layer in model.layers:
        x = checkpoint(layer, x, use_reentrant=False)
    return x


@pytest.mark.parametrize("replay", [None, "recompute", "checkpoint"])
@pytest.mark.distinct_devices(2)  # on one card, recomputed layers take turns at its generator
def test_a_loss_that_each_layer_leaves_on_itself(devices, replay):
    model = Stack(layers_with(lambda: [Balanced()]), checkpointed if replay == "checkpoint" else in_turn)
    assert_right_and_overlapping(model, devices, with_auxiliary_losses, recompute=replay == "recompute")


def test_one_chunks_result_that_is_left_behind_is_reported(devices):
    pipe = pipeline(Stack(layers_with(lambda: [Balanced()]), in_turn), devices)
    with warns_once(r"layers\.0\.1\.aux_loss.*the last chunk's alone"):
        for _ in range(2):
            pipe(pairs()[0])


def test_rows_that_are_left_behind_are_the_whole_batchs(devices):
    model = keeping(*PLACES["attribute"])
    reference, pipe = copy.deepcopy(model), pipeline(model, devices)
    with torch.no_grad():
        for _ in range(3):
            x = pairs()[0]
            assert_close(pipe(x), reference(x))
            assert_close(model.skip, reference.skip)


def test_a_computed_weight_with_as_many_rows_as_a_chunk_is_not_joined():
    warnings.filterwarnings("ignore", category=FutureWarning)
    model = layers_with(list)
    for layer in model:
        nn.utils.weight_norm(layer[0])
    pipe = pipeline(model, ["cpu", "cpu"])
    with torch.no_grad():
        for _ in range(2):
            pipe(torch.randn(4 * WIDTH, WIDTH))
    assert model[0][0].weight.shape == (WIDTH, WIDTH)


@pytest.mark.parametrize("way", ["forward_backward", "backward", "grad"])
def test_a_backward_pass_reads_its_own_chunks_value(devices, way):
    def run(model, x):
        model.mask = (x > 0).to(devices[0])
        x = model.layers[0](x)
        x.register_hook(lambda gradient: gradient * model.mask.to(gradient.device))
        for layer in model.layers[1:]:
            x = layer(x)
        return x

    model = Stack(slow_layers(), run)
    reference, pipe = copy.deepcopy(model), pipeline(model, devices, schedule="gpipe")
    for batch in (pairs(12) for _ in range(3)):
        model.zero_grad()
        reference.zero_grad()
        squared_error(reference, batch).backward()
        if way == "forward_backward":
            pipe.forward_backward(batch, squared_error)
        else:
            squared_error(pipe, batch).backward(inputs=list(model.parameters()) if way == "grad" else None)
        assert_same_gradients(model, reference)
        assert_close(model.mask, reference.mask)


def reference_pass(model, chunk):
    """As peft's `disable_adapter()` does, it sets a flag on every layer and puts it back."""
    for layer in model.layers:
        layer[1].gain = 0.5
    with torch.no_grad():
        target = model(chunk[0])
    for layer in model.layers:
        layer[1].gain = 1.0
    return functional.mse_loss(model(chunk[0]), target + chunk[1])


class Gain(nn.Module):
    gain = 1.0

    def forward(self, x):
        return x.tanh() * self.gain


def test_a_flag_that_the_loss_sets_and_restores(devices):
    model = Stack(layers_with(lambda: [Gain()]), in_turn)
    assert_right_and_overlapping(model, devices, reference_pass, schedule="gpipe")


def test_such_a_flag_is_shared_where_a_replay_rewinds_it(devices):
    model = Stack(layers_with(lambda: [Gain()]), in_turn)
    with warns_once(r"layers\.0\.1\.gain"):
        assert_trains_like_a_loop(model, devices, pairs(), reference_pass, recompute=True)


def test_a_size_kept_on_the_model_that_first_varies_in_a_later_step(devices):
    """In the first step all chunks store the same number, and the second ends on it again."""
    model = keeping(lambda m, x: setattr(m, "length", x.shape[1]), lambda m: m.length)
    reference, pipe = copy.deepcopy(model), pipeline(model, devices, schedule="gpipe")
    for lengths in [(3, 3, 3, 3), *[(3, 7, 5, 3)] * 3]:
        chunks = [tuple(torch.randn(2, 2, length, WIDTH)) for length in lengths]
        assert_close(pipe.forward_backward(Chunks(chunks), squared_error).loss, loop(reference, chunks))


def test_a_chunk_that_inherits_the_wrong_value_is_reported(devices):
    """The value is put back while the pipeline learns, and later it is not."""
    forgets = []

    def run(model, x):
        before, model.gain = model.gain, model.gain * 2
        x = in_turn(model, x) * model.gain
        model.gain = before + len(forgets)
        return x

    model = Stack(slow_layers(), run)
    model.gain = 1
    reference, pipe = copy.deepcopy(model), pipeline(model, devices)
    assert_steps_like_a_loop(pipe, reference)
    forgets.append(True)
    with warns_once("changes gain.*this step may be wrong"):
        pipe.forward_backward(pairs(12), squared_error)
    reference.gain = model.gain
    assert_steps_like_a_loop(pipe, reference)


def test_other_instances_and_threads_see_plain_attributes_and_an_error_leaves_no_descriptor():
    other, seen, fails = Keeper(), [], []

    def store(model, x):
        model.keeper(x)
        other(len(seen))
        thread = threading.Thread(target=lambda: seen.append(model.keeper.skip is vars(model.keeper)["skip"]))
        thread.start()
        thread.join()
        assert vars(other) == {"skip": other.skip} and Keeper.skip is Keeper().skip is None
        if fails:
            raise KeyboardInterrupt

    model = keeping(store, lambda m: m.keeper.skip)
    model.keeper = Keeper()
    pipe = pipeline(model, ["cpu", "cpu"])
    for _ in range(2):
        pipe.forward_backward(pairs(), squared_error)
    fails.append(True)
    with pytest.raises(KeyboardInterrupt):
        pipe.forward_backward(pairs(), squared_error)
    assert all(seen) and vars(Keeper)["skip"] is None


def test_finished_chunks_do_not_keep_their_values():
    values, alive = [], []

    def store(model, x):
        model.skip = x
        alive.append(sum(value() is not None for value in values))
        values.append(weakref.ref(x))

    pipe = pipeline(keeping(store, lambda m: m.skip), ["cpu", "cpu"], chunks=16, schedule="1f1b")
    for _ in range(3):
        pipe.forward_backward(pairs(16), squared_error)
    assert max(alive) <= 5


def test_a_compiled_function_that_reads_the_attribute():
    fetch = torch.compile(lambda model: model.compiled_skip * 2, backend="aot_eager")
    model = keeping(lambda m, x: setattr(m, "compiled_skip", x.detach()), fetch)
    reference = copy.deepcopy(model)
    with warns_once("compiled_skip.*one at a time"):
        warnings.filterwarnings("ignore", "Dynamo")
        assert_steps_like_a_loop(pipeline(model, ["cpu", "cpu"], schedule="gpipe"), reference)
    torch.compiler.reset()


def test_a_hook_keeps_a_feature_for_its_own_chunks_loss(devices):
    feature = contextvars.ContextVar("feature")

    def keep(module, args, output):
        feature.set(output)

    def compute_loss(model, chunk):
        return squared_error(model, chunk) + functional.mse_loss(feature.get(), chunk[1])

    model = Stack(slow_layers(), in_turn)
    model.layers[1].register_forward_hook(keep)
    assert_right_and_overlapping(model, devices, compute_loss, schedule="gpipe")


def test_declared_state_overlaps(devices):
    model = keeping(lambda m, x: m.table.update(last=x.detach()), lambda m: 1)
    assert_right_and_overlapping(model, devices, harmless_state="tab*")


def test_a_pattern_covers_what_lies_below_its_name():
    assert is_declared("layers.3.state.idx", ["layers.*.state"])
    assert not is_declared("layers.3.states", ["layers.*.state"])


def test_scratch_names_what_no_chunk_takes_from_another():
    def store(model, x):
        model.skip, model.calls = x, model.calls + 1
        if model.order is None or len(x):
            model.order = x.argsort()

    model = keeping(store, lambda m: m.skip)
    model.calls, model.order = 0, None
    pipe = pipeline(model, ["cpu", "cpu"])
    pipe.forward_backward(pairs(8), squared_error)
    (known,) = pipe._engine.facts._known.values()
    assert known.facts.scratch == {"skip", "order"}


class Offsets(Stack):
    """A chunk without images asks in the first stage for what one with images sets in the second."""

    offsets = None

    def forward(self, x, uses=False):
        has_images = bool(x[0, 0] > 0)
        if not has_images and self.offsets is not None and uses:
            x = x + self.offsets.sum()
        for layer in self.layers:
            x = layer(x)
        if has_images:
            self.offsets = (x[:, :1] > 0).long()
        return x


def test_a_value_that_chunks_only_compare_with_none_costs_no_overlap_until_one_uses_it(devices):
    model, (x, _), flags = Offsets(slow_layers(), None), pairs(rows=8), torch.zeros(8)
    x[:, 0] = torch.tensor([1, 1, -1, -1] * 2)
    overlapping = meeting(model.layers[0][0], model.layers[2][0])
    pipe = pipeline(model, devices[:2], balance=[2, 2], chunks=4)

    def step():
        pipe.forward_backward((x, flags), lambda model, chunk: model(chunk[0], bool(chunk[1][0])).mean())

    for _ in range(3):
        step()
    with overlapping():
        step()
    flags += 1
    with overlapping(), pytest.warns(UserWarning, match="offsets.*may be wrong"):
        step()
