"""`hf_device_map`, by which transformers and accelerate know to leave a model on its devices."""

from __future__ import annotations

from dataclasses import replace

from torch import nn

from pipehelper.placement.plan import Plan

_ATTRIBUTE = "hf_device_map"


def declare_device_map(model: nn.Module, plan: Plan) -> None:
    """Without it, `Trainer` and `transformers.pipeline` would move a model of transformers to one device."""
    devices = {stage.device for stage in plan.stages}
    # To those libraries, a "cpu" in the map means offloading.
    if (len(devices) < 2 and not plan.streamed) or any(device.type == "cpu" for device in devices):
        return
    if (found := _outermost_of_transformers(model)) is not None:
        prefix, module = found
        # A streamed layer is listed where it computes, or peft would have accelerate offload it again.
        computing = replace(plan, streamed=frozenset()).device_map
        homes = {
            name.removeprefix(prefix): home for name, home in computing.items() if name.startswith(prefix)
        }
        vars(module).setdefault(_ATTRIBUTE, homes)


def update_device_map(model: nn.Module, plan: Plan) -> None:
    """After the weights have moved, so that an earlier placement's map does not outlive it."""
    if [vars(module).pop(_ATTRIBUTE) for module in model.modules() if _ATTRIBUTE in vars(module)]:
        declare_device_map(model, plan)


def _outermost_of_transformers(model: nn.Module) -> tuple[str, nn.Module] | None:
    for name, module in model.named_modules():
        if any(base.__module__ == "transformers.modeling_utils" for base in type(module).__mro__):
            return name and f"{name}.", module
    return None
