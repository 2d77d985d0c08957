"""Load a checkpoint straight onto the devices of a pipeline."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.quantizers import AutoHfQuantizer, HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from pipehelper.integrations._loading import load_by_plan, split_options
from pipehelper.integrations._quantisation import Settings, predict_sizes, settings_of, skipped_modules
from pipehelper.placement import resolve_devices
from pipehelper.placement.apply.device_map import declare_device_map

if TYPE_CHECKING:
    from pipehelper.pipeline import Pipeline


def load(
    name_or_path: str | os.PathLike[str],
    devices: Iterable[str | int | torch.device] | None = None,
    *,
    model_class: Any = None,
    **options: Any,
) -> Pipeline:
    """Plan from a checkpoint's configuration, then read each weight onto its own device.

    Wrong arguments, and a model that cannot fit, are refused before any weight is downloaded or read. With
    `offload=True`, the layers that do not fit are read onto the host.

    Args:
        name_or_path: A name on the Hugging Face hub, or a folder written by `save_pretrained`.
        devices: As for `Pipeline`.
        model_class: Such as `AutoModelForSequenceClassification`. By default the class that saved it.
        **options: Those that `Pipeline` takes go to it; the rest, such as `dtype`, `revision` or
            `quantization_config`, go to `from_pretrained`.

    Returns:
        The pipeline. Its `model` is in evaluation mode, as `from_pretrained` leaves it.

    Raises:
        ValueError: An argument is wrong, or the model does not fit.
        OSError: The checkpoint cannot be found or read.
    """
    own, options = split_options(options)
    if os.path.isfile(name_or_path) and Path(name_or_path).name == "config.json":
        name_or_path = Path(name_or_path).parent
    workers = resolve_devices(devices)

    config = read_config(name_or_path, **options)
    model_class = model_class or class_for(config)
    empty = build_empty(model_class, config, **options)
    if quantisation := quantisation_of(config) or settings_of(options.get("quantization_config")):
        predict_quantised(empty, quantisation)
        options["device_map"] = {"": "cpu"}  # for CPU workers; without a map, a quantiser would choose a GPU
    read = partial(model_class.from_pretrained, name_or_path, **options)
    pipe = load_by_plan(empty, read, workers, own, quantisation)
    declare_device_map(pipe.model, pipe.plan)
    return pipe


def read_config(name_or_path: str | os.PathLike[str], **options: Any) -> PreTrainedConfig:
    """Read the configuration of a hub name, a folder or a JSON file, given `from_pretrained`'s options."""
    if isinstance(config := options.pop("config", None), PreTrainedConfig):
        return copy.deepcopy(config)
    name = os.fspath(config or name_or_path)
    options.pop("quantization_config", None)
    if options.get("dtype") == "auto":
        del options["dtype"]
    path = Path(name)
    if path.is_dir():
        path = path / options.get("subfolder", "") / "config.json"
    elif not (path.exists() or path.is_absolute() or name.startswith(".") or path.suffix == ".json"):
        return AutoConfig.from_pretrained(name, **options)
    settings = _read_json(path)
    if "auto_map" in settings and settings["model_type"] not in transformers.CONFIG_MAPPING:
        return AutoConfig.from_pretrained(name, **options)  # its code lies beside it
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{path} has model_type {settings['model_type']!r}, which transformers "
            f"{transformers.__version__} does not know; check the spelling, or upgrade transformers."
        )
    try:
        return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings, **options)
    except Exception as error:  # each configuration checks its own fields, with errors of its own
        raise ValueError(f"{path} is not a valid {settings['model_type']} configuration: {error}") from error


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist; give a hub name, a config.json or its folder.")
    if path.stat().st_size > 2**26:
        raise ValueError(f"{path} is too large for a configuration; give the config.json beside the weights.")
    try:
        settings = json.loads(path.read_bytes())  # from bytes, it copes with a BOM and with UTF-16
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON in UTF-8: {error}") from None
    if not isinstance(settings, dict) or not isinstance(settings.get("model_type"), str):
        raise ValueError(f'{path} has no "model_type", so it is not the config.json of a transformers model.')
    return settings


def class_for(config: PreTrainedConfig) -> Any:
    """The class that saved the checkpoint; failing that, a language model; failing that, the bare model."""
    remote = getattr(config, "auto_map", None) or {}
    for saved in config.architectures or ():
        if found := getattr(transformers, saved, None):
            return found
        for auto, target in remote.items():
            if auto.startswith("AutoModel") and str(target).endswith(f".{saved}"):
                return getattr(transformers, auto)
    guesses = (
        (transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.AutoModelForSeq2SeqLM),
        (transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING, transformers.AutoModelForSpeechSeq2Seq),
        (transformers.MODEL_FOR_MASKED_LM_MAPPING, transformers.AutoModelForMaskedLM),
        (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.AutoModelForCausalLM),
    )
    return next((auto for configs, auto in guesses if type(config) in configs), transformers.AutoModel)


def build_empty(model_class: Any, config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    """Build the model on the meta device, in the dtype and with the kernels that loading would choose."""
    concrete = issubclass(model_class, PreTrainedModel)
    names = ["attn_implementation", "experts_implementation", *([] if concrete else ["trust_remote_code"])]
    build = model_class._from_config if concrete else model_class.from_config
    with torch.device("meta"):
        return build(
            config,
            dtype=config.dtype or torch.float32,
            **{name: options[name] for name in names if name in options},
        )


def quantisation_of(config: PreTrainedConfig) -> Settings:
    """How the checkpoint is quantised already, if it is."""
    own, text = (getattr(one, "quantization_config", None) for one in (config, config.get_text_config(True)))
    return settings_of(own or text)


def predict_quantised(empty: Any, settings: Settings) -> bool:
    """Let the weights that transformers will quantise count at that size. Returns whether it is known."""
    # Only bitsandbytes and torchao take the user's list in place of the default, which has the head.
    adds = settings.get("quant_method") not in ("bitsandbytes", "torchao")
    kept = list(empty._keep_in_fp32_modules or ())
    skipped = HfQuantizer.get_modules_to_not_convert(empty, skipped_modules(settings), kept, adds)

    def convert(model: Any) -> None:
        quantiser = AutoHfQuantizer.from_config(dict(settings), pre_quantized=True)
        quantiser.preprocess_model(model, dtype=model.dtype, device_map=None)

    return predict_sizes(empty, settings, lambda name: should_convert_module(name, skipped), convert)
