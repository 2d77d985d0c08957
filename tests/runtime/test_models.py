"""Whatever a model's forward does, the gradient is the unsplit model's."""

import copy
import inspect
import io
import pickle
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipehelper import Along, Chunks, Pipeline, Whole
from tests import support
from tests.support import WIDTH, Block, LanguageModel, assert_same_gradients, assert_trains_like_unsplit

pytestmark = pytest.mark.filterwarnings("error")


class Stack(nn.Module):
    """Eight blocks and a forward of the test's choosing."""

    def __init__(self, forward, layer=Block):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(layer() for _ in range(8))
        self.run = forward

    def forward(self, x):
        return self.run(self, self.first(x))


def in_order(model, x):
    for layer in model.layers:
        x = layer(x)
    return x


def long_skips(model, x):
    skips = []
    for layer in model.layers[:4]:
        skips.append(x := layer(x))
    for layer in model.layers[4:]:
        x = layer(x + skips.pop())
    return x


def skips_a_stage(model, x):
    for layer in [*model.layers[:2], *model.layers[5:]]:
        x = layer(x)
    return x


def exits_early(model, x):
    return model.layers[1](model.layers[0](x))


def backwards(model, x):
    for layer in reversed(model.layers):
        x = layer(x)
    return x


def twice(model, x):
    return in_order(model, x) * in_order(model, x.flip(1))


def many_times(model, x):
    for _ in range(10):
        x = in_order(model, x).tanh()
    return x


def by_forward(model, x):
    for layer in model.layers:
        x = layer.forward(x)
    return x


def mixes_between(model, x):
    start, total = x, torch.zeros_like(x)
    for layer in model.layers:
        x = layer(x)
        total += x
        total[:, 0] = start[:, 1]
    return torch.stack([total, start, x]).mean(0) + torch.ones(WIDTH)


def weight_reused_outside(model, x):
    x = functional.linear(x, model.layers[7].down.weight[:, :WIDTH])
    return in_order(model, x) @ model.first.weight.T


def input_reused_after_overwrite(model, x):
    for layer in model.layers:
        before = x
        x = layer(x) + before
    return x


def mask_changed_between_layers(model, x):
    mask = torch.ones_like(x)
    for layer in model.layers:
        with torch.no_grad():
            frozen = layer(x, mask)
        mask[:, :2].mul_(0.5)
        x = layer(x) + frozen
    return x


class Overwrites(Block):
    def forward(self, x):
        return super().forward(x.mul_(0.5).clone())


class Appends(Block):
    def forward(self, x, notes):
        notes["seen"].append(x := super().forward(x))
        notes["last"] = x * 2
        return x


def collects(model, x):
    notes = {"seen": [x]}
    for layer in model.layers:
        x = layer(x, notes)
    return sum(notes["seen"]) + notes["last"]


class Holder:
    def __init__(self, value):
        self.value = value


class ReadsHolder(Block):
    def forward(self, x, holder):
        return super().forward(x) * holder.value


def hides_a_tensor(model, x):
    holder = Holder(x.sigmoid())
    for layer in model.layers:
        x = layer(x, holder)
    return x


FORWARDS = [
    (in_order, Block),
    (long_skips, Block),
    (skips_a_stage, Block),
    (exits_early, Block),
    (backwards, Block),
    (twice, Block),
    (many_times, Block),
    (by_forward, Block),
    (mixes_between, Block),
    (weight_reused_outside, Block),
    (mask_changed_between_layers, Block),
    (input_reused_after_overwrite, Overwrites),
    (collects, Appends),
    (hides_a_tensor, ReadsHolder),
]
forwards = pytest.mark.parametrize(("forward", "layer"), FORWARDS, ids=[f.__name__ for f, _ in FORWARDS])


@forwards
@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
def test_any_forward_trains(devices, forward, layer, schedule):
    model = Stack(forward, layer).double()
    batch = tuple(tensor.double() for tensor in support.pairs(5))
    assert_trains_like_unsplit(model, devices, batch, support.squared_error, schedule=schedule, chunks=3)


