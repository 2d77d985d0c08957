"""`Pipeline.verify`: one pipelined step beside one plain step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.batch import Cut, map_tensors, uncut
from pipehelper.calls import training
from pipehelper.loss.weights import has_count, share_count
from pipehelper.placement.plan import counted
from pipehelper.runtime.context import ChunkContext
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.instrument.direct import run_directly
from pipehelper.runtime.layers.generators import States
from pipehelper.runtime.memory.gradients import accumulators_pinned

_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}
_NOISE = 1e-3  # a gradient this far below the largest is judged by that size: some are zero but for rounding
_CAUSES = (
    "The usual causes: the loss is a sum, or a mean over something that the weights do not count (pass "
    "weight=), or rows affect each other, as in BatchNorm."
)


@dataclass(frozen=True, repr=False)
class Verification:
    """What `Pipeline.verify` found. It is true if the two steps agree.

    Attributes:
        loss: Of the pipelined step.
        plain_loss: Of the plain step.
        errors: For each trainable parameter, the norm of the gradients' difference over the plain one's norm.
        tolerance: The largest error that rounding explains, in the precision that was used.
        without_dropout: Whether the steps were compared in eval mode, because the model draws random numbers.
        chunks: How many the pipelined step had. One shows nothing about how they are weighted.
    """

    loss: float
    plain_loss: float
    errors: dict[str, float]
    tolerance: float
    without_dropout: bool
    chunks: int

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
            f"The pipelined step {'matches' if self else 'DIFFERS from'} the plain one in "
            f"{counted(self.chunks, 'chunk')}"
            f"{' (compared without dropout)' * self.without_dropout}: loss {self.loss:.6g} against "
            f"{self.plain_loss:.6g}, largest gradient error {max(self.errors.values(), default=0):.1e}."
        ]
        differing = self.differing
        lines += [f"  {name}: {self.errors[name]:.1e}" for name in differing[:10]]
        lines += [f"  and {len(differing) - 10} more"] * (len(differing) > 10)
        lines += [_CAUSES] * (self.chunks > 1 and not self)
        return "\n".join(lines)


def verify(
    engine: Engine,
    batch: Any,
    pieces: Cut,
    compute_loss: training.ComputeLoss,
    weight: Callable[[Any], Any] | None,
) -> Verification:
    with torch.enable_grad(), ExitStack() as stack:
        trial = _Trial(engine, compute_loss)
        loss, shares, found, draws = trial.pipelined(pieces, weight)
        without_dropout = draws
        # A chunk and a whole batch cannot draw the same masks. Turn off as little as will stop the draws.
        for silenced in (_is_leaf, _is_no_batch_norm):
            if draws:
                stack.enter_context(_in_eval_mode(filter(silenced, engine.model.modules())))
                loss, shares, found, draws = trial.pipelined(pieces, weight)
        whole = uncut(batch)  # chunks that came already cut may differ in shape, and can only be looped over
        parts = [(whole, 1.0)] if whole is not None else list(zip(pieces.chunks, shares, strict=True))
        plain_loss, expected = trial.plain(parts)
    return Verification(
        loss, plain_loss, _errors(found, expected), _tolerance(engine), without_dropout, len(shares)
    )


class _Trial:
    """Steps that leave no trace."""

    def __init__(self, engine: Engine, compute_loss: training.ComputeLoss) -> None:
        self._engine, self._compute_loss = engine, compute_loss
        self._kept: dict[Tensor, Tensor | None] = {}

    def pipelined(
        self, pieces: Cut, weight: Callable[[Any], Any] | None
    ) -> tuple[float, list[float], dict[str, Tensor], bool]:
        """The loss, the chunks' shares in it, the gradients, and whether random numbers were drawn."""
        self._engine.facts.forget_all_but_state()  # so that this step is learnt from what it does now
        with self._undone() as generators, accumulators_pinned(self._engine.model.parameters()):
            result, shares = training.run(self._engine, _copy_of(pieces), self._loss, weight)
            return float(result.loss), shares, _take_gradients(self._engine.model), bool(generators.moved())

    def plain(self, parts: Sequence[tuple[Any, float]]) -> tuple[float, dict[str, Tensor]]:
        engine, total = self._engine, 0.0
        with self._undone():
            for part, share in parts:
                if share:
                    if has_count(part := _copy_of(part)):
                        share_count(part, share)
                    total += self._plain_step(part, share)
            return total, _take_gradients(engine.model)

    def _plain_step(self, batch: Any, share: float) -> float:
        engine = self._engine

        def step(context: ChunkContext) -> float:
            loss = self._loss(
                engine.model, map_tensors(lambda t: engine.links.move(t, context.device), batch)
            )
            # The backward pass stays in the context, since a checkpoint's replay may mix devices.
            with _without_autocast(engine):
                _torch.backward([loss], [torch.full_like(loss, share)])
            return float(loss.detach()) * share

        return run_directly(engine.instrumentation, engine.model, step, seeded=True)

    def _loss(self, model: nn.Module, chunk: Any) -> Tensor:
        """The loss may reach leaves outside the model, such as a temperature. Keep their gradients too."""
        loss, _ = training.read_loss(self._compute_loss(model, chunk))
        self._set_aside(_leaves_behind(loss))
        return loss

    def _set_aside(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if leaf not in self._kept:
                self._kept[leaf], leaf.grad = leaf.grad, None

    @contextmanager
    def _undone(self) -> Iterator[States]:
        """Start with no gradients, and put gradients, buffers and generators back afterwards."""
        model, generators = self._engine.model, States(self._engine.instrumentation.generators)
        buffers = [
            (module, name, buffer, buffer.clone())
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        try:
            self._set_aside(model.parameters())
            yield generators
        finally:
            while self._kept:
                leaf, gradient = self._kept.popitem()
                leaf.grad = gradient
            for module, name, buffer, value in buffers:
                buffer.data.copy_(value)
                setattr(module, name, buffer)
            generators.restore()


def _leaves_behind(loss: Tensor) -> Iterator[Tensor]:
    seen, stack = set(), [loss.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [follower for follower, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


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
    uses_cudnn = any(
        isinstance(module, nn.RNNBase) or hasattr(module, "kernel_size") for module in engine.model.modules()
    )
    if "cuda" in kinds and (uses_cudnn or torch.get_float32_matmul_precision() != "highest"):
        dtypes.add(torch.float16)  # TF32 has as few digits, and convolutions use it by default
    return max((_TOLERANCES[dtype] for dtype in dtypes if dtype in _TOLERANCES), default=1e-3)


def _is_no_batch_norm(module: nn.Module) -> bool:
    return not isinstance(module, _torch.BatchNorm)  # it stays in training: it may be the culprit


def _is_leaf(module: nn.Module) -> bool:
    is_leaf = isinstance(module, nn.MultiheadAttention) or next(module.children(), None) is None
    return is_leaf and _is_no_batch_norm(module)


@contextmanager
def _in_eval_mode(modules: Iterable[nn.Module]) -> Iterator[None]:
    active = [module for module in modules if module.training]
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
