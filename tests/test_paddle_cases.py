"""What Paddle's pipeline tests and its FakeMicroDataset cover (release 3.3.1), under their names.

As there, a case has two stages, and matches if its losses are the unsplit model's for five optimizer steps.
"""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipehelper import Chunks, Pipeline, load_checkpoint, save_checkpoint
from tests.support import (
    VOCABULARY,
    WIDTH,
    Block,
    assert_same_gradients,
    gradients,
    mlp,
    pairs,
    squared_error,
)

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def two(devices):
    return devices[:2]


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def train(model, pipe, batches, compute_loss, optimizer, *, scaler=None, clip=None, cast=None):
    """Paddle's `train_batch` on each batch, with or without a pipeline. It returns the losses."""
    kind = next(model.parameters()).device.type
    scaler = scaler or torch.amp.GradScaler(kind, enabled=False)
    losses = []
    for batch in batches:
        with torch.autocast(kind, cast, enabled=cast is not None):
            if pipe is None:
                loss = compute_loss(model, batch)
            else:
                loss = pipe.forward_backward(batch, compute_loss, scaler=scaler).loss
        if pipe is None:
            scaler.scale(loss).backward()
        if clip is not None:
            scaler.unscale_(optimizer)
            assert nn.utils.clip_grad_norm_(model.parameters(), clip) > clip
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def assert_matches(model, two, batch, compute_loss, *, optimizer=sgd, scale=None, rtol=1e-5, **options):
    def losses(model, pipe, kind):
        scaler = scale and torch.amp.GradScaler(kind, init_scale=scale)
        return train(model, pipe, [batch] * 5, compute_loss, optimizer(model), scaler=scaler, **options)

    expected = losses(copy.deepcopy(model), None, "cpu")
    pipe = Pipeline(model, two, chunks=4, schedule="1f1b")
    assert losses(model, pipe, two[0].type) == pytest.approx(expected, rel=rtol)
    assert expected[-1] != pytest.approx(expected[0], rel=2 * rtol)  # or the steps would prove nothing
    return pipe


def alexnet():
    def convolution(pooled):
        return [nn.Conv2d(3, 3, 3, padding=1), nn.ReLU(), *[nn.MaxPool2d(2)] * pooled]

    features = [layer for pooled in (1, 1, 0, 0, 1) for layer in convolution(pooled)]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(3, 10))


@pytest.mark.parametrize(("balance", "tensors"), [([7, 8], [6, 6]), ([4, 11], [4, 8])])
@pytest.mark.parametrize("built_on", ["cpu", "meta"])  # the meta device does the work of LayerDesc
def test_pp_layer(two, balance, tensors, built_on):
    with torch.device(built_on):
        model = alexnet()
    before = copy.deepcopy(model.state_dict())
    pipe = Pipeline(model, two, balance=balance, chunks=2)
    homes = [
        [parameter.device for name in stage.layers for parameter in model.get_submodule(name).parameters()]
        for stage in pipe.plan.stages
    ]
    assert homes == [[device] * count for device, count in zip(two, tensors, strict=True)]
    assert list(model.state_dict()) == list(before)
    if built_on == "cpu":
        torch.testing.assert_close(model.state_dict(), before, check_device=False, rtol=0, atol=0)
    plain, images = alexnet(), torch.randn(4, 3, 8, 8)
    plain.load_state_dict(model.state_dict())
    torch.testing.assert_close(pipe(images), plain(images))


class Entry(nn.Module):
    """A function of the previous entry's whole result, and of any modules that it is given."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)

    def forward(self, previous):
        return self.function(*self.parts, *previous)


def test_tuple_inputs(two):
    model = nn.Sequential(
        Entry(lambda embed, ids, scale: (embed(ids) * scale, ids), nn.Embedding(VOCABULARY, WIDTH)),
        *(Entry(lambda block, x, ids: (block(x), ids), Block()) for _ in range(2)),
        Entry(lambda head, x, ids: (head(x), x[ids > 0].sum() / ids.numel()), nn.Linear(WIDTH, VOCABULARY)),
    ).double()

    def compute_loss(model, batch):
        (logits, penalty), (classes, emphasis) = model(batch[0]), batch[1]
        return (functional.cross_entropy(logits, classes, reduction="none") * emphasis).mean() + penalty / 10

    ids, classes = torch.randint(VOCABULARY, (2, 8))
    batch = (ids, torch.rand(8, 1).double()), (classes, torch.rand(8).double())
    assert_matches(model, two, batch, compute_loss, rtol=1e-7)


def large_error(model, batch):
    return functional.mse_loss(model(batch[0]).float(), 3 + batch[1].float())


def test_amp(two):
    model, batch = nn.Sequential(Block(), Block()), pairs(8)
    pipe = assert_matches(model, two, batch, large_error, scale=32, clip=1.0, cast=torch.float16, rtol=5e-5)

    # An overflow on the first stage alone makes both skip the step.
    model[0].up.bias.register_hook(lambda gradient: gradient * torch.inf)
    scaler, before = torch.amp.GradScaler(two[0].type, init_scale=32), copy.deepcopy(model.state_dict())
    train(model, pipe, [batch], large_error, sgd(model), scaler=scaler, cast=torch.float16)
    assert scaler.get_scale() == 16
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def test_fp16_and_bf16(two, dtype):
    """With no scaler: PyTorch's refuses to unscale float16 gradients."""
    model, batch = nn.Sequential(Block(), Block()).to(dtype), [x.to(dtype) for x in pairs(8)]
    assert_matches(model, two, batch, large_error, clip=1.0, rtol=5e-3)


