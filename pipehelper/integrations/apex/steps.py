"""One micro-batch on one stage, on the caller's thread, for scripts with a schedule of their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper.batch import map_tensors
from pipehelper.integrations.apex import state
from pipehelper.integrations.apex.calculators import get_num_microbatches
from pipehelper.integrations.apex.models import built_as, get_model_type, unwrapped
from pipehelper.integrations.apex.parallel_state import (
    ModelType,
    get_data_parallel_world_size,
    is_pipeline_stage_after_split,
)

Batch = Tensor | list[Any] | tuple[Any, ...] | dict[str, Any]
"""The type of a batch or a micro-batch, for annotations."""

FwdStepFunc = Callable[..., tuple[Any, Callable[[Any], tuple[Tensor, Any]]]]
"""The type of a `forward_step_func`, which takes a micro-batch and a stage, for annotations."""


def forward_step(
    forward_step_func: FwdStepFunc,
    batch: Batch | None,
    model: nn.Module,
    input_tensor: Tensor | list[Any] | None,
    losses_reduced: list[Any],
    dtype: torch.dtype | None = None,
    disable_autocast: bool = False,
    checkpoint_activations_micro_batch: bool | None = None,
) -> Any:
    """Run one micro-batch forward through one stage. No other stage works meanwhile.

    Args:
        forward_step_func: As for `forward_backward_pipelining_without_interleaving`.
        batch: The micro-batch. It is moved to the stage's device.
        model: A stage from `build_model`. For any other, call `set_pipeline_model_parallel_rank` first.
        input_tensor: None on the first stage, and else `output.detach().requires_grad_()` of the stage
            before, or a list of such tensors. It may be on any device.
        losses_reduced: The last stage appends its loss function's report to this list.
        dtype: Half or bfloat16 turns on autocast.
        disable_autocast: Keeps autocast off whatever `dtype` is.
        checkpoint_activations_micro_batch: Unless None, it is the third argument of `forward_step_func`.

    Returns:
        The stage's output, which on the last stage is the loss divided by `get_num_microbatches()`. It comes
        in a list if `input_tensor` is one. A decoder's stage returns `[output, the encoder's output]`.
    """
    place = _place_of(model)
    device = state.get_layout().devices[place.rank]
    batch, inputs = map_tensors(lambda tensor: tensor.to(device), (batch, _listed(input_tensor)))
    flag = () if checkpoint_activations_micro_batch is None else (checkpoint_activations_micro_batch,)
    stage: Any = unwrapped(model)
    with state.as_stage(place, device), autocast(device, dtype, disable_autocast):
        stage.set_input_tensor(list(inputs))
        output, loss_func = pair(
            forward_step_func(batch, model, *flag), "forward_step_func", "(output, loss_func)"
        )
        if place.is_last:
            loss, report = pair(loss_func(output), "loss_func", "(loss, report)")
            output = loss / get_num_microbatches()
            losses_reduced.append(report)
        if get_model_type(model) is ModelType.encoder_and_decoder and is_pipeline_stage_after_split():
            return [output, inputs[-1]]
    return [output] if isinstance(input_tensor, list) else output


def backward_step(
    input_tensor: Tensor | list[Any] | None,
    output_tensor: Tensor | list[Any],
    output_tensor_grad: Tensor | list[Any] | None,
    model_type: ModelType = ModelType.encoder_or_decoder,
    *,
    grad_scaler: torch.amp.GradScaler | None = None,
    deallocate_pipeline_outputs: bool = False,
) -> Any:
    """Run one micro-batch backward through one stage, and add to its parameters' `.grad`.

    Args:
        input_tensor: What `forward_step` was given.
        output_tensor: What it returned.
        output_tensor_grad: None on the last stage, and else what this function returned for the next one.
        model_type: Unused, because a decoder's second output shows what it is.
        grad_scaler: Scales the last stage's loss.
        deallocate_pipeline_outputs: Unused. The output's memory is freed when you drop it.

    Returns:
        The gradient of `input_tensor`, in a list if that is one. It is None on the first stage.
    """
    inputs, outputs, gradients = map(_listed, (input_tensor, output_tensor, output_tensor_grad))
    for tensor in inputs:
        if tensor is not None and tensor.requires_grad:
            tensor.retain_grad()
    if gradients[0] is None:
        (outputs[0] if grad_scaler is None else grad_scaler.scale(outputs[0])).backward()
    else:
        given = [(output, grad) for output, grad in zip(outputs, gradients, strict=False) if grad is not None]
        torch.autograd.backward(
            [output for output, _ in given], [grad.to(output.device) for output, grad in given]
        )
    found = [None if tensor is None else tensor.grad for tensor in inputs]
    return found if isinstance(input_tensor, list) else found[0]


def _place_of(stage: nn.Module) -> state.Place:
    layout, (place, replicated) = state.get_layout(), built_as(stage)
    ranks = len(layout.devices)
    if (
        replicated
        and stage is unwrapped(stage)
        and torch.is_grad_enabled()
        and get_data_parallel_world_size() > 1
    ):
        raise RuntimeError(
            "forward_step and backward_step do not average the replicas' gradients. Use the function that "
            "get_forward_backward_func returns, or pass wrap_with_ddp=False and average them yourself."
        )
    if place is not None and place.ranks == ranks:
        return place
    loops = (layout.virtual_size or 1) if ranks > 1 else 1
    if (ranks > 1 and state.chosen_rank is None) or (loops > 1 and state.chosen_virtual_rank is None):
        raise RuntimeError(
            "build_model did not make this stage for the present pipeline, so its rank is not known. Call "
            "set_pipeline_model_parallel_rank first, and with virtual stages also "
            "set_virtual_pipeline_model_parallel_rank."
        )
    index = (state.chosen_virtual_rank or 0) % loops * ranks + (state.chosen_rank or 0)
    return state.Place(index, loops * ranks, ranks)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def autocast(device: torch.device, dtype: torch.dtype | None, disabled: bool) -> torch.autocast:
    casts = dtype in (torch.float16, torch.bfloat16) and not disabled
    return torch.autocast(device.type, dtype if casts else None, enabled=casts)


def pair(result: Any, function: str, form: str) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(f"{function} must return {form}, but returned a {type(result).__name__}.")
    return result[0], result[1]
