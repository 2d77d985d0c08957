"""Reading a checkpoint straight onto the devices, with the `from_pretrained` of a Hugging Face library."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from pipehelper.integrations._extras import require
from pipehelper.integrations._quantisation import Settings
from pipehelper.pipeline import Pipeline
from pipehelper.placement import make_plan, quantised, remove_dispatch_hooks

_UNLIMITED = 2**62

# For "cpu" in a device map, accelerate would leave a placeholder, and a quantiser would skip the layer. Given
# as an object, the host is a device like any other to them.
_HOST = torch.device("cpu")


def split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those for `Pipeline`, and those for `from_pretrained`."""
    for name in ("device_map", "max_memory", "offload_folder"):
        if name in options:
            raise ValueError(f"load places the model itself: give devices, balance or memory, not {name}.")
    own = inspect.signature(Pipeline).parameters
    return {n: x for n, x in options.items() if n in own}, {n: x for n, x in options.items() if n not in own}


def load_by_plan(
    empty: nn.Module,
    read: Callable[..., nn.Module],
    workers: Sequence[torch.device],
    options: dict[str, Any],
    quantisation: Settings,
) -> Pipeline:
    """Plan for `empty`, a model on the meta device, and build a pipeline on the real one that `read` gives.

    `read` may be given a `device_map`. `options` are the pipeline's.
    """
    planning = {name: options[name] for name in inspect.signature(make_plan).parameters if name in options}
    if quantisation and not any(map(quantised.is_quantised, empty.parameters())):
        planning["memory"] = _UNLIMITED  # the size could not be predicted, so only the pipeline can check it
    plan = make_plan(empty, workers, **planning)
    if plan.streamed and (method := quantisation.get("quant_method")) not in (None, *quantised.MOVABLE):
        raise ValueError(
            f"The model fits only with streamed layers, and weights that {method} has quantised cannot be "
            "streamed. Use a checkpoint that is unquantised or from bitsandbytes or torchao, or more devices."
        )

    # To accelerate, "cpu" among other devices means offloading. With a CPU worker, go by way of the host.
    if any(device.type == "cpu" for device in workers):
        model = read()
    else:
        require("accelerate")
        with warnings.catch_warnings():
            # A parameter outside every layer has an entry of its own, which works although it is no module.
            warnings.filterwarnings("ignore", "The following device_map keys do not match any submodules")
            model = read(device_map=plan.device_map | dict.fromkeys(plan.streamed, _HOST))
    remove_dispatch_hooks(model, pin=False)
    # The pipeline plans again and finds the same cut. Passed as `balance`, it would count as the user's own
    # choice, which is never warned of or improved.
    if quantised.is_immovable(model) and len(set(workers)) > 1:
        options = {**options, "balance": None}  # it has been followed, and now the weights must stay
    return Pipeline(model, workers, **options)
