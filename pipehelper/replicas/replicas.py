"""What the replicas say to each other in a step.

    before the backward   each one's weight, and what call it is making
    during it             the buckets of the workers that are done
    after it              whether any has failed, and which gradients exist; the loss; the rest

Each replica computes `size` times its part of the gradient, and `.grad` is averaged, not summed. That is the
same for new gradients, and leaves alone what all replicas have already. So accumulation needs no record of
what has been shared, and nothing that a user does to `.grad` between calls can make one stale.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.batch import leaves
from pipehelper.batch.lists import Lists
from pipehelper.batch.rows import sources
from pipehelper.placement import Plan
from pipehelper.replicas.buckets import Layout
from pipehelper.replicas.buffers import Buffers
from pipehelper.replicas.channel import Channel, digest, first_to_differ
from pipehelper.replicas.reduction import Parts, Reduction


class _Call(NamedTuple):
    """What a replica announces. All numbers, so that it fits a tensor."""

    failed: float
    weight: float
    trains: float
    averages: float
    normalizer: float
    parameters: float = 0  # a digest of the trainable ones
    needs_layout: float = False


_DISAGREEMENTS = {
    "trains": "only one of them is under torch.no_grad(). Evaluate on all replicas, or call the model itself",
    "averages": "only one of them is under no_sync(). Make the same calls on all replicas",
    "normalizer": "their normalizers differ. Give each the total weight over all replicas and calls",
    "parameters": "they train different parameters. Freeze and add the same ones on all replicas",
}


def has_no_rows(batch: Any, main_input: str | None) -> bool:
    """Whether a replica's share of the batch is empty: None, or tensors of no rows."""
    main = Lists(batch).main(list(sources(batch)), main_input)
    if main is None:
        return all(leaf is None for leaf in leaves(batch))
    return isinstance(main.value, Tensor) and main.rows == 0


