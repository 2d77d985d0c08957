"""A model that streams its weights gets the plain model's gradient, however it is called."""

import copy
import io
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pipehelper import Pipeline, parallelize
from tests.offload.tools import language_model, room_for, streamed_weights, streaming
from tests.overlap import overlapping
from tests.slices.tools import chunks_run
from tests.support import (
    Block,
    assert_same_gradients,
    assert_trains_like_unsplit,
    gradients,
    language_loss,
    tokens,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def with_reference(model):
    return model, copy.deepcopy(model)


def assert_streams_exactly(model, devices, compute_loss=language_loss, **options):
    pipe = assert_trains_like_unsplit(model, devices, tokens(), compute_loss, **room_for(2, model), **options)
    assert len(pipe.plan.streamed) > 2
    return pipe


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_step(accelerators, count):
    model = language_model(12)
    before = dict(model.named_parameters(remove_duplicate=False))
    pipe = assert_streams_exactly(model, accelerators[:count])
    assert all(weight.grad.is_cpu for weight in streamed_weights(pipe))
    assert list(model.state_dict()) == list(before)
    assert all(weight is before[name] for name, weight in model.named_parameters(remove_duplicate=False))
    if count > 1:
        with overlapping(model, backward=True):
            pipe.forward_backward(tokens(), language_loss)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("way", ["pipe", "direct", "parallelize", "checked step"])
def test_gradients_accumulate_over_calls(accelerators, way, count):
    (model, reference), devices = with_reference(language_model()), accelerators[:count]
    if way == "parallelize":
        pipe = Pipeline.of(parallelize(model, devices, chunks=3, **room_for(2, model)))
    else:
        pipe = streaming(model, devices, chunks=3, check=way == "checked step")
    for batch in [tokens() for _ in range(3)]:
        language_loss(reference, batch).backward()
        if way == "checked step":
            pipe.forward_backward(batch, language_loss)
        else:
            language_loss(pipe if way == "pipe" else model, batch).backward()
        assert_same_gradients(model, reference)
    assert pipe.plan.streamed
    with torch.no_grad(), chunks_run(pipe, 1 if way == "direct" else 3):
        pipe(batch["ids"]) if way in ("pipe", "checked step") else model(batch["ids"])
    assert pipe.verify(batch, language_loss)


@pytest.mark.parametrize("through", ["pipe", "model"])
def test_two_calls_share_one_backward_pass_which_may_be_repeated(accelerators, through):
    (model, reference), batches = with_reference(language_model()), [tokens(), tokens(4)]
    pipe = streaming(model, accelerators[:2], chunks=2)
    for each in (reference, pipe if through == "pipe" else model):
        loss = language_loss(each, batches[0]) * language_loss(each, batches[1])
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same_gradients(model, reference)


def test_a_loss_that_calls_the_model_twice(accelerators):
    def compute_loss(model, batch):
        with torch.no_grad():
            shift = model(batch["ids"].flip(1)).mean(-1, keepdim=True)
        return (model(batch["ids"]) - model(batch["ids"].roll(1, 1)) + shift).square().mean()

    assert_streams_exactly(language_model(), accelerators[:2], compute_loss, weight=lambda x: len(x["ids"]))


def test_a_penalty_finds_the_hosts_weights_while_another_chunk_runs_their_layer(accelerators):
    def compute_loss(model, batch):
        loss = language_loss(model, batch)
        if meets and meets.pop():
            inside.wait()
        penalty = sum(weight.square().sum().cpu() for weight in model.parameters())
        seen.update(weight.device.type for weight in model.get_submodule(name).parameters())
        done.set()
        return loss + 0.01 * penalty

    def meet(*_):
        calls.append(None)
        if len(calls) == 2 and armed:
            inside.wait()
            assert done.wait(20)

    model, inside, done = language_model(), threading.Barrier(2, timeout=20), threading.Event()
    meets, calls, armed, seen, name = [], [], [], set(), "layers.6"
    model.layers[6].up.register_forward_pre_hook(meet)
    pipe = assert_streams_exactly(model, accelerators[:2], compute_loss)
    assert name in pipe.plan.streamed
    expected = gradients(model)
    model.zero_grad(), calls.clear(), done.clear(), seen.clear(), meets.append(True), armed.append(True)
    torch.manual_seed(0), language_model()
    pipe.forward_backward(tokens(), compute_loss)
    assert seen == {"cpu"}
    torch.testing.assert_close(gradients(model), expected)


def test_autograd_grad(accelerators):
    (model, reference), batch = with_reference(language_model()), tokens()
    pipe = streaming(model, accelerators[:2], chunks=2)
    found = torch.autograd.grad(language_loss(pipe, batch), list(model.parameters()))
    expected = torch.autograd.grad(language_loss(reference, batch), list(reference.parameters()))
    torch.testing.assert_close(found, expected, check_device=False)
    assert all(weight.grad is None for weight in model.parameters())
    with pytest.warns(UserWarning, match="only from backward"):
        language_loss(model, batch).backward(inputs=list(model.parameters()))
    with pytest.raises(RuntimeError, match="differentiated twice"):
        torch.autograd.grad(language_loss(model, batch), model.embed.weight, create_graph=True)


@pytest.mark.parametrize("way", ["step", "pipe", "direct"])
def test_a_hook_sees_the_whole_gradient_once(accelerators, way):
    (model, reference), batch, seen = with_reference(language_model()), tokens(), []
    pipe = streaming(model, accelerators[:2], chunks=3)
    weights = streamed_weights(pipe)
    for weight in weights:
        weight.register_hook(lambda gradient, weight=weight: seen.append((weight, gradient)))
    if way == "step":
        pipe.forward_backward(batch, language_loss)
    else:
        language_loss(pipe if way == "pipe" else model, batch).backward()
    language_loss(reference, batch).backward()
    assert_same_gradients(model, reference)
    assert len(seen) == len(weights)
    assert all(torch.equal(weight.grad, gradient) for weight, gradient in seen)


def test_compiled_layers(accelerators):
    warnings.filterwarnings("ignore", "The .grad attribute")  # the compiler reads it

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model, graphs = language_model(), []
    reference, batch = copy.deepcopy(model), tokens(8)
    language_loss(reference, batch).backward()
    for layer in model.layers:
        layer.compile(backend=backend)
    pipe, counts = streaming(model, accelerators[:1], chunks=2), []
    for _ in range(3):
        model.zero_grad()
        pipe.forward_backward(batch, language_loss)
        assert_same_gradients(model, reference)
        counts.append(len(graphs))
    assert 0 < counts[1] == counts[2] <= 4


def test_dropout_draws_as_it_does_without_streaming(accelerators):
    (model, resident), batch = with_reference(language_model(dropout=0.3)), tokens()
    for pipe in (
        streaming(model, accelerators[:2], chunks=3),
        Pipeline(resident, accelerators[:2], chunks=3),
    ):
        torch.manual_seed(1)
        pipe.forward_backward(batch, language_loss)
    assert_same_gradients(model, resident)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("where", ["around", "inside"])
def test_the_models_own_checkpoints(accelerators, where, reentrant):
    class Inside(Block):
        def forward(self, x, mask):
            return checkpoint(super().forward, x, mask, use_reentrant=reentrant)

    def around(ids):
        x = model.embed(ids)
        for layer in model.layers:
            x = checkpoint(layer, x, (ids > 0).unsqueeze(-1).float(), use_reentrant=reentrant)
        return model.head(model.norm(x))

    (model, reference), batch = with_reference(language_model()), tokens()
    language_loss(reference, batch).backward()
    for layer in model.layers if where == "inside" else ():
        layer.__class__ = Inside
    if where == "around":
        model.forward = around
    pipe = streaming(model, accelerators[:2], chunks=2)
    for step in range(3):
        model.zero_grad()
        pipe.forward_backward(batch, language_loss) if step < 2 else language_loss(model, batch).backward()
        assert_same_gradients(model, reference)


def test_a_layer_may_return_its_weight_and_have_any_layout(accelerators):
    class Layer(nn.Module):
        def __init__(self, is_view):
            super().__init__()
            self.is_view = is_view
            self.matrix, self.shift = nn.Parameter(torch.randn(32, 32).T / 8), nn.Parameter(torch.randn(32))
            self.scale, self.nothing = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.empty(0))

        def forward(self, x):
            return (x @ self.matrix).tanh() * self.scale, self.shift[None] if self.is_view else self.shift

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Layer(index % 3) for index in range(8))

        def forward(self, x):
            shifts = []
            for layer in self.layers:
                x, shift = layer(x)
                shifts.append(shift)
            return x + sum(shift.sin() for shift in shifts)

    model = Model()
    loss, options = lambda model, x: model(x).square().mean(), room_for(2, model)
    assert assert_trains_like_unsplit(
        model, accelerators[:2], torch.randn(8, 32), loss, **options
    ).plan.streamed


