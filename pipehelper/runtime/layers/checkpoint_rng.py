"""Replaying a checkpoint's random numbers without stopping the other stages.

PyTorch's checkpoint sets the CPU's generator for its replay, and takes no lock. So while one may run, a
backward turn must hold every generator, and only one stage works at a time. Where we can, we therefore save
and restore the generators in its place: only those that the checkpointed code holds, and under their locks.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from pipehelper import _torch
from pipehelper.runtime.context import ChunkContext, thread
from pipehelper.runtime.layers import generators
from pipehelper.runtime.layers.rng import rng_of


def intercept_checkpoints() -> None:
    _torch.intercept_checkpoints(_take_over)


def _take_over(function: Callable[..., Any], preserves: bool) -> tuple[Callable[..., Any], bool]:
    """What a checkpoint should run, and whether it should still restore the generators itself."""
    context = thread.context
    if not preserves or context is None or not context.config.takes_turns:
        return function, preserves
    if (rng := rng_of(context)) is None or not rng.expects_checkpoints:
        # Nothing was held for it. Later steps will know better, so it does not count against them.
        context.note_checkpoint(restores_generators=False)
        context.observations.has_late_checkpoint = True
        return function, preserves
    # Between the layers inside a checkpoint, code may draw on generators that are not held as it begins.
    can_take_over = context.layer is not None or _torch.in_backward() or _is_bare_layer(context, function)
    context.note_checkpoint(restores_generators=not can_take_over)
    return (_WithHeldGenerators(function), False) if can_take_over else (function, preserves)


class _WithHeldGenerators:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._states = function, generators.States(generators.held())
        self._first_pass = _torch.backward_id()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _torch.backward_id() == self._first_pass:  # a reentrant checkpoint makes its first run here too
            return self._function(*args, **kwargs)
        lock = generators.GeneratorLock(self._states.devices)
        try:
            self._states.restore()
            return self._function(*args, **kwargs)
        finally:
            lock.release()


def _is_bare_layer(context: ChunkContext, function: Any) -> bool:
    """Whether it is the call of a layer that has no hooks. The layer's wrapper seeds its own replay."""
    while isinstance(function, partial):
        function = function.func
    is_bound = getattr(function, "__func__", None) is nn.Module.__call__
    if not (is_bound or type(function).__call__ is nn.Module.__call__):
        return False
    module = function.__self__ if is_bound else function
    layer = context.config.modules.get(weakref.ref(module))
    return layer is not None and not layer.is_outer and not any(_torch.registries(module)[2])
