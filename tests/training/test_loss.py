"""Chunks are weighted so that the loss and the gradient are the whole batch's."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipehelper import Chunks
from tests.support import (
    VOCABULARY,
    WIDTH,
    LanguageModel,
    assert_same_gradients,
    assert_trains_like_unsplit,
    gradients,
    language_loss,
    mlp,
    pairs,
    squared_error,
    tokens,
)
from tests.training.tools import Stack, assert_close, assert_identical, chunks_of, linears, pipeline


def cross_entropy(logits, targets, **options):
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), **options)


def test_uneven_masked_and_few_chunks_under_every_schedule(devices, schedule):
    """One pipeline, with other rows and lengths at each step. The gradients add up over the calls."""
    model = LanguageModel(8 if schedule in ("interleaved", "zb-v", "v-half") else 4)
    reference, pipe = copy.deepcopy(model), pipeline(model, devices, chunks=5, schedule=schedule)
    for rows, length, masked in [(7, 8, [0, 1, 5]), (1, 13, []), (2, 5, []), (3, 4, [2])]:
        batch = tokens(rows, length)
        batch["labels"][masked] = -100
        expected = language_loss(reference, batch)
        expected.backward()
        result = pipe.forward_backward(batch, language_loss)
        assert_close(result.loss, expected)
        assert result.weight == (batch["labels"] != -100).sum()
        assert_same_gradients(model, reference)


@pytest.mark.parametrize(("counts", "chunks"), [([1, 9], 2), ([9, 2, 5, 1, 3], 2), ([0, 4, 0, 9], 4)])
def test_every_token_counts_the_same(devices, counts, chunks):
    batch = {"ids": tokens(len(counts), 9)["ids"], "labels": tokens(len(counts), 9)["ids"]}
    batch["labels"][torch.arange(9) >= torch.tensor(counts)[:, None]] = -100
    assert_trains_like_unsplit(LanguageModel(2), devices[:2], batch, language_loss, chunks=chunks)


def test_a_batch_with_nothing_to_score_adds_nothing(devices):
    batch = tokens()
    batch["labels"][:] = -100
    pipe = pipeline(LanguageModel(2), devices[:2])
    result = pipe.forward_backward(batch, language_loss)
    assert (result.loss, result.weight, result.chunk_losses.tolist()) == (0, 0, [0] * 4)
    assert all(parameter.grad is None for parameter in pipe.model.parameters())


def shifted_by_slicing(model, batch):
    return cross_entropy(model(batch["ids"])[:, :-1], batch["labels"][:, 1:])


def shifted_by_padding(model, batch):
    return cross_entropy(model(batch["ids"]), functional.pad(batch["labels"], (0, 1), value=-100)[:, 1:])


def summed_and_divided(model, batch):
    targets = batch["labels"][:, 1:]
    return cross_entropy(model(batch["ids"])[:, :-1], targets, reduction="sum") / (targets != -100).sum()


def classes_in_the_middle(model, batch):
    return nn.CrossEntropyLoss(label_smoothing=0.1)(model(batch["ids"]).mT[..., :-1], batch["labels"][:, 1:])


def only_scored_positions(model, batch):
    targets = batch["labels"][:, 1:]
    scored = targets != -100
    return functional.nll_loss(model(batch["ids"])[:, :-1][scored].log_softmax(-1), targets[scored])


def by_keywords(model, batch):
    logits = model(batch["ids"])[:, :-1].flatten(0, 1)
    return functional.cross_entropy(input=logits, target=batch["labels"][:, 1:].flatten())


@pytest.mark.parametrize(
    "compute_loss",
    [
        shifted_by_slicing,
        shifted_by_padding,
        summed_and_divided,
        classes_in_the_middle,
        only_scored_positions,
        by_keywords,
    ],
)
def test_labels_are_counted_after_the_shift(devices, compute_loss):
    batch = tokens(8)
    batch["labels"][:2, 1:] = -100  # the first chunk has labels, but none that is scored
    assert_trains_like_unsplit(LanguageModel(2), devices[:2], batch, compute_loss)


def test_a_shift_that_the_first_chunk_does_not_show(devices):
    """Its rows begin with a masked prompt, so it scores the same labels with or without the shift."""
    batch = tokens(8)
    batch["labels"][:2] = torch.tensor([-100, -100, 3, 4, 5, 6])
    assert_trains_like_unsplit(LanguageModel(2), devices[:2], batch, shifted_by_padding)


def test_another_ignored_index_is_followed(devices):
    def compute_loss(model, batch):
        return cross_entropy(model(batch["ids"]), batch["labels"], ignore_index=0)

    batch = tokens()
    batch["labels"].clamp_(min=0)[:3] = 0
    assert_trains_like_unsplit(LanguageModel(2), devices[:2], batch, compute_loss)


def test_two_losses_that_share_their_code(devices):
    def loss_with(shift):
        return lambda model, batch: cross_entropy(model(batch["ids"])[:, shift:], batch["labels"][:, shift:])

    model, batch = LanguageModel(2), tokens()
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2])
    for shift in (0, 1):
        assert_close(pipe.forward_backward(batch, loss_with(shift)).loss, loss_with(shift)(reference, batch))


def masked_by_the_loss(model, batch):
    return cross_entropy(model(batch["ids"]), batch["labels"].masked_fill(batch["ids"] < 4, -100))


def class_weighted(model, batch):
    weight = torch.arange(1.0, VOCABULARY + 1)
    return cross_entropy(model(batch["ids"]), batch["labels"], weight=weight)


def unnamed(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


def unnamed_and_summed(model, batch):
    return cross_entropy(model(batch[0]), batch[1], reduction="sum") / (batch[1] != -100).sum()


MISWEIGHTED = {
    masked_by_the_loss: lambda chunk: ((chunk["labels"] != -100) & (chunk["ids"] >= 4)).sum(),
    class_weighted: lambda chunk: (chunk["labels"] + 1).clamp(min=0).sum(),
    unnamed: lambda chunk: (chunk[1] != -100).sum(),
    unnamed_and_summed: lambda chunk: (chunk[1] != -100).sum(),
}


@pytest.mark.parametrize("compute_loss", MISWEIGHTED)
def test_ignored_targets_that_the_weight_counts_are_reported(devices, compute_loss):
    batch = tokens(12)
    batch = tuple(batch.values()) if "unnamed" in compute_loss.__name__ else batch
    with pytest.warns(UserWarning, match="chunks were weighted by.*Pass weight="):
        pipeline(LanguageModel(2), devices[:2]).forward_backward(batch, compute_loss)
    weight = MISWEIGHTED[compute_loss]
    assert_trains_like_unsplit(LanguageModel(2), devices[:2], batch, compute_loss, weight=weight)


def test_padding_that_first_appears_in_a_later_step_is_reported(devices):
    pipe, batch = pipeline(LanguageModel(2), devices[:2]), tokens()
    pipe.forward_backward((batch["ids"], batch["ids"]), unnamed)
    with pytest.warns(UserWarning, match="chunks were weighted by"):
        pipe.forward_backward((batch["ids"], batch["labels"]), unnamed)


def test_a_wrong_weight_is_reported(devices):
    with pytest.warns(UserWarning, match="weighted by 1, 1, 1, 1"):
        pipeline(LanguageModel(2), devices[:2]).forward_backward(tokens(), language_loss, weight=lambda _: 1)


def test_chunks_of_different_shapes_and_several_calls_under_every_schedule(devices, schedule):
    """Two calls with a common normalizer are one padded batch."""
    model, chunks = LanguageModel(4), [tokens(*shape) for shape in [(2, 8), (1, 13), (3, 5), (4, 2), (1, 7)]]
    padded = {
        key: torch.cat([functional.pad(c[key], (0, 13 - c[key].shape[1]), value=value) for c in chunks])
        for key, value in [("ids", 0), ("labels", -100)]
    }
    reference, total = copy.deepcopy(model), (padded["labels"] != -100).sum()
    expected = language_loss(reference, padded)
    expected.backward()
    pipe = pipeline(model, devices[:2], schedule=schedule)
    results = [
        pipe.forward_backward(Chunks(part), language_loss, normalizer=total)
        for part in (chunks[:3], chunks[3:])
    ]
    assert_close(sum(result.loss for result in results), expected)
    assert sum(result.weight for result in results) == total
    assert_same_gradients(model, reference)


def test_a_second_call_doubles_the_gradient_in_the_same_tensors(devices):
    pipe, batch = pipeline(mlp(3), devices[:3], schedule="zb-h1"), pairs()
    pipe.forward_backward(batch, squared_error)
    once, tensors = gradients(pipe.model), [parameter.grad for parameter in pipe.model.parameters()]
    pipe.forward_backward(batch, squared_error)
    assert_close(gradients(pipe.model), {name: 2 * gradient for name, gradient in once.items()})
    assert all(p.grad is tensor for p, tensor in zip(pipe.model.parameters(), tensors, strict=True))


def routed():
    """The first layer emits a penalty for each row, which no later stage sees."""

    def run(model, x):
        penalty = model.router(x := model.layers[0](x)).logsumexp(-1).square().mean()
        for layer in model.layers[1:]:
            x = layer(x)
        return x, penalty

    model = Stack(mlp(4), run)
    model.router = nn.Linear(WIDTH, 3)
    return model


def with_penalty(model, batch):
    output, penalty = model(batch[0])
    return functional.mse_loss(output, batch[1]) + 0.1 * penalty


def test_an_auxiliary_loss_from_the_first_stage(devices, schedule):
    assert_trains_like_unsplit(routed(), devices[:2], pairs(), with_penalty, schedule=schedule)


@pytest.mark.parametrize("chunks", [1, 4])
def test_an_auxiliary_loss_is_scaled_with_the_rest(devices, chunks):
    model, batch = routed(), pairs()
    reference, scaler = copy.deepcopy(model), torch.amp.GradScaler(devices[0].type, init_scale=64)
    (with_penalty(reference, batch) * 64).backward()
    pipeline(model, devices, chunks=chunks).forward_backward(batch, with_penalty, scaler=scaler)
    assert_same_gradients(model, reference)


def test_a_balance_loss_over_the_whole_batch_is_reported_once(devices):
    def run(model, x):
        for layer in model.layers:
            x = layer(x)
        return {"output": x, "aux_loss": x.softmax(-1).mean(0).square().sum()}

    pipe = pipeline(Stack(linears(2), run), devices[:2])
    with pytest.warns(UserWarning, match="aux_loss is computed for each chunk") as caught:
        for _ in range(2):
            pipe.forward_backward(pairs(), lambda model, chunk: model(chunk[0])["aux_loss"])
    assert len(caught) == 1


def test_the_result_has_each_chunks_loss_and_extras_but_no_graph(devices):
    def compute_loss(model, chunk):
        output = model(chunk[0])
        return functional.mse_loss(output, chunk[1]), {"output": output, "rows": len(output)}

    model, batch = mlp(4), pairs()
    reference = copy.deepcopy(model)
    result = pipeline(model, devices).forward_backward(batch, compute_loss)
    assert_close(result.chunk_losses, torch.stack([squared_error(reference, c) for c in chunks_of(batch)]))
    assert [extra["rows"] for extra in result.extras] == [3, 2, 2, 2]
    outputs = torch.cat([extra["output"] for extra in result.extras])
    assert_close(outputs, reference(batch[0]))
    assert result.weight == 9
    assert not (result.loss.requires_grad or result.chunk_losses.requires_grad or outputs.requires_grad)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_gives_the_same_loss_and_keeps_no_logits(devices, mode):
    logits, alive = [], []

    def compute_loss(model, chunk):
        logits.append(weakref.ref(output := model(chunk["ids"])))
        alive.append(sum(earlier() is not None for earlier in logits))
        return cross_entropy(output[:, :-1], chunk["labels"][:, 1:])

    model, batch = LanguageModel(2), tokens(12)
    expected, pipe = shifted_by_slicing(model, batch), pipeline(model, devices[:2], chunks=6)
    with mode():
        for _ in range(2):
            assert_close(pipe.forward_backward(batch, compute_loss).loss, expected)
    assert set(alive) == {1}
    assert all(parameter.grad is None for parameter in model.parameters())
    assert_close(pipe.forward_backward(batch, compute_loss).loss, expected)  # and it still trains


def test_the_batch_is_left_as_it_was_and_gets_its_gradient(devices):
    encoder, model, (x, y) = nn.Linear(WIDTH, WIDTH), mlp(4), pairs()
    reference = copy.deepcopy(nn.Sequential(encoder, model))
    squared_error(reference, (x, y)).backward()
    batch = encoder(x), y
    before = [tensor.detach().clone() for tensor in batch]
    pipeline(model, devices).forward_backward(batch, squared_error)
    assert_same_gradients(nn.Sequential(encoder, model), reference)
    assert_identical(batch, before)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"compute_loss": None}, TypeError, "Pass compute_loss"),
        ({"compute_loss": lambda model, chunk: model(chunk[0])}, ValueError, r"shape \(3, 8\)"),
        ({"compute_loss": lambda model, chunk: 1.0}, TypeError, "returned float"),
        (
            {"compute_loss": lambda *call: squared_error(*call).detach()},
            RuntimeError,
            "does not require grad",
        ),
        ({"weight": 3}, TypeError, "weight must be a function"),
        ({"weight": lambda chunk: -1}, ValueError, "not negative"),
        ({"weight": lambda chunk: chunk[1]}, ValueError, "one number"),
        ({"normalizer": 0}, ValueError, "normalizer is 0"),
        ({"normalizer": float("nan")}, ValueError, "finite"),
        ({"scaler": 1024.0}, TypeError, "GradScaler"),
    ],
)
def test_bad_arguments_are_refused_and_add_no_gradient(options, error, message):
    pipe = pipeline(linears(2), ["cpu"] * 2)
    with pytest.raises(error, match=message):
        pipe.forward_backward(pairs(), **{"compute_loss": squared_error, **options})
    assert all(parameter.grad is None for parameter in pipe.model.parameters())
