"""Counts the bytes that a rank of `torch.distributed` sends."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def bytes_sent(step: Callable[[], object]) -> float:
    """Run `step`. A collective counts as the least that it can send, which is what a ring sends."""
    with _Counter() as counter:
        step()
    return counter.total


class _Counter(TorchDispatchMode):
    total = 0.0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "c10d":
            self.total += _sent(op.overloadpacket.__name__, args)
        return op(*args, **kwargs or {})


def _sent(name: str, args: Any) -> float:
    def size(argument: Any) -> int:
        return sum(leaf.nbytes for leaf in tree_leaves(argument) if isinstance(leaf, Tensor))

    match name:
        case "recv_" | "barrier":
            return 0
        case "send":
            return size(args[0])
        case "_allgather_base_":
            return size(args[0]) - size(args[1])
        case "_reduce_scatter_base_":
            return size(args[1]) - size(args[0])
        case "allreduce_":
            ranks = dist.ProcessGroup.unbox(args[1]).size()
            return 2 * size(args[0]) * (ranks - 1) / ranks
    raise NotImplementedError(f"the bytes of {name} are not counted")
