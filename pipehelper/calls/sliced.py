"""A call, or a step with the model's own loss, whose chunks are slices of its rows."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import accumulate, groupby, pairwise
from typing import Any

import torch
from torch import Tensor

from pipehelper.batch import Cut, tensors
from pipehelper.batch.containers import is_cache
from pipehelper.calls import inference, training
from pipehelper.calls.training import AroundChunk, ComputeLoss, PreparedStep, Scaling, StepRecord
from pipehelper.loss.counts import weigh
from pipehelper.loss.tracing import LossInfo
from pipehelper.loss.weights import Weights, has_count, share_count
from pipehelper.runtime.context import thread
from pipehelper.runtime.engine import Engine
from pipehelper.runtime.state.carried import CarriedState
from pipehelper.runtime.step import Slices, Step
from pipehelper.slices.checkpointing import checkpointing_off
from pipehelper.slices.joining import SliceJoiner
from pipehelper.slices.layout import Slice
from pipehelper.slices.method import Method
from pipehelper.slices.past import PastFromCache, PastInAttention
from pipehelper.slices.store import Store
from pipehelper.slices.tokens import CannotSlice, Tokens

_CACHE: Any = "the cache"  # holds its place in a slice's outputs, until all slices have filled it


class NotSliced(CannotSlice):
    """A step has given up its slices before it added any gradient, so it can be run in another way."""


@dataclass(frozen=True)
class SlicedCall:
    """`function(**kwargs)`, for each of the `slices` of the `parts`. Calls of one `kind` behave alike.

    `ended` gets the last slice of each sequence that has gone forward. No backward pass can come before that.
    """

    function: Callable[..., Any]
    kind: Hashable
    method: Method
    parts: Sequence[Tokens]
    slices: Sequence[Slice]
    ended: list[Slice] = field(default_factory=list)

    def outputs(self, engine: Engine, cache: Any = None) -> Any:
        """Those of the whole call, on the device of its input. `cache` is the caller's, to be filled."""
        from pipehelper.slices.cache import filled

        method, stores = self.method, self._stores()
        with self._step(engine, stores, has_loss=False) as step:
            step.run(step.chunks)
            outputs = inference.take_outputs(step)
        connected = next((each for each in tensors(outputs) if each.requires_grad), None)
        outputs = inference.send_home(engine, outputs, self.parts[0].main)
        weights = method.weights(method.targets(self.parts, self.slices))
        output = SliceJoiner(self.parts, self.slices, weights, method.kept, method.shifted).join(outputs)
        if method.fills_cache:
            cache = filled(cache, method.config, list(stores.values()), connected)
        return _with_cache(output, cache if method.returns_cache else None)

    def losses(self, engine: Engine, shares: Sequence[float], scaling: Scaling) -> list[Tensor]:
        """Each slice's loss. With gradients on, it adds that of their sum, weighted by `shares`."""
        if not self.slices:
            return []
        with self._step(engine, self._stores(), has_loss=True) as step:
            if torch.is_grad_enabled():
                training.train(step, step.chunks, shares, scaling.scaler, scaling.replicas)
            else:
                step.run(step.chunks)
            losses = [chunk.output for chunk in step.chunks]
        step.close()
        return losses

    def _stores(self) -> dict[tuple[int, range], Store]:
        return {(each.part, each.sequence): Store(len(each.sequence)) for each in self.slices}

    @contextmanager
    def _step(
        self, engine: Engine, stores: Mapping[tuple[int, range], Store], has_loss: bool
    ) -> Iterator[Step]:
        def call(index: int, kwargs: dict[str, Any]) -> tuple[Any, Tensor | None]:
            each = self.slices[index]
            output = self._run(engine, each, stores[each.part, each.sequence], kwargs)
            if each.stop == each.sequence.stop:
                self.ended.append(each)
            if not has_loss:
                return output, None
            if torch.is_grad_enabled():
                training.check_differentiable(output)
            return output.detach().reshape(()), output

        chunks = [
            self.parts[each.part].between(each.start, each.stop, each.sequence.start, self.method.shifts)
            for each in self.slices
        ]
        pieces = Cut(chunks, [self.parts[each.part].rows for each in self.slices], 0)
        sequences = [len(list(run)) for _, run in groupby(self.slices, lambda x: (x.part, x.sequence))]
        engine.facts.workloads.take_guess()  # it was about cutting rows, which this step cannot test
        with checkpointing_off(engine.model, engine.plan) as checkpointed:
            slices = Slices(sequences, checkpointed if torch.is_grad_enabled() else frozenset())
            step = Step(engine, pieces, call, (self.kind, self.method.scoring), has_loss, slices=slices)
            with step.closed_on_failure():
                if step.learner.needs_probe:
                    step.probe(step.chunks[0])
                yield step

    def _run(self, engine: Engine, each: Slice, store: Store, kwargs: dict[str, Any]) -> Any:
        from pipehelper.slices.cache import SliceCache

        method, start = self.method, each.start - each.sequence.start
        if each.is_whole and method.separates_documents:  # a cache would hide the documents from the model
            return self.function(**kwargs | {"use_cache": False})
        past = (
            PastInAttention(store, start, each.stop - each.start, engine.links, method.fills_cache)
            if method.replaces_attention
            else PastFromCache(store, start)
        )
        assert thread.context is not None
        thread.context.add_hook(past)
        cache = SliceCache(start, past.update, method.separates_documents)
        attributes = set(vars(cache))
        output = self.function(**kwargs | {method.cache_name: cache, "use_cache": True})
        if not past.updates:
            raise CannotSlice("Its layers keep no keys and values in a cache.")
        if added := set(vars(cache)) - attributes:
            raise CannotSlice(f"It keeps {min(added)} in its cache, beside the keys and values.")
        return _with_cache(output, _CACHE if method.returns_cache else None)


