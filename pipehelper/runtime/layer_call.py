"""One call of a layer, and the hooks around it.

before_layer, of each hook      still in the previous stage's turn
start copying the arguments
wait for the layer's turn
receive the arguments
run_layer, of each hook         the first hook is outermost, and the last one calls the layer
repeat writes to the copies on the caller's arguments
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from pipehelper import _torch
from pipehelper.runtime.config import Layer
from pipehelper.runtime.context import ChunkContext, HookChain, LayerCall
from pipehelper.runtime.layers.device_mode import auto_device
from pipehelper.runtime.memory.arguments import PendingArgs


def call_layer(
    context: ChunkContext,
    layer: Layer,
    module: nn.Module,
    forward: Callable[..., Any],
    compiled: bool,
    args: Any,
    kwargs: Any,
) -> Any:
    if context.layer is not None:  # a layer that calls another runs it in its own turn
        return forward(*args, **kwargs)
    if is_replay := _torch.backward_id() != _torch.NO_BACKWARD:  # the backward pass holds the turn already
        stage, device = None, layer.device if layer.stages else context.device
    else:
        stage = context.next_stage(layer)
        device = context.device if stage is None else context.config.devices[stage]
    call = LayerCall(context, layer, module, forward, compiled, args, kwargs, stage, device, is_replay)
    hooks = context.all_hooks() if is_replay or context.notice_checkpoint() else context.hooks

    if layer.is_outer:  # it mostly gets its arguments as they are, so the device mode stays on for it
        with auto_device(False):
            # One that begins a stage, as a final norm may, could hand its input straight to a kernel.
            if (pending := _enter(call, hooks, context.config.moves and stage is not None)) is not None:
                call.args, call.kwargs = pending.receive()
        output = hooks.run_layer(call)
        if pending is not None:
            with auto_device(False):
                pending.write_back()
        return output
    if not _torch.function_mode_depth():
        return _run(call, hooks)
    with auto_device(False):
        return _run(call, hooks)


def _run(call: LayerCall, hooks: HookChain) -> Any:
    if (pending := _enter(call, hooks, call.context.config.moves)) is None:
        return hooks.run_layer(call)
    call.args, call.kwargs = pending.receive()
    output = hooks.run_layer(call)
    pending.write_back()
    return output


def _enter(call: LayerCall, hooks: HookChain, moves: bool) -> PendingArgs | None:
    """All that comes before the layer may run, up to having its turn."""
    context, pending = call.context, None
    for before_layer in hooks.before_layer:
        before_layer(call)
    if moves:
        spare_host = not context.config.has_host_stage
        pending = PendingArgs(context.activations, call.args, call.kwargs, call.device, spare_host)
    context.reach(call, () if pending is None else pending.transfers)
    return pending
