"""`forward_backward`: a weighted loop over the chunks, run as a pipeline."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from pipehelper._warn import warn
from pipehelper.batch import Cut, map_tensors
from pipehelper.calls import whole
from pipehelper.calls.doubts import warn_of_doubtful_weights
from pipehelper.calls.kinds import kind_of_call
from pipehelper.loss import checks
from pipehelper.loss.counts import check_weight, weigh
from pipehelper.loss.tracing import LossInfo
from pipehelper.loss.weights import COUNT, Weights, default_weights, has_count, revised_weights, share_count
from pipehelper.placement.cost.measure import ComputeLoss
from pipehelper.runtime.chunk import Chunk
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.instrument.wrappers import Redirect
from pipehelper.runtime.step import Step

if TYPE_CHECKING:
    from pipehelper.replicas import Replicas

AroundChunk = Callable[[int], AbstractContextManager[Any]]
"""Gives the block in which a chunk's forward pass runs, by the chunk's index."""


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


class StepRecord(NamedTuple):
    """A step's result, the weights that it used, and how its loss read the batch."""

    result: StepResult
    weights: Weights
    loss: LossInfo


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


def check_step_arguments(compute_loss: Any, weight: Any, normalizer: Any, scaler: Any) -> float | None:
    """Refuse what `forward_backward` cannot use, and return the normalizer as a number."""
    for name, function in (("compute_loss", compute_loss), ("weight", weight)):
        if function is not None and not callable(function):
            advice = " Several tensors go in as one batch, such as (x, y)." * isinstance(function, Tensor)
            raise TypeError(f"{name} must be a function, not {type(function).__name__}.{advice}")
    if isinstance(compute_loss, nn.Module) and hasattr(compute_loss, "reduction"):
        raise TypeError(
            "compute_loss is called with the model and a chunk, not with outputs and targets. Pass "
            "lambda model, chunk: criterion(model(chunk[0]), chunk[1])."
        )
    if normalizer is not None and not (normalizer := check_weight(normalizer, "normalizer")):
        raise ValueError("normalizer is 0. Give the total weight of all the calls of one optimizer step.")
    if scaler is not None and not hasattr(scaler, "scale"):
        raise TypeError(f"scaler must be a torch.amp.GradScaler, not {type(scaler).__name__}.")
    return normalizer


@dataclass(frozen=True)
class Scaling:
    """What multiplies a step's gradient, apart from the weights of its own chunks."""

    normalizer: float | None = None
    scaler: Any = None
    replicas: Replicas | None = None

    def total(self, own: float) -> float:
        """The weight of all the replicas' batches, given this one's."""
        return own if self.replicas is None else self.replicas.total_weight(own)

    def refuse_count(self, batch: Any) -> None:
        if has_count(batch) and self.replicas is not None and self.normalizer is None:
            raise ValueError(
                f"Replicas count their targets themselves. Leave out {COUNT}, or pass it as normalizer too."
            )


@dataclass(frozen=True)
class PreparedStep:
    """A batch in chunks, with what to weigh them by.

    With `inner_calls` there is one chunk, and what that gives makes the model's calls inside the loss.
    """

    pieces: Cut
    weight: Callable[[Any], Any] | Weights | None
    inner_calls: Callable[[Engine], Redirect] | None = None
    on_loss: Callable[[Tensor], None] | None = None  # is shown each chunk's loss

    def run(
        self, engine: Engine, compute_loss: ComputeLoss, scaling: Scaling, around: AroundChunk = nullcontext
    ) -> StepRecord:
        if self.inner_calls is None:
            return run(engine, self.pieces, compute_loss, self.weight, scaling, around, self.on_loss)
        assert isinstance(self.weight, Weights)
        batch, cut_call = self.pieces.chunks[0], self.inner_calls(engine)
        result = _run_whole(engine, batch, compute_loss, self.weight.total, scaling, cut_call, around(0))
        return StepRecord(result, self.weight, LossInfo())


