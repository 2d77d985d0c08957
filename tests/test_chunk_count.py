"""The default number of chunks, and what is said when calls run as one chunk."""

import copy

import pytest
import torch
import transformers
from torch import nn

from pipehelper import Chunks, Pipeline, load_checkpoint, save_checkpoint
from pipehelper.placement import TokenCounter, default_chunks
from tests.support import assert_same_gradients, mlp, pairs, squared_error

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TWO, WIDTH = ["cpu", "cpu"], 256  # on these, a chunk takes about 300 tokens


class Unfolding(nn.Module):
    """It makes `tokens` of each row, which no shape of the batch shows."""

    def __init__(self, tokens, dropout=0.0):
        super().__init__()
        self.queries = nn.Parameter(torch.randn(tokens, WIDTH))
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(dropout)) for _ in range(2)
        )

    def forward(self, x):
        x = x[:, None] + self.queries
        for layer in self.layers:
            x = layer(x)
        return x.mean(1)


@pytest.mark.parametrize(
    ("devices", "tokens", "chunks"),
    [(2, 512, 1), (2, 8192, 8), (4, 8192, 8), (8, 8192, 6), (8, 2048, 2), (8, 10**6, 32), (1, 10**6, 1)],
)
def test_on_accelerators_llama_8b_gets_the_chunks_that_were_simulated(devices, tokens, chunks):
    assert default_chunks(tokens * 218e6, [torch.device("cuda", index) for index in range(devices)]) == chunks


def chunks_of(pipe, batch, loss=squared_error):
    return len(pipe.forward_backward(batch, loss).chunk_losses)


def rows_seen_by(layer):
    rows = []
    layer.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    return rows


@pytest.mark.parametrize(
    ("stem", "shape", "tokens"),
    [
        (nn.Linear(64, 512), (2, 100, 64), 200),
        (nn.Conv1d(80, 512, 3), (2, 80, 3000), 6000),
        (nn.Conv2d(3, 512, 16, 16), (2, 3, 224, 224), 392),
        (nn.Conv3d(16, 512, (1, 2, 2), (1, 2, 2)), (2, 16, 5, 8, 8), 160),
        (nn.Conv1d(1, 512, 10, 5), (2, 51200), 200),
    ],
)
def test_tokens_are_guessed_by_the_weights_that_read_the_input(stem, shape, tokens):
    with torch.device("meta"):
        counter = TokenCounter(nn.Sequential(stem, nn.Linear(512, 512), nn.Linear(512, 512)))
        assert counter.count([torch.empty(2), torch.empty(shape), torch.empty(2, 9000).long()]) == tokens


def test_the_first_call_goes_by_every_tensor_of_the_batch():
    x, time = torch.randn(8, 128, WIDTH), torch.rand(8)
    for batch in ({"x": x, "time": time}, {"time": time, "x": x}, {"x": x.flatten(1)}):
        pipe = Pipeline(mlp(2, WIDTH), TWO)
        assert chunks_of(pipe, batch, lambda m, c: m(c["x"].view(-1, 128, WIDTH)).square().mean()) == 3


@pytest.mark.parametrize("check", [False, True])
def test_later_calls_go_by_what_the_layers_received(check):
    model, batch = Unfolding(128), pairs(8, WIDTH)
    reference, pipe = copy.deepcopy(model), Pipeline(model, TWO, check=check)
    assert [chunks_of(pipe, batch), chunks_of(pipe, batch), chunks_of(pipe, pairs(16, WIDTH))] == [1, 3, 6]
    model.zero_grad()
    pipe.forward_backward(batch, squared_error)
    squared_error(reference, batch).backward()
    assert_same_gradients(model, reference)


def test_a_guess_that_is_far_too_high_is_corrected_and_a_near_one_is_kept():
    x = torch.randn(8, 320, WIDTH)
    for used, counts in [(160, [8, 8]), (40, [8, 1])]:
        pipe = Pipeline(mlp(2, WIDTH), TWO)
        assert [chunks_of(pipe, x, lambda m, c, n=used: m(c[:, :n]).mean()) for _ in counts] == counts


