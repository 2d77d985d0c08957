"""Gradients that the runtime adds up by itself during a step, and hands to `.grad` at the end.

Each worker has buffers of its own, which only the holder of its turn writes to. So there is no lock, no race
with autograd's own accumulation into `.grad`, and the order of additions is the schedule's.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from pipehelper import _torch
from pipehelper.runtime.memory.accumulators import Accumulator, OwnHook, can_bypass_autograd
from pipehelper.runtime.memory.links import Links


class Gradients:
    """The buffers of one step: for each worker and parameter, one on each device where gradients arise."""

    def __init__(self, links: Links, workers: int) -> None:
        self._links = links
        self._buffers: list[dict[Tensor, dict[torch.device, Tensor]]] = [{} for _ in range(workers)]
        self._adopted: dict[Tensor, int] = {}

    def adopt(self, homes: Iterable[tuple[Tensor, int]]) -> None:
        """Use each parameter's `.grad` as the buffer of its worker, so that accumulating costs no memory."""
        for parameter, worker in homes:
            gradient = parameter.grad
            if gradient is not None and gradient.layout is torch.strided and not _torch.has_hooks(parameter):
                self._buffers[worker][parameter] = {parameter.device: gradient}
                self._adopted[parameter] = worker
                parameter.grad = None

    def give_back(self, parameter: Tensor, worker: int) -> None:
        """Undo `adopt` for a parameter that has got a hook since, as that may read `.grad`."""
        if self._adopted.get(parameter) == worker and parameter.grad is None:
            del self._adopted[parameter]
            parameter.grad = self._buffers[worker][parameter].pop(parameter.device)

    def add(self, parameter: Tensor, worker: int, gradient: Tensor) -> None:
        buffers, device = self._buffers[worker].setdefault(parameter, {}), gradient.device
        if (buffer := buffers.get(device)) is None:
            buffers[device] = torch.empty_like(parameter, device=device).copy_(gradient)
        else:
            buffer.add_(gradient)

    def add_product(self, parameter: Tensor, worker: int, left: Tensor, right: Tensor) -> None:
        """Add `left @ right`, without a temporary of the weight's size where the dtypes allow."""
        buffers = self._buffers[worker].setdefault(parameter, {})
        if (buffer := buffers.get(left.device)) is None:
            buffers[left.device] = torch.mm(left, right).to(parameter.dtype)
        elif buffer.dtype == left.dtype:
            buffer.addmm_(left, right)
        else:
            buffer.add_(torch.mm(left, right))

    def add_to_rows(self, parameter: Tensor, worker: int, rows: Tensor, gradient: Tensor) -> None:
        buffers = self._buffers[worker].setdefault(parameter, {})
        if gradient.device not in buffers:
            buffers[gradient.device] = torch.zeros_like(parameter)
        buffers[gradient.device].index_add_(0, rows, gradient)

    def parts(self, parameter: Tensor) -> list[Tensor]:
        """The tensors whose sum is the parameter's gradient so far."""
        parts = [] if parameter.grad is None else [parameter.grad]
        for own in self._buffers:
            if buffers := own.get(parameter):
                parts += [buffers[device] for device in sorted(buffers, key=str)]
        return parts

    @torch.no_grad()
    def flush_to_grad(self) -> Iterable[Tensor]:
        """Leave everything in `.grad`. Returns the parameters concerned."""
        self._adopted.clear()
        needs_copy: dict[Tensor, bool] = {}
        for own in self._buffers:
            for parameter, buffers in own.items():
                needs_copy[parameter] = needs_copy.get(parameter) or bool(buffers.keys() - {parameter.device})
        # Copies come last. If one fails, the gradients that were adopted are back in `.grad` by then.
        for parameter in sorted(needs_copy, key=needs_copy.__getitem__):
            parts = sorted(self.parts(parameter), key=lambda part: part.layout is not torch.strided)
            for own in self._buffers:
                own.pop(parameter, None)
            if parts:
                parameter.grad = total = self._links.move(parts.pop(0), parameter.device)
            while parts:
                total.add_(self._links.move(parts.pop(0), parameter.device))
        return needs_copy