def test_transformer(two):
    def attend(layer, x, mask, unused, embedded):
        return layer(x + embedded, src_key_padding_mask=mask), mask, unused, embedded

    model = nn.Sequential(
        Entry(lambda embed, ids, *rest: (x := embed(ids), *rest, x), nn.Embedding(VOCABULARY, WIDTH)),
        *(Entry(attend, nn.TransformerEncoderLayer(WIDTH, 2, 16, 0.0, batch_first=True)) for _ in range(4)),
        Entry(lambda x, *_: x),
    )
    ids, padding = torch.randint(VOCABULARY, (8, 5)), torch.arange(5) > torch.randint(5, (8, 1))
    batch = (ids, padding, torch.arange(8)), torch.randn(8, 5, WIDTH)
    pipe = assert_matches(model, two, batch, squared_error)
    assert pipe.plan.balance == (3, 3)  # what seg_method="layer:..." asks for: two transformer layers each
    assert_eval_loss_is_train_loss(pipe, batch, squared_error)


def assert_eval_loss_is_train_loss(pipe, batch, compute_loss):
    trained = pipe.forward_backward(batch, compute_loss).loss
    pipe.model.eval()
    with torch.no_grad():
        torch.testing.assert_close(pipe.forward_backward(batch, compute_loss).loss, trained)


def test_save_load(two, tmp_path):
    def begin():
        model = nn.Sequential(*(Block(dropout=0.1) for _ in range(2)))
        return model, Pipeline(model, two, chunks=4), torch.optim.Adam(model.parameters(), 0.01)

    batches = [pairs(8) for _ in range(7)]
    model, pipe, optimizer = begin()
    train(model, pipe, batches[:2], squared_error, optimizer)
    save_checkpoint(tmp_path / "run.pt", model=model, optimizer=optimizer)
    losses = train(model, pipe, batches[2:], squared_error, optimizer)
    model, pipe, optimizer = begin()
    load_checkpoint(tmp_path / "run.pt", model=model, optimizer=optimizer)
    assert train(model, pipe, batches[2:], squared_error, optimizer) == losses


@pytest.mark.parametrize(("interval", "again"), [(1, 4), (2, 2)])
def test_recompute(two, interval, again):
    model, batch, calls = nn.Sequential(*(Block(dropout=0.5) for _ in range(4))), pairs(8), []
    for block in model:
        block.norm.register_forward_pre_hook(lambda *_: calls.append(None))
    found = []
    for recompute in (False, interval):
        torch.manual_seed(1)
        model.zero_grad()
        Pipeline(model, two, chunks=4, recompute=recompute).forward_backward(batch, squared_error)
        found.append(gradients(model))
    torch.testing.assert_close(*found)
    assert len(calls) == 4 * (2 * len(model) + again)


def momentum_in_groups(model):
    groups = [{"params": model[0].parameters(), "lr": 0.02}, {"params": model[1].parameters()}]
    return torch.optim.SGD(groups, 0.1, momentum=0.9)


@pytest.mark.parametrize("optimizer", [sgd, momentum_in_groups])
def test_clip_grad(two, optimizer):
    assert_matches(nn.Sequential(Block(), Block()), two, pairs(8), large_error, optimizer=optimizer, clip=0.5)


@pytest.mark.parametrize("rows", [[2, 2, 2, 2], [1, 4, 3]])
def test_unbalanced_data(two, rows):
    model, whole = mlp(2), pairs(8)
    reference, batch = copy.deepcopy(model), [Chunks(side.split(rows)) for side in whole]
    squared_error(reference, whole).backward()
    assert_eval_loss_is_train_loss(Pipeline(model, two), batch, squared_error)
    assert_same_gradients(model, reference)


