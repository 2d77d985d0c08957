"""`forward_backward`: a weighted loop over the chunks, run as a pipeline. Private."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pipehelper.batch import Cut, map_tensors, named_leaves
from pipehelper.batch.weights import Count, find_labels, weigh
from pipehelper.runtime.chunk import Chunk
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.step import Step

if TYPE_CHECKING:
    from pipehelper.replicas import Replicas

ComputeLoss = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class StepResult:
    """What `Pipeline.forward_backward` returns. Nothing in it holds a graph.

    Attributes:
        loss: The weighted mean of the chunks' losses, unscaled. With a `normalizer`, this call's part of it.
        weight: The sum of the chunks' weights.
        chunk_losses: Each chunk's own loss, in one vector. A chunk of weight 0 is skipped, and has 0 here.
        extras: For each chunk, what `compute_loss` returned beside the loss, or None.
    """

    loss: Tensor
    weight: float
    chunk_losses: Tensor
    extras: list[Any]


def default_loss(model: nn.Module, chunk: Any) -> Any:
    if not isinstance(chunk, Mapping):
        raise TypeError(
            f"Without compute_loss, the batch must be a mapping for model(**batch).loss, not a "
            f"{type(chunk).__name__}. Pass compute_loss=lambda model, chunk: ..."
        )
    output = model(**chunk)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if loss is None:
        raise ValueError(
            f"The model's output ({type(output).__name__}) has no loss. Put `labels` in the batch, or pass "
            "compute_loss=lambda model, chunk: ..."
        )
    return loss


def run(
    engine: Engine,
    pieces: Cut,
    compute_loss: ComputeLoss,
    weight: Callable[[Any], Any] | None,
    normalizer: float | None = None,
    scaler: Any = None,
    replicas: Replicas | None = None,
) -> tuple[StepResult, list[float]]:
    """The result of one step, and each chunk's share in its loss."""

    trains, last = torch.is_grad_enabled(), engine.plan.stages[-1].device

    def call(chunk: Chunk, batch: Any) -> Any:
        loss, extra = read_loss(compute_loss(engine.model, batch))
        if trains:
            chunk.roots = [_differentiable(loss)]
        return loss.detach().reshape(()), map_tensors(Tensor.detach, extra, caches=True)

    step = Step(engine, pieces.chunks, call, kind_of_call(compute_loss, pieces), weighs=True)
    with step.closed_on_failure():
        weights = _weigh(step, pieces, weight)
        total = sum(weights) if replicas is None else replicas.total_weight(sum(weights))
        shares = [weight / (normalizer or total) if weight else 0.0 for weight in weights]
        live = [chunk for chunk in step.chunks if weights[chunk.index]]
        scale = scaler.scale(torch.ones((), device=last)) if scaler is not None and trains else None
        for chunk in live:
            chunk.seeds = partial(_seed, step, chunk, shares[chunk.index], scale)
        if replicas is not None and trains:
            step.on_worker_done = replicas.begin(step.gradients.parts)
        if live:
            step.run(live, backward=trains)
            step.send_gradients_upstream()
        result = _result(step, live, shares, total, last)
        if replicas is not None:
            result = StepResult(
                replicas.finish(result.loss, trains), total, result.chunk_losses, result.extras
            )
        _check_weights(step, live, weights, by_labels=weight is None)
    step.close()
    return result, shares


def kind_of_call(function: Callable[..., Any] | None, pieces: Cut) -> Hashable:
    """Calls of the same code on batches of the same structure are expected to behave alike."""
    while isinstance(function, partial):
        function = function.func
    leaves = named_leaves(pieces.chunks[0])
    structure = tuple((path, getattr(x, "dtype", x)) for path, x in leaves if isinstance(x, Tensor | bool))
    return getattr(function, "__code__", type(function)), structure


def label_count(step: Step, pieces: Cut) -> Count | None:
    """How to count the batch's `labels`, by all that is known of the loss so far."""
    return step.survey.scoring.labels or find_labels(pieces.chunks[0])


