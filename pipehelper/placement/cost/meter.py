"""Count the work and the live bytes of a run, operator by operator, and charge them to the current part."""

from __future__ import annotations

import math
import re
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from pipehelper._torch import CAST, GROUPED_MM, UNSAFE_VIEW, TorchDispatchMode, flop_formula
from pipehelper.batch import leaves
from pipehelper.placement.cost.costs import Cost, is_worth_deferring
from pipehelper.placement.cost.fakes import FakeOpRunner

aten = torch.ops.aten

# How many operations a device does in the time that it takes to move a byte. Norms, activations and the loss
# are bound by that. These are round figures for recent GPUs, with and without 16-bit matrix units.
_PER_BYTE_IN_HALF, _PER_BYTE = 100, 10

_FUSED_ATTENTION = re.compile(r"aten::_scaled_dot_product_(flash|efficient|cudnn|fused)_attention")


@dataclass
class _RunningCost(Cost):
    """A part's cost while it is being counted. The lists hold the forward pass, then the backward pass."""

    flops: list[float] = field(default_factory=lambda: [0, 0])
    traffic: list[float] = field(default_factory=lambda: [0, 0])
    live: int = 0
    peak: int = 0

    def close(self, per_byte: float, replayed: bool) -> Cost:
        cost = Cost(**{entry.name: getattr(self, entry.name) for entry in fields(Cost)})
        cost.forward, back = (self.flops[way] + per_byte * self.traffic[way] for way in (0, 1))
        cost.weight = min(back, self.weight)
        cost.input = back - cost.weight
        cost.slight = self.deferred if replayed else self.slight
        cost.working = max(0, self.peak - self.kept)
        return cost


@dataclass
class _Allocation:
    size: int
    part_cost: _RunningCost
    visit: int
    saved: bool = False

    def release(self) -> None:
        self.part_cost.live -= self.size
        self.size = 0


def dense_tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor) and leaf.layout is torch.strided]


def _key(tensor: Tensor) -> int:
    return id(tensor.untyped_storage())  # a storage object lives as long as its memory, so its id is unique


