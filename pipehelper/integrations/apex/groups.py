"""The process groups of apex's `parallel_state`. Only the replicas' group has more than one process."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, distributed

from pipehelper.integrations.apex import state


def get_data_parallel_group() -> distributed.ProcessGroup | None:
    """The processes that train replicas, or None without `torch.distributed`."""
    return state.data_parallel_group()


def get_data_parallel_world_size() -> int:
    """The number of replicas."""
    return 1 if (group := get_data_parallel_group()) is None else group.size()


def get_data_parallel_rank() -> int:
    """This process's number among the replicas."""
    return 0 if (group := get_data_parallel_group()) is None else group.rank()


def get_data_parallel_src_rank() -> int:
    """The global rank of the first replica, from which the others can receive a broadcast."""
    return 0 if (group := get_data_parallel_group()) is None else distributed.get_global_rank(group, 0)


def get_model_parallel_group() -> distributed.ProcessGroup | None:
    """A group of this process alone, since it holds the whole model, or None without `torch.distributed`."""
    return state.own_group()


def get_tensor_model_parallel_src_rank() -> int:
    """This process's global rank, since it holds every stage and the whole of each layer."""
    return 0 if get_data_parallel_group() is None else distributed.get_rank()


# A reduction or a broadcast over the parts of one model stays within this process, and so changes nothing.
get_tensor_model_parallel_group = get_pipeline_model_parallel_group = get_model_parallel_group
get_pipeline_model_parallel_first_rank = get_tensor_model_parallel_src_rank
get_pipeline_model_parallel_last_rank = get_tensor_model_parallel_src_rank
get_pipeline_model_parallel_next_rank = get_tensor_model_parallel_src_rank
get_pipeline_model_parallel_prev_rank = get_tensor_model_parallel_src_rank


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
