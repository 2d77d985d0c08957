"""What the first chunk shows may make later ones faster. They must be right whatever they do."""

import copy
import types
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pipehelper import Pipeline
from tests.runtime.probes import Script, numbered
from tests.support import WIDTH, LanguageModel, assert_same_gradients, language_loss, squared_error, tokens
from tests.training.tools import (
    Stack,
    assert_close,
    assert_trains_like_a_loop,
    chunks_of,
    jitter,
    linears,
    loop,
    pipeline,
)

pytestmark = pytest.mark.filterwarnings("error")

NAMESPACE = types.ModuleType("namespace")


def late_batch():
    """Only the last three of its four chunks are `is_late`."""
    x, y = torch.rand(2, 8, WIDTH)
    x[2:, 0] = 3
    return x, y


def is_late(x):
    return bool(x[0, 0] > 2)


class Branching(nn.Linear):
    """In late chunks it also applies `extra`."""

    def __init__(self, extra=None):
        super().__init__(WIDTH, WIDTH)
        self.extra = extra

    def forward(self, x, late, *more):
        h = super().forward(x).tanh()
        return self.extra(self, h, *more) if late and self.extra else h


def in_order(model, x, wrap=lambda layer, *args: layer(*args)):
    late = is_late(x)
    for layer in model.layers:
        x = wrap(layer, x, late)
    return x


def test_a_tied_head_on_its_own_stage_serves_every_kind_of_call(accelerators):
    """In a step the head borrows its weight by itself, so that shows nothing about other calls."""
    model, batch = LanguageModel(2, vocabulary=4096), tokens(8)
    reference, pipe = copy.deepcopy(model), pipeline(model, accelerators[:2], balance=[2, 0])
    for rows in (8, 1, 8):
        part = {name: value[:rows] for name, value in batch.items()}
        pipe.forward_backward(part, language_loss)
        language_loss(reference, part).backward()
        assert_same_gradients(model, reference)
        assert pipe.verify(batch, language_loss)
        assert_close(model(batch["ids"]), reference(batch["ids"]))


@pytest.mark.parametrize("way", ["attribute", "closure", "namespace"])
def test_a_layer_that_uses_another_stages_weight(accelerators, way):
    def build():
        model = Stack([Branching() for _ in range(4)], in_order)
        first = model.layers[0]
        for layer in model.layers[1:]:
            if way == "attribute":
                layer.peers, layer.extra = [first], lambda own, h: h @ own.peers[0].weight
            elif way == "closure":
                layer.extra = lambda _, h: h @ first.weight
            else:
                layer.extra = lambda _, h: h @ NAMESPACE.first.weight
        NAMESPACE.first = first
        return model

    batch, reference = late_batch(), build()
    state = copy.deepcopy(reference.state_dict())
    loop(reference, chunks_of(batch))
    model = build()
    model.load_state_dict(state)
    pipeline(model, accelerators).forward_backward(batch, squared_error)
    assert_same_gradients(model, reference)
    del NAMESPACE.first


def test_a_layer_that_reads_a_tensor_inside_an_argument(accelerators):
    def run(model, x):
        late, holder = is_late(x), types.SimpleNamespace(gain=x.sigmoid())
        for layer in model.layers:
            x = layer(x, late, holder)
        return x

    model = Stack([Branching(lambda _, h, holder: h * holder.gain) for _ in range(4)], run)
    assert_trains_like_a_loop(model, accelerators, late_batch())


@pytest.mark.distinct_devices(2)
def test_a_tensor_that_cannot_be_foreseen_fails_once_and_says_why(accelerators):
    def extra(_, h):
        return h * getattr(NAMESPACE, "".join(["ga", "in"]))

    NAMESPACE.gain = torch.ones(WIDTH, device=accelerators[0])
    pipe = pipeline(Stack([Branching(extra) for _ in range(4)], in_order), accelerators)
    with pytest.raises(RuntimeError, match="pass it as an argument"):
        pipe.forward_backward(late_batch(), squared_error)
    assert pipe.forward_backward(late_batch(), squared_error).loss.isfinite()
    del NAMESPACE.gain


