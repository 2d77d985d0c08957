"""Measure each part's work and memory by running one chunk through a copy whose weights hold no data."""

from __future__ import annotations

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper._torch import fake_tensor_mode, quiet_fake_tensors
from pipehelper.batch import map_tensors
from pipehelper.placement.cost.costs import Cost
from pipehelper.placement.cost.meter import Meter, dense_tensors
from pipehelper.placement.cost.stand_ins import use_stand_ins
from pipehelper.placement.discover.parts import Part
from pipehelper.placement.quantised import scales

ComputeLoss = Callable[[Any, Any], Any]

_MEASURING = ContextVar("measuring", default=False)


def is_measuring() -> bool:
    """Whether this thread runs a model only to measure it. Wrapped layers then run as plain ones."""
    return _MEASURING.get()


@contextmanager
def measuring() -> Iterator[None]:
    """Make `is_measuring` true."""
    token = _MEASURING.set(True)
    try:
        yield
    finally:
        _MEASURING.reset(token)


@dataclass(frozen=True)
class Measurement:
    """What one chunk showed.

    Attributes:
        costs: Of every part, in the order in which the parts were first used.
        has_loss: Whether there was a loss to train on.
    """

    costs: dict[Part, Cost]
    has_loss: bool


def measure(
    model: nn.Module,
    parts: Sequence[Part],
    chunk: Any,
    compute_loss: ComputeLoss | None,
    device: torch.device,
    training: bool,
) -> Measurement:
    """Run a chunk as `device` would, with its kernels. The model and the generators are left alone.

    The chunk stays real, and so does whatever follows from it alone, such as masks and positions: code may
    branch on those. Whatever a weight has touched is fake, and takes no memory.
    """
    accelerators = [] if device.type == "cpu" else [device]
    with (
        measuring(),
        quiet_fake_tensors(),
        torch.random.fork_rng(accelerators, device_type=device.type),
        torch.inference_mode(False),
        torch.set_grad_enabled(training),
        torch.autograd.set_multithreading_enabled(False),
        warnings.catch_warnings(action="ignore"),
    ):
        torch.default_generator.manual_seed(0)  # a model that skips layers at random must always get one plan
        fake_model, copies = fake_copy(model, device)
        use_stand_ins(model, copies)
        run = _Run(fake_model.train(training), parts, copies)
        has_loss = run.execute(map_tensors(lambda tensor: _fresh(tensor, device), chunk), compute_loss)
    costs = run.meter.costs()
    return Measurement({parts[index]: costs[index] for index in run.order()}, has_loss)


def _fresh(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)


def fake_copy(model: nn.Module, device: torch.device) -> tuple[nn.Module, dict[int, Any]]:
    """Copy a model without its data. Also returns the copy of each object, by the original's id."""
    copies: dict[int, Any] = {}
    weights = [*model.parameters(), *model.buffers()]
    weights += [table[name] for module in model.modules() for table, name in scales(module)]
    computed = [
        v for m in model.modules() for v in vars(m).values() if isinstance(v, Tensor) and not v.is_leaf
    ]
    with fake_tensor_mode():
        for tensor in (*weights, *computed):
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            copies[id(tensor)] = (
                nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else fake
            )
    return copy.deepcopy(model, copies), copies


class _Run:
    """One pass over a fake model, which tells the meter which part is running."""

    def __init__(self, fake_model: nn.Module, parts: Sequence[Part], copies: Mapping[int, Any]) -> None:
        self._fake_model = fake_model
        self._weights = [[copies[id(tensor)] for tensor in part.tensors] for part in parts]
        users = Counter(weight for weights in self._weights for weight in weights)
        tied = [weight for weight, count in users.items() if count > 1]
        self.meter = Meter(len(parts), (*fake_model.parameters(), *fake_model.buffers()), tied)
        self._visits = [0]
        self._markers: list[Tensor] = []
        positions: dict[nn.Module, list[int]] = {}
        for index, part in enumerate(parts):
            if part.module is not None:
                positions.setdefault(copies[id(part.module)], []).append(index)
        for module, indexes in positions.items():
            module.forward = self._tracking(module.forward, indexes)

    def _tracking(self, forward: Callable[..., Any], positions: list[int]) -> Callable[..., Any]:
        def tracked(*args: Any, **kwargs: Any) -> Any:
            if self.meter.backward:  # the model's own checkpointing is running this part again
                self.meter.replayed = True
                return forward(*args, **kwargs)
            self._enter(positions[0], (args, kwargs))
            positions.append(positions.pop(0))  # a module listed twice takes its places in turn
            output = forward(*args, **kwargs)
            self.meter.leave((args, kwargs))
            return output

        return tracked

    def _enter(self, part: int, arguments: Any) -> None:
        # On one thread, autograd runs its nodes newest first. A node made just before the part therefore runs
        # just after the part's backward, and its hook tells the meter that the previous part is next.
        with torch.enable_grad():
            marker = torch.empty(0, device="cpu", requires_grad=True).clone()
        marker.register_hook(lambda _, previous=self._visits[-1]: self.meter.return_to(previous))
        self._markers.append(marker)
        self._visits.append(part)
        self.meter.enter(part, arguments)

    def execute(self, chunk: Any, compute_loss: ComputeLoss | None) -> bool:
        """Run forward, and backward if gradients are on. Returns whether there was a loss."""
        for parameter in self._fake_model.parameters():
            if parameter.requires_grad:  # drop each gradient, since the memory model counts those itself
                parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
        with self.meter, torch.autograd.graph.saved_tensors_hooks(self.meter.save, lambda saved: saved):
            result, has_loss = _call(self._fake_model, chunk, compute_loss)
            self.meter.end_forward()
            roots = [tensor for tensor in dense_tensors(result) if tensor.requires_grad]
            if roots and torch.is_grad_enabled():
                roots += self._markers
                torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
        return has_loss

    def order(self) -> list[int]:
        """The parts by first use. One that was never used stays behind the one before it."""
        called = {part: visit for visit, part in reversed(list(enumerate(self._visits))) if visit}
        ranks, rank = [], 0.0
        for index, weights in enumerate(self._weights):
            if index in called:
                rank = called[index]
            elif (read := self.meter.first_visit_using(weights)) is not None and not any(
                self._weights[other][0] is weights[0] for other in called if self._weights[other]
            ):
                rank = read + 0.5
            ranks.append(rank)
        return sorted(range(len(ranks)), key=ranks.__getitem__)


def _call(model: nn.Module, chunk: Any, compute_loss: ComputeLoss | None) -> tuple[Any, bool]:
    """What a step holds on to after the forward pass: the loss if there is one, else the whole output."""
    if compute_loss is not None:
        loss = compute_loss(model, chunk)
        return (loss[0] if isinstance(loss, tuple) else loss), True
    if isinstance(chunk, Mapping):
        output = model(**chunk)
    else:
        output = model(*chunk) if isinstance(chunk, tuple | list) else model(chunk)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    return (output, False) if loss is None else (loss, True)
