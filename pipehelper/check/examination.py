"""Finding the way to run one kind of call: the most overlap that gives the plain model's result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from pipehelper import _torch
from pipehelper.batch.tree import Path
from pipehelper.calls import whole
from pipehelper.check import samples
from pipehelper.check.layouts import MarkedBatch
from pipehelper.check.noise import Rows
from pipehelper.check.subjects import Call, Comparison, Differs, Loss, Subject, Undecided
from pipehelper.check.trial import Reference, Trial, copy_of
from pipehelper.check.verdicts import Fits, Verdict, Way
from pipehelper.loss.candidates import Counts, Weighting
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.instrument.wrappers import Redirect
from pipehelper.runtime.state.carried import CarriedState

InnerCalls = Callable[[Engine, dict[str, None]], Redirect]
"""Gives what checks and cuts the calls inside a whole run. It adds the names of those it cuts to the dict."""

_MOST_READINGS = 8
_NOISE = "It draws random numbers that its chunks cannot share."
_HOOKS = "A forward hook keeps tensors for later. To overlap, use them in the loss of forward_backward."
_CHANGES_ARGUMENTS = "It changes its arguments, and its caller would not see that in chunks."


class TooLarge(Exception):
    """Not even two rows fit."""


class Raised(Differs):
    """The user's code fails on part of the batch, which may only mean that the batch was cut wrongly."""