@pytest.mark.parametrize("by", ["the model", "the layer"])
def test_the_input_of_a_recomputed_layer_is_overwritten(devices, by):
    class Overwriting(nn.Linear):
        def forward(self, x, late):
            return super().forward((x.mul_(0.5) if late and by == "the layer" else x).tanh())

    def run(model, x):
        late, x = is_late(x), x.clone()
        for layer in model.layers:
            x = x.add_(layer(x, late)) if late and by == "the model" else layer(x, late)
        return x

    model = Stack([Overwriting(WIDTH, WIDTH) for _ in range(4)], run)
    assert_trains_like_a_loop(model, devices[:2], late_batch(), recompute=True)


def test_a_chunk_revisits_stages_under_the_callers_own_backward(devices):
    def run(model, x):
        for layer in [*model.layers] * (2 if is_late(x) else 1):
            x = layer(x)
        return x

    model, (x, _) = Stack(linears(4), run), late_batch()
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2])
    for _ in range(2):
        pipe(x).square().sum().backward()
        torch.cat([reference(rows) for rows in x.chunk(4)]).square().sum().backward()
        assert_same_gradients(model, reference)


def twice_the_same_mask(x):
    state = torch.get_rng_state()
    one = torch.rand(x.shape)
    torch.set_rng_state(state)
    assert torch.equal(one, torch.rand(x.shape))
    return one


class Masked(nn.Module):
    """In late chunks it draws a mask. It has no linear layer, which would give a checkpoint away."""

    def __init__(self, note, draw, wrap):
        super().__init__()
        self.gain, self.note, self.draw, self.wrap = nn.Parameter(torch.ones(WIDTH)), note, draw, wrap
        self.pause = jitter(0)

    def forward(self, x, late):
        return self.wrap(self.masked, x * self.gain) if late else x * self.gain

    def masked(self, x):
        mask = self.draw(self.pause(x)).to(x.device)
        self.note(mask)
        return (self.pause(x) * mask).tanh()


def call(function, *args):
    return function(*args)


OWN, REENTRANT = partial(checkpoint, use_reentrant=False), partial(checkpoint, use_reentrant=True)
REPLAYS = {
    "recompute": (call, call, True),
    "around the layer": (OWN, call, False),
    "inside the layer": (call, OWN, False),
    "reentrant inside": (call, REENTRANT, False),
}


def assert_each_mask_is_drawn_twice(devices, how, draw):
    around, inside, recompute = REPLAYS[how]
    masks = []
    layers = [
        Masked(lambda mask: masks.append(tuple(mask.flatten().tolist())), draw, inside) for _ in range(4)
    ]
    pipe = pipeline(Stack(layers, partial(in_order, wrap=around)), devices, recompute=recompute)
    for _ in range(3):
        masks.clear()
        pipe.forward_backward(late_batch(), squared_error)
        # Two devices with one seed may draw the same mask, so it can be there four times.
        assert len(masks) == 24 and all(masks.count(mask) in (2, 4) for mask in masks)


@pytest.mark.parametrize("how", REPLAYS)
def test_a_replay_draws_the_numbers_of_a_late_draw(devices, how):
    assert_each_mask_is_drawn_twice(devices[:2], how, torch.rand_like)


def test_a_recomputed_layer_that_rewinds_the_generator_itself():
    assert_each_mask_is_drawn_twice(["cpu", "cpu"], "recompute", twice_the_same_mask)


def fused_kernel(like):
    """As one of CUDA's does, it takes its numbers from the device's generator, past the dispatcher."""
    module, generator = torch.get_device_module(like.device), torch.Generator(like.device)
    generator.set_state(module.get_rng_state(like.device))
    noise = torch.empty_like(like).uniform_(generator=generator)
    module.set_rng_state(generator.get_state(), like.device)
    return noise