def test_return_micro_batch_loss(two):
    def both(model, batch):
        output = model(batch[0])
        return functional.mse_loss(output, batch[1]), functional.l1_loss(output, batch[1])

    model, batch = mlp(2), pairs(8)
    reference = copy.deepcopy(model)
    errors = (reference(batch[0]) - batch[1]).view(4, -1)
    errors.square().mean().backward()
    result = Pipeline(model, two, chunks=4).forward_backward(batch, both)
    torch.testing.assert_close(result.chunk_losses.cpu(), errors.square().mean(1))
    torch.testing.assert_close(torch.stack(result.extras).cpu(), errors.abs().mean(1))
    torch.testing.assert_close(result.chunk_losses.mean(), result.loss, rtol=1e-6, atol=0)
    assert_same_gradients(model, reference)  # of the first loss alone


def copies(log):
    """Between which devices, each an index or "cpu", data was copied."""
    return {(e.source.partition("/")[0], e.target.partition("/")[0]) for e in log if e.kind == "copy"}


def test_eager_connect(virtual):
    """No flag is needed: both directions of a link are opened, and tried, before the first step."""
    with virtual.trace() as log:
        Pipeline(mlp(2), [0, 1])
    assert {("0", "1"), ("1", "0")} <= copies(log)


def test_shared_layer(two):
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.Linear(WIDTH, VOCABULARY))
    model[3].weight = model[0].weight
    batch = tuple(torch.randint(VOCABULARY, (2, 8)))
    assert_matches(
        model, two, batch, lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1])
    )


# FakeMicroDataset

X, LABELS = torch.arange(6.0 * WIDTH).view(6, WIDTH), torch.arange(6)
RAGGED = [torch.ones(rows, length, WIDTH) for rows, length in [(2, 3), (1, 5), (3, 1)]]


def micro_batches(data, devices):
    """What `compute_loss` is given for each of at most three chunks."""
    pipe = Pipeline(mlp(2), devices, chunks=3)
    return pipe.forward_backward(data, lambda model, chunk: (model(X).mean(), chunk)).extras


@pytest.mark.parametrize(
    ("data", "piece"),
    [
        ([X, -X], lambda rows, i: [X[rows], -X[rows]]),
        ([(X, None, -X), (None, X)], lambda rows, i: [(X[rows], None, -X[rows]), (None, X[rows])]),
        ([{"x": X, "mask": None}, {"y": X}], lambda rows, i: [{"x": X[rows], "mask": None}, {"y": X[rows]}]),
        ([X, None], lambda rows, i: [X[rows], None]),
        ([None, X], lambda rows, i: [None, X[rows]]),
        ([Chunks(RAGGED), Chunks(RAGGED)], lambda rows, i: [RAGGED[i], RAGGED[i]]),
        ([(Chunks(X.split(2)), X), None], lambda rows, i: [(X[rows], X[rows]), None]),
        ([{"x": Chunks(X.split(2))}, X], lambda rows, i: [{"x": X[rows]}, X[rows]]),
        # Paddle refuses the rest.
        ([X, LABELS], lambda rows, i: [X[rows], LABELS[rows]]),
        ([((X, X), X), None], lambda rows, i: [((X[rows], X[rows]), X[rows]), None]),
        ([X, X, X], lambda rows, i: [X[rows]] * 3),
        ([X[:5], None], lambda rows, i: [X[:5][rows], None]),
    ],
    ids=[
        *("tensors", "tuples", "dicts", "no labels", "no inputs", "split", "split in a tuple"),
        *("split in a dict", "class labels", "nested", "three parts", "uneven"),
    ],
)
def test_micro_dataset(two, data, piece):
    found, expected = micro_batches(data, two), [piece(slice(2 * i, 2 * i + 2), i) for i in range(3)]
    torch.testing.assert_close(found, expected, check_device=False)
    assert list(map(type, found[0])) == list(map(type, expected[0]))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([X, LABELS[:4]], r"batch\[1\] has shape \[4\], but the batch has 6 rows"),
        ([Chunks(X.split(2)), Chunks(X.split(3))], "has 2 pieces, but the batch has 3"),
        ([None, None], "The batch is empty"),
    ],
)
def test_micro_dataset_refusals(data, message):
    with pytest.raises(ValueError, match=message):
        micro_batches(data, ["cpu", "cpu"])


def test_micro_dataset_gives_a_middle_stage_no_data(virtual):
    pipe, batch = Pipeline(mlp(3), [0, 1, 2], chunks=3), (X, LABELS)

    def compute_loss(model, chunk):
        return functional.cross_entropy(model(chunk[0]), chunk[1])

    pipe.forward_backward(batch, compute_loss)
    with virtual.trace() as log:
        pipe.forward_backward(batch, compute_loss)
    assert {target for source, target in copies(log) if source == "cpu"} == {"0", "2"}


def test_micro_dataset_slices_keep_their_gradient(two):
    model, (x, target) = mlp(2), pairs(6)
    (expected,) = torch.autograd.grad(squared_error(model, (x.requires_grad_(), target)), x)
    Pipeline(model, two, chunks=3).forward_backward((x, target), squared_error)
    torch.testing.assert_close(x.grad, expected)