def run(
    engine: Engine,
    pieces: Cut,
    compute_loss: ComputeLoss,
    weight: Callable[[Any], Any] | Weights | None,
    scaling: Scaling,
    around: AroundChunk = nullcontext,
    on_loss: Callable[[Tensor], None] | None = None,
) -> StepRecord:
    """One step. `Weights` are those that a check has found."""
    trains = torch.is_grad_enabled()
    normalizer, replicas, counted = scaling.normalizer, scaling.replicas, has_count(pieces.chunks[0])
    scaling.refuse_count(pieces.chunks[0])

    def call(index: int, batch: Any) -> tuple[Any, Tensor]:
        if counted:
            share_count(batch, weights[index] / (normalizer or sum(weights)))
        with around(index):
            loss, extra = read_loss(compute_loss(engine.model, batch))
        if trains:
            check_differentiable(loss)
        if on_loss is not None:
            on_loss(loss)
        return (loss.detach().reshape(()), map_tensors(Tensor.detach, extra, caches=True)), loss

    step = Step(engine, pieces, call, kind_of_call(compute_loss, pieces), has_loss=True)
    with step.closed_on_failure():
        if weight is None:
            weights = default_weights(pieces, step.facts.probe.loss)
        else:
            weights = weight.each if isinstance(weight, Weights) else weigh(pieces.chunks, weight)
        if step.learner.needs_probe and any(weights):
            step.probe(step.chunks[pieces.fullest(weights)])
            if weight is None:
                weights = revised_weights(pieces, step.facts.probe.loss, weights, counted)
        if weight is None:
            warn_of_doubtful_weights(engine, pieces, step.facts.probe.loss)
        used = weight if isinstance(weight, Weights) else Weights(weights, sum(weights))
        total = scaling.total(used.total)
        shares = Weights(weights, normalizer or total).shares
        live = [chunk for chunk in step.chunks if weights[chunk.index]]
        if trains:
            train(step, live, shares, scaling.scaler, replicas)
        elif live:
            step.run(live)
        result = result_of(engine, {chunk.index: chunk.output for chunk in live}, shares, total, replicas)
        # No tensor of the batch counts the targets that a loss computes, so a check could not foresee those.
        if not isinstance(weight, Weights) or (step.facts.probe.loss.targets_computed and used.is_mean):
            _check_weights(step, live, weights, weight is None, total, None if counted else normalizer)
    step.close()
    return StepRecord(result, used, step.facts.probe.loss)


def _run_whole(
    engine: Engine,
    batch: Any,
    compute_loss: ComputeLoss,
    weight: float,
    scaling: Scaling,
    cut_call: Redirect,
    around: AbstractContextManager[Any],
) -> StepResult:
    """A step that takes the loss once, on all of `batch`, and hands the model's calls to `cut_call`."""
    scaling.refuse_count(batch)
    total, replicas = scaling.total(weight), scaling.replicas
    share = Weights([weight], scaling.normalizer or total).shares[0]
    if has_count(batch) and share:
        share_count(batch, share)

    def step(batch: Any) -> tuple[Tensor, Any]:
        with around:
            loss, extra = read_loss(compute_loss(engine.model, batch))
        if torch.is_grad_enabled():
            check_differentiable(loss)
            seed = torch.full_like(loss, share * (1 if replicas is None else replicas.size))
            whole.backward(engine, [loss], [seed if scaling.scaler is None else scaling.scaler.scale(seed)])
        return loss.detach().reshape(()), map_tensors(Tensor.detach, extra, caches=True)

    loss, extra = whole.run(engine, step, batch, cut_call, moves_batch=True)
    part = loss.to(torch.promote_types(loss.dtype, torch.float32)) * share
    return StepResult(part if replicas is None else replicas.finish(part), total, loss.reshape(1), [extra])