def test_a_late_draw_that_cannot_be_intercepted_is_reported(accelerators):
    layers = [Branching(lambda _, h: h * fused_kernel(h)) for _ in range(2)]
    model = Stack(layers, lambda model, x: OWN(lambda x: in_order(model, x), x))
    pipe = pipeline(model, accelerators[:2])
    pipe.forward_backward(torch.rand(2, 8, WIDTH).unbind(), squared_error)
    with pytest.warns(UserWarning, match="drew random numbers in a new place"):
        pipe.forward_backward(late_batch(), squared_error)


@pytest.mark.parametrize("how", REPLAYS)
@pytest.mark.distinct_devices(2)  # a checkpoint that comes late too takes no lock on a shared generator
def test_such_a_draw_is_replayed_where_each_layer_has_its_own_checkpoint(accelerators, how):
    assert_each_mask_is_drawn_twice(accelerators[:2], how, fused_kernel)


@pytest.mark.parametrize("phase", ["forward", "recompute"])
@pytest.mark.distinct_devices(2)  # on one card, recomputed layers take turns at its generator
def test_recomputed_layers_overlap(devices, phase):
    script, batch = Script(), numbered(4)
    pipe = pipeline(script.model(2), devices[:2], schedule="gpipe", recompute=True)
    pipe.forward_backward(batch, script.loss)
    chunks = (1, 0) if phase == "forward" else (0, 1)
    met = script.meet((phase, 0, chunks[0]), (phase, 1, chunks[1]))
    pipe.forward_backward(batch, script.loss)
    assert len(met) == 2


# Attributes that change between steps


def probes(pipe, compute_loss, steps, before_step):
    """For each step, whether a chunk went ahead alone, which is the only time that the mode is on."""
    found = []

    def loss(model, chunk):
        found[-1] |= torch._C._len_torch_function_stack() > 0
        return compute_loss(model, chunk)

    for step in range(steps):
        before_step(step)
        found.append(False)
        pipe.forward_backward(late_batch(), loss)
    return found


@pytest.mark.parametrize("value", [int, str])
def test_a_step_counter_that_no_code_reads_costs_one_more_probe(value):
    pipe = pipeline(linears(4), ["cpu", "cpu"])
    found = probes(pipe, squared_error, 12, lambda step: setattr(pipe.model, "global_step", value(step)))
    assert found == [True, True] + [False] * 10


def test_a_step_counter_that_is_read_is_probed_at_every_step_and_says_so():
    def compute_loss(model, chunk):
        return squared_error(model, chunk) * (model.global_step > 3)

    pipe = pipeline(linears(4), ["cpu", "cpu"])
    with pytest.warns(UserWarning, match="global_step changes between steps") as caught:
        found = probes(pipe, compute_loss, 12, lambda step: setattr(pipe.model, "global_step", step))
    assert all(found) and len(caught) == 1


def test_a_loss_that_closes_over_a_changing_string_says_so():
    def tagged(tag):
        return lambda model, chunk: (squared_error(model, chunk), tag)

    pipe = Pipeline(linears(4), ["cpu", "cpu"], chunks=4)
    with pytest.warns(UserWarning, match="no two calls look alike"):
        for step in range(10):
            pipe.forward_backward(late_batch(), tagged(f"step {step}"))


def test_late_draws_beside_higher_order_operators():
    """Intercepting draws must leave PyTorch's other machinery alone."""

    def compute_loss(model, chunk):
        gain = torch.cond(chunk[1].sum() > 0, torch.sin, torch.cos, (chunk[1],))
        return functional.mse_loss(model(chunk[0]), gain)

    assert_trains_like_a_loop(
        linears(2), ["cpu", "cpu"], late_batch(), compute_loss, recompute=True, chunks=1
    )
    torch.compiler.reset()
