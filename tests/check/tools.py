"""Comparing a checked pipeline with the plain model on the whole batch."""

import copy
import warnings
from contextlib import contextmanager

import torch

from pipehelper import Pipeline
from pipehelper.batch import tensors, uncut
from tests.support import assert_same_gradients
from tests.training.tools import assert_close


def checked(model, devices, **options):
    return Pipeline(model, devices[:2], **{"check": True, "chunks": 4, "timeout": 30, **options})


@contextmanager
def said():
    """Gives the texts of the warnings, once the block has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught]


def overlaps(profile):
    """Whether the first worker began a second chunk before it had finished with the first."""
    spans = sorted(profile.timeline.spans, key=lambda span: span.start)
    turns = [span.turn for span in spans if span.turn.stage == 0]
    return len(turns) > 1 and turns[0].kind == turns[1].kind and turns[0].chunk != turns[1].chunk


def assert_steps_match(model, devices, batches, compute_loss, *, fallback=None, overlap=True, **options):
    """A step on each batch, and the last one again. `fallback` is a part of the one warning, if any."""
    reference, pipe = copy.deepcopy(model), checked(model, devices, **options)

    def step(batch):
        model.zero_grad()
        reference.zero_grad()
        expected = compute_loss(reference, copy.deepcopy(uncut(batch)))
        expected.backward()
        assert_close(pipe.forward_backward(batch, compute_loss).loss, expected.detach())
        assert_same_gradients(model, reference)
        assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))

    with said() as texts:
        for batch in batches:
            step(batch)
        with pipe.profile() as profile:
            step(batches[-1])
    assert_fallback(pipe, texts, fallback)
    assert overlaps(profile) == overlap
    return pipe


def assert_calls_match(model, devices, calls, *, fallback=None, overlap=True, **options):
    """The same for `pipe(**call)`, with a backward pass through all its outputs."""
    reference, pipe = copy.deepcopy(model), checked(model, devices, **options)

    def call(kwargs):
        outputs = pipe(**kwargs), reference(**kwargs)
        found, expected = (tensors(output, caches=True) for output in outputs)
        assert type(outputs[0]) is type(outputs[1])
        assert_close(found, expected)
        if torch.is_grad_enabled():
            for module, results in ((model, found), (reference, expected)):
                module.zero_grad()
                sum(x.square().mean().cpu() for x in results if x.requires_grad).backward()
            assert_same_gradients(model, reference)

    with said() as texts:
        for kwargs in calls:
            call(kwargs)
        with pipe.profile() as profile:
            call(calls[-1])
    assert_fallback(pipe, texts, fallback)
    assert overlaps(profile) == overlap
    return pipe


def assert_fallback(pipe, texts, fallback):
    assert texts == list(pipe.fallbacks)
    assert texts == [] if fallback is None else (len(texts) == 1 and fallback in texts[0]), texts
