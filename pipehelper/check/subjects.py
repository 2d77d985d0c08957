"""The two things that are checked, a loss and a call of a model, and how each is shown to survive a cut."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper.batch import Cut
from pipehelper.batch.tree import Path
from pipehelper.calls import inference, training
from pipehelper.calls.kinds import kind_of_call
from pipehelper.calls.training import AroundChunk, ComputeLoss, Scaling, StepRecord
from pipehelper.check.joins import LearningJoiner, RuleJoiner
from pipehelper.check.layouts import Batch
from pipehelper.check.outcome import Outcome
from pipehelper.check.samples import Sample
from pipehelper.check.trial import Reference, Trial, copy_of
from pipehelper.check.verdicts import Fits, Verdict, Way
from pipehelper.loss.candidates import Basis, Counts, Measure, Weighting, disagreement, fitting
from pipehelper.loss.tracing import LossInfo
from pipehelper.loss.weights import Weights, has_count, share_count
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.instrument.wrappers import Body, ModuleWrapper

_PADDING: Path = (object(),)  # in the place of an output
_HALF_SCALE = 256.0  # small gradients would underflow in float16


class Differs(Exception):
    """Cutting changes the result. The message is a sentence that says how."""


class Undecided(Exception):
    """The sample would have agreed whatever the truth is. The message is a sentence that says why."""


@dataclass
class Comparison:
    """One attempt to cut a sample.

    Attributes:
        trial: In which to run it.
        sample: The rows.
        reference: Their plain run.
        counts: Of the batch that they come from.
        candidates: The weightings to try, the likeliest first.
        earlier: What other batches have shown about those.
        is_call: Whether the subject returns a model's outputs, and not a loss.
        fits: What this one shows.
    """

    trial: Trial
    sample: Sample
    reference: Reference
    counts: Counts
    candidates: list[Weighting]
    earlier: Mapping[Path, Fits]
    is_call: bool
    fits: dict[Path, Fits] = field(default_factory=dict)

    def pieces(self) -> Cut:
        return replace(self.sample.pieces, chunks=list(map(copy_of, self.sample.pieces.chunks)))

    def around(self, piece: int) -> Any:
        return self.trial.like(self.reference, self.sample.rows_of(piece))

    def weights(self, weighting: Weighting) -> Weights:
        return self.counts.weights(weighting, self.sample.pieces, self.sample.start)

    def fit(
        self, path: Path, parts: Sequence[Tensor], whole: Tensor, dtype: torch.dtype | None
    ) -> Weights | None:
        refuted = self.earlier[path].refuted if path in self.earlier else frozenset()
        weights = {
            each: self.weights(each) for each in self.counts.count(self.candidates) if each not in refuted
        }
        if not (left := fitting(weights, parts, whole, self.reference.tolerance, dtype)):
            return None
        kept = [left[0], *filter(self.counts.is_cheap, left[1:])]
        self.fits[path] = Fits(kept, refuted | (weights.keys() - left))
        return weights[left[0]]

    def prefer(self, info: LossInfo) -> None:
        """After a given weight, try first what the cross-entropies were seen to score."""
        traced = [Measure.of(count) for count in (info.labels, *info.means, *info.sums) if count is not None]
        by_class = self.counts.by_class(self.reference.class_weights)
        likeliest = [*[Basis.GIVEN] * (Basis.GIVEN in self.candidates), *by_class, *traced]
        self.candidates = self.counts.count(dict.fromkeys([*likeliest, *self.candidates]))

    def await_padding(self) -> None:
        """A model may treat padded rows in another way, so have the first padded batch checked too."""
        rows = self.weights(Basis.ROWS)
        padding = {each: disagreement([rows, self.weights(each)]) for each in self.counts.padding()}
        if alike := [each for each, difference in padding.items() if difference < 1e-9]:
            self.fits[_PADDING] = Fits([Basis.ROWS, *alike], frozenset(padding.keys() - alike))

    def require_same(self, outcome: Outcome, how: str) -> None:
        if (name := self.trial.difference(outcome, self.reference, self.is_call)) is not None:
            raise Differs(f"{how} changes {name}.")


@dataclass
class Subject:
    """What is checked.

    Attributes:
        batch: Its input.
        code: The user's function, whose kind is the subject's and whose variables a trial puts back.
        weight: What the user says its loss is a mean over, if anything.
        module: The module whose call it is, if any.
        is_inner: Whether it is a call inside another subject.
        default: What it would be weighted by without the check, once a trial has shown that.
    """

    batch: Batch
    code: Callable[..., Any] | None
    weight: Callable[[Any], Any] | None
    module: nn.Module | None = field(default=None, kw_only=True)
    is_inner: bool = field(default=False, kw_only=True)
    default: Weighting | None = field(default=None, init=False)

    @property
    def title(self) -> str:
        """How a message names it."""
        raise NotImplementedError

    def kind(self, pieces: Cut) -> Hashable:
        return self.title, kind_of_call(self.code, pieces), self.weight is None, self.is_inner

    def __call__(self, batch: Any) -> Any:
        raise NotImplementedError

    def prove_cut(self, comparison: Comparison) -> Verdict:
        """Raises `Differs` or `Undecided` unless chunks give what the reference did."""
        raise NotImplementedError


@dataclass
class Loss(Subject):
    """That of `forward_backward`. `is_scaled` says that the real steps have a gradient scaler."""

    code: ComputeLoss
    model: nn.Module
    is_scaled: bool

    title = "The loss"

    def __call__(self, batch: Any) -> Tensor:
        return self._loss(self.model, batch)

    def prove_cut(self, comparison: Comparison) -> Verdict:
        expected = comparison.reference.outcome
        whole = expected.evidence(expected)
        if not (whole.isfinite().all() and whole.any()):
            raise Undecided("Its loss or its gradient is zero or not finite on the rows that were checked.")
        # This step also probes, so that the chunks of the last one can overlap.
        _, record = self._step(comparison, self.weight)
        comparison.prefer(record.loss)
        same = (each for each in comparison.candidates if comparison.weights(each) == record.weights)
        self.default = next(same, None)
        comparison.candidates.sort(
            key=lambda each: each != self.default
        )  # so that a normalizer keeps its unit
        dtype = None if expected.gradients else expected.outputs[()].dtype
        attempts = [record.weights, comparison.weights(Basis.ROWS)]
        for count_shares in attempts if has_count(comparison.sample.whole) else attempts[:1]:
            parts = [outcome.evidence(expected) for outcome in self._each_piece(comparison, count_shares)]
            if (weights := comparison.fit((), parts, whole, dtype)) is not None:
                break
        else:
            raise Differs("It is neither a mean nor a sum of the losses of its chunks.")
        if torch.allclose(parts[0], parts[1], rtol=1e-6, atol=0):
            raise Undecided("All the rows that were checked have the same loss.")
        comparison.require_same(self._step(comparison, weights)[0], "Running it in overlapping chunks")
        return Verdict(Way.CUT, fits=comparison.fits)

    def _loss(self, model: nn.Module, batch: Any) -> Tensor:
        loss, _ = training.read_loss(self.code(model, batch))
        if torch.is_grad_enabled():
            training.check_differentiable(loss)
        loss = loss.reshape(())
        return loss.detach() + (loss - loss.detach()) * _HALF_SCALE if self.is_scaled else loss

    def _step(self, comparison: Comparison, weight: Any) -> tuple[Outcome, StepRecord]:
        trial, records = comparison.trial, []

        def step() -> Tensor:
            pieces = comparison.pieces()
            records.append(
                training.run(trial.engine, pieces, self._loss, weight, Scaling(), comparison.around)
            )
            return records[0].result.loss

        return trial.outcome(step), records[0]

    def _each_piece(self, comparison: Comparison, count_shares: Weights) -> list[Outcome]:
        outcomes = []
        for index, piece in enumerate(comparison.pieces().chunks):
            if has_count(piece):
                share_count(piece, count_shares.shares[index])
            rows = comparison.sample.rows_of(index)
            outcomes.append(comparison.trial.plain(self, piece, comparison.reference, rows))
        return outcomes


@dataclass
class Call(Subject):
    """A call of `function`. `name` is that of its module in the model."""

    function: Callable[..., Any]
    name: str

    @property
    def title(self) -> str:
        return f"The call of {self.name or 'the model'}"

    def kind(self, pieces: Cut) -> Hashable:
        return super().kind(pieces), isinstance(self.function, Body)

    def opened(self) -> Call | None:
        """The same call, made so that the body of the module's forward is a call inside it."""
        wrapper = getattr(self.function, "__self__", None)
        forward = wrapper.opened() if isinstance(wrapper, ModuleWrapper) else None
        return None if forward is None else replace(self, function=forward, module=None)

    def __call__(self, batch: Any) -> Any:
        args, kwargs = batch
        return self.function(*args, **kwargs)

    def outputs(
        self,
        engine: Engine,
        pieces: Cut,
        around: AroundChunk,
        settings: Hashable = None,
        home: torch.device | None = None,
    ) -> tuple[list[Any], LossInfo]:
        """Calls under other `settings`, as with an adapter off, are learnt about apart."""

        def run(index: int, chunk: Any) -> Any:
            if has_count(chunk[1]):
                share_count(chunk[1], pieces.rows[index] / sum(pieces.rows))
            with around(index):
                return self(chunk)

        return inference.outputs_of_chunks(engine, pieces, run, (self.kind(pieces), settings), home)

    def prove_cut(self, comparison: Comparison) -> Verdict:
        trial, reference, rows = comparison.trial, comparison.reference, comparison.sample.pieces.rows
        learner = LearningJoiner(
            comparison.sample.pieces, reference.outcome.outputs, reference.tolerance, comparison.fit
        )

        def run(joiner: RuleJoiner) -> Any:
            outputs, info = self.outputs(trial.engine, comparison.pieces(), comparison.around)
            comparison.prefer(info)
            try:
                return joiner.join(outputs)
            except (ValueError, TypeError) as error:
                raise Differs(str(error).strip()) from None

        trial.outcome(lambda: run(learner))  # this also probes, so that the next chunks can overlap
        joiner = RuleJoiner(learner.rules, rows, learner.weights)
        comparison.require_same(trial.outcome(lambda: trial.backward(run(joiner))), "Cutting it into chunks")
        if not learner.saw_rows_differ:
            raise Undecided("All the rows that were checked have the same outputs.")
        comparison.await_padding()
        return Verdict(Way.CUT, fits=comparison.fits, rules=learner.rules)
