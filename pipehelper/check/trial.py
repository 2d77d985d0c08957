"""Extra runs of the user's code, which leave no trace in gradients, attributes, generators or the engine."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from pipehelper import _torch
from pipehelper.batch import snapshot, tensors
from pipehelper.calls import whole
from pipehelper.check.bounds import CheckBounds
from pipehelper.check.noise import Noise, PythonGenerators, Record, Replay, Rows
from pipehelper.check.outcome import Outcome, difference, digests, folded, tolerance_for
from pipehelper.check.plain import WatchCopies, run_plainly, run_without_copies
from pipehelper.runtime.context import ChunkContext
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.layers.generators import States
from pipehelper.runtime.memory.gradients import accumulators_pinned
from pipehelper.runtime.probe.cache import FactsCache
from pipehelper.runtime.probe.warn_once import WarnOnce
from pipehelper.runtime.state.saved import SavedState
from pipehelper.runtime.timing.scheduler import Scheduler

Function = Callable[[Any], Any]
"""The user's code. Given a batch, it returns a loss or a model's outputs."""


@dataclass(frozen=True)
class Reference:
    """The plain model's run, with which the others are compared."""

    outcome: Outcome
    noise: Noise
    tolerance: float
    recomputes: bool = False


class Trial:
    """A block in which to make such runs. Each starts from the state in which the block found everything.

    Args:
        engine: The pipeline's.
        scheduler: Orders the turns of the trial's steps.
        others: Objects outside the model that the user's code may change, such as a trainer.
        exact: Whether to keep whole gradients, and not only enough of them to compare.

    Attributes:
        engine: For the trial's steps. It shares the pipeline's threads, but learns and warns on its own.
        silenced: The modules that are in eval mode for now, because they would draw random numbers.
        has_outer_graph: Whether the user's code reached a tensor whose graph is older than the trial.
        hooked: The parameters whose hooks wait for their gradient. Those are off, as they may update it.
    """

    def __init__(
        self, engine: Engine, scheduler: Scheduler, others: Iterable[Any], exact: bool = False
    ) -> None:
        self.engine = copy.copy(engine)
        self.engine.facts, self.engine.scheduler = FactsCache(), scheduler
        self.engine.warnings = _Muted(engine.model)
        self.silenced: set[torch.nn.Module] = set()
        self.has_outer_graph = False
        self.hooked = {each for each in engine.model.parameters() if _torch.has_accumulation_hooks(each)}
        self._exact, self._saved = exact, SavedState(engine.model, others)
        self._generators = States(engine.instrumentation.generators), PythonGenerators()
        self._gradients: dict[Tensor, Tensor | None] = {}  # of the leaves outside the trial
        self._dtypes: set[torch.dtype] = set()
        self._uses_python = False  # whether the code draws from Python's or NumPy's generator
        self._first_node = _torch.next_node_number()
        self._exit = ExitStack()

    def __enter__(self) -> Self:
        parameters = list(self.engine.model.parameters())
        with ExitStack() as stack:
            stack.callback(self._end)
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(accumulators_pinned(parameters))
            stack.enter_context(_torch.accumulation_hooks_suspended(self.hooked))
            self._set_aside(parameters)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def reference(self, function: Function, batch: Any, recompute: bool = False) -> Reference:
        """Run the plain model on `batch`, with dropout off. `recompute` is for when it does not fit."""
        while True:
            watch, known = None if recompute else WatchCopies(), (len(self.silenced), self._uses_python)
            reference = self._record(function, batch, partial(run_plainly, self.engine, watch))
            self.silenced |= reference.noise.to_silence
            if known == (len(self.silenced), self._uses_python):
                break
        if watch is not None and watch.were_written:
            with suppress(RuntimeError, ValueError):  # a custom kernel has met another device's tensor
                reference = self._record(function, batch, partial(run_without_copies, self.engine))
        return replace(reference, recomputes=recompute)

    def plain(self, function: Function, batch: Any, reference: Reference, rows: Rows) -> Outcome:
        """Run the plain model on `batch`, which is `rows` of the reference's."""

        def run(context: ChunkContext) -> Any:
            inputs = whole.on_first_device(context, copy_of(batch))
            with self.like(reference, rows):
                result = function(inputs)
            return self.backward(result)

        watch = None if reference.recomputes else WatchCopies()
        return self.outcome(partial(run_plainly, self.engine, watch, run))

    def outcome(self, run: Callable[[], Any]) -> Outcome:
        """What `run` returns, and the gradients and state that it leaves."""
        self._reset()
        for module in self.silenced:
            module.training = False
        outputs = digests(run())
        for module in self.silenced:
            module.training = True
        state = {name: digests(value) for name, value in self._saved.changes().items()}
        return Outcome(outputs, self._take_gradients(), state)

    @contextmanager
    def like(self, reference: Reference, rows: Rows) -> Iterator[None]:
        """For a forward pass on `rows` of the reference's batch."""
        noise = reference.noise
        with self._bounds_checked(), Replay(noise, rows) if noise.draws else nullcontext():
            yield

    def backward(self, result: Any) -> Any:
        """Run a backward pass that is the same for all results of one shape, and return `result`."""
        if roots := [tensor for tensor in tensors(result, caches=True) if tensor.requires_grad]:
            self.protect_leaves(roots)
            seeds = list(map(_seed_for, roots))
            whole.backward(self.engine, roots, seeds, retain_graph=self.has_outer_graph)
        return result

    def difference(self, found: Outcome, reference: Reference, is_call: bool) -> str | None:
        """The name of something in which a run differs from the reference."""

        def matters(name: str) -> bool:
            return True

        return difference(found, reference.outcome, reference.tolerance, matters)

    def protect_leaves(self, roots: Sequence[Tensor]) -> None:
        """A loss may reach leaves outside the model, such as a temperature. Keep their gradients too."""
        seen, stack = set(), [root.grad_fn for root in roots]
        self._set_aside(root for root in roots if root.is_leaf)
        while stack:
            if (node := stack.pop()) is not None and node not in seen:
                seen.add(node)
                stack += [follower for follower, _ in node.next_functions]
                if hasattr(node, "variable"):
                    self._set_aside([node.variable])
                else:
                    self.has_outer_graph |= _torch.node_number(node) < self._first_node

    def _record(self, function: Function, batch: Any, runner: Callable[[Any], Any]) -> Reference:
        engine, noise = self.engine, Noise()

        def run(context: ChunkContext) -> Any:
            inputs = whole.on_first_device(context, copy_of(batch))
            record = Record(
                noise, engine.instrumentation.generators, engine.plan.recomputed, self._uses_python
            )
            with self._bounds_checked(), self._saved.guarding_writes(), record:
                result = function(inputs)
            self._dtypes |= record.dtypes
            return self.backward(result)

        outcome = self.outcome(partial(runner, run))
        if PythonGenerators() != self._generators[1]:
            self._uses_python = noise.is_unmatched = True
        return Reference(outcome, noise, tolerance_for(engine.model, engine.plan, self._dtypes))

    def _bounds_checked(self) -> AbstractContextManager[Any]:
        return CheckBounds() if self.engine.instrumentation.moves and not self._exact else nullcontext()

    def _set_aside(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if leaf.requires_grad and leaf not in self._gradients:
                self._gradients[leaf], leaf.grad = leaf.grad, None

    def _take_gradients(self) -> dict[str, Tensor]:
        """On the host, since the devices have room for one set only."""
        found = {}
        for name, parameter in self.engine.model.named_parameters() if torch.is_grad_enabled() else ():
            if (gradient := parameter.grad) is not None:
                gradient, parameter.grad = gradient.to_dense(), None
                found[name] = gradient.cpu() if self._exact else folded(gradient)
        return found

    def _reset(self) -> None:
        self._saved.restore()
        for each in self._generators:
            each.restore()
        for leaf in self._gradients:
            leaf.grad = None

    def _end(self) -> None:
        self._reset()
        for module in self.silenced:
            module.training = True
        while self._gradients:
            leaf, gradient = self._gradients.popitem()
            leaf.grad = gradient


def copy_of(batch: Any) -> Any:
    """A batch that the user's code may overwrite, and through which no gradient leaves."""
    copies: dict[int, Tensor] = {}

    def clone(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.detach().requires_grad_(tensor.requires_grad).clone()
        return copies[id(tensor)]

    return snapshot(batch, clone)


def _seed_for(root: Tensor) -> Tensor:
    """It is small, so that it does not drown a gradient which the model adds in its backward pass."""
    if (size := root.numel()) <= 1:
        return torch.ones_like(root)
    pattern = torch.randn(1009, generator=torch.Generator().manual_seed(size), device="cpu")
    scale = 1 if root.dtype == torch.float16 else size**-0.5  # or it would underflow
    return (pattern * scale).to(root.device, root.dtype).repeat(size // 1009 + 1)[:size].view(root.shape)


class _Muted(WarnOnce):
    def once(self, topic: Hashable, message: str | None) -> None:
        pass
