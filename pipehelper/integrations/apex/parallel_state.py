"""The pipeline's size and devices, and the data-parallel group, under the names of apex's `parallel_state`.

In a model provider, a `forward_step_func` or a loss function, the ranks are those of the stage in question.
Elsewhere the process stands for all its stages: it has rank 0, and is both the first and the last.
"""

from __future__ import annotations

import enum
import os
from collections.abc import Iterable

import torch
from torch import Tensor, distributed

from pipehelper._numbers import whole_number
from pipehelper.integrations.apex import state
from pipehelper.placement.devices import resolve_devices

__all__ = [
    "ModelType",
    "average_losses_across_data_parallel_group",
    "destroy_model_parallel",
    "get_data_parallel_group",
    "get_data_parallel_rank",
    "get_data_parallel_world_size",
    "get_pipeline_model_parallel_rank",
    "get_pipeline_model_parallel_split_rank",
    "get_pipeline_model_parallel_world_size",
    "get_virtual_pipeline_model_parallel_rank",
    "get_virtual_pipeline_model_parallel_world_size",
    "initialize_model_parallel",
    "is_pipeline_first_stage",
    "is_pipeline_last_stage",
    "is_pipeline_stage_after_split",
    "is_pipeline_stage_before_split",
    "model_parallel_is_initialized",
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
    if split is not None and whole_number("pipeline_model_parallel_split_rank_", split, least=1) >= size:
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


def destroy_model_parallel() -> None:
    """Forget the pipeline's size, the group and the process-wide calculator."""
    state.layout = state.calculator = None


def get_pipeline_model_parallel_world_size() -> int:
    """The number of devices in the pipeline."""
    return len(state.get_layout().devices)


def get_pipeline_model_parallel_rank() -> int:
    """The present stage's place among those devices."""
    return 0 if (place := state.place.get()) is None else place.rank


def get_virtual_pipeline_model_parallel_world_size() -> int | None:
    """The number of stages on each device, if it was given."""
    if (place := state.place.get()) is not None and place.stages > place.ranks:
        return place.stages // place.ranks
    return state.get_layout().virtual_size


def get_virtual_pipeline_model_parallel_rank() -> int | None:
    """The present stage's place among those of its device, if there are virtual stages."""
    if get_virtual_pipeline_model_parallel_world_size() is None:
        return None
    return 0 if (place := state.place.get()) is None else place.virtual_rank


def get_pipeline_model_parallel_split_rank() -> int | None:
    """The rank at which the decoder starts, if it was given."""
    return state.get_layout().split_rank


def is_pipeline_first_stage(ignore_virtual: bool = False) -> bool:
    """Whether this is the first stage, or with `ignore_virtual`, any stage of the first device."""
    return (place := state.place.get()) is None or (place.rank if ignore_virtual else place.stage) == 0


def is_pipeline_last_stage(ignore_virtual: bool = False) -> bool:
    """Whether this is the last stage, or with `ignore_virtual`, any stage of the last device."""
    place = state.place.get()
    return place is None or (place.rank == place.ranks - 1 if ignore_virtual else place.is_last)


def is_pipeline_stage_before_split(rank: int | None = None) -> bool:
    """Whether a rank, by default the present one, runs the encoder."""
    split = get_pipeline_model_parallel_split_rank()
    return split is None or (get_pipeline_model_parallel_rank() if rank is None else rank) < split


def is_pipeline_stage_after_split(rank: int | None = None) -> bool:
    """Whether a rank, by default the present one, runs the decoder."""
    return get_pipeline_model_parallel_split_rank() is None or not is_pipeline_stage_before_split(rank)


def get_data_parallel_group() -> distributed.ProcessGroup | None:
    """The processes that train replicas, or None without `torch.distributed`."""
    return state.data_parallel_group()


def get_data_parallel_world_size() -> int:
    """The number of replicas."""
    return 1 if (group := get_data_parallel_group()) is None else group.size()


def get_data_parallel_rank() -> int:
    """This process's number among the replicas."""
    return 0 if (group := get_data_parallel_group()) is None else group.rank()


def average_losses_across_data_parallel_group(losses: Iterable[Tensor]) -> Tensor:
    """Average each loss over the replicas, all of which must call this.

    Args:
        losses: One-element tensors.

    Returns:
        A detached vector with one entry for each loss, on the device of the first.
    """
    given = list(losses)
    if not given or not all(isinstance(loss, Tensor) and loss.numel() == 1 for loss in given):
        found = [list(loss.shape) if isinstance(loss, Tensor) else type(loss).__name__ for loss in given]
        raise ValueError(f"losses must be a list of one or more one-element tensors, but it holds {found}.")
    stacked = torch.stack([loss.detach().reshape(()).to(given[0].device) for loss in given])
    if (replicas := get_data_parallel_world_size()) == 1:
        return stacked
    # In half precision the sum may overflow where the mean does not.
    total = stacked.to(torch.promote_types(stacked.dtype, torch.float32))
    distributed.all_reduce(total, group=get_data_parallel_group())
    return (total / replicas).to(stacked.dtype if stacked.is_floating_point() else total.dtype)
