"""The pipeline's size and devices, and the data-parallel group, under the names of apex's `parallel_state`.

In a model provider, a `forward_step_func` or a loss function, the ranks are those of the stage in question.
Elsewhere the process stands for all its stages: it has rank 0, and is both the first and the last, unless
`set_pipeline_model_parallel_rank` or `set_virtual_pipeline_model_parallel_rank` has chosen one.
"""

from __future__ import annotations

import enum
import os
from collections.abc import Iterable

import torch
from torch import distributed

from pipehelper._numbers import whole_number
from pipehelper.integrations.apex import state
from pipehelper.integrations.apex.groups import (
    average_losses_across_data_parallel_group,
    get_data_parallel_group,
    get_data_parallel_rank,
    get_data_parallel_src_rank,
    get_data_parallel_world_size,
    get_model_parallel_group,
    get_pipeline_model_parallel_first_rank,
    get_pipeline_model_parallel_group,
    get_pipeline_model_parallel_last_rank,
    get_pipeline_model_parallel_next_rank,
    get_pipeline_model_parallel_prev_rank,
    get_tensor_model_parallel_group,
    get_tensor_model_parallel_src_rank,
)
from pipehelper.integrations.apex.ranks import (
    get_pipeline_model_parallel_rank,
    get_pipeline_model_parallel_split_rank,
    get_pipeline_model_parallel_world_size,
    get_tensor_model_parallel_rank,
    get_tensor_model_parallel_world_size,
    get_virtual_pipeline_model_parallel_rank,
    get_virtual_pipeline_model_parallel_world_size,
    is_pipeline_first_stage,
    is_pipeline_last_stage,
    is_pipeline_stage_after_split,
    is_pipeline_stage_at_split,
    is_pipeline_stage_before_split,
    is_rank_in_decoder_relative_position_embedding_group,
    is_rank_in_embedding_group,
    is_rank_in_encoder_relative_position_embedding_group,
    is_rank_in_position_embedding_group,
    set_pipeline_model_parallel_rank,
    set_pipeline_model_parallel_split_rank,
    set_virtual_pipeline_model_parallel_rank,
    set_virtual_pipeline_model_parallel_world_size,
)
from pipehelper.placement.devices import resolve_devices

__all__ = [
    "ModelType",
    "average_losses_across_data_parallel_group",
    "destroy_model_parallel",
    "get_data_parallel_group",
    "get_data_parallel_rank",
    "get_data_parallel_src_rank",
    "get_data_parallel_world_size",
    "get_model_parallel_group",
    "get_pipeline_model_parallel_first_rank",
    "get_pipeline_model_parallel_group",
    "get_pipeline_model_parallel_last_rank",
    "get_pipeline_model_parallel_next_rank",
    "get_pipeline_model_parallel_prev_rank",
    "get_pipeline_model_parallel_rank",
    "get_pipeline_model_parallel_split_rank",
    "get_pipeline_model_parallel_world_size",
    "get_rank_info",
    "get_tensor_model_parallel_group",
    "get_tensor_model_parallel_rank",
    "get_tensor_model_parallel_src_rank",
    "get_tensor_model_parallel_world_size",
    "get_virtual_pipeline_model_parallel_rank",
    "get_virtual_pipeline_model_parallel_world_size",
    "initialize_model_parallel",
    "is_pipeline_first_stage",
    "is_pipeline_last_stage",
    "is_pipeline_stage_after_split",
    "is_pipeline_stage_at_split",
    "is_pipeline_stage_before_split",
    "is_rank_in_decoder_relative_position_embedding_group",
    "is_rank_in_embedding_group",
    "is_rank_in_encoder_relative_position_embedding_group",
    "is_rank_in_position_embedding_group",
    "is_unitialized",
    "model_parallel_is_initialized",
    "set_pipeline_model_parallel_rank",
    "set_pipeline_model_parallel_split_rank",
    "set_virtual_pipeline_model_parallel_rank",
    "set_virtual_pipeline_model_parallel_world_size",
]


class ModelType(enum.Enum):
    """Whether a model is one stack of layers, or an encoder followed by a decoder."""

    encoder_or_decoder = 1
    encoder_and_decoder = 2