@dataclass(frozen=True, kw_only=True)
class SlicedStep(PreparedStep):
    """A step with the model's own loss, in which each chunk of rows is cut into `count` slices.

    With `is_checked`, a `weight` sets only the unit of the total, as for any checked step. `give_up` is told
    why this batch cannot be sliced after all.
    """

    kind: Hashable
    method: Method
    count: int
    is_checked: bool
    give_up: Callable[[CannotSlice | CarriedState], None]

    def run(
        self, engine: Engine, compute_loss: ComputeLoss, scaling: Scaling, around: AroundChunk = nullcontext
    ) -> StepRecord:
        scaling.refuse_count(self.pieces.chunks[0])
        chunks = [copy.copy(chunk) for chunk in self.pieces.chunks]
        weights = self._weights([Tokens.of(chunk) for chunk in chunks])
        total = scaling.total(weights.total)
        shares = Weights(weights.each, scaling.normalizer or total).shares
        live = [index for index, share in enumerate(shares) if share]
        for index in live if has_count(chunks[0]) else ():
            share_count(chunks[index], weights.each[index] / (scaling.normalizer or weights.total))
        owned = [(index, part) for index in live for part in parts_of(Tokens.of(chunks[index]))]
        parts = [part for _, part in owned]
        slices = self.method.slices(parts, self.count)
        call = SlicedCall(lambda **x: compute_loss(engine.model, x), self.kind, self.method, parts, slices)

        owners, targets = [owned[each.part][0] for each in slices], self.method.targets(parts, slices)
        members = {index: [i for i, owner in enumerate(owners) if owner == index] for index in live}
        within = {index: self.method.weights([targets[i] for i in own]) for index, own in members.items()}
        factors = [shares[index] * share for index in live for share in within[index].shares]
        losses = self._losses(engine, call, factors, scaling)
        outputs = {i: (within[i].combine([losses[j] for j in members[i]]), None) for i in live}
        result = training.result_of(engine, outputs, shares, total, scaling.replicas)
        return StepRecord(result, weights, LossInfo())

    def _losses(
        self, engine: Engine, call: SlicedCall, shares: Sequence[float], scaling: Scaling
    ) -> list[Tensor]:
        try:
            return call.losses(engine, shares, scaling)
        except (CannotSlice, CarriedState) as error:
            self.give_up(error)
            # Replicas have been told of this step already, and cannot be told twice.
            if scaling.replicas is None and not (call.ended and torch.is_grad_enabled()):
                raise NotSliced(cause_of(error)) from None
            raise CannotSlice(
                f"This batch cannot be sliced, which showed only during its step. {cause_of(error)} Part of "
                "its gradient may have been added. Zero the gradients and repeat the step, which then runs "
                "without slices, or build the pipeline with slices=1."
            ) from None

    def _weights(self, chunks: Sequence[Tokens]) -> Weights:
        scored = [chunk.scored(self.method.shifts) for chunk in chunks]
        own = [0.0 if each is None else float(each.sum()) for each in scored]
        if not callable(self.weight):
            return Weights(own, sum(own))
        given = weigh(self.pieces.chunks, self.weight)
        return Weights(own, sum(own)).scaled_to(sum(given)) if self.is_checked else Weights(given, sum(given))


def cause_of(error: CannotSlice | CarriedState) -> str:
    return str(error) if isinstance(error, CannotSlice) else "It keeps tokens of one call for the next."


def parts_of(tokens: Tokens, rows: Sequence[int] = ()) -> list[Tokens]:
    """Its rows, in parts of so many, or else together. A packed row has cuts of its own, so it goes alone."""
    rows = [1] * tokens.rows if tokens.is_packed else rows
    if len(rows) < 2:
        return [tokens]
    return [tokens.with_rows(range(*bounds)) for bounds in pairwise(accumulate(rows, initial=0))]


def _with_cache(output: Any, cache: Any) -> Any:
    """A model's outputs with this in the place of their cache. None leaves that place out."""

    def replaced(items: Any) -> dict[Any, Any]:
        new = {key: cache if x is _CACHE or is_cache(type(x)) else x for key, x in items}
        return {key: x for key, x in new.items() if x is not None}

    if isinstance(output, Mapping):
        return type(output)(**replaced(output.items()))
    return tuple(replaced(enumerate(output)).values()) if type(output) is tuple else output
