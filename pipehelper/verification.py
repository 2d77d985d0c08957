"""`Pipeline.verify`: one pipelined step beside one plain step. Private."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper import _torch, training
from pipehelper.batch import Cut, map_tensors, uncut
from pipehelper.runtime import randomness
from pipehelper.runtime.direct import run_directly
from pipehelper.runtime.engine import Engine

_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}
_NOISE = 1e-3  # a gradient this far below the largest is judged by that size: some are zero but for rounding


@dataclass(frozen=True, repr=False)
class Verification:
    """What `Pipeline.verify` found. It is true if the two steps agree.

    Attributes:
        loss: Of the pipelined step.
        plain_loss: Of the plain step.
        errors: For each trainable parameter, the norm of the gradients' difference over the plain one's norm.
        tolerance: The largest error that rounding explains, in the precision that was used.
        without_dropout: Whether the steps were compared in eval mode, because the model draws random numbers.
    """

    loss: float
    plain_loss: float
    errors: dict[str, float]
    tolerance: float
    without_dropout: bool

    @property
    def differing(self) -> list[str]:
        """The names of the parameters whose gradients differ."""
        return [name for name, error in self.errors.items() if not error <= self.tolerance]

    def __bool__(self) -> bool:
        same_loss = math.isclose(
            self.loss, self.plain_loss, rel_tol=self.tolerance, abs_tol=self.tolerance**2
        )
        return same_loss and not self.differing

    def __repr__(self) -> str:
        lines = [
            f"The pipelined step {'matches' if self else 'DIFFERS from'} the plain one"
            f"{' (compared without dropout)' * self.without_dropout}: loss {self.loss:.6g} against "
            f"{self.plain_loss:.6g}, largest gradient error {max(self.errors.values(), default=0):.1e}."
        ]
        differing = self.differing
        lines += [f"  {name}: {self.errors[name]:.1e}" for name in differing[:10]]
        lines += [f"  and {len(differing) - 10} more"] * (len(differing) > 10)
        return "\n".join(lines)


def verify(
    engine: Engine,
    batch: Any,
    pieces: Cut,
    compute_loss: training.ComputeLoss,
    weight: Callable[[Any], Any] | None,
) -> Verification:
    model, whole = engine.model, uncut(batch)

    def pipelined() -> tuple[Tensor, list[float]]:
        result, shares = training.run(engine, _copy_of(pieces), compute_loss, weight)
        return result.loss, shares

    def plain() -> Tensor:
        """Chunks that came already cut may differ in shape, so they can only be looped over."""
        total = torch.zeros((), dtype=torch.float64)
        for part, share in [(whole, 1.0)] if whole is not None else zip(pieces.chunks, shares, strict=True):
            if share:
                loss, _ = training.read_loss(run_directly(engine.wiring, compute_loss, model, _copy_of(part)))
                with _without_autocast(engine):
                    (loss * share).backward()
                total += loss.detach().reshape(()).cpu() * share
        return total

    with torch.enable_grad():
        with _undone(engine):
            before = torch.get_rng_state()
            (loss, shares), gradients = pipelined(), _take_gradients(model)
            draws = not torch.equal(before, torch.get_rng_state())
        with _without_dropout(model) if draws else nullcontext():
            if draws:
                with _undone(engine):
                    (loss, shares), gradients = pipelined(), _take_gradients(model)
            with _undone(engine):
                plain_loss, expected = plain(), _take_gradients(model)
    return Verification(
        float(loss), float(plain_loss), _errors(gradients, expected), _tolerance(engine), draws
    )


def _copy_of(tree: Any) -> Any:
    """Inputs that a layer may overwrite, and through which no gradient leaves."""
    if isinstance(tree, Cut):
        return Cut([_copy_of(chunk) for chunk in tree.chunks], tree.rows, tree.dim)
    return map_tensors(lambda t: t.detach().requires_grad_(t.requires_grad).clone(), tree)


def _take_gradients(model: nn.Module) -> dict[str, Tensor]:
    """On the host, since the devices have room for one set only."""
    return {
        name: torch.zeros(()) if parameter.grad is None else parameter.grad.cpu().to_dense()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def _errors(found: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    def wide(tensor: Tensor) -> Tensor:
        return tensor.to(torch.promote_types(tensor.dtype, torch.float32))

    norms = {name: float(torch.linalg.vector_norm(wide(gradient))) for name, gradient in expected.items()}
    floor = _NOISE * max(norms.values(), default=0.0) or math.ulp(0)
    return {
        name: float(torch.linalg.vector_norm(wide(found[name]) - wide(expected[name]))) / max(norm, floor)
        for name, norm in norms.items()
    }


def _tolerance(engine: Engine) -> float:
    dtypes = {parameter.dtype for parameter in engine.model.parameters()}
    kinds = {device.type for device in engine.plan.devices}
    dtypes |= {torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)}
    return max((_TOLERANCES[dtype] for dtype in dtypes if dtype in _TOLERANCES), default=1e-3)


@contextmanager
def _undone(engine: Engine) -> Iterator[None]:
    """Start with no gradients, and put gradients, buffers and generators back afterwards."""
    gradients = {parameter: parameter.grad for parameter in engine.model.parameters()}
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in engine.model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    generators = randomness.States(engine.wiring.generators)
    try:
        engine.model.zero_grad(set_to_none=True)
        yield
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for module, name, buffer, value in buffers:
            buffer.data.copy_(value)
            setattr(module, name, buffer)
        generators.restore()


@contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """A chunk and a whole batch cannot draw the same masks. BatchNorm stays as it is: it may be the culprit."""
    active = [m for m in model.modules() if m.training and not isinstance(m, _torch.BatchNorm)]
    try:
        for module in active:
            module.training = False
        yield
    finally:
        for module in active:
            module.training = True


@contextmanager
def _without_autocast(engine: Engine) -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast(engine.plan.devices[-1].type, enabled=False):
        yield