class Examination:
    """One check.

    Args:
        subject: What to check.
        trial: In which to run it.
        earlier: The verdict that is to be replaced, if any.
        inner_calls: For the calls inside it, if those may be cut where it cannot.
    """

    def __init__(
        self,
        subject: Subject,
        trial: Trial,
        earlier: Verdict | None,
        inner_calls: InnerCalls | None,
    ) -> None:
        self._subject, self._trial, self._inner_calls = subject, trial, inner_calls
        self._earlier: Mapping[Path, Fits] = {} if earlier is None else earlier.fits
        self._plain: tuple[Any, Reference] | None = None  # some batch on which the plain model has run

    def verdict(self, readings: Iterable[MarkedBatch], cause: str = "") -> Verdict:
        """`readings` are the ways to cut the batch. If there is none, `cause` says why.

        Raises:
            TooLarge: There is no room to check.
            Exception: Whatever the plain model raises on the whole batch.
        """
        is_guess = False
        for batch in islice((each for each in readings if len(each.pieces.rows) > 1), _MOST_READINGS):
            is_guess |= not cause and bool(batch.layout)
            try:
                verdict = self._cut(batch)
                return self._opened() or verdict
            except Undecided as undecided:
                if not cause:
                    return Verdict(Way.WHOLE, str(undecided), is_undecided=True)
            except Differs as difference:
                cause = cause or self._explained(str(difference))
                if not (is_guess or isinstance(difference, Raised)):
                    break
        return self._inner(self._subject, cause)

    def _cut(self, batch: MarkedBatch) -> Verdict:
        subject, trial = self._subject, self._trial
        counts = Counts(batch.value, batch.rows, subject.weight)
        candidates = counts.count(counts.candidates(_padding_values(trial.engine.model)))
        left = [each for fits in self._earlier.values() for each in fits.left]
        with failures_as("On some of its rows it raises"):
            sample, reference = self._sample_that_fits(batch, counts, counts.count(left) or candidates)
        self._plain = self._plain or (sample.whole, reference)
        if not isinstance(subject, Loss) and reference.hooks_keep_features:
            raise Differs(_HOOKS)
        if subject.is_inner and reference.changes_batch:
            raise Differs(_CHANGES_ARGUMENTS)
        if isinstance(subject, Loss):
            self._require_separate_backward_passes()
            if reference.noise.has_single_draws:
                raise Differs(_NOISE)
        with failures_as("In chunks it raises"):
            comparison = Comparison(
                trial, sample, reference, counts, candidates, self._earlier, batch.is_call
            )
            verdict = subject.prove_cut(comparison)
        if (
            name := trial.engine.facts.auxiliary_loss()
        ) is not None:  # it may be small enough to pass for rounding
            raise Differs(f"The model's {name} is a loss over the whole batch.")
        for path, fits in verdict.fits.items():
            # Another check of this batch is worth making only while each strikes some weighting out.
            if path in self._earlier and fits.refuted == self._earlier[path].refuted:
                fits.accepted = fits.disagreement(counts, batch.pieces)
        has_zeros = any(not gradient.any() for gradient in reference.outcome.gradients.values())
        return replace(verdict, layout=batch.layout, saw_zero_gradient=has_zeros)

    def _sample_that_fits(
        self, batch: MarkedBatch, counts: Counts, weightings: list[Weighting]
    ) -> tuple[samples.Sample, Reference]:
        attempts = [(size, False) for size in samples.sizes(batch)]
        attempts += [(2, True)] * bool(self._trial.engine.plan.recomputed)
        for size, recompute in attempts:
            sample = samples.choose(batch, size, counts, weightings, is_first=not self._earlier)
            try:
                return sample, self._trial.reference(self._subject, sample.whole, recompute)
            except torch.OutOfMemoryError as error:
                _torch.clear_frames(error)
        raise TooLarge

    def _require_separate_backward_passes(self) -> None:
        if self._trial.has_outer_graph:
            raise Differs("It uses a tensor whose graph all chunks would share.")
        if self._trial.hooked:
            names: dict[Any, str] = {each: name for name, each in self._trial.engine.model.named_parameters()}
            name = names.get(self._trial.hooked[0], "a tensor outside the model")
            raise Differs(f"A hook waits for the gradient of {name}, and would run for every chunk.")

    def _opened(self) -> Verdict | None:
        """Where chunks run one at a time, the state that they share may be set by a decorator alone."""
        subject, shared = self._subject, self._trial.shared
        if not (shared and isinstance(subject, Call)) or (opened := subject.opened()) is None:
            return None
        shared.clear()
        verdict = self._inner(opened, "")
        return replace(verdict, is_opened=True) if verdict.way is Way.INNER and not shared else None

    def _inner(self, subject: Subject, cause: str) -> Verdict:
        """Whether the subject can run whole while the calls inside it are cut."""
        trial, names = self._trial, dict[str, None]()
        if self._inner_calls is None or cause == _HOOKS:
            return Verdict(Way.WHOLE, cause)
        if self._plain is None:
            batch = subject.batch.whole().chunks[0]
            self._plain = batch, trial.reference(subject, batch, bool(trial.engine.plan.recomputed))
        batch, reference = self._plain

        def run(batch: Any) -> Any:
            with trial.like(reference, Rows()):
                result = subject(batch)
            return trial.backward(result)

        try:
            with failures_as(""):
                cut_call, within = self._inner_calls(trial.engine, names), subject.module
                outcome = trial.outcome(
                    lambda: whole.run(
                        trial.engine, run, copy_of(batch), cut_call, moves_batch=True, within=within
                    )
                )
        except Differs:
            return Verdict(Way.WHOLE, cause)
        is_right = names and trial.difference(outcome, reference, subject.batch.is_call) is None
        if not is_right:
            return Verdict(Way.WHOLE, cause)
        # Code that only passes a dict of features along loses nothing by this, so there is nothing to say.
        return Verdict(Way.INNER, cause, inner=list(names), is_reported=cause == _CHANGES_ARGUMENTS)

    def _explained(self, cause: str) -> str:
        return _NOISE if self._plain is not None and self._plain[1].noise.is_unmatched else cause


@contextmanager
def failures_as(beginning: str, *known: type[Exception]) -> Iterator[None]:
    """An error on part of a batch is a finding. Whether the code is sound shows on the whole batch."""
    try:
        yield
    except (Differs, Undecided, TooLarge, TimeoutError):
        raise
    except known:
        raise
    except torch.OutOfMemoryError as error:
        _torch.clear_frames(error)
        raise TooLarge from None
    except CarriedState:
        raise Differs("The model keeps the rows of one call for the next.") from None
    except Exception as error:
        _torch.clear_frames(error)
        message = str(error).strip().partition("\n")[0].rstrip(".")
        raise Raised(f"{beginning} {type(error).__name__}: {message}.") from None


def _padding_values(model: torch.nn.Module) -> set[int]:
    """Integers that a loss may leave out, whether or not the batch at hand has any."""
    values = [getattr(getattr(model, "config", None), "pad_token_id", None)]
    values += [vars(module).get("padding_idx") for module in model.modules()]
    return {-100, *(value for value in values if type(value) is int)}
