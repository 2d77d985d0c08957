"""Load a model of diffusers straight onto the devices. It needs the `diffusers` extra."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from pipehelper.integrations._extras import require
from pipehelper.integrations._loading import load_by_plan, split_options
from pipehelper.integrations._quantisation import predict_sizes, settings_of, skipped_modules
from pipehelper.parallel import route_calls
from pipehelper.pipeline import Pipeline
from pipehelper.placement import resolve_devices

diffusers = require("diffusers")

__all__ = ["load"]

_WHERE_TO_LOOK = (
    "subfolder",
    "revision",
    "token",
    "cache_dir",
    "local_files_only",
    "force_download",
    "proxies",
)


def load(
    name_or_path: str | os.PathLike[str],
    devices: Iterable[str | int | torch.device] | None = None,
    *,
    model_class: Any = None,
    **options: Any,
) -> Pipeline:
    """Plan from a checkpoint's configuration, read each weight onto its own device, and parallelize it.

    Wrong arguments, and a model that cannot fit, are refused before any weight is downloaded or read. With
    `offload=True`, the layers that do not fit are read onto the host.

    Args:
        name_or_path: A name on the Hugging Face hub, or a folder written by `save_pretrained`.
        devices: As for `Pipeline`.
        model_class: Such as `FluxTransformer2DModel`. By default the class that saved it.
        **options: Those that `Pipeline` takes go to it, and `check` is on by default. The rest, such as
            `subfolder="transformer"`, `dtype` or `variant`, go to `from_pretrained`.

    Returns:
        The pipeline. Its `model` is parallelized, so a pipeline of diffusers takes it as it is. It is in
        evaluation mode, as `from_pretrained` leaves it.

    Raises:
        ValueError: An argument is wrong, or the model does not fit.
        OSError: The checkpoint cannot be found or read.
    """
    own, options = split_options({"check": True, **options})
    workers, config = resolve_devices(devices), _read_config(name_or_path, options)
    if model_class in (None, diffusers.AutoModel):
        model_class = _class_for(config)
    empty = _build_empty(model_class, config, options)
    if quantisation := settings_of(config.get("quantization_config") or options.get("quantization_config")):
        skipped = [*(skipped_modules(quantisation) or ()), *(model_class._keep_in_fp32_modules or ())]
        predict_sizes(empty, quantisation, lambda name: not any(f".{key}." in f".{name}." for key in skipped))
    read = partial(model_class.from_pretrained, name_or_path, **options)
    pipeline = load_by_plan(empty, read, workers, own, quantisation)
    route_calls(pipeline)
    return pipeline


def _read_config(name_or_path: str | os.PathLike[str], options: dict[str, Any]) -> dict[str, Any]:
    reader = type("Reader", (diffusers.ConfigMixin,), {"config_name": "config.json"})
    where = {name: options[name] for name in _WHERE_TO_LOOK if name in options}
    try:
        return reader.load_config(name_or_path, **where)  # type: ignore[attr-defined]
    except OSError as error:
        is_local = os.path.isdir(name_or_path)
        if not options.get("subfolder") and (not is_local or Path(name_or_path, "model_index.json").exists()):
            error.add_note('If this is a whole pipeline, name its part: subfolder="transformer" or "unet".')
        raise


def _class_for(config: dict[str, Any]) -> Any:
    found = getattr(diffusers, name := str(config.get("_class_name")), None)
    if found is None:
        raise ValueError(
            f"The checkpoint's _class_name is {name}, which diffusers {diffusers.__version__} does not have. "
            "Pass model_class=, or load a text encoder with pipehelper.integrations.transformers.load."
        )
    return found


def _build_empty(model_class: Any, config: dict[str, Any], options: dict[str, Any]) -> nn.Module:
    """The model with its parameters on the meta device, in the dtype that loading will give them."""
    changes = {name: options[name] for name in inspect.signature(model_class).parameters if name in options}
    with require("accelerate", "diffusers").init_empty_weights():
        model = model_class.from_config(config, **changes)
    dtype = options.get("dtype") or options.get("torch_dtype")
    # The model's own `to` would warn of a cast that only serves the plan.
    return nn.Module.to(model, dtype) if isinstance(dtype, torch.dtype) else model
