"""An accumulation window as one pipelined step, under a `training_step` that stays the trainer's own.

    training_step, batch 1    compute_loss returns a pending loss; backward notes its factor
    training_step, batch 2    likewise
    training_step, batch n    its backward runs all n batches, as the chunks of one step

So whatever `training_step` sets up for all batches is still there when the step runs. If it does something
that could tell the difference, such as reading a gradient, the batches that wait run first.

Two things cannot be foreseen in that way: that it changes the model for each batch, and that it reads what
`compute_loss` leaves on the trainer. So a `training_step` that the user has written runs its first window one
batch at a time, to show that it does neither.
"""

from __future__ import annotations

import copy
import enum
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from pipehelper.check.layouts import has_chunks
from pipehelper.integrations.transformers import overrides
from pipehelper.integrations.transformers.pending import PendingLoss, WatchWeights, unwatched
from pipehelper.integrations.transformers.runner import MARKED, Request, Runner, unwrapped
from pipehelper.integrations.transformers.surroundings import Surroundings
from pipehelper.integrations.transformers.views import Patch

Method = Callable[..., Any]

_WATCHED_WINDOWS = 2  # of the libraries' own trainers; each look at the model reads every module


class _Way(enum.Enum):
    """How a batch runs."""

    AT_ONCE = enum.auto()  # as under the stock trainer; a parallelized model cuts its own calls
    IN_CHUNKS = enum.auto()  # as a step by itself, when it calls `backward`
    TOGETHER = enum.auto()  # as one chunk of its window's step


class Accumulation:
    """Its methods that take a `method` stand in for that one of the trainer's."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._trainer = runner, runner.trainer
        steps = overrides.users_steps(self._trainer)
        self._is_users, self._names = bool(steps), overrides.attributes_in(self._trainer, steps)
        self._surroundings = Surroundings(runner.pipeline, is_exact=self._is_users)
        self._expected: Hashable = None  # the surroundings that the next loss should find
        self._waiting: list[_Batch] = []
        self._unreported: list[PendingLoss] = []  # what `training_step` has returned for those
        self._run: object = None
        self._windows = 0
        self._operations: int | None = None  # for each token, in this run
        self._is_inside = False
        # Under `PipelineTrainer`, a subclass may rely on each batch having run when `super()` returns.
        self._may_wait = not (self._is_users and runner.cuts_methods)

    def get_batch_samples(self, method: Method, batches: Iterator[Any], count: int, *args: Any) -> Any:
        """The pieces of a batch that a collator has cut are counted like any other batches."""
        if not any(map(has_chunks, first := list(islice(batches, 1)))):
            return method(chain(first, batches), count, *args)
        window = [*first, *islice(batches, count - 1)]
        pieces = [piece for batch in window for piece in self._runner.pieces_of(batch)]
        return [{MARKED: batch} for batch in window], method(iter(pieces), len(pieces), *args)[1]

    def floating_point_ops(self, method: Method, inputs: Any) -> int:
        """The trainer's own count walks the whole model for each batch, while the devices wait for it."""
        pieces, name = (
            self._runner.pieces_of(unwrapped(inputs)),
            getattr(self._trainer.model, "main_input_name", ""),
        )
        if getattr(method, "__func__", None) is not Trainer.floating_point_ops or name not in pieces[0]:
            return sum(map(method, pieces))
        if self._operations is None:
            self._operations = method({name: torch.empty(1)})
        return self._operations * sum(piece[name].numel() for piece in pieces)

    def training_step(self, method: Method, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self._run is not self._trainer.state:  # a new run; the last may have stopped in mid-window
            self._run, self._waiting, self._unreported, self._expected = self._trainer.state, [], [], None
            self._operations = None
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
        if self._ends_window or batch.is_cut or not self._may_wait:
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
        if (way := self._way_for(request.inputs)) is _Way.AT_ONCE:
            self._expected = None
            return None
        is_watched = self._is_users or self._windows < _WATCHED_WINDOWS
        surroundings = self._surroundings.read() if is_watched else None
        if self._expected not in (None, surroundings) and not self._waiting:
            self._say("changes the model or autocast from batch to batch, or for the time of compute_loss")
            self._may_wait, self._expected = False, None
            return None
        self._waiting.append(batch := _Batch(self, request, way is _Way.IN_CHUNKS, surroundings))
        return batch

    def _way_for(self, inputs: Any) -> _Way:
        if has_chunks(inputs):
            return _Way.IN_CHUNKS
        if self._waiting and not self._runner.cuts_methods:  # counting would read the whole model again
            return _Way.TOGETHER
        chunks = self._runner.count_chunks(inputs)
        has_company = self._may_wait and (bool(self._waiting) or not self._ends_window)
        if self._runner.cuts_methods:
            return _Way.TOGETHER if has_company and chunks == 1 else _Way.IN_CHUNKS
        window = getattr(self._trainer, "current_gradient_accumulation_steps", 1)
        if (plan := self._runner.pipeline.plan).streamed:  # one upload of the weights then serves the window
            chunks = min(chunks, len(plan.devices))
        return _Way.TOGETHER if has_company and window >= chunks else _Way.AT_ONCE

    def _run_waiting(self) -> None:
        batches, self._waiting, self._expected = self._waiting, [], None
        self._require_same_surroundings(batches)
        # What `training_step` has assigned since, a batch must not see. All other attributes are shared.
        for batch in batches:
            then, now = batch.request.attributes, vars(self._trainer)
            changed = {name: value for name, value in then.items() if now.get(name) is not value}
            batch.request = batch.request._replace(attributes=changed)
        together = [batch for batch in batches if batch.factor is not None and not batch.is_cut]
        before = overrides.fingerprints(self._trainer, self._names)
        with self._computing(), torch.enable_grad():
            if len(together) > 1:
                factors = [batch.factor for batch in together if batch.factor is not None]
                losses = self._runner.train_together([batch.request for batch in together], factors)
                for batch, loss in zip(together, losses, strict=True):
                    batch.loss = loss
            for batch in batches:
                if batch.loss is None:
                    batch.loss = self._run_alone(batch)
        after = overrides.fingerprints(self._trainer, self._names)
        if self._may_wait and (shared := sorted(name for name, _ in after.items() - before.items())):
            late = " and has read an old value in this window" * (len(together) > 1)
            self._say(f"reads {shared[0]}, which compute_loss changes{late}")
            self._may_wait = False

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
                loss = loss + self._filtered(each.computed().detach().reshape(()), loss)
        return loss.to(self._trainer.args.device)

    def _filtered(self, loss: Tensor, before: Tensor) -> Tensor:
        """The trainer logs a mean in the place of a loss that is not finite, which would spoil a sum."""
        trainer = self._trainer
        if not (trainer.args.logging_nan_inf_filter and trainer.is_in_train):
            return loss
        steps = 1 + trainer.state.global_step - trainer._globalstep_last_logged
        return torch.where(loss.isfinite(), loss, (trainer._tr_loss + before) / steps)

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