class Meter(TorchDispatchMode):
    """Watches one forward and one backward pass.

    Args:
        parts: How many there are.
        weights: The model's parameters and buffers, whose memory is counted elsewhere.
        tied: Those that several parts use.
    """

    def __init__(self, parts: int, weights: Iterable[Tensor], tied: Iterable[Tensor]) -> None:
        super().__init__()
        self._running = [_RunningCost() for _ in range(parts)]
        self._current = self._running[0]
        self._gradients = _RunningCost()  # activations' gradients count towards whichever part is running
        self._weights = {_key(weight): weight.requires_grad for weight in weights}
        self._tied_shapes = [sorted(weight.shape) for weight in tied if weight.requires_grad]
        self._tied_gradients: list[_Allocation] = []
        self._allocations: dict[int, _Allocation] = {}
        self._linear_inputs: set[tuple[int, int]] = set()
        self._half, self._training = False, torch.is_grad_enabled()
        self._run = FakeOpRunner()
        self.visit = 0
        self.backward = False
        self.replayed = False
        self.first_use: dict[int, int] = {}

    def enter(self, part: int, arguments: Any) -> None:
        """Charge `part` from now on. Its fresh arguments become its own: they would be on its device."""
        self._current = part_cost = self._running[part]
        for key, tensor in {_key(tensor): tensor for tensor in dense_tensors(arguments)}.items():
            allocation = self._allocations.get(key)
            if allocation is not None and allocation.visit == self.visit:
                allocation.part_cost.live -= allocation.size
                allocation.part_cost.retained += allocation.size * allocation.saved
                allocation.part_cost = part_cost
                part_cost.live += allocation.size
                part_cost.received += allocation.size
            elif key not in self._weights and self._training:
                part_cost.shared += min(tensor.nbytes, tensor.untyped_storage().nbytes())
        self.visit += 1

    def leave(self, arguments: Any) -> None:
        """Note what the current part has left in the caches among its arguments."""
        for key in {_key(leaf) for leaf in leaves(arguments, caches=True) if isinstance(leaf, Tensor)}:
            allocation = self._allocations.get(key)
            if self._training and allocation is not None and allocation.visit == self.visit:
                self._current.cached += allocation.size

    def save(self, tensor: Tensor) -> Tensor:
        """Note that autograd keeps a tensor for the backward pass."""
        if (allocation := self._allocations.get(_key(tensor))) is not None:
            allocation.saved = True
        return tensor

    def end_forward(self) -> None:
        """End the forward pass: what is alive now waits for the backward pass, or is the result."""
        self.backward = True
        for part_cost in self._running:
            part_cost.kept = part_cost.live

    def return_to(self, part: int) -> None:
        """Charge `part` for what the backward pass does next."""
        self._current = self._running[part]
        # In this run, autograd keeps a tied weight's gradient until its other users have added theirs. In a
        # pipeline it stays on the device that made it, so it must not count towards the earlier parts.
        while self._tied_gradients:
            self._tied_gradients.pop().release()

    def first_visit_using(self, tensors: Iterable[Tensor]) -> int | None:
        """The visit during which one of these weights was first read."""
        return min((self.first_use[key] for key in map(_key, tensors) if key in self.first_use), default=None)

    def costs(self) -> list[Cost]:
        """One for each part."""
        per_byte = _PER_BYTE_IN_HALF if self._half else _PER_BYTE
        return [part_cost.close(per_byte, self.replayed) for part_cost in self._running]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # these only read a fake tensor's device, and do no work
            return func(*args, **kwargs)
        inputs = dense_tensors((args, kwargs))
        result = self._run(func, args, kwargs)
        known = set(map(_key, inputs))
        weights = known & self._weights.keys()
        for key in weights:
            self.first_use.setdefault(key, self.visit)
        if func.is_view:
            return result
        outputs = dense_tensors(result)
        trains = not self.backward and any(self._weights[key] for key in weights)
        if func is CAST and weights and not self.backward:
            self._note_cast(result, trains)
            return result
        for output in outputs:
            if (key := _key(output)) not in known and key not in self._allocations:
                self._allocate(output)
        self._count_work(func, args, kwargs, result, trains, inputs, outputs)
        part_cost = self._current
        part_cost.peak = max(part_cost.peak, part_cost.live + self._gradients.live)
        return result

    def _count_work(
        self, func: Any, args: Any, kwargs: Any, result: Any, trains: bool, inputs: Any, outputs: Any
    ) -> None:
        part_cost = self._current
        flops = _flops(func, args, kwargs, result)
        activations = [tensor for tensor in inputs if _key(tensor) not in self._weights]
        if not flops:
            if func is not UNSAFE_VIEW and "empty" not in func.name():
                part_cost.traffic[self.backward] += sum(tensor.nbytes for tensor in (*activations, *outputs))
            return
        part_cost.flops[self.backward] += flops
        part_cost.weight += flops * trains
        self._half |= outputs[0].element_size() <= 2
        if trains and func in (aten.mm.default, aten.addmm.default):
            # To put off its weight gradient, a linear layer holds its input and the gradient of its output.
            unseen = [
                tensor for tensor in activations if (self.visit, _key(tensor)) not in self._linear_inputs
            ]
            self._linear_inputs.update((self.visit, _key(tensor)) for tensor in unseen)
            size = sum(tensor.nbytes for tensor in (*unseen, *outputs))
            part_cost.deferred += size
            part_cost.slight += size * (not is_worth_deferring(args[-1]))

    def _note_cast(self, cast: Tensor, trains: bool) -> None:
        """Count autocast's copy of a weight apart from activations, since all chunks of a step share it."""
        self._current.casts += cast.nbytes
        self._weights[_key(cast)] = trains
        weakref.finalize(cast.untyped_storage(), self._forget_cast, _key(cast), self._current, cast.nbytes)

    def _forget_cast(self, key: int, part_cost: _RunningCost, size: int) -> None:
        del self._weights[key]
        part_cost.casts -= 0 if self.backward else size

    def _allocate(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        part_cost = self._gradients if self.backward else self._current
        part_cost.live += storage.nbytes()
        self._allocations[id(storage)] = allocation = _Allocation(storage.nbytes(), part_cost, self.visit)
        if self.backward and sorted(tensor.shape) in self._tied_shapes:
            self._tied_gradients.append(allocation)
        weakref.finalize(storage, self._free, id(storage))

    def _free(self, key: int) -> None:
        self._allocations.pop(key).release()


def _flops(func: Any, args: Any, kwargs: Any, result: Any) -> float:
    # PyTorch has no formula for the CPU's attention, and in 2.11 its others refuse grouped queries.
    if _FUSED_ATTENTION.match(func.name()):
        backward = "backward" in func.name()
        query, key = args[backward : backward + 2]
        return (10 if backward else 4) * query.numel() * key.shape[-2]
    if (formula := flop_formula(func)) is not None:
        return formula(*args, **kwargs, out_val=result)
    if func is GROUPED_MM:
        return 2 * math.prod(args[0].shape) * args[1].shape[-1]
    return 0