@pytest.mark.parametrize("how", ["in place", "assigned"])
def test_a_write_to_a_streamed_weight_is_refused(accelerators, how):
    def write(module, _):
        with torch.no_grad():
            module.bias.mul_(2) if how == "in place" else setattr(
                module, "bias", nn.Parameter(module.bias * 2)
            )

    model, reference = with_reference(language_model())
    pipe = streaming(model, accelerators[:1])
    model.get_submodule(min(pipe.plan.streamed)).up.register_forward_pre_hook(write)
    with pytest.raises(RuntimeError, match="Make it a buffer"):
        pipe.forward_backward(tokens(), language_loss)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False)


@pytest.mark.parametrize("fused", [False, True])
def test_a_stock_loop_with_clipping_and_a_scaler(accelerators, fused):
    def train(pipe):
        model, device = pipe.model, accelerators[0].type
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-2, fused=fused)
        scaler = torch.amp.GradScaler(device, init_scale=2.0**18, backoff_factor=2.0**-10)
        for batch in batches:
            with torch.autocast(device, torch.float16):
                pipe.forward_backward(batch, language_loss, scaler=scaler)
            if batch is batches[-1]:  # otherwise the step itself unscales
                scaler.unscale_(optimizer)
                assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        assert scaler.get_scale() == 2.0**8  # the first step overflowed
        return optimizer

    (model, resident), batches = with_reference(language_model()), [tokens() for _ in range(3)]
    train(Pipeline(resident, accelerators[:2], chunks=2))
    optimizer = train(pipe := streaming(model, accelerators[:2], chunks=2))
    torch.testing.assert_close(
        model.state_dict(), resident.state_dict(), check_device=False, rtol=0, atol=1e-4
    )
    assert all(optimizer.state[weight]["exp_avg"].is_cpu for weight in streamed_weights(pipe))


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
def test_a_copy_of_the_model_streams_too(accelerators, how):
    (model, reference), batch = with_reference(language_model()), tokens()
    pipe = streaming(model, accelerators[:2])
    pipe.forward_backward(batch, language_loss)
    torch.save(model, file := io.BytesIO())
    twin = (
        copy.deepcopy(model)
        if how == "deepcopy"
        else torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    )
    for each in (twin, reference):
        each.zero_grad()
        language_loss(each, batch).backward()
    assert_same_gradients(twin, reference)
    assert [weight.device for weight in twin.parameters()] == [weight.device for weight in model.parameters()]
