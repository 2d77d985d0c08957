"""Evaluation through a pipeline. Batches that are too small to cut run several at a time."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import Trainer

from pipehelper.check.layouts import has_chunks
from pipehelper.integrations.transformers.runner import Request, Runner
from pipehelper.placement import most_chunks

Method = Callable[..., Any]


class Evaluation:
    """Its public methods take the places of the trainer's, and are given those first."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._trainer = runner, runner.trainer
        self._loader: _Lookahead | None = None

    def evaluation_loop(self, method: Method, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        # Another loop might change a batch on its way to `prediction_step`, and we would have run it already.
        if type(self._trainer).evaluation_loop is not Trainer.evaluation_loop:
            return method(dataloader, *args, **kwargs)
        try:
            self._loader = _Lookahead(dataloader)
            return method(self._loader, *args, **kwargs)
        finally:
            self._loader = None

    def prediction_step(
        self,
        method: Method,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        *args: Any,
        **options: Any,
    ) -> Any:
        runner, loader = self._runner, self._loader
        current = None if loader is None or loader.current.inputs is not inputs else loader.current
        if current is not None and current.result is not None:
            return current.result
        with runner.precision.installed():
            if args or model is not runner.pipeline.model or self._generates(prediction_loss_only):
                return method(model, inputs, prediction_loss_only, *args, **options)
            request = Request(
                "prediction_step", inputs, {"prediction_loss_only": prediction_loss_only, **options}, {}
            )
            is_marked = has_chunks(inputs)
            if (
                loader is not None
                and current is not None
                and not is_marked
                and runner.count_chunks(inputs) == 1
            ):
                self._run_ahead(loader, request)
                if current.result is not None:
                    return current.result
            if not (is_marked or runner.cuts_methods):
                return method(model, inputs, prediction_loss_only, **options)
            with torch.no_grad():
                return runner.evaluate_in_chunks(request)

    def _generates(self, loss_only: bool) -> bool:
        """Decoding gains nothing from chunks. Trainers that sample do so while they prepare their inputs."""
        trainer = self._trainer
        predicts_tokens = getattr(trainer.args, "predict_with_generate", False) and not loss_only
        return predicts_tokens or type(trainer)._prepare_inputs is not Trainer._prepare_inputs

    def _run_ahead(self, loader: _Lookahead, request: Request) -> None:
        count = most_chunks(self._runner.pipeline.plan.devices)
        if not request.options["prediction_loss_only"]:
            count //= 2  # the logits of all of them are kept until the loop has taken them
        if len(items := loader.upcoming(count)) > 1:
            with torch.no_grad():
                results = self._runner.evaluate_together([request._replace(inputs=x.inputs) for x in items])
            for item, result in zip(items, results, strict=True):
                item.result = result


@dataclass
class _Item:
    inputs: Any
    is_last: bool
    result: Any = None


class _Lookahead:
    """A data loader whose next batches can be seen.

    accelerate's loaders say when they have given their last batch, and metrics depend on that. So this one
    puts the flag back to what it was for the batch that the loop has reached.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._batches: Iterator[Any] = iter(())
        self._ahead: deque[_Item] = deque()
        self.current = _Item(None, False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        self._batches = iter(self._loader)
        while self._ahead or self._fetch():
            self.current = self._ahead.popleft()
            self._rewind()
            yield self.current.inputs

    def upcoming(self, count: int) -> list[_Item]:
        """The present batch and those after it, up to `count` in all."""
        items = [self.current, *self._ahead]
        while len(items) < count and not items[-1].is_last and self._fetch():
            items.append(self._ahead[-1])
        self._rewind()
        return items

    def _fetch(self) -> bool:
        for inputs in self._batches:
            self._ahead.append(_Item(inputs, getattr(self._loader, "end_of_dataloader", False)))
            return True
        return False

    def _rewind(self) -> None:
        if hasattr(self._loader, "end_of_dataloader"):
            self._loader.end_of_dataloader = self.current.is_last