def read_loss(result: Any) -> tuple[Tensor, Any]:
    loss, extra = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(loss, Tensor):
        raise TypeError(
            f"compute_loss must return a loss tensor or (loss, anything), but returned {type(result).__name__}."
        )
    if loss.numel() != 1:
        raise ValueError(
            f"compute_loss must return a scalar, the chunk's mean loss, but its loss has shape "
            f"{tuple(loss.shape)}. Take its .mean()."
        )
    return loss, extra


def _differentiable(loss: Tensor) -> Tensor:
    if not loss.requires_grad:
        raise RuntimeError(
            "The loss does not require grad: it was detached, or every parameter that it depends on is frozen. "
            "To evaluate, call forward_backward under torch.no_grad()."
        )
    return loss


def _weigh(step: Step, pieces: Cut, weight: Callable[[Any], Any] | None) -> list[float]:
    """All the weights, before anything is launched. Labels are counted anew once a scout has seen the loss."""
    count = weight or label_count(step, pieces)
    weights = [float(rows) for rows in pieces.rows] if count is None else weigh(pieces.chunks, count)
    if step.needs_scout and any(weights):
        step.scout(next(chunk for chunk in step.chunks if weights[chunk.index]))
        if weight is None and (seen := label_count(step, pieces)) not in (None, count):
            weights = weigh(pieces.chunks, seen)
    return weights


def _seed(step: Step, chunk: Chunk, share: float, scale: Tensor | None) -> list[Tensor]:
    """The gradient of the step's loss by this chunk's. Scaling here leaves earlier gradients as they are."""
    loss = chunk.roots[0]
    if scale is None:
        return [torch.full_like(loss, share)]
    return [(step.wiring.links.move(scale, loss.device) * share).to(loss.dtype).reshape(loss.shape)]


def _result(
    step: Step, live: Sequence[Chunk], shares: list[float], total: float, last: torch.device
) -> StepResult:
    extras: list[Any] = [None] * len(shares)
    zero = live[0].output[0].new_zeros(()) if live else torch.zeros((), device=last)
    losses = [zero] * len(shares)
    for chunk in live:
        loss, extras[chunk.index] = chunk.output
        losses[chunk.index] = step.wiring.links.move(loss, zero.device)
    stacked = torch.stack(losses)
    wide = torch.promote_types(stacked.dtype, torch.float32)
    factors = torch.tensor(shares, dtype=wide, device="cpu").to(zero.device, non_blocking=True)
    return StepResult((stacked * factors).sum(), total, stacked, extras)


def _check_weights(step: Step, live: Sequence[Chunk], weights: Sequence[float], by_labels: bool) -> None:
    """Say so if the chunks' means are not over what their weights count."""
    scoring = step.survey.scoring
    if len(live) < 2 or step.engine.has_warned("weights"):
        return
    if scoring.opaque:
        counts = [sum(float(count) for count in chunk.passage.denominators or ()) for chunk in live]
    elif scoring.means and not (by_labels and set(scoring.means) == {scoring.labels}):
        counts = [
            sum(parts)
            for parts in zip(*(weigh([c.batch for c in live], n) for n in scoring.means), strict=True)
        ]
    else:
        return
    used = [weights[chunk.index] for chunk in live]
    if not all(
        math.isclose(n * sum(used), w * sum(counts), rel_tol=1e-4) for n, w in zip(counts, used, strict=True)
    ):
        step.engine.warn_once(
            "weights",
            f"The chunks were weighted by {_brief(used)}, but their cross-entropy is a mean over "
            f"{_brief(counts)} targets, since it ignores some. The loss and gradient are therefore not the whole "
            "batch's, and NaN if a chunk scores nothing. Pass weight=lambda chunk: <its number of scored targets>.",
        )


def _brief(numbers: Sequence[float]) -> str:
    return ", ".join(f"{number:g}" for number in numbers[:8]) + ", ..." * (len(numbers) > 8)
