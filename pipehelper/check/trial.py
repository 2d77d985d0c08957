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
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.batch import named_leaves, snapshot, tensors
from pipehelper.batch.containers import attributes
from pipehelper.calls import whole
from pipehelper.check.bounds import CheckBounds
from pipehelper.check.hooks import features_in, variables_of_hooks
from pipehelper.check.noise import Noise, PythonGenerators, Record, Replay, Rows
from pipehelper.check.outcome import Digest, Outcome, difference, digests, folded, tolerance_for
from pipehelper.check.plain import WatchCopies, run_plainly, run_without_copies
from pipehelper.loss.candidates import ClassWeights
from pipehelper.runtime.context import ChunkContext
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.layers.generators import States
from pipehelper.runtime.memory.accumulators import accumulators_pinned
from pipehelper.runtime.probe.cache import FactsCache
from pipehelper.runtime.probe.warn_once import WarnOnce
from pipehelper.runtime.state.saved import SavedState
from pipehelper.runtime.state.subject import is_declared
from pipehelper.runtime.timing.scheduler import Scheduler

Function = Callable[[Any], Any]
"""The user's code. Given a batch, it returns a loss or a model's outputs."""

_MOST_SILENCINGS = 4  # a model that builds modules in its forward pass has new ones that draw in every run