class Replicas:
    """One replica's side. Constructing it gives all replicas the weights of the first.

    The caller must have compared the replicas' tensors with `Channel.check_alike` before placing the model,
    because a refusal from here would come too late to leave the model as it was.
    """

    def __init__(self, model: nn.Module, plan: Plan, channel: Channel) -> None:
        self._model, self._plan, self._channel = model, plan, channel
        self.rank, self.size = channel.rank, channel.size
        # Under `Stages`, the tensors of other ranks' stages are on the meta device.
        tensors = [tensor for tensor in (*model.parameters(), *model.buffers()) if not tensor.is_meta]
        # Quantised tensors keep their values elsewhere, and come from one file anyway.
        plain = [t for t in tensors if type(t.data) is Tensor and t.layout is torch.strided]
        channel.broadcast(plain, source=0)
        self._buffers = Buffers(model)
        self._layout: Layout | None = None
        self._syncs = True

        self._call: _Call | None = None  # the call under way, until all replicas have ended it
        self._weights: list[float] = []  # each replica's weight, once they have announced the call
        self._reduction: Reduction | None = None

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = before

    @contextmanager
    def together(self, normalizer: float | None = None) -> Iterator[None]:
        """Surrounds a step. If it fails here, it fails on all replicas, which stay in step for a retry."""
        trains = torch.is_grad_enabled()
        with self._calling(trains, trains and self._syncs, normalizer):
            yield

    def total_weight(self, local: float) -> float:
        """Announce the call, and learn the weight of the global batch."""
        assert self._call is not None
        call, self._call = self._call, None  # an error below reaches all replicas, so none need be told
        trainable = {n: p for n, p in self._model.named_parameters() if p.requires_grad and not p.is_meta}
        parameters = list(trainable.values())
        if call.averages:
            call = call._replace(
                parameters=digest([(name, p.shape, p.dtype) for name, p in trainable.items()]),
                needs_layout=self._layout is None or not self._layout.is_for(parameters),
            )
        calls = [_Call(*row) for row in self._channel.compare(call._replace(weight=local))]
        if call.failed:
            return 0.0
        _check_agreement(calls)
        if any(call.needs_layout for call in calls):
            self._layout = Layout(self._channel, self._model, self._plan, parameters)
        if call.averages and self._layout is not None:
            self._reduction = Reduction(self._channel, self._layout)
        self._call, self._weights = call, [call.weight for call in calls]
        return math.fsum(self._weights)

    def begin(self, parts: Parts) -> Callable[[int], None] | None:
        """What to call in each worker's last turn. `parts(parameter)` add up to its gradient so far."""
        return None if self._reduction is None else partial(self._reduction.worker_done, parts)

    def finish(self, loss: Tensor) -> Tensor:
        """Average `.grad`, unless under `no_sync`, and return the sum of the replicas' parts of the loss."""
        self._conclude(failed=False)
        return self._channel.sum(loss)

    def average_after_backward(self, output: Any) -> None:
        """Have a backward pass through `output` end by averaging `.grad`, as under DDP."""

        def average() -> None:
            with self._calling(trains=True, averages=True):
                self.total_weight(1.0)
                self._conclude(failed=False)

        def enqueue(_: Tensor) -> None:
            if _torch.backward_fills_every_grad():
                _torch.after_backward(average)

        tensors = [leaf for leaf in leaves(output) if isinstance(leaf, Tensor) and leaf.grad_fn is not None]
        if tensors and self._syncs:
            torch.autograd.graph.register_multi_grad_hook(tensors, enqueue, mode="any")

    @contextmanager
    def _calling(self, trains: bool, averages: bool, normalizer: float | None = None) -> Iterator[None]:
        if self._channel.is_broken:
            raise RuntimeError(
                "This replica has lost touch with the others. Start them all again from a checkpoint."
            )
        self._call = _Call(False, 0.0, trains, averages, normalizer or 0.0)
        try:
            yield
        except Exception:
            if self._call is not None and not self._channel.is_broken:
                with suppress(RuntimeError):  # if the others cannot be told, the first error says more
                    self._report_failure(self._call)
            raise
        finally:
            if self._call is not None:  # this replica left without telling the others, who are mid-step
                self._channel.is_broken = True
            self._call, self._weights, self._reduction = None, [], None

    def _report_failure(self, call: _Call) -> None:
        if self._weights:
            self._conclude(failed=True)
        else:
            self._call = call._replace(failed=True)
            self.total_weight(0.0)

    def _conclude(self, failed: bool) -> None:
        reduction, gradients, buffers = self._reduction, [], []
        if reduction is not None:
            reduction.send_rest(failed)
            gradients, buffers = reduction.report(), self._buffers.report()
        failed_rank, *report = self._channel.most([self.rank if failed else -1, *gradients, *buffers])
        self._call = None
        if failed_rank >= 0:
            if reduction is not None:
                reduction.abandon()
            if not failed:
                raise _failure_of(failed_rank)
        elif reduction is not None:
            # The others can no longer be told of a failure, so the channel counts as broken until this ends.
            self._channel.is_broken = True
            reduction.conclude(report[: len(gradients)])
            self._channel.is_broken = False
            source = next((rank for rank, weight in enumerate(self._weights) if weight), 0)
            self._buffers.conclude(report[len(gradients) :], self._channel, source)


def _check_agreement(calls: list[_Call]) -> None:
    for rank, call in enumerate(calls):
        if call.failed:
            raise _failure_of(rank)
    for field, reason in _DISAGREEMENTS.items():
        if (other := first_to_differ([f"{getattr(call, field):.12g}" for call in calls])) is not None:
            raise RuntimeError(f"Replicas 0 and {other} do not make the same call: {reason}.")


def _failure_of(rank: int) -> RuntimeError:
    return RuntimeError(
        f"This step failed on replica {rank}, whose own error says why. Before a retry, call zero_grad() "
        "on all replicas."
    )
