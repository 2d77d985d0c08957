"""apex's three schedules. They differ only in how many stages they take."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pipehelper._numbers import whole_number
from pipehelper.batch import Chunks
from pipehelper.calls.kinds import Unread
from pipehelper.integrations.apex import state
from pipehelper.integrations.apex.calculators import check_replicas
from pipehelper.integrations.apex.microbatches import microbatches_of_step
from pipehelper.integrations.apex.models import Stages, listify_model, pipeline_of
from pipehelper.integrations.apex.steps import FwdStepFunc, autocast, pair


def get_forward_backward_func(
    virtual_pipeline_model_parallel_size: int | None, pipeline_model_parallel_size: int
) -> Callable[..., list[Any]]:
    """The function for these sizes. Each takes any number of micro-batches, also the interleaved one."""
    if whole_number("pipeline_model_parallel_size", pipeline_model_parallel_size, least=1) == 1:
        return forward_backward_no_pipelining
    if virtual_pipeline_model_parallel_size is None:
        return forward_backward_pipelining_without_interleaving
    return _forward_backward_pipelining_with_interleaving


def forward_backward_no_pipelining(
    forward_step_func: FwdStepFunc, batch: Any, model: Stages, *, forward_only: bool, **kwargs: Any
) -> list[Any]:
    """Run each micro-batch forward and backward in turn, through a model of one stage.

    The arguments are those of `forward_backward_pipelining_without_interleaving`.
    """
    stages, ranks = listify_model(model), len(state.get_layout().devices)
    if len(stages) != 1 or ranks != 1:
        raise RuntimeError(
            f"Without pipelining there is one stage and one device, not {len(stages)} and {ranks}. Use the "
            "function that get_forward_backward_func returns."
        )
    return _step(forward_step_func, batch, stages, forward_only, **kwargs)


def forward_backward_pipelining_without_interleaving(
    forward_step_func: FwdStepFunc, batch: Any, model: Stages, *, forward_only: bool, **kwargs: Any
) -> list[Any]:
    """Run a batch under 1F1B, and add the gradient of the mean of its micro-batches' losses to `.grad`.

    Args:
        forward_step_func: `forward_step_func(micro_batch, stage)` returns `(output, loss_func)`. It is called
            on every stage, after `stage.set_input_tensor([previous output])`. On the last stage
            `loss_func(output)` returns `(loss, report)`.
        batch: This replica's `get_num_microbatches() * get_micro_batch_size()` rows, or None.
        model: All the stages, as `build_model` returns them.
        forward_only: Whether to skip the backward pass. No graph is built then, and `loss` is not read.
        **kwargs: `dtype` of half or bfloat16 turns on autocast, unless `disable_autocast`. `grad_scaler`
            scales the gradients. `num_micro_batches_with_partial_activation_checkpoints` gives
            `forward_step_func` a third argument. `weight(micro_batch)`, which apex lacks, weighs the mean.
            All others are ignored: `tensor_shape` because shapes may vary, and `custom_sync_context_handler`
            because replicas reduce only once a step.

    Returns:
        The reports, untouched and in the micro-batches' order.
    """
    stages, ranks = listify_model(model), len(state.get_layout().devices)
    if len(stages) != ranks:
        raise RuntimeError(
            f"A pipeline of {ranks} devices needs {ranks} stages, not {len(stages)}. This process runs them "
            "all, so pass the whole list from build_model. Virtual stages need the interleaved schedule."
        )
    return _step(forward_step_func, batch, stages, forward_only, **kwargs)


def _forward_backward_pipelining_with_interleaving(
    forward_step_func: FwdStepFunc, batch: Any, model: list[nn.Module], *, forward_only: bool, **kwargs: Any
) -> list[Any]:
    """Run a batch under interleaved 1F1B, with several stages on each device.

    The arguments are those of `forward_backward_pipelining_without_interleaving`.
    """
    ranks = len(state.get_layout().devices)
    if not isinstance(model, list) or not model or len(model) % ranks:
        given = f"a list of {len(model)}" if isinstance(model, list) else f"a {type(model).__name__}"
        raise RuntimeError(
            f"The interleaved schedule needs a list with as many stages for each of the {ranks} devices, not "
            f"{given}. This process runs them all, so pass the whole list from build_model."
        )
    return _step(forward_step_func, batch, model, forward_only, **kwargs)


def _step(
    forward_step_func: FwdStepFunc,
    batch: Any,
    stages: list[nn.Module],
    forward_only: bool,
    *,
    dtype: torch.dtype | None = None,
    grad_scaler: torch.amp.GradScaler | None = None,
    disable_autocast: bool = False,
    num_micro_batches_with_partial_activation_checkpoints: int | None = None,
    weight: Callable[[Any], Any] | None = None,
    **_: Any,
) -> list[Any]:
    if not forward_only:
        check_replicas()
    pieces = microbatches_of_step(batch)
    chunks = Chunks({"number": number, "batch": piece} for number, piece in enumerate(pieces))
    reports: list[Any] = [None] * len(pieces)
    partial = num_micro_batches_with_partial_activation_checkpoints
    # Megatron's reads its script's arguments and timers, which keep changing.
    step = Unread(forward_step_func)

    def visit(place: state.Place, stage: nn.Module, number: int, piece: Any) -> Any:
        flag = () if partial is None else (_checkpoints_all(place, number, len(pieces), partial),)
        result = step.function(piece, stage, *flag)
        output, loss_func = pair(result, "forward_step_func", "(output, loss_func)")
        if not place.is_last:
            return output
        loss, reports[number] = pair(loss_func(output), "loss_func", "(loss, report)")
        return None if forward_only else loss

    pipe = pipeline_of(stages)
    # The pipeline learns how each kind of step behaves, and tells kinds apart by the model's attributes.
    vars(pipe.model).update(
        training=any(stage.training for stage in stages), kind=(_code_of(forward_step_func), partial)
    )
    with autocast(pipe.plan.devices[0], dtype, disable_autocast):
        if forward_only:
            with torch.no_grad():
                pipe(visit, chunks)
        else:
            pipe.forward_backward(
                chunks,
                lambda chain, chunk: chain(visit, chunk),
                weight=lambda chunk: 1 if weight is None else weight(chunk["batch"]),
                scaler=grad_scaler,
            )
    return reports


def _checkpoints_all(place: state.Place, number: int, total: int, partial: int) -> bool:
    """Of the forwards that a device has under way at once, only the first `partial` checkpoint in part."""
    ranks, loops, after = place.ranks, place.stages // place.ranks, place.ranks - place.rank - 1
    if loops == 1:
        return number % (min(after, total) + 1) >= partial
    warm_up = total * loops if total == ranks else min(2 * after + (loops - 1) * ranks, total * loops)
    nth = (number // ranks * loops + place.virtual_rank) * ranks + number % ranks
    return nth % (warm_up + 1) >= partial


def _code_of(function: Any) -> object:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", type(function))