@dataclass(frozen=True)
class Reference:
    """The plain model's run, with which the others are compared."""

    outcome: Outcome
    noise: Noise
    tolerance: float
    class_weights: Iterable[tuple[ClassWeights, int]]
    changes_batch: bool
    hooks_keep_features: bool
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
        shared: The names of the attributes for which those steps have run their chunks one at a time.
        silenced: The modules that are in eval mode for now, because they would draw random numbers.
        has_outer_graph: Whether the user's code reached a tensor whose graph is older than the trial.
        hooked: The leaves whose hooks wait for their gradient. Those are off, as they may update it.
    """

    def __init__(
        self, engine: Engine, scheduler: Scheduler, others: Sequence[Any], exact: bool = False
    ) -> None:
        self.engine = copy.copy(engine)
        self.engine.facts, self.engine.scheduler = FactsCache(), scheduler
        self.shared: list[str] = []
        self.engine.warnings = _Muted(engine.model, self.shared)
        self.silenced: set[nn.Module] = set()
        self.has_outer_graph = False
        self.hooked: list[Tensor] = []
        self._hooks_variables = variables_of_hooks(engine.model)
        self._exact, self._saved = exact, SavedState(engine.model, [*others, *self._hooks_variables])
        nearby = [*others, *(value for other in others for value in attributes(other).values())]
        modules = {each for each in nearby if isinstance(each, nn.Module)}.difference(engine.model.modules())
        self._other_models = list(map(SavedState, modules))  # such as a teacher, or a criterion
        self._generators, self._python = States(engine.instrumentation.generators), PythonGenerators(nearby)
        self._gradients: dict[Tensor, Tensor | None] = {}  # of the leaves outside the trial
        self._first_node = _torch.next_node_number()
        self._exit = ExitStack()

    def __enter__(self) -> Self:
        parameters = list(self.engine.model.parameters())
        try:
            self._exit.callback(self._end)
            self._exit.enter_context(warnings.catch_warnings(action="ignore"))
            self._exit.enter_context(accumulators_pinned(parameters))
            self._set_aside(parameters)
        except BaseException:
            self._exit.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def reference(self, function: Function, batch: Any, recompute: bool = False) -> Reference:
        """Run the plain model on `batch`, with dropout off. `recompute` is for when it does not fit."""
        watch = None if recompute else WatchCopies()
        runner = partial(run_plainly, self.engine, watch)
        reference = self._without_dropout(function, batch, runner)
        if reference.noise.has_single_draws:  # find the modules that draw from NumPy, as SpecAugment does
            suspects = self._record(function, batch, runner, self._python).noise.suspects - self.silenced
            self.silenced |= suspects
            if suspects and not (quiet := self._record(function, batch, runner)).noise.has_single_draws:
                reference = quiet
            else:
                self.silenced -= suspects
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
        for saved in self._other_models:
            kept = {name: value for name, value in saved.changes().items() if isinstance(value, Tensor)}
            state |= {f"another module's {name}": digests(value) for name, value in kept.items()}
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
        """The name of something in which a run differs from the reference.

        What a run leaves on the model counts too, since a later call may read it. An attribute that every
        call overwrites does not, unless it is a result that the caller of `pipe(...)` may yet collect.
        """
        scratch, declared = self.engine.facts.scratch(), self.engine.harmless_state

        def matters(name: str) -> bool:
            left = reference.outcome.state.get(name, {}).values()
            is_result = is_call and any(
                isinstance(each, Digest) and each.dtype.is_floating_point for each in left
            )
            return not is_declared(name, declared) and (is_result or name not in scratch)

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

    def _without_dropout(self, function: Function, batch: Any, runner: Callable[[Any], Any]) -> Reference:
        for _ in range(_MOST_SILENCINGS):
            if (reference := self._record(function, batch, runner)).noise.to_silence <= self.silenced:
                break
            self.silenced |= reference.noise.to_silence
        return reference

    def _record(
        self,
        function: Function,
        batch: Any,
        runner: Callable[[Any], Any],
        python: PythonGenerators | None = None,
    ) -> Reference:
        engine, noise, records, changes = self.engine, Noise(), [], []

        def run(context: ChunkContext) -> Any:
            inputs = whole.on_first_device(context, copy_of(batch))
            records.append(Record(noise, engine.instrumentation.generators, engine.plan.recomputed, python))
            before, features = _contents(inputs), features_in(self._hooks_variables)
            with self._bounds_checked(), self._saved.guarding_writes(), records[0]:
                result = function(inputs)
            changes.append(before.keys() != _contents(inputs).keys())
            changes.append(not features_in(self._hooks_variables).keys() <= features.keys())
            return self.backward(result)

        outcome = self.outcome(partial(runner, run))
        if self._python.have_moved():
            noise.has_single_draws = noise.is_unmatched = True
        record = records.pop()
        tolerance = tolerance_for(engine.model, engine.plan, record.dtypes)
        return Reference(outcome, noise, tolerance, record.class_weights, *changes)

    def _bounds_checked(self) -> AbstractContextManager[Any]:
        return CheckBounds() if self.engine.instrumentation.moves and not self._exact else nullcontext()

    def _set_aside(self, leaves: Iterable[Tensor]) -> None:
        for leaf in leaves:
            if leaf.requires_grad and leaf not in self._gradients:
                self._gradients[leaf], leaf.grad = leaf.grad, None
                if _torch.has_accumulation_hooks(leaf):
                    self.hooked.append(leaf)
                    self._exit.enter_context(_torch.accumulation_hooks_suspended([leaf]))

    def _take_gradients(self) -> dict[str, Tensor]:
        """On the host, since the devices have room for one set only."""
        found = {}
        for name, parameter in self.engine.model.named_parameters() if torch.is_grad_enabled() else ():
            if (gradient := parameter.grad) is not None:
                gradient, parameter.grad = gradient.to_dense(), None
                found[name] = gradient.cpu() if self._exact else folded(gradient)
        return found

    def _reset(self) -> None:
        for saved in (*self._other_models, self._saved):
            saved.restore()
        self._generators.restore()
        self._python.restore()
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


def _contents(batch: Any) -> dict[Hashable, Any]:
    """The keys change with any write to the batch. The values keep the ids in them from being reused."""
    return {
        (path, id(leaf), isinstance(leaf, Tensor) and _torch.version(leaf)): leaf
        for path, leaf in named_leaves(batch)
    }


def _seed_for(root: Tensor) -> Tensor:
    """It is small, so that it does not drown a gradient which the model adds in its backward pass."""
    if (size := root.numel()) <= 1:
        return torch.ones_like(root)
    pattern = torch.randn(1009, generator=torch.Generator().manual_seed(size), device="cpu")
    scale = 1 if root.dtype == torch.float16 else size**-0.5  # or it would underflow
    return (pattern * scale).to(root.device, root.dtype).repeat(size // 1009 + 1)[:size].view(root.shape)


class _Muted(WarnOnce):
    def __init__(self, model: nn.Module, shared: list[str]) -> None:
        super().__init__(model)
        self._shared = shared

    def state(self, names: Sequence[str], overlapped: bool) -> None:
        self._shared += names

    def once(self, topic: Hashable, message: str | None) -> None:
        pass
