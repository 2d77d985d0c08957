"""Take back the weights that accelerate has offloaded to the CPU, so that the model is an ordinary one."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from pipehelper.placement.apply.contents import fill
from pipehelper.placement.apply.dispatched import aligning_hooks, remove_dispatch_hooks
from pipehelper.placement.discover.parts import tensors_of
from pipehelper.placement.quantised import is_bitsandbytes, is_immovable, is_quantised

_LOAD = "load it with pipehelper.integrations.transformers.load(..., offload=True)"


def take_back(model: nn.Module, undo: ExitStack) -> list[Tensor]:
    """Give the placeholders on the meta device their values, without a copy, and take off the hooks.

    Returns:
        accelerate's own tensors, which share their memory with the weights now, and which `undo` keeps alive.

    Raises:
        ValueError: Weights are offloaded to disk, or are quantised.
    """
    hooks = [(module, hook) for module in model.modules() for hook in aligning_hooks(module) if hook.offload]
    if not hooks:
        return []
    if any(map(is_immovable, model.modules())):
        raise ValueError(
            "accelerate has offloaded part of the model, and only the quantised weights of bitsandbytes and "
            "torchao can be streamed. Use one of those, or load the model on more devices."
        )
    entries = [entry for module, hook in hooks for entry in _offloaded(module, hook)]
    owners: dict[Hashable, Tensor] = {}
    for module, name, value in entries:
        tensor = getattr(module, name)
        key = (value.data_ptr() or id(tensor), value.dtype, value.shape, value.stride())
        # accelerate may have given each user of a tied weight a placeholder of its own.
        if (owner := owners.setdefault(key, tensor)) is not tensor:
            undo.callback(setattr, module, name, tensor)
            setattr(module, name, owner)
        elif tensor.is_meta:
            undo.callback(fill, tensor, tensor.detach())
            fill(tensor, value.detach().to(tensor.dtype))
    for _, hook in hooks:
        undo.callback(setattr, hook, "offload", True)
        hook.offload = False  # or removing it would replace the parameters by new ones
    for module in filter(aligning_hooks, model.modules()):
        undo.callback(_restore, module, dict(vars(module)))
    remove_dispatch_hooks(model, pin=False)
    return [value for _, _, value in entries]


def _offloaded(module: nn.Module, hook: Any) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """The holder, the name and the value of each tensor that this hook would upload."""
    store = hook.weights_map
    while hasattr(store, "dataset"):  # a view that adds a prefix to the names
        store = store.dataset
    if getattr(store, "index", None):
        raise ValueError(
            "accelerate has offloaded weights to disk, and offload=True streams only from the host's memory. "
            f"Give the model a device_map without 'disk', or {_LOAD}."
        )
    for name, tensor in tensors_of(module, recurse=hook.place_submodules):
        if not tensor.is_meta:
            continue
        if is_bitsandbytes(tensor) or is_quantised(tensor):
            raise ValueError(f"accelerate has offloaded quantised weights without their scales; {_LOAD}.")
        holder, _, key = name.rpartition(".")
        yield module.get_submodule(holder), key, hook.weights_map[name]


def _restore(module: nn.Module, attributes: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(attributes)
