"""Which parameters of a plan's streamed layers wait on the host."""

from __future__ import annotations

from torch import nn

from pipehelper.placement.plan import Plan


def streamed_parameters(model: nn.Module, plan: Plan) -> dict[str, list[nn.Parameter]]:
    """The parameters that each streamed layer needs uploaded, by the layer's name and in order of use.

    Freezing a weight changes nothing. An adapter that is added after placing is listed if it lies on the
    host, as peft's do beside a streamed weight, since nothing else would bring it to the device.
    """
    return {
        # A layer with nothing on the host has not been placed yet.
        name: [weight for weight in weights if weight.device.type in ("cpu", "meta")] or weights
        for name, weights in planned_for_host(model, plan).items()
    }


def planned_for_host(model: nn.Module, plan: Plan) -> dict[str, list[nn.Parameter]]:
    """The same by the plan's record alone, wherever the weights are now."""
    layers = (name for stage in plan.stages for name in stage.layers if name in plan.streamed)
    return {
        layer: [
            weight
            for name, weight in model.get_submodule(layer).named_parameters(layer)
            if name not in plan._staying
        ]
        for layer in layers
    }
