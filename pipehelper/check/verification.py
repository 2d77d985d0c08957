"""`Pipeline.verify`: one pipelined step beside one plain step."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from pipehelper.batch import uncut
from pipehelper.calls import training
from pipehelper.calls.kinds import variables_of
from pipehelper.calls.training import ComputeLoss, PreparedStep, Scaling
from pipehelper.check.noise import Rows
from pipehelper.check.outcome import gradient_errors
from pipehelper.check.trial import Reference, Trial, copy_of
from pipehelper.loss.weights import has_count, share_count
from pipehelper.placement.plan import counted
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.timing.scheduler import scheduler_for

_CAUSES = (
    "The usual causes: the loss is a sum, or a mean over something other than rows or labels (pass "
    "weight=), or rows affect each other, as in BatchNorm. Pipeline(..., check=True) mends all of these."
)
_NOISE = (
    "This proves nothing: the call draws random numbers that could not be made the same in both steps. To "
    "compare them, draw that noise beforehand and put it in the batch."
)


@dataclass(frozen=True, repr=False)
class Verification:
    """What `Pipeline.verify` found. It is true if the two steps agree.

    Attributes:
        loss: Of the pipelined step.
        plain_loss: Of the plain step.
        errors: For each trainable parameter, the norm of the gradients' difference over the plain one's norm.
        tolerance: The largest error that rounding explains, in the precision that was used.
        without_dropout: Whether some modules were compared in eval mode, because they draw random numbers.
        inconclusive: Whether they differ, but drew other random numbers, which may be the only reason.
        chunks: How many the pipelined step had. One shows nothing about how they are weighted.
    """

    loss: float
    plain_loss: float
    errors: dict[str, float]
    tolerance: float
    without_dropout: bool
    chunks: int
    inconclusive: bool = False

    @property
    def differing(self) -> list[str]:
        """The names of the parameters whose gradients differ."""
        return [name for name, error in self.errors.items() if not error <= self.tolerance]

    def __bool__(self) -> bool:
        same_loss = math.isclose(
            self.loss, self.plain_loss, rel_tol=self.tolerance, abs_tol=self.tolerance**2
        )
        return same_loss and not self.differing

    def __repr__(self) -> str:
        relation = "matches" if self else "cannot be compared with" if self.inconclusive else "DIFFERS from"
        lines = [
            f"The pipelined step {relation} the plain one in "
            f"{counted(self.chunks, 'chunk')}"
            f"{' (compared without dropout)' * self.without_dropout}: loss {self.loss:.6g} against "
            f"{self.plain_loss:.6g}, largest gradient error {max(self.errors.values(), default=0):.1e}."
        ]
        if self.inconclusive:
            return f"{lines[0]}\n{_NOISE}"
        differing = self.differing
        lines += [f"  {name}: {self.errors[name]:.1e}" for name in differing[:10]]
        lines += [f"  and {len(differing) - 10} more"] * (len(differing) > 10)
        lines += [_CAUSES] * (self.chunks > 1 and not self)
        return "\n".join(lines)


def verify(engine: Engine, batch: Any, step: PreparedStep, compute_loss: ComputeLoss) -> Verification:
    """`step` is `batch` as `forward_backward` would run it."""
    with Trial(engine, scheduler_for(engine.plan), variables_of(compute_loss), exact=True) as trial:
        return _Verifier(trial, step, compute_loss).compare(uncut(batch))


class _Verifier:
    def __init__(self, trial: Trial, step: PreparedStep, compute_loss: ComputeLoss) -> None:
        self._trial, self._step, self._compute_loss = trial, step, compute_loss
        self._shares: list[float] = []

    def compare(self, whole: Any) -> Verification:
        """`whole` is None for chunks that came already cut. They may differ in shape, so are looped over."""
        trial, rows = self._trial, self._step.pieces.rows
        if whole is None:
            trial.outcome(self._pipelined)  # for the shares
            references, plain_loss, expected = self._loop()
            like = lambda chunk: trial.like(references[chunk], Rows())  # noqa: E731
        else:
            references = {0: trial.reference(self._plain, whole)}
            plain_loss, expected = references[0].outcome.loss, dict(references[0].outcome.gradients)
            like = lambda chunk: trial.like(references[0], Rows.of_chunk(chunk, rows))  # noqa: E731
        trial.outcome(self._pipelined)  # the first step probes, and later ones rely on what that has shown
        found = trial.outcome(lambda: self._pipelined(like))
        errors = gradient_errors(found.gradients, expected)
        trained = (name for name, each in trial.engine.model.named_parameters() if each.requires_grad)
        result = Verification(
            found.loss,
            plain_loss,
            {name: errors.get(name, 0.0) for name in trained},
            max((each.tolerance for each in references.values()), default=0.0),
            bool(trial.silenced),
            len(rows),
        )
        is_unfair = any(each.noise.is_unmatched for each in references.values())
        return replace(result, inconclusive=is_unfair and not result)

    def _loop(self) -> tuple[dict[int, Reference], float, dict[str, Tensor]]:
        references, loss, gradients = {}, 0.0, dict[str, Tensor]()
        for index, (chunk, share) in enumerate(zip(self._step.pieces.chunks, self._shares, strict=True)):
            if share:
                if has_count(chunk := copy_of(chunk)):
                    share_count(chunk, share)
                reference = self._trial.reference(self._plain, chunk)
                loss += share * reference.outcome.loss
                for name, gradient in reference.outcome.gradients.items():
                    gradients[name] = gradients.get(name, 0) + share * gradient
                references[index] = replace(reference, outcome=replace(reference.outcome, gradients={}))
        return references, loss, gradients

    def _pipelined(self, *around: Callable[[int], Any]) -> Tensor:
        pieces = self._step.pieces
        step = replace(
            self._step, on_loss=None, pieces=replace(pieces, chunks=list(map(copy_of, pieces.chunks)))
        )
        record = step.run(self._trial.engine, self._loss, Scaling(), *around)
        self._shares = record.weights.shares
        return record.result.loss

    def _plain(self, batch: Any) -> Tensor:
        return self._loss(self._trial.engine.model, batch).reshape(())

    def _loss(self, model: nn.Module, chunk: Any) -> Tensor:
        loss, _ = training.read_loss(self._compute_loss(model, chunk))
        training.check_differentiable(loss)
        self._trial.protect_leaves([loss])
        return loss
