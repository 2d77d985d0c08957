"""Running the user's code on a whole batch and on the caller's thread, and cutting only the calls in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.batch import map_tensors
from pipehelper.runtime.context import ChunkContext, thread
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.instrument.direct import run_directly
from pipehelper.runtime.instrument.wrappers import Redirect, redirect
from pipehelper.runtime.layers import generators
from pipehelper.runtime.layers.device_mode import auto_device

T = TypeVar("T")

# Whole runs count down from -1 as they nest, so that none draws the numbers of another, or of a chunk.
_number: ContextVar[int] = ContextVar("number", default=0)


def run(
    engine: Engine,
    function: Callable[[Any], T],
    batch: Any,
    cut_call: Redirect | None,
    *,
    moves_batch: bool = False,
    within: nn.Module | None = None,
) -> T:
    """`function(batch)`, which may mix devices anywhere.

    Args:
        engine: Of the model that it calls.
        function: The user's code.
        batch: Its argument.
        cut_call: Makes its calls of modules that hold layers. It may run steps of its own.
        moves_batch: Whether to begin by moving the batch to the first device.
        within: A module whose calls are not handed over, because `function` is that call.
    """

    def call(context: ChunkContext) -> T:
        def hand_over(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if cut_call is None or module is within or not _may_begin_step(context):
                return forward(*args, **kwargs)
            with _suspended(context):
                return cut_call(module, forward, args, kwargs)

        redirect.set(hand_over)
        return function(on_first_device(context, batch) if moves_batch else batch)

    def numbered() -> T:
        _number.set(number := _number.get() - 1)
        # A call in training mode draws alike with and without gradients, since a caller may repeat it.
        seeded = torch.is_grad_enabled() or engine.model.training
        return run_directly(engine.instrumentation, engine.model, call, seeded=seeded, chunk=number)

    engine.installation.refresh()
    return copy_context().run(numbered)


def on_first_device(context: ChunkContext, batch: Any) -> Any:
    with auto_device(False):
        return map_tensors(lambda tensor: context.activations.fetch(tensor, context.config.devices[0]), batch)


def backward(
    engine: Engine, roots: Sequence[Tensor], gradients: Sequence[Tensor], retain_graph: bool = False
) -> None:
    """For use inside `run`, where a checkpoint's replay may mix devices too."""
    with ExitStack() as stack:
        for kind in {"cpu", *(device.type for device in engine.plan.devices)}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        with engine.between_steps():  # the calls that were cut run their backward passes as steps
            _torch.backward(roots, gradients, retain_graph)


def may_step_out() -> bool:
    """Whether a parallelized model's call may be a step, as far as the code around it is concerned.

    Inside another pipeline, it may be one where that pipeline's own calls would be cut.
    """
    if _torch.in_backward() or _torch.checkpoints().open or torch.jit.is_tracing():
        return False
    if (context := thread.context) is None:
        return not (_torch.in_transform() or _torch.in_forward_mode())
    return context.cursor is None and redirect.get() is not None and _may_begin_step(context)


def in_gradient_hook() -> bool:
    """Whether this code runs in the user's backward pass, and is not a checkpoint's replay."""
    return _torch.in_backward() and thread.context is None and _torch.checkpoints().replayed is None


def stepping_out() -> AbstractContextManager[None]:
    """The block for such a step."""
    return nullcontext() if thread.context is None else _suspended(thread.context)


def _may_begin_step(context: ChunkContext) -> bool:
    """A checkpoint or a transform must see the operators of the call, and a step would hide them."""
    if thread.context is not context or context.layer is not None:
        return False
    return not (context.in_checkpoint() or _torch.in_transform() or _torch.in_forward_mode())


@contextmanager
def _suspended(context: ChunkContext) -> Iterator[None]:
    """Make the thread what a step expects of its caller."""
    context.activations.synchronize()
    try:
        thread.context = None
        with auto_device(False), generators.released():
            yield
    finally:
        thread.context = context
