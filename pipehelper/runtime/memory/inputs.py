"""Taking in a chunk's batch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from pipehelper.batch.tree import Path, map_tensors, named_leaves
from pipehelper.runtime.memory.links import Links


def admit(
    batch: Any,
    links: Links,
    device_for: Callable[[Path], torch.device],
    ready: Mapping[torch.device, torch.Event],
    outlives_call: bool,
) -> tuple[Any, list[tuple[Tensor, Tensor]]]:
    """The batch cut off from the caller's graph, with each tensor on the device that uses it first.

    Also returns the tensors that need a gradient, each with the leaf that will collect it. `ready` marks
    where each device's queue stood when the step began. `outlives_call` says that the backward pass comes
    after the call has returned, by when the caller may have refilled its tensors.
    """
    inputs: list[tuple[Tensor, Tensor]] = []
    detached: dict[int, Tensor] = {}

    def detach(tensor: Tensor) -> Tensor:
        # If the ids are also the labels, each gets an alias of its own, to go to the stage that uses it.
        if id(tensor) not in detached or not tensor.is_floating_point():
            local = tensor.data  # it has a version counter of its own, so other chunks' writes do not count
            if tensor.requires_grad and torch.is_grad_enabled():
                inputs.append((tensor, local.requires_grad_()))
                local = local.clone()
            detached[id(tensor)] = local
        return detached[id(tensor)]

    batch = map_tensors(detach, batch)
    moved: dict[int, Tensor] = {}
    for path, leaf in named_leaves(batch):
        if isinstance(leaf, Tensor) and id(leaf) not in moved:
            copy = links.move(leaf, device_for(path), None if leaf.requires_grad else ready.get(leaf.device))
            is_the_callers = copy is leaf and not leaf.requires_grad
            moved[id(leaf)] = leaf.clone() if is_the_callers and outlives_call else copy
    return map_tensors(lambda tensor: moved[id(tensor)], batch), inputs