@dataclass(slots=True)
class LinearGradient:
    """A linear layer's weight gradient that has not been computed yet."""

    weight: Tensor
    x: Tensor
    gradient: Tensor  # of the layer's output
    transposed: bool
    version: int | None  # of that gradient

    def factors(self) -> tuple[Tensor, Tensor]:
        """The two matrices whose product it is."""
        x, gradient = self.x.reshape(-1, self.x.shape[-1]), self.gradient.reshape(-1, self.gradient.shape[-1])
        return (x.t(), gradient) if self.transposed else (gradient.t(), x)


class WeightGradStore:
    """Where one backward turn puts the weight gradients that bypass autograd. It may defer their products."""

    def __init__(self, gradients: Gradients, worker: int, defers: bool) -> None:
        self.worker, self._gradients, self._defers = worker, gradients, defers
        self._deferred: list[LinearGradient] = []

    def give_back(self, parameter: Tensor) -> None:
        self._gradients.give_back(parameter, self.worker)

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        self._gradients.add(parameter, self.worker, gradient)

    def add_to_rows(self, parameter: Tensor, rows: Tensor, gradient: Tensor) -> None:
        self._gradients.add_to_rows(parameter, self.worker, rows, gradient)

    def put(self, product: LinearGradient) -> None:
        if self._defers:
            self._deferred.append(product)
        else:
            self._gradients.add_product(product.weight, self.worker, *product.factors())

    def close(self) -> bool:
        """End the turn, and say whether anything was deferred."""
        self._defers = False
        for product in self._deferred:
            if _torch.version(product.gradient) != product.version:
                raise RuntimeError(
                    "A backward function changed a gradient in place that a linear layer still needs for its "
                    'deferred weight gradient. Clone it there, or use schedule="1f1b".'
                )
            product.gradient = product.gradient.data
        for product in self._deferred:
            # Whoever else holds this memory, such as a `.grad` that took it over, may yet write to it.
            if not _torch.owns_its_memory(product.gradient):
                product.gradient = product.gradient.clone()
        return bool(self._deferred)

    @torch.no_grad()
    def flush(self, stop_if_cancelled: Callable[[], None]) -> None:
        """Compute what was deferred, freeing each activation as soon as it has served."""
        self._deferred.reverse()
        while self._deferred:
            stop_if_cancelled()
            self.put(self._deferred.pop())


class _Thread(threading.local):
    store: WeightGradStore | None = None


backward_thread = _Thread()
"""Its `store` is that of the backward turn which this thread holds."""


def store_for(accumulator: Accumulator) -> WeightGradStore | None:
    """The store of this thread's turn, unless a gradient for this parameter must go through autograd."""
    if (store := backward_thread.store) is None or not _torch.backward_fills_every_grad():
        return None
    if accumulator.can_be_bypassed():
        return store
    store.give_back(accumulator.parameter)
    return None


@contextmanager
def accumulated_by_worker(homes: Mapping[Tensor, int]) -> Iterator[None]:
    """Let only a parameter's own worker add to its `.grad`. The others add to their buffers.

    Autograd adds to `.grad` after the first use in the chunk, which may be another worker's if the chunk
    skips a layer, and after each reentrant checkpoint. Two workers that share a weight would then add in
    whichever order their threads happen to run, and the step would not repeat exactly.
    """
    homes = {parameter: worker for parameter, worker in homes.items() if can_bypass_autograd(parameter)}
    pins: list[Tensor] = []
    with ExitStack() as stack:
        stack.callback(pins.clear)
        for parameter, worker in homes.items():
            divert = _Divert(Accumulator(parameter, is_shared=True, pins=pins), worker)
            node = get_gradient_edge(parameter).node
            stack.enter_context(node.register_prehook(divert))
        yield


@dataclass(frozen=True, slots=True)
class _Divert(OwnHook):
    accumulator: Accumulator
    home: int

    def __call__(self, gradients: Sequence[Tensor | None]) -> Any:
        (gradient,) = gradients
        if gradient is None or gradient.layout is not torch.strided:
            return None
        if (store := store_for(self.accumulator)) is None or store.worker == self.home:
            return None
        store.add(self.accumulator.parameter, gradient)
        return (None,)
