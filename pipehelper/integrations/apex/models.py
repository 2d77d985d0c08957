"""Building a model's stages, and apex's helpers for lists of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pipehelper._numbers import whole_number
from pipehelper.integrations.apex import state
from pipehelper.integrations.apex.chain import KeptPipeline
from pipehelper.integrations.apex.parallel_state import ModelType
from pipehelper.pipeline import Pipeline

Stages = nn.Module | list[nn.Module]

_BUILT_AS = "_pipehelper_built_as"


def build_model(
    model_provider_func: Callable[..., nn.Module],
    wrap_with_ddp: bool = True,
    virtual_pipeline_model_parallel_size: int | None = None,
    model_type: ModelType = ModelType.encoder_or_decoder,
    *args: Any,
    **kwargs: Any,
) -> list[nn.Module]:
    """Build every stage of the pipeline, each on its device.

    Args:
        model_provider_func: Returns one stage, which has a `set_input_tensor` method. It gets `pre_process`
            and `post_process`, and for an encoder-decoder model also `add_encoder` and `add_decoder`.
        wrap_with_ddp: Whether the data-parallel group starts from one set of weights and averages gradients.
            The pipeline does that itself, so the stages come back unwrapped.
        virtual_pipeline_model_parallel_size: The stages on each device. It is ignored with one device.
        model_type: Whether the stages from the split rank on are a decoder.
        *args: For the provider.
        **kwargs: For the provider.

    Returns:
        The stages in the order that a micro-batch passes them: with `p` devices, chunk `c` of rank `r` is
        number `c * p + r`.
    """
    layout, virtual = state.get_layout(), virtual_pipeline_model_parallel_size
    ranks, has_decoder = len(layout.devices), model_type is ModelType.encoder_and_decoder
    if not isinstance(model_type, ModelType):
        raise TypeError(f"model_type must be a ModelType of this package, not {model_type!r}.")
    loops = 1 if virtual is None else whole_number("virtual_pipeline_model_parallel_size", virtual, least=1)
    count = ranks * loops if ranks > 1 else 1
    if has_decoder:
        _check_split(layout, count)
    stages = []
    for index in range(count):
        place = state.Place(index, count, ranks)
        flags = _flags(place, layout.decoder_start, has_decoder)
        with state.as_stage(place, layout.devices[place.rank]):
            stage = model_provider_func(*args, **{**kwargs, **flags})
        if not isinstance(stage, nn.Module):
            raise TypeError(f"model_provider_func must return one nn.Module, not {type(stage).__name__}.")
        if has_decoder:
            vars(stage)["model_type"] = model_type
        vars(stage)[_BUILT_AS] = (*place, wrap_with_ddp)  # plain values, so that a pickle names no class
        stages.append(stage)
    KeptPipeline.of(stages[0], replicated=wrap_with_ddp)
    # Build the pipeline now, so that an optimizer finds the weights placed, and equal on all replicas.
    pipeline_of(stages)
    return stages


def _flags(place: state.Place, split: int | None, has_decoder: bool) -> dict[str, bool]:
    """An encoder and a decoder each have a first and a last stage of their own."""
    if not has_decoder:
        return {"pre_process": place.stage == 0, "post_process": place.is_last}
    return {
        "pre_process": place.stage in (0, split),
        "post_process": place.is_last or place.stage + 1 == split,
        "add_encoder": split is None or place.stage < split,
        "add_decoder": split is None or place.stage >= split,
    }


def _check_split(layout: state.Layout, stages: int) -> None:
    if stages > len(layout.devices):
        raise ValueError("An encoder-decoder model has one stage on each device. Leave out the virtual size.")
    if stages > 1 and layout.split_rank is None:
        raise RuntimeError(
            "An encoder-decoder model needs to know where its decoder starts. Give initialize_model_parallel "
            "a pipeline_model_parallel_split_rank_."
        )
    if (split := layout.decoder_start) is not None and split >= stages:
        raise ValueError(f"The split rank must be below the pipeline's size ({stages}), not {split}.")


def pipeline_of(stages: Sequence[nn.Module]) -> Pipeline:
    """Stages built by hand are replicas if they come wrapped in DDP, whose work the pipeline takes over."""
    modules = list(map(unwrapped, stages))
    if has_decoder := get_model_type(modules[0]) is ModelType.encoder_and_decoder:
        _check_split(state.get_layout(), len(modules))
    return KeptPipeline.of(modules[0], replicated=modules[0] is not stages[0])(modules, has_decoder)


def built_as(stage: nn.Module) -> tuple[state.Place | None, bool]:
    """Where `build_model` put a stage, if it made it, and whether the stage was to have replicas."""
    if (record := vars(unwrapped(stage)).get(_BUILT_AS)) is None:
        return None, False
    return state.Place(*record[:-1]), record[-1]


def listify_model(model: Stages) -> list[nn.Module]:
    """A list as it is, and anything else in a list of one."""
    return model if isinstance(model, list) else [model]


def get_model_type(model: nn.Module) -> ModelType:
    """The stage's `model_type`, read through DDP. By default `ModelType.encoder_or_decoder`."""
    return getattr(unwrapped(model), "model_type", ModelType.encoder_or_decoder)


def unwrapped(model: nn.Module) -> nn.Module:
    while isinstance(model, DistributedDataParallel):
        model = model.module
    return model


def _get_params_for_weight_decay_optimization(
    model: Stages, *, no_weight_decay_modules: Sequence[type[nn.Module]] = (nn.LayerNorm, nn.RMSNorm)
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Two groups for an optimizer: the weights that decay, and those with `weight_decay` 0.

    Each trainable parameter appears once, even if it is tied.

    Args:
        model: A stage, or a list of them.
        no_weight_decay_modules: The types whose own parameters do not decay. Nor does any bias, which is a
            parameter with the word `bias` in its name, such as `in_proj_bias` or `bias_ih_l0`.
    """
    exempt: dict[nn.Parameter, bool] = {}
    for module in nn.ModuleList(listify_model(model)).modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad:
                is_exempt = isinstance(module, tuple(no_weight_decay_modules)) or "bias" in name.split("_")
                exempt[parameter] = is_exempt or exempt.get(parameter, False)
    return (
        {"params": [parameter for parameter, is_exempt in exempt.items() if not is_exempt]},
        {"params": [parameter for parameter, is_exempt in exempt.items() if is_exempt], "weight_decay": 0.0},
    )
