"""Each kind of call is examined once. Its later calls only look the verdict up."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from pipehelper.batch import leaves
from pipehelper.batch.containers import is_cache
from pipehelper.batch.tree import Path
from pipehelper.calls.kinds import variables_of
from pipehelper.check.examination import Examination, InnerCalls, TooLarge
from pipehelper.check.layouts import MarkedBatch
from pipehelper.check.lockstep import LockstepScheduler
from pipehelper.check.plain import uncompiled
from pipehelper.check.reports import Reports
from pipehelper.check.subjects import Subject
from pipehelper.check.trial import Trial
from pipehelper.check.verdicts import Verdict, Way, settings_of
from pipehelper.loss.candidates import Counts
from pipehelper.loss.weights import Weights
from pipehelper.runtime.engine import Engine

_MOST_VERDICTS = 64
_MOST_CHECKS_IN_A_ROW = 8


@dataclass(frozen=True)
class Decision:
    """How to run one call.

    Attributes:
        verdict: That of its kind.
        batch: Its batch in chunks, if it is cut.
        counts: What the rows of that weigh.
        weights: The chunks' weights, for each of the verdict's `fits`.
        is_new: Whether this call was checked.
    """

    verdict: Verdict
    batch: MarkedBatch | None = None
    counts: Counts | None = None
    weights: Mapping[Path, Weights] = field(default_factory=dict)
    is_new: bool = False


class Checker:
    """The verdicts of one pipeline."""

    def __init__(self, engine: Engine) -> None:
        self._model, self.reports = engine.model, Reports(engine)
        self._verdicts: dict[Hashable, Verdict] = {}
        self._trials: list[Trial] = []  # a call inside the one that is being checked may need a check too
        self._checks_in_a_row = 0

    @property
    def is_checking(self) -> bool:
        return bool(self._trials)

    @property
    def has_uncut_calls(self) -> bool:
        """Whether some kind of call has proved to need all its rows together."""
        return any(each.way is Way.WHOLE and not each.is_undecided for each in self._verdicts.values())

    @contextmanager
    def decision(
        self, engine: Engine, subject: Subject, inner_calls: InnerCalls | None
    ) -> Iterator[Decision]:
        """The block is where to run the call.

        `engine` is the pipeline's, or that of a trial under way. Without `inner_calls`, a subject that cannot
        be cut is not looked into.
        """
        try:
            first, cause = next(subject.batch.readings()), ""
        except TypeError as error:
            first, cause = None, str(error)
        except ValueError as error:
            if not subject.is_inner:  # whoever made an inner call never asked for it to be cut
                raise
            first, cause = None, str(error)
        if first is not None and len(first.pieces.rows) == 1:
            yield Decision(Verdict(Way.WHOLE))
            return
        pieces = subject.batch.whole() if first is None else first.pieces
        kind = (
            subject.kind(pieces),
            inner_calls is None,
            first and first.layout,
            min(pieces.rows) == 1,
            torch.is_grad_enabled(),
        )
        known = self._verdicts.get(key := (kind, self._settings()))
        decision = None if known is None or known.has_expired(self._model) else _apply(known, subject, first)
        is_new = decision is None
        while decision is None:
            known = self._examine(engine, subject, known, cause, inner_calls)
            if known.cause and known.way is not Way.INNER and first is not None and first.caveat:
                known.cause += f" {first.caveat}"
            known.settings = key[1]
            self._remember(key, known)
            decision = _apply(known, subject, first)
        decision.verdict.calls += 1
        self._count_checks(is_new)
        yield replace(decision, is_new=is_new)
        if is_new:  # a first call may set things up for good, which is no reason to check again
            self._remember((kind, self._settings()), decision.verdict)

    def report(self, subject: Subject, verdict: Verdict) -> None:
        """Tell the user, once, if the subject is not simply cut."""
        self.reports.fallback(subject, verdict, self.is_checking)

    def _examine(
        self,
        engine: Engine,
        subject: Subject,
        earlier: Verdict | None,
        cause: str,
        inner_calls: InnerCalls | None,
    ) -> Verdict:
        if cause and any(is_cache(type(leaf)) for leaf in leaves(subject.batch.value)):
            return Verdict(Way.WHOLE, "It is given a cache, which holds all the rows together.")
        trial = Trial(engine, LockstepScheduler(engine.plan), variables_of(subject.code))
        examination = Examination(subject, trial, earlier, inner_calls)
        self._trials.append(trial)
        try:
            with trial, uncompiled(engine):
                verdict = examination.verdict(() if cause else subject.batch.readings(), cause)
        except TooLarge:
            verdict = Verdict(Way.UNCHECKED, "There is no room to check it.", is_undecided=True)
        finally:
            self._trials.pop()
        verdict.default = subject.default
        verdict.succeed(earlier, self._model)
        return verdict

    def _settings(self) -> Hashable:
        return settings_of(self._model, {module for trial in self._trials for module in trial.silenced})

    def _remember(self, key: Hashable, verdict: Verdict) -> None:
        self._verdicts.pop(key, None)  # so that it counts as the newest
        self._verdicts[key] = verdict
        if len(self._verdicts) > _MOST_VERDICTS:
            del self._verdicts[next(iter(self._verdicts))]

    def _count_checks(self, has_checked: bool) -> None:
        if not self.is_checking:
            self._checks_in_a_row = self._checks_in_a_row + 1 if has_checked else 0
            if self._checks_in_a_row == _MOST_CHECKS_IN_A_ROW:
                self.reports.checks_every_call()


def _apply(verdict: Verdict, subject: Subject, first: MarkedBatch | None) -> Decision | None:
    """None if this batch needs another check: it does not suit the layout, or tells the weightings apart."""
    if verdict.way is not Way.CUT or first is None:
        return Decision(verdict, None if first is None or first.caveat else first)
    try:
        batch = first if verdict.layout == first.layout else subject.batch.cut(verdict.layout)
    except ValueError:
        return None
    counts = Counts(batch.value, batch.rows, subject.weight)
    if any(fits.are_in_doubt(counts, batch.pieces) for fits in verdict.fits.values()):
        return None
    weights = {path: fits.weights(counts, batch.pieces) for path, fits in verdict.fits.items()}
    return Decision(verdict, batch, counts, weights)