@forwards
def test_any_forward_infers(accelerators, forward, layer):
    model, x = Stack(forward, layer).double(), torch.randn(5, WIDTH).double()
    expected = model(x).detach()
    pipe = Pipeline(model, accelerators, chunks=2)
    with torch.inference_mode():
        for call in (pipe, pipe, model):
            torch.testing.assert_close(call(x), expected)


@pytest.mark.parametrize("schedule", ["sequential", "gpipe", "1f1b", "auto"])
def test_any_rows_and_shapes_on_any_step(devices, schedule):
    model = LanguageModel()
    reference = copy.deepcopy(model)
    pipe = Pipeline(model, devices, chunks=4, schedule=schedule)

    def loss(model, chunk):
        return support.language_loss(model, chunk), len(chunk["ids"])

    for length, sizes in [(8, [3, 2, 2, 2]), (13, [1]), (5, [1, 1]), (2, [1, 1, 1]), (4, [2, 1, 1, 1])]:
        batch = support.tokens(sum(sizes), length)
        assert pipe.forward_backward(batch, loss).extras == sizes
        support.language_loss(reference, batch).backward()
        assert_same_gradients(model, reference)


def test_chunks_take_different_ways(devices):
    def by_data(model, x):
        visits = {0: [0, 7], 1: range(8), 2: [4], 3: [*range(8), *range(8)], 4: [6, 2]}[len(x) - 1]
        for index in visits:
            x = model.layers[index](x)
        return x

    model = Stack(by_data)
    reference, chunks = copy.deepcopy(model), [support.pairs(rows) for rows in range(1, 6)]
    pipe = Pipeline(model, devices, schedule="zb-h1", timeout=60)
    for _ in range(3):
        pipe.forward_backward(Chunks(chunks), support.squared_error)
        for chunk in chunks:
            (support.squared_error(reference, chunk) * len(chunk[0]) / 15).backward()
        assert_same_gradients(model, reference)
        chunks.append(chunks.pop(0))


def test_in_place_layers_at_every_boundary(devices):
    layers = [layer for _ in range(4) for layer in (nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH))]
    options = {"balance": [2, 2, 2, 2], "schedule": "zb-h1"}
    assert_trains_like_unsplit(
        nn.Sequential(*layers), devices, support.pairs(), support.squared_error, **options
    )


@pytest.mark.parametrize(
    "frozen", [("embed", "layers.0", "layers.1", "layers.2"), ("layers.3", "layers.4", "norm")]
)
def test_frozen_layers(devices, frozen):
    model = LanguageModel()
    for name in frozen:
        model.get_submodule(name).requires_grad_(False)
    assert_trains_like_unsplit(model, devices, support.tokens(), support.language_loss, schedule="zb-h1")


@pytest.mark.parametrize("options", [{}, {"padding_idx": 3}, {"sparse": True}, {"max_norm": 100.0}])
def test_embeddings(options):
    model, batch = LanguageModel(tied=False), support.tokens()
    model.embed = nn.Embedding(support.VOCABULARY, WIDTH, **options)
    reference = copy.deepcopy(model)
    pipe = Pipeline(model, ["cpu", "cpu"], chunks=3, schedule="zb-h1")
    for _ in range(2):
        pipe.forward_backward(batch, support.language_loss)
        support.language_loss(reference, batch).backward()
    torch.testing.assert_close(model.embed.weight.grad.to_dense(), reference.embed.weight.grad.to_dense())
    found, expected = (
        torch.autograd.grad(call(batch["ids"]).sum(), owner.embed.weight)[0]
        for call, owner in [(pipe, model), (reference, reference)]
    )
    torch.testing.assert_close(found.to_dense(), expected.to_dense())


def test_one_layer_in_every_stage(devices):
    model = LanguageModel()
    model.layers = nn.ModuleList([model.layers[0], model.layers[1]] * 4)
    options = {"schedule": "zb-h1", "balance": [2, 2, 2, 2]}
    assert_trains_like_unsplit(model, devices, support.tokens(), support.language_loss, **options)


