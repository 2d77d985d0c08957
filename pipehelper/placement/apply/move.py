"""Move a model to where its plan says, in place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from pipehelper.placement.apply.contents import fill
from pipehelper.placement.apply.dispatched import is_derived, note_streaming
from pipehelper.placement.apply.materialise import initialise
from pipehelper.placement.apply.offloaded import take_back
from pipehelper.placement.apply.pinned import pin
from pipehelper.placement.apply.scales import Move, layers_with_scales, scales_following
from pipehelper.placement.devices import CPU
from pipehelper.placement.discover.parts import tensors_of
from pipehelper.placement.host import mapped_from_files
from pipehelper.placement.plan import Plan
from pipehelper.placement.quantised import plain_tensors, scales
from pipehelper.placement.streamed import planned_for_host


def place(
    model: nn.Module, plan: Plan, move: Move | None = None, later_undo: ExitStack | None = None
) -> None:
    """Put every parameter, buffer and gradient on its stage's device, keeping the objects and their ties.

    A tied weight lives with the first stage that uses it. A model on the meta device gets memory and initial
    weights. Streamed weights go to the host, and are pinned there. If anything fails, the model is left as it
    was.

    Args:
        model: The model that the plan was made for.
        plan: Where things go.
        move: Copies a tensor to a device; by default `Tensor.to`.
        later_undo: Receives the steps that put the model back, for a caller that may still fail afterwards.
    """
    layers = layers_with_scales(model)
    with ExitStack() as undo, torch.no_grad():
        aliases = take_back(model, undo)
        blank = [tensor for _, tensor in tensors_of(model) if tensor.is_meta]
        moves = list(homes(model, plan).items())
        if plan.streamed:  # what leaves a device must make room for what comes from the host
            moves.sort(key=lambda pair: (pair[1] != CPU, pair[0].device == CPU))
        for tensor, device in moves:
            if tensor.is_meta:
                _replace(tensor, torch.empty_like(tensor, device=device), undo)
            else:
                with scales_following(tensor, layers.get(tensor, ()), device, move or _to, undo):
                    _relocate(tensor, device, move or _to, undo)
        if blank:
            initialise(model, blank, undo)
        if plan.streamed:
            _pin_streamed(model, plan, aliases)
        steps = undo.pop_all()
    note_streaming(model, plan.devices if plan.streamed else ())
    if later_undo is not None:
        later_undo.push(steps)
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # cuDNN needs an RNN's weights in one block of memory


def homes(model: nn.Module, plan: Plan) -> dict[Tensor, torch.device]:
    """The device of every parameter and buffer that may move, stage by stage."""
    named = dict(tensors_of(model))
    found: dict[Tensor, torch.device] = dict.fromkeys(_on_host(model, plan), CPU)
    for stage in plan.stages:
        modules = [model.get_submodule(name) for name in (*stage.others, *stage.layers)]
        tensors = [] if plan.dispatched else [named[name] for name in stage.tensors]
        for module in filter(is_derived, modules) if plan.dispatched else modules:
            tensors += (tensor for _, tensor in tensors_of(module))
        for tensor in tensors:
            found.setdefault(tensor, stage.device)
    return found


def _on_host(model: nn.Module, plan: Plan) -> list[Tensor]:
    return [weight for weights in planned_for_host(model, plan).values() for weight in weights]


def _pin_streamed(model: nn.Module, plan: Plan, aliases: Sequence[Tensor]) -> None:
    """This needs no undo, since no value or device changes. `aliases` move with the weights they share."""
    weights, layers = _on_host(model, plan), layers_with_scales(model)
    if plan._mapped:
        mapped = mapped_from_files(w for w in weights if plan.optimizer == "none" or not w.requires_grad)
        weights = [weight for weight in weights if weight not in mapped]
    tensors = [plain for weight in weights for plain in plain_tensors(weight)]
    # An 8-bit layer takes over its weight's scales at its first call.
    tensors += (table[key] for w in weights for layer in layers.get(w, ()) for table, key in scales(layer))
    addresses = {tensor.data_ptr() for tensor in tensors}
    pin([*tensors, *(alias for alias in aliases if alias.data_ptr() in addresses)])


def _to(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device)


def _relocate(tensor: Tensor, device: torch.device, move: Move, undo: ExitStack) -> None:
    for one in _with_gradient(tensor):
        if one.device != device:
            _replace(one, move(one.detach(), device), undo)


def _with_gradient(tensor: Tensor) -> Iterator[Tensor]:
    yield tensor
    if tensor.is_leaf and tensor.grad is not None:
        yield tensor.grad


def _replace(tensor: Tensor, contents: Tensor, undo: ExitStack) -> None:
    source, old = tensor.device, tensor.detach()
    fill(tensor, contents)
    if source.type in ("cpu", "meta"):
        undo.callback(fill, tensor, old)
    else:
        # Keeping the old copy would take memory on its device. So an undo copies the tensor back, by way of
        # the host, which works even where a direct link between the devices does not.
        undo.callback(lambda: fill(tensor, tensor.detach().cpu().to(source)))
