"""Move a model to where its plan says, in place."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from pipehelper._torch import swap_contents
from pipehelper.placement.apply.dispatched import is_derived
from pipehelper.placement.apply.materialise import initialise
from pipehelper.placement.apply.scales import Move, layers_with_scales, scales_following
from pipehelper.placement.discover.parts import tensors_of
from pipehelper.placement.plan import Plan


def place(
    model: nn.Module, plan: Plan, move: Move | None = None, later_undo: ExitStack | None = None
) -> None:
    """Put every parameter, buffer and gradient on its stage's device, keeping the objects and their ties.

    A tied weight lives with the first stage that uses it. A model on the meta device gets memory and initial
    weights. If anything fails, the model is left as it was.

    Args:
        model: The model that the plan was made for.
        plan: Where things go.
        move: Copies a tensor to a device; by default `Tensor.to`.
        later_undo: Receives the steps that put the model back, for a caller that may still fail afterwards.
    """
    blank = [tensor for _, tensor in tensors_of(model) if tensor.is_meta]
    layers = layers_with_scales(model)
    with ExitStack() as undo, torch.no_grad():
        for tensor, device in homes(model, plan).items():
            if tensor.is_meta:
                _replace(tensor, torch.empty_like(tensor, device=device), undo)
            else:
                with scales_following(tensor, layers.get(tensor, ()), device, move or _to, undo):
                    _relocate(tensor, device, move or _to, undo)
        if blank:
            initialise(model, blank, undo)
        steps = undo.pop_all()
    if later_undo is not None:
        later_undo.push(steps)
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()  # cuDNN needs an RNN's weights in one block of memory


def homes(model: nn.Module, plan: Plan) -> dict[Tensor, torch.device]:
    """The device of every parameter and buffer that may move, stage by stage."""
    named = dict(tensors_of(model))
    found: dict[Tensor, torch.device] = {}
    for stage in plan.stages:
        modules = [model.get_submodule(name) for name in (*stage.others, *stage.layers)]
        tensors = [] if plan.dispatched else [named[name] for name in stage.tensors]
        for module in filter(is_derived, modules) if plan.dispatched else modules:
            tensors += (tensor for _, tensor in tensors_of(module))
        for tensor in tensors:
            found.setdefault(tensor, stage.device)
    return found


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


def fill(tensor: Tensor, contents: Tensor) -> None:
    """Give a tensor other contents, on any device. Whoever holds the object sees them."""
    if type(contents) is not Tensor:  # setting `.data` would not replace a subclass's inner tensors
        contents = nn.Parameter(contents, False) if isinstance(tensor, nn.Parameter) else contents
        torch.utils.swap_tensors(tensor, contents.requires_grad_(tensor.requires_grad))
    elif tensor.is_meta or contents.is_meta:  # `.data` cannot move to or from the meta device
        swap_contents(tensor, contents.detach().requires_grad_(tensor.requires_grad))
    else:
        tensor.data = contents