def test_a_stage_that_is_all_head(devices):
    options = {"balance": [3, 3, 2, 0], "schedule": "zb-h1"}
    pipe = assert_trains_like_unsplit(
        LanguageModel(), devices, support.tokens(), support.language_loss, **options
    )
    with pipe.profile() as profile:
        pipe.forward_backward(support.tokens(), support.language_loss)
    assert all(profile.busy)


def test_host_and_accelerator_together(accelerators):
    for devices in (
        ["cpu", accelerators[0]],
        [accelerators[0], "cpu", accelerators[1]],
        [accelerators[0]] * 2,
    ):
        assert_trains_like_unsplit(LanguageModel(), devices, support.tokens(), support.language_loss)


def test_inputs_may_be_anywhere_and_get_their_gradient(accelerators):
    model, (x, y) = support.mlp(), support.pairs()
    reference, expected = copy.deepcopy(model), x.clone().requires_grad_()
    support.squared_error(reference, (expected.exp(), y)).backward()
    pipe = Pipeline(model, accelerators, chunks=4)
    for device in ("cpu", accelerators[0], accelerators[2]):
        leaf = x.clone().to(device).requires_grad_()
        pipe.forward_backward((leaf.exp(), y.to(device)), support.squared_error)
        torch.testing.assert_close(leaf.grad.cpu(), expected.grad)
        assert pipe(leaf).device == leaf.device


def test_markers_say_how_to_cut(devices):
    @dataclass
    class Batch:
        x: torch.Tensor
        mixing: torch.Tensor
        empty: dict

    def loss(model, batch):
        return (model(batch.x) @ batch.mixing).square().mean()

    model, x, mixing = support.mlp(), torch.randn(3, WIDTH, WIDTH), torch.randn(WIDTH, WIDTH)
    reference = copy.deepcopy(model)
    loss(reference, Batch(x, mixing, {})).backward()
    result = Pipeline(model, devices, chunks=4).forward_backward(Batch(Along(x, 1), Whole(mixing), {}), loss)
    assert len(result.chunk_losses) == 4
    assert_same_gradients(model, reference)


def test_rows_that_disagree_are_refused_by_path():
    pipe = Pipeline(support.mlp(), ["cpu", "cpu"], chunks=2)
    with pytest.raises(ValueError, match=r"\['extra'\]\[1\]"):
        pipe.forward_backward({"x": torch.ones(4, 2), "extra": [None, torch.ones(3)]}, support.squared_error)


def test_the_model_stays_itself(devices):
    model, batch = LanguageModel(), support.tokens()
    parameters, keys, expected = list(model.parameters()), list(model.state_dict()), model(batch["ids"])
    signature = inspect.signature(model.forward)
    Pipeline(model, devices, chunks=2).forward_backward(batch, support.language_loss)
    assert type(model) is LanguageModel
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == keys
    assert model.head.weight is model.embed.weight
    assert inspect.signature(model.forward) == signature

    file = io.BytesIO()
    torch.save(model, file)
    on_host = torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=False)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), on_host, copy.deepcopy(model).cpu()]
    torch.testing.assert_close(model(batch["ids"]), expected)
    nn.init.zeros_(model.layers[5].up.weight)  # a copy computes with its own weights
    for other in copies:
        torch.testing.assert_close(other(batch["ids"]), expected)


def test_a_second_pipeline_replaces_the_first(devices):
    model, batch = LanguageModel(), support.tokens()
    reference = copy.deepcopy(model)
    support.language_loss(reference, batch).backward()
    first = Pipeline(model, devices, chunks=2)
    Pipeline(model, devices[:1:-1], chunks=3).forward_backward(batch, support.language_loss)
    assert_same_gradients(model, reference)
    with pytest.raises(RuntimeError, match="newer Pipeline"):
        first(batch["ids"])


def test_a_model_that_was_moved_away_is_refused(accelerators):
    pipe = Pipeline(support.mlp(), accelerators)
    pipe.model.cpu()
    with pytest.raises(RuntimeError, match="moved"):
        pipe(torch.ones(2, WIDTH))
