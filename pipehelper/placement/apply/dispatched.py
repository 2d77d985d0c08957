"""Take over a model that accelerate has already spread over devices, or whose weights cannot move."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper._torch import is_persistent
from pipehelper.placement.discover.parts import Part
from pipehelper.placement.quantised import is_immovable

# This attribute stays when the hooks are removed, so that a second pipeline keeps the placement too.
_MARK = "_pipehelper_dispatched"
_STREAMED_TO = "_pipehelper_streamed_to"


def aligning_hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [one for one in getattr(hook, "hooks", [hook]) if hasattr(one, "execution_device")]


def is_dispatched(model: nn.Module) -> bool:
    """Whether the weights must stay where they are.

    Raises:
        ValueError: Some of them are offloaded.
    """
    pinned = False
    for name, module in model.named_modules():
        hooks = aligning_hooks(module)
        if any(getattr(hook, "offload", False) for hook in hooks):
            raise ValueError(
                f"accelerate has offloaded {name or 'the model'} to disk or to the CPU. Pass offload=True to "
                "stream weights from the CPU. Or load the model on more devices, in a smaller dtype or "
                "quantised, so that its device_map has no 'disk' and no 'cpu'."
            )
        pinned |= bool(hooks or vars(module).get(_MARK) or is_immovable(module))
    return pinned


def remove_dispatch_hooks(model: nn.Module, *, pin: bool = True) -> None:
    """Take off accelerate's hooks, which copy arguments on the compute streams. No weight moves.

    Args:
        model: With or without such hooks.
        pin: Whether later plans must keep the placement as well.
    """
    hooked = [module for module in model.modules() if aligning_hooks(module)]
    if not hooked:
        return
    from accelerate import hooks  # type: ignore[import-untyped, unused-ignore]

    for module in hooked:
        aligning = aligning_hooks(module)
        rest = [hook for hook in getattr(vars(module)["_hf_hook"], "hooks", ()) if hook not in aligning]
        if not _is_accelerates(module.forward):
            # A later forward, such as TRL's, may call accelerate's. That must stay, with nothing left to do.
            vars(module)["_hf_hook"] = hooks.SequentialHook(*rest)
            continue
        hooks.remove_hook_from_module(module)
        if module.forward == type(module).forward.__get__(module):
            del module.forward  # accelerate leaves the bound method behind, a cycle that delays freeing
        for hook in rest:
            hooks.add_hook_to_module(module, hook, append=True)
    if pin:
        vars(hooked[0])[_MARK] = True


def _is_accelerates(forward: Any) -> bool:
    return getattr(getattr(forward, "func", None), "__module__", None) == "accelerate.hooks"


def devices_of(model: nn.Module) -> tuple[torch.device, ...]:
    """Those of its parameters and persistent buffers, in their order.

    `state_dict` would not do, since quantised layers add entries to it that they make up on the host.
    """
    found: dict[torch.device, None] = {}
    for module in model.modules():
        kept = (buffer for name, buffer in module.named_buffers(recurse=False) if is_persistent(module, name))
        found |= dict.fromkeys(tensor.device for tensor in (*module.parameters(recurse=False), *kept))
    return tuple(found)


def note_streaming(model: nn.Module, devices: Sequence[torch.device]) -> None:
    """Record the devices that the model streams to, if any, since its weights do not show them."""
    for module in model.modules():
        vars(module).pop(_STREAMED_TO, None)
    if devices:
        vars(model)[_STREAMED_TO] = tuple(devices)


def devices_in_use(model: nn.Module) -> tuple[torch.device, ...]:
    """Those on which it computes. The host is not one of them just because streamed weights wait there."""
    noted = (vars(module).get(_STREAMED_TO) for module in model.modules())
    return next(filter(None, noted), None) or devices_of(model)


def read_placement(parts: Sequence[Part]) -> tuple[list[int], list[torch.device]]:
    """Find the runs of parts that share a device.

    Returns:
        The index of each run's first part and then the number of parts; and each run's device.
    """
    starts: list[int] = []
    devices: list[torch.device] = []
    for index, part in enumerate(parts):
        found = list(dict.fromkeys(tensor.device for tensor in _fixed(part)))
        if len(found) > 1:
            raise ValueError(
                f"accelerate has split {part.name} over {found[0]} and {found[1]}. Dispatch the model with "
                f"no_split_module_classes=[{type(part.module).__name__!r}], or load it without a device_map."
            )
        if found and found != devices[-1:]:
            starts.append(index if devices else 0)
            devices += found
    return [*starts, len(parts)], devices


def _fixed(part: Part) -> Sequence[Tensor]:
    """The tensors that hold a part to its device. A loose one is fetched by the code that uses it."""
    return () if part.module is None or is_derived(part.module) else part.tensors


def is_derived(module: nn.Module) -> bool:
    """Whether it holds only what a checkpoint leaves out, such as rotary tables, and so may always move."""
    return not devices_of(module)
