"""Judge a pipeline with `check=True`: is it right, could it overlap, and does it?

What is expected comes from the plain model alone, and overlap is read from a timeline, not from warnings.
"""

import copy
import dataclasses
import itertools
import warnings

import torch
from torch.utils import _pytree

from pipehelper import Pipeline
from pipehelper.schedules.schedule import F
from tests.breadth.cases import fixed_points
from tests.breadth.rows import KEPT, ROWS
from tests.breadth.trial import CHUNKS, Verdict, differences
from tests.support import gradients


@dataclasses.dataclass
class Finding:
    verdict: Verdict
    detail: str = ""
    independent: bool = False
    overlapped: bool = False
    stages: int = 0
    fallbacks: list[str] = dataclasses.field(default_factory=list)


@fixed_points()
def expectations(case, device="cpu"):
    """The loss and gradients of each whole batch on one device."""
    model, steps = copy.deepcopy(case.model).to(device), []
    for batch in _pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), case.batches):
        model.zero_grad()
        loss = case.compute_loss(model, copy.deepcopy(batch))
        loss.backward()
        steps.append((loss.detach().cpu(), gradients(model)))
    return steps


@torch.no_grad()
def rows_are_independent(case):
    """Whether a row's outputs stay as they are when all the other rows change."""
    batches = case.batches[0], case.mixed
    before, after = (case.predict(copy.deepcopy(case.model), copy.deepcopy(batch)) for batch in batches)
    names = [name for name, x in before.items() if isinstance(x, torch.Tensor) and x.shape[:1] == (ROWS,)]
    if not names:
        raise ValueError("No output has one entry for each row.")
    return all(_alike(before[name][KEPT], after[name][KEPT]) for name in names)


def _alike(one, other):
    if one.shape != other.shape:  # the longest prompt decides how much padding follows
        one, other = one[: len(other)], other[: len(one)]
    return one.shape == other.shape and torch.allclose(one, other, rtol=1e-4, atol=1e-5, equal_nan=True)


@fixed_points()
def checked_trial(case, expected, devices, check=True):
    """Train a copy of the model for two steps. A warning excuses no difference. Races are not looked for."""
    model, faults = copy.deepcopy(case.model), []
    with (
        warnings.catch_warnings(action="ignore"),
        Pipeline(model, devices, chunks=CHUNKS, timeout=60, check=check) as pipe,
    ):
        for step, (batch, wanted) in enumerate(zip(case.batches, expected, strict=True), 1):
            model.zero_grad()
            with pipe.profile() as profile:
                result = pipe.forward_backward(copy.deepcopy(batch), case.compute_loss)
            found = differences(result.loss.detach().cpu(), gradients(model), *wanted)
            faults += [f"step {step}: {fault}" for fault in found[:2]]
    return Finding(
        Verdict.WRONG if faults else Verdict.MATCHES,
        "; ".join(faults),
        overlapped=overlaps(profile.timeline),
        stages=len(pipe.plan.stages),
        fallbacks=list(pipe.fallbacks),
    )


def overlaps(timeline):
    """Whether one chunk's forward pass ran while another device worked on another chunk."""
    return any(
        one.turn.chunk != other.turn.chunk and one.device != other.device and other.start < one.end
        for one, other in itertools.combinations(timeline.spans, 2)  # they are sorted by start
        if F in (one.turn.kind, other.turn.kind)
    )
