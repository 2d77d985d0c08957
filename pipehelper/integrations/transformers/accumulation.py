"""An accumulation window as one pipelined step, under a `training_step` that stays the trainer's own.

    training_step, batch 1    compute_loss returns a pending loss; backward notes its factor
    training_step, batch 2    likewise
    training_step, batch n    its backward runs all n batches, as the chunks of one step

So whatever `training_step` sets up for a batch is still there when the step runs. If it does something that
could tell the difference, such as reading a gradient, the batches that wait run first.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.check.layouts import has_chunks
from pipehelper.check.verdicts import settings_of
from pipehelper.integrations.transformers.pending import PendingLoss, WatchWeights, unwatched
from pipehelper.integrations.transformers.runner import MARKED, Request, Runner
from pipehelper.integrations.transformers.views import Patch

Method = Callable[..., Any]

_CLOSELY_WATCHED = 2  # windows; after these, only the first batch of each is, since a look reads every module


class Accumulation:
    """Its public methods take the places of the trainer's, and are given those first."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._trainer = runner, runner.trainer
        self._waiting: list[_Batch] = []
        self._unreported: list[PendingLoss] = []  # what `training_step` has returned for those
        self._run: object = None
        self._windows = 0
        self._is_inside = False
        self._at_start: Hashable = None

    def get_batch_samples(self, method: Method, batches: Iterator[Any], count: int, *args: Any) -> Any:
        """The pieces of a batch that a collator has cut count like any other batches."""
        window = list(islice(batches, count))
        if not any(map(has_chunks, window)):
            return method(iter(window), count, *args)
        pieces = [piece for batch in window for piece in self._runner.pieces_of(batch)]
        return [{MARKED: batch} for batch in window], method(iter(pieces), len(pieces), *args)[1]

    def floating_point_ops(self, method: Method, inputs: Any) -> int:
        return (
            sum(map(method, self._runner.pieces_of(inputs[MARKED]))) if MARKED in inputs else method(inputs)
        )

    def training_step(self, method: Method, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self._run is not self._trainer.state:  # a new run; the last may have stopped in mid-window
            self._run, self._waiting, self._unreported = self._trainer.state, [], []
        if not isinstance(vars(self._trainer).get("compute_loss"), Patch):  # the user may have assigned one
            Patch(self._trainer, "compute_loss", self.compute_loss)
        try:
            self._is_inside, self._at_start = True, None
            with self._runner.precision.installed():
                with WatchWeights(self._run_early):
                    loss = method(model, *args, **kwargs)
                self._waiting = [batch for batch in self._waiting if batch.factor is not None]
                if self._ends_window:
                    self._run_waiting()
                    self._windows += 1
                return self._report(loss)
        except BaseException:
            self._waiting, self._unreported = [], []
            raise
        finally:
            self._is_inside = False

    def prepare_inputs(self, method: Method, *args: Any, **kwargs: Any) -> Any:
        with unwatched():  # GRPO generates here
            inputs = method(*args, **kwargs)
        if self._is_inside and self._is_watched:
            self._at_start = self._surroundings()
        return inputs

    def compute_loss(self, method: Method, model: nn.Module, inputs: Any, *args: Any, **options: Any) -> Any:
        runner = self._runner
        is_usual = model is runner.pipeline.model and not (args or options.get("return_outputs"))
        if self._is_inside and is_usual and torch.is_grad_enabled():
            with unwatched():
                batch = self._deferred(
                    Request("compute_loss", copy.copy(inputs), options, dict(vars(self._trainer)))
                )
            if batch is not None:
                return PendingLoss.of(batch, torch.ones((), device=self._trainer.args.device))
        with self._computing():
            return method(model, inputs, *args, **options)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """For the real calls of `compute_loss`, which may call it in turn."""
        was_inside, self._is_inside = self._is_inside, False
        try:
            with unwatched():
                yield
        finally:
            self._is_inside = was_inside

    @property
    def _ends_window(self) -> bool:
        return bool(self._trainer.accelerator.sync_gradients)

    @property
    def _is_watched(self) -> bool:
        return self._windows < _CLOSELY_WATCHED or not self._waiting

    def _deferred(self, request: Request) -> _Batch | None:
        """None if the batch should run at once, as it would under the stock trainer."""
        runner, is_alone = self._runner, self._ends_window and not self._waiting
        is_cut = has_chunks(request.inputs)
        if not is_cut:
            chunks = runner.count_chunks(request.inputs)
            is_cut = runner.cuts_methods and (chunks > 1 or is_alone)
            window = getattr(self._trainer, "current_gradient_accumulation_steps", 1)
            if not is_cut and (is_alone or window < chunks):
                return None
        surroundings = self._surroundings() if self._is_watched else None
        if surroundings is not None and self._at_start not in (None, surroundings):
            self._say("sets the model or autocast in another way for the time of compute_loss")
            return None
        self._waiting.append(batch := _Batch(self, request, is_cut, surroundings))
        return batch

    def _on_backward(self, batch: _Batch) -> None:
        if self._ends_window or batch.is_cut:
            self._run_waiting()

    def _run_early(self) -> None:
        if self._waiting and not self._runner.pipeline._engine.is_stepping:
            if not self._ends_window or self._waiting[-1].factor is None:
                self._say("uses a loss, a gradient or a weight before the window is complete")
            self._run_waiting()

    def _run_waiting(self) -> None:
        batches, self._waiting, runner = self._waiting, [], self._runner
        with self._computing(), torch.enable_grad():
            self._require_same_surroundings(batches)
            together = [batch for batch in batches if batch.factor is not None and not batch.is_cut]
            if len(together) > 1:
                factors = [batch.factor for batch in together if batch.factor is not None]
                losses = runner.train_together([batch.request() for batch in together], factors)
                for batch, loss in zip(together, losses, strict=True):
                    batch.loss = loss
            for batch in batches:
                if batch.loss is None:
                    batch.run_alone(runner)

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

    def _surroundings(self) -> Hashable:
        """What a loss depends on, beside its batch, the weights and the trainer's attributes."""
        pipeline = self._runner.pipeline
        kinds = {device.type for device in pipeline.plan.devices}
        casts = tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in kinds)
        with unwatched():
            modes = _torch.function_mode_depth(), _torch.dispatch_mode_depth()
            return settings_of(pipeline.model, ()), casts, modes

    def _require_same_surroundings(self, batches: list[_Batch]) -> None:
        seen = {batch.surroundings for batch in batches} - {None}
        if seen and seen != {self._surroundings()}:
            raise RuntimeError(
                f"{type(self._trainer).__name__}.training_step sets the model or autocast in different ways "
                "within one accumulation window, so its batches cannot run together. Use "
                "pipehelper.parallelize(model) with the stock trainer, which cuts each batch by itself."
            )

    def _say(self, what: str) -> None:
        self._runner.pipeline._engine.warnings.fallback(
            "window",
            f"{type(self._trainer).__name__}.training_step {what}, so the batches of an accumulation window "
            "do not all overlap. Move that into compute_loss or a callback, or use larger batches.",
        )


