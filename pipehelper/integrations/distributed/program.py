"""One rank's stage for chunks of one shape, run by a schedule of `torch.distributed.pipelining`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

from pipehelper._warn import warn
from pipehelper.integrations.distributed.capture import Capture, part_of, tensors_in
from pipehelper.integrations.distributed.cutting import cut_graph, needing_gradients
from pipehelper.integrations.distributed.graphs import extract, memory_of, written_by
from pipehelper.integrations.distributed.scoring import classification_losses, find_targets
from pipehelper.loss.counts import find_labels
from pipehelper.placement import Plan

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Program:
    """This rank's piece of one traced graph.

    Attributes:
        users: For each parameter and buffer that the loss depends on, the ranks that need it.
        is_differentiable: Whether the loss depends on a trainable weight.
    """

    def __init__(self, capture: Capture, plan: Plan, group: ProcessGroup, device: torch.device) -> None:
        self._capture, self._group, self._device = capture, group, device
        pieces = cut_graph(capture, plan)
        self._piece = piece = pieces[group.rank()]
        self._function = extract(capture.module, [*piece.received, *piece.local], piece.body, piece.sent)
        self._differentiable = needing_gradients(capture)
        self._written = set().union(*map(written_by, piece.body))
        self._recomputes = bool(plan.recomputed)
        self._losses = classification_losses(capture)
        self._targets = find_targets(capture, self._losses[0]) if self._losses else None

        self.is_differentiable = pieces[-1].sent[0] in self._differentiable
        self.loss_dtype: torch.dtype = pieces[-1].sent[0].meta["val"].dtype
        self.users: dict[Tensor, set[int]] = defaultdict(set)
        for rank, other in enumerate(pieces):
            for node in (*other.local, *(self._targets.inputs if self._targets else ())):
                if node in capture.weights:
                    self.users[capture.weights[node]].add(rank)

    def weight(self, chunk: Any, rows: int) -> Tensor | int | None:
        """The count that the chunk's loss is a mean over: its scored targets, or else its rows."""
        labels, targets = find_labels(chunk), self._targets
        if self._losses and (targets is None or len(self._losses) > 1):
            warn(
                f"What the cross-entropy in {part_of(self._losses[0])} is a mean over cannot be counted "
                "ahead, or there are several. Unless all chunks score alike, the gradient is not the whole "
                "batch's. Pass weight=lambda chunk: <its number of scored targets>."
            )
        if targets is not None and (labels is not None or targets.is_mean):
            return targets.count(self._values(targets.inputs, chunk))
        return rows if labels is None else labels(chunk)

    def run(self, chunks: Sequence[Any], factors: Tensor | None, schedule: str) -> list[Tensor]:
        """Add the gradient of the losses times `factors`, if given. The last rank returns the losses."""
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

        rank, size, trains = self._group.rank(), self._group.size(), factors is not None
        autocast = self._device.type, torch.is_autocast_enabled(self._device.type)
        losses: list[Tensor] = []
        failures: list[Exception] = []

        def forward(received: Sequence[Tensor], index: int) -> tuple[Tensor, ...]:
            with _recording_errors(failures), _autocast(*autocast):
                sent = self._forward(received if rank else (), chunks[index])
            if rank == size - 1:
                losses.append(sent[0].detach())
            return sent

        # The schedule cuts only a list of the chunks' numbers, so it need not understand the batch.
        numbers = torch.arange(len(chunks), device="cpu")
        # With shapes given, torch does not infer them by running the stage on uninitialised memory.
        stage = PipelineStage(
            _Stage(forward),
            rank,
            size,
            self._device,
            input_args=self._examples(self._piece.received, trains) if rank else (numbers[:1],),
            output_args=self._examples(self._piece.sent, trains),
            group=self._group,
        )
        # With fewer chunks than stages, 1F1B is refused, and GPipe holds no more than it would.
        kind = Schedule1F1B if trains and schedule == "1f1b" and len(chunks) >= size else ScheduleGPipe
        runner = kind(stage, len(chunks), _weighted if trains else None, scale_grads=False)
        try:
            with _autocast(self._device.type, enabled=False):  # backward passes do not belong under it
                runner.step(*[numbers][rank:], number=numbers, target=factors, return_outputs=False)
        except RuntimeError:
            if failures:  # torch wraps the model's error, which would hide an OutOfMemoryError
                raise failures.pop() from None
            raise
        return losses

    def _forward(self, received: Sequence[Tensor], chunk: Any) -> tuple[Tensor, ...]:
        piece = self._piece
        inputs = *received, *self._values(piece.local, chunk)
        recomputes = self._recomputes and torch.is_grad_enabled()
        sent = checkpoint(self._call, *inputs, use_reentrant=False) if recomputes else self._call(*inputs)
        return tuple(
            (tensor if node in self._differentiable else tensor.detach()).to(self._device).contiguous()
            for node, tensor in zip(piece.sent, sent, strict=True)
        )

    def _call(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        # Received tensors are leaves, which autograd forbids writing to, so the written ones are cloned.
        written = [memory_of(node) in self._written for node in self._piece.received]
        return self._function(*(x.clone() if copied else x for x, copied in zip_longest(inputs, written)))

    def _values(self, nodes: Sequence[fx.Node], chunk: Any) -> list[Tensor]:
        capture = self._capture
        given = dict(zip(capture.inputs, tensors_in(chunk), strict=True))
        return [
            # `.data` has a version counter of its own: chunks are views, and one may be written in place.
            given[node].data.to(self._device, non_blocking=self._device.type != "cpu").contiguous()
            if node in given
            else (capture.weights if node in capture.weights else capture.constants)[node]
            for node in nodes
        ]

    def _examples(self, nodes: Sequence[fx.Node], trains: bool) -> tuple[Tensor, ...]:
        return tuple(
            torch.empty(
                node.meta["val"].shape,
                dtype=node.meta["val"].dtype,
                device="meta",
                requires_grad=trains and node in self._differentiable,
            )
            for node in nodes
        )


class _Stage(nn.Module):
    def __init__(self, forward: Callable[[Sequence[Tensor], int], tuple[Tensor, ...]]) -> None:
        super().__init__()
        self._forward = forward

    def forward(self, *received: Tensor, number: Tensor) -> tuple[Tensor, ...]:
        return self._forward(received, int(number))


def _weighted(output: tuple[Tensor, ...], factor: Tensor) -> Tensor:
    return output[0] * factor.reshape(())


@contextmanager
def _autocast(device_type: str, enabled: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if enabled != torch.is_autocast_enabled(device_type):
            stack.enter_context(torch.autocast(device_type, enabled=enabled))
        yield


@contextmanager
def _recording_errors(failures: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failures.append(error)
        raise