def test_an_example_is_cut_by_its_measured_work():
    assert Pipeline(Unfolding(128), TWO, example=torch.randn(8, WIDTH)).plan.chunks == 3


@torch.no_grad()
def test_a_checked_call_that_ran_whole_is_measured_too():
    model, x = Unfolding(128), torch.randn(8, WIDTH)
    expected, pipe, rows = model(x), Pipeline(model, TWO, check=True), rows_seen_by(model.layers[0])
    pipe(x)
    assert rows == [8]
    torch.testing.assert_close(pipe(x), expected)
    assert sorted(rows[-3:]) == [2, 3, 3]


def test_an_inner_call_is_counted_by_its_own_module():
    def coupled(model, batch):
        return model(batch[0][:, 0]).softmax(0).square().sum()

    model, batch = Unfolding(128), (torch.randn(8, 128, WIDTH),)
    reference, pipe, rows = (
        copy.deepcopy(model),
        Pipeline(model, TWO, check=True),
        rows_seen_by(model.layers[0]),
    )
    with pytest.warns(UserWarning):
        for _ in range(3):
            model.zero_grad()
            pipe.forward_backward(batch, coupled)
    assert sorted(rows[-3:]) == [2, 3, 3]
    coupled(reference, batch).backward()
    assert_same_gradients(model, reference)


def test_a_run_whose_guess_was_corrected_resumes_bit_for_bit(tmp_path):
    def train(pipe, steps):
        return [pipe.forward_backward(batch, squared_error).loss.item() for _ in range(steps)]

    batch = pairs(8, WIDTH)
    first, second = (Pipeline(Unfolding(128, dropout=0.5), TWO) for _ in range(2))
    train(first, 1)
    save_checkpoint(tmp_path / "run.pt", model=first.model)
    expected = train(first, 2)
    load_checkpoint(tmp_path / "run.pt", model=second.model)
    assert train(second, 2) == expected


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize(
    ("rows", "options", "remedy"),
    [(1, {"chunks": 4}, r"one row.*Chunks"), (8, {}, "too small.*larger batch")],
)
def test_calls_that_keep_running_as_one_chunk_are_named_once(check, rows, options, remedy):
    batch = pairs(rows)
    for call in (lambda pipe: pipe.forward_backward(batch, squared_error), lambda pipe: pipe(batch[0])):
        pipe = Pipeline(mlp(2), TWO, check=check, **options)
        for _ in range(3):
            call(pipe)
        with pytest.warns(UserWarning, match=remedy):
            call(pipe)
        call(pipe)
        assert len(pipe.fallbacks) == 1


def test_a_model_with_one_layer_is_named():
    pipe = Pipeline(nn.Sequential(nn.Linear(8, 8)), TWO)
    with pytest.warns(UserWarning, match="single layer"):
        for _ in range(4):
            pipe(torch.randn(4, 8))


@pytest.mark.parametrize(
    ("devices", "options"), [(TWO, {"chunks": 1}), (TWO, {"schedule": "sequential"}), (["cpu"], {})]
)
def test_one_chunk_that_was_asked_for_is_not_named(devices, options):
    pipe = Pipeline(mlp(2), devices, **options)
    for _ in range(5):
        pipe.forward_backward(pairs(1), squared_error)


def test_odd_small_batches_and_accumulated_rows_are_not_named():
    pipe = Pipeline(mlp(2), TWO, chunks=2, check=True)
    for _ in range(5):
        for batch in (pairs(4), pairs(1), Chunks([pairs(1), pairs(1)])):
            pipe.forward_backward(batch, squared_error)
    assert not pipe.fallbacks


@pytest.mark.parametrize("check", [False, True])
@torch.no_grad()
def test_decoding_is_not_named(check):
    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2
    )
    pipe, token = (
        Pipeline(transformers.LlamaForCausalLM(config).eval(), TWO, check=check),
        torch.tensor([[3]]),
    )
    pipe.generate(token, min_new_tokens=5, max_new_tokens=5)
    cache = pipe(token).past_key_values
    for _ in range(5):
        pipe(token, past_key_values=cache)
    assert not pipe.fallbacks
