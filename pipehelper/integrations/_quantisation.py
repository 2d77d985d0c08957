"""Predict what a Hugging Face `quantization_config` will make of a model's weights, without reading any."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper.placement.quantised import expect_quantised, nbytes

Settings = Mapping[str, Any]
Chooser = Callable[[str], bool]  # whether the module of this name is quantised

_BLOCK, _NESTED_BLOCK = 64, 256  # the weights that share a scale, and the scales that share one of their own


def settings_of(config: Any) -> Settings:
    """A `quantization_config` as it is written in a checkpoint. It is empty if there is none."""
    settings = config.to_dict() if hasattr(config, "to_dict") else dict(config or {})
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    return {**settings, "quant_method": "bitsandbytes"} if is_bitsandbytes else settings


def skipped_modules(settings: Settings) -> list[str] | None:
    """The patterns of those that the user wants left as they are, or None for the library's default."""
    patterns = settings.get("llm_int8_skip_modules", settings.get("modules_to_not_convert"))
    return None if patterns is None else list(patterns)


def predict_sizes(
    empty: nn.Module, settings: Settings, chosen: Chooser, convert: Callable[[nn.Module], Any] | None = None
) -> bool:
    """Let the weights of a model on the meta device count at the size that they will be loaded in.

    Args:
        empty: The model, unquantised.
        settings: From `settings_of`.
        chosen: Which of its modules the library will hand to the quantiser.
        convert: Replaces a model's layers by the quantiser's own, for methods that are not known here.

    Returns:
        Whether the sizes could be predicted.
    """
    method = settings.get("quant_method")
    # These are computed, because `pipehelper plan` must answer on a machine that lacks their packages.
    if method == "bitsandbytes" or (method in ("gptq", "awq") and "bits" in settings):
        size = _bitsandbytes_bytes if method == "bitsandbytes" else _grouped_bytes
        for name, module in empty.named_modules():
            if chosen(name) and (weight := _matrix(module)) is not None:
                expect_quantised(module.get_parameter("weight"), size(settings, *weight.shape))
        return True
    convert = partial(_convert_with_torchao, settings, chosen) if method == "torchao" else convert
    return convert is not None and _sizes_after(convert, empty)


def _matrix(module: nn.Module) -> Tensor | None:
    """The weight of a plain linear layer, with a row for each output. GPT-2's `Conv1D` has it transposed."""
    if type(module).__name__ == "Conv1D":
        return module.get_parameter("weight").T
    return module.weight if type(module) is nn.Linear else None


def _bitsandbytes_bytes(settings: Settings, rows: int, columns: int) -> int:
    weights = rows * columns
    if not settings.get("load_in_4bit"):
        return 2 * weights if settings.get("llm_int8_has_fp16_weight") else weights + 4 * rows
    # Scales are float32, as is the table of what each code of 4 bits, or of 8 for nested scales, stands for.
    blocks, packed = math.ceil(weights / _BLOCK), math.ceil(weights / 2) + 4 * 2**4
    if not settings.get("bnb_4bit_use_double_quant"):
        return packed + 4 * blocks
    return packed + blocks + 4 * (math.ceil(blocks / _NESTED_BLOCK) + 2**8 + 1)


def _grouped_bytes(settings: Settings, rows: int, columns: int) -> int:
    """Each group of weights has a 16-bit scale, and a zero point of as many bits as a weight."""
    bits, group = settings["bits"], settings.get("group_size") or -1
    groups = rows * (math.ceil(columns / group) if group > 0 else 1)
    return math.ceil((rows * columns * bits + groups * (16 + bits)) / 8)


def _convert_with_torchao(settings: Settings, chosen: Chooser, model: nn.Module) -> None:
    from torchao import quantization  # type: ignore[import-untyped, unused-ignore]
    from torchao.core.config import config_from_dict  # type: ignore[import-untyped, unused-ignore]

    config = config_from_dict(settings["quant_type"]["default"])
    config.set_inductor_config = False  # a prediction must not change the compiler's settings
    if isinstance(config, quantization.FqnToConfig):  # it names its modules itself
        quantization.quantize_(model, config, filter_fn=None)
    else:
        quantization.quantize_(model, config, lambda one, name: isinstance(one, nn.Linear) and chosen(name))


def _sizes_after(convert: Callable[[nn.Module], Any], empty: nn.Module) -> bool:
    """Convert a copy, and share out each module's new size among its old weights."""
    try:
        with torch.device("meta"):
            convert(converted := copy.deepcopy(empty))
    except Exception:  # each quantiser fails in its own way if it lacks its package, a GPU or real values
        return False
    after, is_smaller = dict(converted.named_modules()), False
    for name, module in empty.named_modules():
        weights = [weight for weight in module.parameters(recurse=False) if weight.dim() > 1]
        if weights and name in after and not any(module.children()):
            whole = sum(map(nbytes, weights))
            if 0 < (saved := _bytes_of(module) - _bytes_of(after[name])) < whole:
                is_smaller = True
                for weight in weights:
                    expect_quantised(weight, nbytes(weight) * (whole - saved) // whole)
    return is_smaller


def _bytes_of(module: nn.Module) -> int:
    return sum(map(nbytes, (*module.parameters(), *module.buffers())))
