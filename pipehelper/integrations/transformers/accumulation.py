"""An accumulation window as one pipelined step, under a `training_step` that stays the trainer's own.

    training_step, batch 1    compute_loss returns a pending loss; backward notes its factor
    training_step, batch 2    likewise
    training_step, batch n    its backward runs all n batches, as the chunks of one step

So whatever `training_step` sets up for all batches is still there when the step runs. If it does something
that could tell the difference, such as reading a gradient, the batches that wait run first.

A change to the model for one batch cannot be foreseen in that way. So a `training_step` that the user has
written runs its first window one batch at a time, to show that it makes none.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper.check.layouts import has_chunks
from pipehelper.integrations.transformers.pending import PendingLoss, WatchWeights, unwatched
from pipehelper.integrations.transformers.runner import MARKED, Request, Runner, unwrapped
from pipehelper.integrations.transformers.surroundings import Surroundings
from pipehelper.integrations.transformers.views import Patch

Method = Callable[..., Any]

_LIBRARIES = ("transformers.", "trl.", "pipehelper.")
_WATCHED_WINDOWS = 2  # of those libraries' own trainers; each look at the model reads every module


class Accumulation:
    """Its methods that take a `method` stand in for that one of the trainer's."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._trainer = runner, runner.trainer
        steps = [vars(each).get("training_step") for each in (self._trainer, *type(self._trainer).__mro__)]
        steps = [step.own if isinstance(step, Patch) else step for step in steps]
        self._is_users = any(not str(step.__module__).startswith(_LIBRARIES) for step in steps if step)
        self._surroundings = Surroundings(runner.pipeline, is_exact=self._is_users)
        self._expected: Hashable = None  # the surroundings that the next loss should find
        self._waiting: list[_Batch] = []
        self._unreported: list[PendingLoss] = []  # what `training_step` has returned for those
        self._run: object = None
        self._windows = 0
        self._is_inside = self._is_unsteady = False

    def get_batch_samples(self, method: Method, batches: Iterator[Any], count: int, *args: Any) -> Any:
        """The pieces of a batch that a collator has cut are counted like any other batches."""
        if not any(map(has_chunks, first := list(islice(batches, 1)))):
            return method(chain(first, batches), count, *args)
        window = [*first, *islice(batches, count - 1)]
        pieces = [piece for batch in window for piece in self._runner.pieces_of(batch)]
        return [{MARKED: batch} for batch in window], method(iter(pieces), len(pieces), *args)[1]

    def floating_point_ops(self, method: Method, inputs: Any) -> int:
        return sum(map(method, self._runner.pieces_of(unwrapped(inputs))))

    def training_step(self, method: Method, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self._run is not self._trainer.state:  # a new run; the last may have stopped in mid-window
            self._run, self._waiting, self._unreported, self._expected = self._trainer.state, [], [], None
        if not isinstance(vars(self._trainer).get("compute_loss"), Patch):  # the user may have assigned one
            Patch(self._trainer, "compute_loss", self.compute_loss)
        try:
            self._is_inside = True
            with self._runner.precision.installed():
                with WatchWeights(self.run_early):
                    loss = method(model, *args, **kwargs)
                if self._ends_window or any(batch.factor is None for batch in self._waiting):
                    self._run_waiting()
                if self._ends_window:
                    self._windows, self._expected = self._windows + 1, None
                return self._report(loss)
        except BaseException:
            self._run = None
            raise
        finally:
            self._is_inside = False

    def prepare_inputs(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        with unwatched():  # GRPO generates here
            inputs = method(*args, **kwargs)
        if self._is_inside and self._is_users and self._expected is None:
            self._expected = self._surroundings.read()
        return inputs

    def compute_loss(self, method: Method, model: nn.Module, inputs: Any, *args: Any, **options: Any) -> Any:
        is_usual = model is self._runner.pipeline.model and not (args or options.get("return_outputs"))
        if self._is_inside and is_usual and torch.is_grad_enabled():
            request = Request("compute_loss", copy.copy(inputs), options, dict(vars(self._trainer)))
            with unwatched():
                batch = self._put_off(request)
            if batch is not None:
                return PendingLoss.of(batch, torch.ones((), device=self._trainer.args.device))
        elif self._is_inside:
            self.run_early()
        with self._computing():
            return method(model, inputs, *args, **options)

    def on_backward(self, batch: _Batch) -> None:
        if self._ends_window or batch.is_cut:
            self._run_waiting()
        elif self._is_users and not self._windows:
            self._run_waiting()
            self._expected = self._surroundings.read()
            self._runner.pipeline._engine.warnings.uncut_calls = 0  # later windows will overlap

    def run_early(self) -> None:
        if self._waiting and not self._runner.pipeline._engine.is_stepping:
            if not self._ends_window or self._waiting[-1].factor is None:
                self._say("uses a loss, a gradient or a weight before the window is complete")
            self._run_waiting()

    @property
    def _ends_window(self) -> bool:
        return bool(self._trainer.accelerator.sync_gradients)

    def _put_off(self, request: Request) -> _Batch | None:
        """None if the batch should run at once, as it would under the stock trainer."""
        runner, is_alone = self._runner, self._ends_window and not self._waiting
        if not (is_cut := has_chunks(request.inputs)):
            chunks = runner.count_chunks(request.inputs)
            is_cut = runner.cuts_methods and (chunks > 1 or is_alone or self._is_unsteady)
            window = getattr(self._trainer, "current_gradient_accumulation_steps", 1)
            if not (is_cut or self._waiting) and (is_alone or window < chunks or self._is_unsteady):
                self._expected = None
                return None
        is_watched = self._is_users or self._windows < _WATCHED_WINDOWS
        surroundings = self._surroundings.read() if is_watched else None
        if self._expected not in (None, surroundings) and not self._waiting:
            self._say("changes the model or autocast from batch to batch, or for the time of compute_loss")
            self._is_unsteady, self._expected = True, None
            return None
        self._waiting.append(batch := _Batch(self, request, is_cut, surroundings))
        return batch

    def _run_waiting(self) -> None:
        batches, self._waiting, self._expected = self._waiting, [], None
        self._require_same_surroundings(batches)
        # What `training_step` has assigned since, a batch must not see. All other attributes are shared.
        for batch in batches:
            then, now = batch.request.attributes, vars(self._trainer)
            changed = {name: value for name, value in then.items() if now.get(name) is not value}
            batch.request = batch.request._replace(attributes=changed)
        together = [batch for batch in batches if batch.factor is not None and not batch.is_cut]
        with self._computing(), torch.enable_grad():
            if len(together) > 1:
                factors = [batch.factor for batch in together if batch.factor is not None]
                losses = self._runner.train_together([batch.request for batch in together], factors)
                for batch, loss in zip(together, losses, strict=True):
                    batch.loss = loss
            for batch in batches:
                if batch.loss is None:
                    batch.loss = self._run_alone(batch)

    def _run_alone(self, batch: _Batch) -> Tensor:
        if batch.is_cut and batch.factor is not None:
            return self._runner.train_in_chunks(batch.request, batch.factor)
        loss = self._runner.call(batch.request)
        if batch.factor is not None:
            (loss.to(batch.factor.device) * batch.factor).backward()
        return loss

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """For the real calls of `compute_loss`, which may call it in turn."""
        was_inside, self._is_inside = self._is_inside, False
        try:
            with unwatched():
                yield
        finally:
            self._is_inside = was_inside

    def _report(self, loss: Any) -> Any:
        """The trainer adds up what it is given, so a loss may be given later than its batch."""
        if isinstance(loss, PendingLoss):
            self._unreported.append(loss)
            loss = torch.zeros((), device=self._trainer.args.device)
        if not self._waiting:
            losses, self._unreported = self._unreported, []
            for each in losses:
                loss = loss + each.computed().detach().reshape(())
        return loss.to(self._trainer.args.device)

    def _require_same_surroundings(self, batches: list[_Batch]) -> None:
        seen = {batch.surroundings for batch in batches} - {None}
        if seen and seen != {self._surroundings.read()}:
            raise RuntimeError(
                f"The model or autocast has changed within an accumulation window of "
                f"{type(self._trainer).__name__}, after some of its batches were put off to run together. "
                "Use pipehelper.parallelize(model) with the stock trainer, which runs each batch at once."
            )

    def _say(self, what: str) -> None:
        self._runner.pipeline._engine.warnings.fallback(
            "window",
            f"{type(self._trainer).__name__}.training_step {what}, so the batches of an accumulation window "
            "do not all overlap. Move that into compute_loss or a callback, or use larger batches.",
        )


@dataclass(eq=False)
class _Batch:
    """A call of `compute_loss` that has been put off. It is the source of a `PendingLoss`.

    Attributes:
        is_cut: Whether it is a step by itself, with the method called for each chunk.
        surroundings: Those of the call, if they were looked at.
        factor: What its gradient is multiplied by, once `backward` has been called.
        loss: Its result, once it has run.
    """

    owner: Accumulation
    request: Request
    is_cut: bool
    surroundings: Hashable
    factor: Tensor | None = None
    loss: Tensor | None = None

    def value(self) -> Tensor:
        if self.loss is None:
            self.owner.run_early()
        if self.loss is None:
            raise RuntimeError("This loss was never computed, because its accumulation window has failed.")
        return self.loss

    def backward(self, factor: Tensor) -> bool:
        if self.loss is not None or self.factor is not None:
            return False
        self.factor = factor
        self.owner.on_backward(self)
        return True