def initialize_model_parallel(
    tensor_model_parallel_size_: int = 1,
    pipeline_model_parallel_size_: int = 1,
    virtual_pipeline_model_parallel_size_: int | None = None,
    pipeline_model_parallel_split_rank_: int | None = None,
    *,
    devices: Iterable[str | int | torch.device] | None = None,
    data_parallel_group: distributed.ProcessGroup | None = None,
    **kwargs: object,
) -> None:
    """Set the size of this process's pipeline. It needs no process group.

    Args:
        tensor_model_parallel_size_: Must be 1.
        pipeline_model_parallel_size_: The number of devices, which apex calls ranks.
        virtual_pipeline_model_parallel_size_: The stages on each device, for the interleaved schedule.
        pipeline_model_parallel_split_rank_: The rank at which an encoder-decoder model's decoder starts.
        devices: One for each rank. By default the first accelerators, or under `torchrun` the next ones for
            each local process; CPU workers where there are none.
        data_parallel_group: The processes that train replicas. By default all, if `torch.distributed` is up.
        **kwargs: apex's choices of backend, which are ignored.

    Raises:
        ValueError: The sizes do not fit each other or the machine.
        RuntimeError: It was called before, without `destroy_model_parallel` since.
    """
    if state.layout is not None:
        raise RuntimeError("The pipeline's size is already set. Call destroy_model_parallel() to change it.")
    if tensor_model_parallel_size_ != 1:
        raise ValueError(
            f"There is no tensor parallelism, so its size must be 1, not {tensor_model_parallel_size_!r}. "
            "Give those devices to the pipeline, which is the second argument."
        )
    size = whole_number("pipeline_model_parallel_size_", pipeline_model_parallel_size_, least=1)
    virtual, split = virtual_pipeline_model_parallel_size_, pipeline_model_parallel_split_rank_
    if virtual is not None:
        whole_number("virtual_pipeline_model_parallel_size_", virtual, least=1)
    if split is not None and whole_number("pipeline_model_parallel_split_rank_", split, least=0) >= size:
        raise ValueError(f"The split rank must be below the pipeline's size ({size}), not {split}.")
    if data_parallel_group is not None and not isinstance(data_parallel_group, distributed.ProcessGroup):
        raise TypeError(
            f"data_parallel_group must be a process group that this rank is in, not {data_parallel_group!r}."
        )
    chosen = _default_devices(size) if devices is None else resolve_devices(devices)
    if len(chosen) != size:
        raise ValueError(
            f"devices has {len(chosen)} entries for a pipeline of {size}. Give one for each rank."
        )
    state.layout = state.Layout(chosen, virtual, split, data_parallel_group)


def _default_devices(size: int) -> tuple[torch.device, ...]:
    present = resolve_devices()
    if present[0].type == "cpu":
        return present[:1] * size
    first = size * int(os.environ.get("LOCAL_RANK", 0))
    if first + size > len(present):
        raise ValueError(
            f"This process's pipeline needs accelerators {first} to {first + size - 1}, but there are only "
            f"{len(present)}. Start one process for each pipeline, not for each stage, or pass devices=[...]."
        )
    return present[first : first + size]


def model_parallel_is_initialized() -> bool:
    """Whether `initialize_model_parallel` is in force."""
    return state.layout is not None


def is_unitialized() -> bool:  # as apex spells it
    """The opposite of `model_parallel_is_initialized`."""
    return state.layout is None


def destroy_model_parallel() -> None:
    """Forget the pipeline's sizes, ranks and group. The process-wide calculator stays, as it does in apex."""
    state.layout = state.chosen_rank = state.chosen_virtual_rank = None
    state.calculator_is_left_over = True


def get_rank_info() -> tuple[int, int, int, int | None]:
    """The data-parallel, tensor-parallel, pipeline and virtual ranks, for a log. Zeros before the set-up."""
    if state.layout is None:
        return 0, 0, 0, 0
    return (
        get_data_parallel_rank(),
        get_tensor_model_parallel_rank(),
        get_pipeline_model_parallel_rank(),
        get_virtual_pipeline_model_parallel_rank(),
    )
