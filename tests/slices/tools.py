"""Long rows, and the comparison of a sliced step with the plain model's."""

import copy
from contextlib import contextmanager

import pytest
import torch
import transformers as hf

from pipehelper import Pipeline
from pipehelper.schedules.schedule import F
from tests.integrations import tiny
from tests.support import assert_same_gradients

LENGTH = 50
CPUS = ["cpu", "cpu"]
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def llama(kind=hf.LlamaForCausalLM, **options):
    """With a layer for each of two devices, since the check's time goes by the number of modules."""
    return tiny.llama(kind, **{"num_hidden_layers": 2, **options})


def rows(count=1, length=LENGTH, left=(), right=(), prompt=0):
    """`left` and `right` have the padding of each row. The first `prompt` tokens are not scored."""
    ids, columns = torch.randint(3, tiny.VOCABULARY, (count, length)), torch.arange(length)
    mask = torch.ones_like(ids)
    for row, padding in enumerate(left):
        mask[row] *= columns >= padding
    for row, padding in enumerate(right):
        mask[row] *= columns < length - padding
    labels = ids.masked_fill((mask == 0) | (columns < prompt), -100)
    return {"input_ids": ids * mask, "attention_mask": mask, "labels": labels}


def packed(*lengths_of_rows):
    positions = torch.stack([torch.cat(list(map(torch.arange, each))) for each in lengths_of_rows])
    ids = torch.randint(3, tiny.VOCABULARY, positions.shape)
    labels = ids.masked_fill(positions == 0, -100)
    return {"input_ids": ids, "position_ids": positions, "labels": labels, "use_cache": False}


@contextmanager
def chunks_run(pipe, expected):
    """Fails unless the block's largest step has so many chunks."""
    with pipe.profile() as profile:
        yield
    turns = [span.turn for span in profile.timeline.spans]
    assert 1 + max((turn.chunk for turn in turns if turn.kind is F), default=0) == expected, pipe.fallbacks


def head_widths(model):
    """A list that gets the number of tokens in each call of the model's head."""
    widths, head = [], getattr(model, "lm_head", None) or getattr(model, "score", None)
    head.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    return widths


def assert_same_step(pipe, batch, compute_loss=None):
    """Against a copy of the model as it is now."""
    reference = copy.deepcopy(pipe.model)
    reference.zero_grad()
    expected = (compute_loss or tiny.own_loss)(reference, copy.deepcopy(batch))
    expected.backward()
    _assert_step_gives(pipe, batch, compute_loss, expected, reference)


def assert_slices_exactly(model, devices, batch, compute_loss=None, *, pieces=4, whole_head=False, **options):
    """The first step probes, and the second does not."""
    reference = copy.deepcopy(model)
    expected = (compute_loss or tiny.own_loss)(reference, copy.deepcopy(batch))
    expected.backward()
    pipe = Pipeline(model, devices, **{"slices": 4, "timeout": 60, **options})
    widths = head_widths(model) if pieces > 2 else None
    for _ in range(2):
        with chunks_run(pipe, pieces):
            _assert_step_gives(pipe, batch, compute_loss, expected, reference)
    assert widths is None or (widths[-1] == LENGTH) == whole_head
    return pipe


def assert_runs_unsliced(model, batch, cause, compute_loss=None, pieces=1, **options):
    pipe = Pipeline(model, CPUS, slices=4, **options)
    with pytest.warns(UserWarning, match=f"not sliced.*{cause}") as caught, chunks_run(pipe, pieces):
        assert_same_step(pipe, batch, compute_loss)
    assert len(caught) == len(pipe.fallbacks) == 1


def _assert_step_gives(pipe, batch, compute_loss, loss, reference):
    pipe.model.zero_grad()
    result = pipe.forward_backward(copy.deepcopy(batch), compute_loss)
    torch.testing.assert_close(result.loss.cpu(), loss.detach(), **CLOSE)
    assert_same_gradients(pipe.model, reference, **CLOSE)
