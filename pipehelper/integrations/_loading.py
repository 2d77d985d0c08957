"""Reading a checkpoint straight onto the devices, with the `from_pretrained` of a Hugging Face library."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from pipehelper.integrations._extras import require
from pipehelper.pipeline import Pipeline
from pipehelper.placement import make_plan, remove_dispatch_hooks

_UNLIMITED = 2**62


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
    is_quantized: bool,
) -> Pipeline:
    """Plan for `empty`, a model on the meta device, and build a pipeline on the real one that `read` gives.

    `read` may be given a `device_map`. `options` are the pipeline's.
    """
    planning = {name: options[name] for name in inspect.signature(make_plan).parameters if name in options}
    if is_quantized:
        planning["memory"] = _UNLIMITED  # only the loaded weights tell their size, and the pipeline checks it
    plan = make_plan(empty, workers, **planning)

    # To accelerate, "cpu" among other devices means offloading. With a CPU worker, go by way of the host.
    if any(device.type == "cpu" for device in workers):
        model = read()
    else:
        require("accelerate")
        with warnings.catch_warnings():
            # A parameter outside every layer has an entry of its own, which works although it is no module.
            warnings.filterwarnings("ignore", "The following device_map keys do not match any submodules")
            model = read(device_map=plan.device_map)
    remove_dispatch_hooks(model, pin=False)
    if not getattr(model, "is_quantized", False):
        options = {**options, "balance": plan.balance}
    return Pipeline(model, workers, **options)
