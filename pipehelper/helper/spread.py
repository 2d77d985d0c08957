"""Spread a model's module lists over devices by size, for `PipelineHelper.make_parallel`."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipehelper._torch import move_own_tensors
from pipehelper._warn import warn
from pipehelper.helper.sequential import is_plain_sequential, move_between_layers
from pipehelper.placement.solve.partition import split_evenly

_Layers = nn.ModuleList | nn.Sequential


class _Part(NamedTuple):
    """What moves as one: a module with its submodules, or only the tensors that it holds directly."""

    module: nn.Module
    recurse: bool


def spread_lists(model: nn.Module, devices: list[str], carried: dict[str, int]) -> dict[str, int]:
    """Move and tag the model. Given the bytes that each device already holds, return what it holds now."""
    if any(tensor.is_meta for tensor in _tensors(model).values()):
        raise ValueError("The model has tensors on the meta device. Load or initialise its weights first.")
    lists: list[Any] = []
    is_several = len(set(devices)) > 1
    # A model that has a ModuleList, or an exempt module, has said by that what is to be spread.
    is_silent = not any(isinstance(module, nn.ModuleList) or _is_exempt(module) for module in model.modules())
    if is_sequential := is_silent and is_plain_sequential(model):
        lists, rest = [model], [_Part(model, False)]
    else:
        rest = list(_outside_lists(model, lists))
        if is_silent and is_several and any(isinstance(m, nn.Sequential) for m in model.modules()):
            warn(
                f"{type(model).__name__} has no nn.ModuleList, so make_parallel spreads nothing. Put its "
                "layers in one, or use Pipeline, which also spreads an nn.Sequential inside a model."
            )
    homes, loads = _assign(lists, rest, devices, carried)
    with ExitStack() as undo:
        for (module, recurse), device in homes.items():
            if tensors := list(_tensors(module, recurse).values()):
                undo.callback(_move, module, recurse, tensors[0].device)
            _move(module, recurse, device)
        undo.pop_all()
    for layers in lists:
        _tag(layers, [homes[_Part(layer, True)] for layer in layers])
    if is_sequential and is_several:
        move_between_layers(model)
    return loads


def _assign(
    lists: list[_Layers], rest: list[_Part], devices: list[str], carried: dict[str, int]
) -> tuple[dict[_Part, str], dict[str, int]]:
    """Choose each part's device, and total the bytes that each device will then hold."""
    layers = [_Part(layer, True) for layers in lists for layer in layers]
    groups = _sharing_tensors([*rest, *layers])
    homes: dict[_Part, str] = {}
    loads = dict.fromkeys(devices, 0) | carried

    def assign(part: _Part, device: str) -> None:
        if part not in homes:
            homes.update(dict.fromkeys(groups[part], device))
            loads[device] += _bytes(groups[part])

    for part in rest:
        now = next((str(tensor.device) for tensor in _tensors(*part).values()), "cpu")
        assign(part, now if now != "cpu" and now in devices else devices[0])
    for spread in lists:
        parts = [_Part(layer, True) for layer in spread]
        if parts:  # callers hand the first layer what they computed on the first device
            assign(parts[0], devices[0])
        free = list({id(groups[part]): groups[part] for part in parts if part not in homes}.values())
        shares = [loads[device] / devices.count(device) for device in devices]
        counts = split_evenly([_bytes(group) for group in free], len(devices), shares)
        targets = [device for device, count in zip(devices, counts, strict=True) for _ in range(count)]
        for group, device in zip(free, targets, strict=True):
            assign(group[0], device)
        if len(parts) > 1 and len(set(devices)) > 1 and all(groups[p] is groups[parts[0]] for p in parts):
            warn(
                f"All {len(parts)} layers of a list share weights or a submodule, so they stay on one "
                "device. Pipeline can spread such layers."
            )
    return homes, loads


def _is_spread(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList) and not _is_exempt(module)


def _is_exempt(module: nn.Module) -> bool:
    return bool(getattr(module, "model_parallel_exempt", False))


def _outside_lists(module: nn.Module, lists: list[Any]) -> Iterator[_Part]:
    """Yield the parts that no spread list holds, and add the outermost such lists to `lists`."""
    placed_by_hand = len({tensor.device for tensor in _tensors(module).values()}) > 1
    if not placed_by_hand and not any(map(_is_spread, module.modules())):
        yield _Part(module, True)
        return
    yield _Part(module, False)
    if _is_spread(module):
        lists.append(module)
    else:
        for child in module.children():
            yield from _outside_lists(child, lists)


def _tensors(module: nn.Module, recurse: bool = True) -> dict[Hashable, Tensor]:
    """Parameters and buffers, keyed by what cannot be on two devices. `to` copies a shared buffer."""
    found: dict[Hashable, Tensor] = {}
    for owner in module.modules() if recurse else [module]:
        found |= {id(parameter): parameter for parameter in owner.parameters(recurse=False)}
        found |= {(id(owner), name): buffer for name, buffer in owner.named_buffers(recurse=False)}
    return found


def _sharing_tensors(parts: list[_Part]) -> dict[_Part, list[_Part]]:
    """For each part, the parts that must be on its device because tensors tie them together."""
    groups = {part: [part] for part in parts}
    owners: dict[Hashable, _Part] = {}
    for part in groups:
        for key in _tensors(*part):
            theirs, ours = groups[owners.setdefault(key, part)], groups[part]
            if theirs is not ours:
                theirs += ours
                groups.update(dict.fromkeys(ours, theirs))
    return groups


def _bytes(group: list[_Part]) -> int:
    tensors = {key: tensor for part in group for key, tensor in _tensors(*part).items()}
    held = sum(t.numel() * t.element_size() for t in tensors.values() if not nn.parameter.is_lazy(t))
    return held + any(part.recurse for part in group)  # one byte more spreads layers that have no weights


def _move(module: nn.Module, recurse: bool, device: str | torch.device) -> None:
    if recurse:
        module.to(device)
    else:
        move_own_tensors(module, device)


def _tag(layers: _Layers, devices: list[str]) -> None:
    vars(layers)["is_model_parallel"] = True
    for layer, device in zip(layers, devices, strict=True):
        vars(layer)["_mp_gpu"] = device
        for inner in filter(_is_spread, layer.modules()):  # a list within a layer moved with that layer
            vars(inner)["is_model_parallel"] = True
            for child in inner.children():
                vars(child)["_mp_gpu"] = device