class _Batch:
    """A call of `compute_loss` that has been put off.

    Attributes:
        is_cut: Whether it is a step by itself, with the method called for each chunk.
        surroundings: Those of the call, if they were looked at.
        factor: What its gradient is multiplied by, once `backward` has been called.
        loss: Its result, once it has run.
    """

    def __init__(self, owner: Accumulation, request: Request, is_cut: bool, surroundings: Hashable) -> None:
        self._owner, self._request, self.is_cut, self.surroundings = owner, request, is_cut, surroundings
        self.factor: Tensor | None = None
        self.loss: Tensor | None = None

    def request(self) -> Request:
        """With those attributes only that `training_step` has changed since. The others are shared."""
        now, then = vars(self._owner._trainer), self._request.attributes
        changed = {name: value for name, value in then.items() if now.get(name) is not value}
        return self._request._replace(attributes=changed)

    def value(self) -> Tensor:
        if self.loss is None:
            self._owner._run_early()
        if self.loss is None:  # `training_step` has dropped it, but kept a reference
            self.run_alone(self._owner._runner)
        assert self.loss is not None
        return self.loss

    def backward(self, factor: Tensor) -> bool:
        if self.loss is not None or self.factor is not None:
            return False
        self.factor = factor
        self._owner._on_backward(self)
        return True

    def run_alone(self, runner: Runner) -> None:
        if self.is_cut and self.factor is not None:
            self.loss = runner.train_in_chunks(self.request(), self.factor)
            return
        self.loss = runner.call(self.request())
        if self.factor is not None:
            (self.loss.to(self.factor.device) * self.factor).backward()