def train(
    step: Step, live: Sequence[Chunk], shares: Sequence[float], scaler: Any, replicas: Replicas | None
) -> None:
    """Run these chunks there and back. Each one's loss counts by its entry in `shares`."""
    last = step.engine.plan.stages[-1].device
    scale = None if scaler is None else scaler.scale(torch.ones((), device=last))
    copies = 1 if replicas is None else replicas.size  # replicas average their gradients

    def seeds(chunk: Chunk) -> list[Tensor | None]:
        """The gradient of the step's loss by this chunk's. Scaling here leaves earlier gradients alone."""
        loss, share = chunk.roots[0], shares[chunk.index] * copies
        if not share:  # a slice with nothing to score
            return [None]
        if scale is None:
            return [torch.full_like(loss, share)]
        return [(step.engine.links.move(scale, loss.device) * share).to(loss.dtype).reshape(loss.shape)]

    on_worker_done = None if replicas is None else replicas.begin(step.gradients.parts)
    if live:
        step.run(live, seeds, on_worker_done=on_worker_done)
        step.send_gradients_upstream()


def _check_weights(
    step: Step,
    live: Sequence[Chunk],
    weights: Sequence[float],
    by_default: bool,
    total: float,
    normalizer: float | None,
) -> None:
    chunks = checks.WeightedChunks(
        batches=[chunk.batch for chunk in live],
        rows=[chunk.rows for chunk in live],
        weights=[weights[chunk.index] for chunk in live],
        denominators=[chunk.observations.denominators for chunk in live],
        ignored={index for chunk in live for index in chunk.observations.ignored},
        loss=step.facts.probe.loss,
        by_default=by_default,
        just_probed=step.learner.needs_probe,
    )
    if (complaint := checks.check_ignored_index(chunks)) is not None:
        step.learner.discard()
        warn(complaint)
    # A check may wait for a device, so it is not repeated once it has had its say.
    warnings = step.engine.warnings
    if not warnings.has_warned("weights"):
        warnings.once("weights", checks.check_weights(chunks))
    if normalizer is not None and by_default and not warnings.has_warned("normalizer"):
        warnings.once("normalizer", checks.check_normalizer(chunks, total, normalizer))


def sit_out(engine: Engine, scaler: Any, replicas: Replicas) -> StepResult:
    """The step of a replica whose share of the batch has no rows."""
    zero = torch.zeros((), device=engine.plan.stages[-1].device)
    total = replicas.total_weight(0.0)
    if scaler is not None:
        scaler.scale(zero)  # it makes its scale on first use, and cannot step without one
    return StepResult(replicas.finish(zero), total, zero.new_zeros(0), [])


def read_loss(result: Any) -> tuple[Tensor, Any]:
    loss, extra = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(loss, Tensor):
        raise TypeError(
            "compute_loss must return a loss tensor or (loss, anything), "
            f"but returned {type(result).__name__}."
        )
    if loss.numel() != 1:
        is_second = isinstance(extra, Tensor) and extra.numel() == 1
        raise ValueError(
            f"compute_loss must return a scalar, the chunk's mean loss, but its loss has shape "
            f"{tuple(loss.shape)}. {'Return the loss first' if is_second else 'Take its .mean()'}."
        )
    return loss, extra


def check_differentiable(loss: Tensor) -> None:
    if not loss.requires_grad:
        raise RuntimeError(
            "The loss does not require grad: it was detached, or all that it depends on is frozen. "
            "To evaluate, call forward_backward under torch.no_grad()."
        )


def result_of(
    engine: Engine,
    outputs: Mapping[int, tuple[Tensor, Any]],
    shares: list[float],
    total: float,
    replicas: Replicas | None,
) -> StepResult:
    """`outputs` has the loss and the extra of each chunk that ran."""
    extras: list[Any] = [None] * len(shares)
    zeros = (loss.new_zeros(()) for loss, _ in outputs.values())
    zero = next(zeros) if outputs else torch.zeros((), device=engine.plan.stages[-1].device)
    losses = [zero] * len(shares)
    for index, (loss, extra) in outputs.items():
        losses[index], extras[index] = engine.links.move(loss, zero.device), extra
    stacked = torch.stack(losses)
    wide = torch.promote_types(stacked.dtype, torch.float32)
    factors = torch.tensor(shares, dtype=wide, device="cpu").to(zero.device, non_blocking=True)
    loss = (stacked * factors).sum()
    return StepResult(loss if replicas is None else replicas.finish(loss), total, stacked, extras)
