"""Losses and loops as people write them first. Each gives the unsplit result, or says what to change."""

import copy

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from pipehelper import Chunks, Pipeline, save_checkpoint
from tests import support
from tests.integrations import tiny

TWO = ["cpu", "cpu"]


class Nano(support.LanguageModel):
    """Returns `(logits, loss)`, and knows its targets by no name."""

    def __init__(self, class_weights=None):
        super().__init__(4)
        self.register_buffer("class_weights", class_weights)

    def forward(self, ids, targets):
        logits = super().forward(ids)
        loss = functional.cross_entropy(
            logits.flatten(0, 1), targets.view(-1), self.class_weights, ignore_index=-1
        )
        return logits, loss


def nano_loss(model, batch):
    return model(*batch)[1]


def nano_batch(masked):
    batch = support.tokens(8)
    return batch["ids"], batch["labels"].clamp(min=-1 if masked else 0)


@pytest.mark.parametrize("class_weights", [None, torch.linspace(0.5, 2, support.VOCABULARY)])
def test_a_loss_in_second_place_is_joined_by_what_it_scored(devices, class_weights):
    model, batch = Nano(class_weights), nano_batch(masked=True)
    batch[1][2:4] = -1
    reference, pipe = copy.deepcopy(model), Pipeline(model, devices, chunks=4)
    for _ in range(2):
        ours, expected = pipe(*batch), reference(*batch)
        assert_close(ours, expected)
        (ours[1] + expected[1]).backward()
        support.assert_same_gradients(model, reference)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("normalizer", [None, 100])
@pytest.mark.parametrize("count", [100, torch.tensor(100)])
def test_a_count_of_items_in_the_batch_divides_the_whole_sum(devices, count, normalizer):
    model, ids = tiny.llama(), torch.randint(3, 30, (8, 6))
    labels = ids.masked_fill(torch.arange(6) > torch.arange(8)[:, None], -100)
    batch = {"input_ids": ids, "labels": labels, "num_items_in_batch": count}
    reference, pipe = copy.deepcopy(model), Pipeline(model, devices[:2], chunks=4)
    for _ in range(2):
        expected = reference(**batch).loss
        expected.backward()
        assert_close(pipe.forward_backward(batch, normalizer=normalizer).loss.cpu(), expected.detach())
        support.assert_same_gradients(model, reference)
    assert pipe.verify(batch) and pipe.verify(Chunks([batch, batch]))
    assert batch["num_items_in_batch"] == 100


def test_verify_cuts_a_few_rows_as_it_would_cut_many():
    def masked_mean(model, batch):
        return (model(batch[0]).square().mean(1) * batch[1]).sum() / batch[1].sum()

    pipe, batch = Pipeline(support.mlp(), TWO), (torch.randn(4, support.WIDTH), torch.arange(1.0, 5))
    report = pipe.verify(batch, masked_mean)
    assert report.chunks == 4 and not report and "weight=" in str(report)
    assert pipe.verify(batch, masked_mean, weight=lambda chunk: chunk[1].sum())


@pytest.mark.parametrize(
    ("normalizer", "message"),
    [(2, "not their number"), (96, "looks like a count of targets"), (16, None), (1, None)],
)
def test_a_normalizer_in_another_unit_is_reported(normalizer, message, recwarn):
    Pipeline(Nano(), TWO, chunks=4).forward_backward(
        nano_batch(masked=False), nano_loss, normalizer=normalizer
    )
    assert [message in str(warning.message) for warning in recwarn] == [True] * bool(message)


def summed(model, batch):
    return functional.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), reduction="sum")


@pytest.mark.parametrize(
    "loss",
    [
        lambda model, batch: summed(model, batch) / 48,
        lambda model, batch: summed(model, batch) / 8,
        lambda model, batch: functional.mse_loss(model(batch[0])[..., 0], batch[1].float(), reduction="sum"),
    ],
    ids=["over all targets", "over all rows", "squares"],
)
def test_a_part_of_a_sum_is_reported_and_the_remedy_works(loss):
    model, batch = support.LanguageModel(4), nano_batch(masked=False)
    reference, pipe = copy.deepcopy(model), Pipeline(model, TWO, chunks=4)
    with pytest.warns(UserWarning, match="weight=lambda chunk: 1 and normalizer=1"):
        pipe.forward_backward(batch, loss)
    model.zero_grad()
    pipe.forward_backward(batch, loss, weight=lambda _: 1, normalizer=1)
    loss(reference, batch).backward()
    support.assert_same_gradients(model, reference, rtol=1e-4, atol=1e-3)


@pytest.mark.filterwarnings("error")
def test_a_sum_over_the_chunks_own_count_is_a_mean():
    def loss(model, batch):
        return summed(model, batch) / batch[1].numel()

    support.assert_trains_like_unsplit(support.LanguageModel(4), TWO, nano_batch(masked=False), loss)


def with_its_own_backward(model, batch):
    loss = nano_loss(model, batch)
    loss.backward()
    return loss


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (
            lambda pipe, batch: pipe.forward_backward(batch, lambda model, c: model(*c)),
            "Return the loss first",
        ),
        (lambda pipe, batch: pipe.forward_backward(*batch), r"one batch, such as \(x, y\)"),
        (lambda pipe, batch: pipe.forward_backward(batch, with_its_own_backward), "call no backward"),
        (
            lambda pipe, _: pipe.forward_backward({"input_ids": [[1, 2], [3, 4], [5, 6]]}),
            "lists into tensors",
        ),
        (lambda pipe, _: pipe.class_weights, r"use pipe.model.class_weights\.$"),
        (lambda pipe, _: pipe.to("cpu"), "attach"),
        (lambda pipe, _: save_checkpoint("never-written.pt", model=pipe), r"Pass its \.model"),
    ],
)
def test_a_mistake_names_its_remedy(mistake, message):
    with pytest.raises((TypeError, ValueError, RuntimeError, AttributeError), match=message):
        mistake(Pipeline(Nano(), TWO, chunks=2), nano_batch(masked=False))
