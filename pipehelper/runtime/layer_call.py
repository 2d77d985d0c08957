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
from pipehelper.placement.devices import CPU
from pipehelper.runtime.context import ChunkContext, Layer, LayerCall
from pipehelper.runtime.layers.device_mode import auto_device, is_auto_device_on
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
    if is_replay := _torch.in_backward():  # the backward pass has taken the turn already
        stage, device = None, layer.device if layer.stages else context.device
    else:
        stage = context.next_stage(layer)
        device = context.device if stage is None else context.config.devices[stage]
    call = LayerCall(context, layer, module, forward, compiled, args, kwargs, stage, device, is_replay)

    # An outer module gets its arguments as they are, so `AutoDeviceMode` stays on for it.
    if not layer.stages:
        with auto_device(False):
            _begin(call)
            _take_turn(call)
        return context.run_layer(call)
    if not is_auto_device_on():
        return _move_and_run(call)
    with auto_device(False):
        return _move_and_run(call)


def _move_and_run(call: LayerCall) -> Any:
    context = call.context
    _begin(call)
    if not context.config.moves:
        _take_turn(call)
        return context.run_layer(call)
    spare_host = CPU not in context.config.devices
    pending = PendingArgs(context.activations, call.args, call.kwargs, call.device, spare_host)
    _take_turn(call, pending)
    call.args, call.kwargs = pending.receive()
    output = context.run_layer(call)
    pending.write_back()
    return output


def _begin(call: LayerCall) -> None:
    for before_layer in call.context.before_layer:
        before_layer(call)
    call.context.move_to(call.device)


def _take_turn(call: LayerCall, pending: PendingArgs | None = None) -> None:
    if (cursor := call.context.cursor) is None:
        return
    if call.stage is not None:
        cursor.reach(call.stage, () if pending is None else pending.transfers)
    elif call.is_replay:
        cursor.stop_if_cancelled()
