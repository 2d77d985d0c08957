"""Watching the classification losses of every chunk, which may score other targets than the probe's did."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pipehelper import _torch
from pipehelper.loss.tracing import CLASSIFICATION_LOSSES, denominator, ignored_by
from pipehelper.runtime.context import LayerHook, thread


class WatchLosses(LayerHook):
    """With `counts`, it also notes what each loss divides by."""

    def __init__(self, counts: bool) -> None:
        self._counts = counts

    def after_function(self, function: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        if (
            function not in CLASSIFICATION_LOSSES
            or (context := thread.context) is None
            or _torch.in_backward()
        ):
            return
        context.note_device_mode_needed()  # or a loss inside a layer would not be seen again
        context.observations.ignored.add(ignored_by(kwargs))
        if self._counts and (count := denominator(args[CLASSIFICATION_LOSSES[function]], kwargs)) is not None:
            context.observations.denominators.append(count)
