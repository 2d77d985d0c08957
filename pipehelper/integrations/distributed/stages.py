"""The front door for one stage on each rank."""

from __future__ import annotations

import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch import distributed as dist

from pipehelper.batch import Cut, cut
from pipehelper.calls.training import ComputeLoss, StepResult, check_step_arguments, default_loss
from pipehelper.integrations.distributed.capture import tensors_in
from pipehelper.integrations.distributed.ownership import Ownership
from pipehelper.integrations.distributed.program import Program
from pipehelper.integrations.distributed.programs import Programs
from pipehelper.loss.counts import weigh
from pipehelper.placement import Plan, make_plan, resolve_devices
from pipehelper.placement.discover.parts import tensors_of
from pipehelper.placement.solve.chunks import CHUNKS_PER_DEVICE
from pipehelper.replicas import Replicas, Startup, has_no_rows
from pipehelper.replicas.channel import Channel, as_bytes, check_group, digest, first_to_differ
from pipehelper.runtime.layers.generators import own_numbers
from pipehelper.runtime.probe.warn_once import WarnOnce
from pipehelper.schedules.named import check_name


class Stages:
    """Runs one stage of an unmodified model on each rank. Every rank makes the same calls, on the same batch.

    The loss is traced with `torch.export`, cut where `Pipeline` would cut the model, and run by
    `torch.distributed.pipelining`. The weights of other ranks' stages move to the meta device. Parameters and
    names stay, so a stock optimizer over `model.parameters()` updates this rank's part.

    Args:
        model: The same on every rank. On the meta device, each rank creates only its own weights.
        example: A typical batch.
        compute_loss: As for `Pipeline.forward_backward`. It runs only to be traced, so Python values that it
            reads are fixed from then on: put those that change into the batch, as tensors.
        device: This rank's device, which becomes the current one. By default the accelerator numbered
            `LOCAL_RANK`, else the CPU.
        chunks: The most micro-batches to cut a batch into. By default four for each rank.
        schedule: `"1f1b"` or `"gpipe"`.
        balance: The number of layers on each rank. By default, the cut whose slowest stage is fastest.
        layers: The list or lists of layers, as modules or by name. By default they are found.
        recompute: Whether each stage runs again in the backward pass, instead of keeping its activations.
        memory: What each rank may use, in bytes or as in `"24GiB"`. By default there is no limit.
        process_group: The ranks, in the order of their stages. By default all.
        replica_group: The ranks that run this same stage in other replicas, each replica on its own part of
            the batch. They behave as under `Pipeline(..., process_group=)`.

    Attributes:
        model: The model, as it was given.
        device: This rank's device.
        plan: What is where. It prints as a table.

    Raises:
        ValueError: An argument is wrong, the ranks' models differ, or the model cannot be split. The message
            then names the part that stops it, and the model is left as it was.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        compute_loss: ComputeLoss | None = None,
        *,
        device: str | int | torch.device | None = None,
        chunks: int | None = None,
        schedule: str = "1f1b",
        balance: Sequence[int] | None = None,
        layers: Any = None,
        recompute: bool = False,
        memory: float | str | Sequence[float | str] | None = None,
        process_group: dist.ProcessGroup | None = None,
        replica_group: dist.ProcessGroup | None = None,
    ) -> None:
        group = dist.group.WORLD if process_group is None and dist.is_available() else process_group
        check_group(group)
        assert group is not None
        if replica_group is not None:
            _check_crossing(group, replica_group)
        check_name(schedule, ("1f1b", "gpipe"))
        check_step_arguments(compute_loss, None, None, None)
        if not isinstance(recompute, bool):
            raise ValueError(f"recompute must be True or False, for whole stages, not {recompute!r}.")
        self.model, self.device = model, _resolve(device)
        self._main_input = getattr(model, "main_input_name", None)
        self._chunks = CHUNKS_PER_DEVICE * group.size() if chunks is None else chunks
        self._channel = channel = Channel(group, [self.device])
        if not channel.can_send_from(self.device):
            raise ValueError(
                f"The process group ({dist.get_backend_config(group)}) cannot send from {self.device}. "
                "Stages need NCCL on GPUs, and the device that the group is bound to, if it is."
            )
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device)
            # All ranks must take part in NCCL's first operation, and the stages will only send in pairs.
            channel.sum(torch.zeros((), device=self.device))
        needs_measuring = balance is None or memory is not None
        plan = make_plan(
            model,
            ["cpu"] * channel.size,
            schedule=schedule,
            chunks=self._chunks,
            balance=balance,
            layers=layers,
            recompute=recompute,
            memory=memory,
            example=example if needs_measuring else None,
            compute_loss=compute_loss if needs_measuring else None,
        )
        if len(plan.stages) != channel.size:
            raise ValueError(
                f"There are {channel.size} ranks, but layers for {len(plan.stages)} stages only "
                f"(balance {list(plan.balance)}). Give each rank a layer, or use fewer ranks."
            )
        self.plan = _relabelled(plan, torch.device(self.device.type))
        channel.check_alike(list(tensors_of(model)))
        self._agree((plan.balance, schedule), "cut the model differently. Give all the same arguments")

        self._programs = Programs(model, compute_loss or default_loss, self.plan, group, self.device)
        self._warnings = WarnOnce(model)
        (program,) = self._programs.for_chunks(self._cut(example).chunks[:1])
        self._ownership = Ownership(model, plan, program.users, channel)
        peers = None if replica_group is None else self._compare_replicas(replica_group)
        self._ownership.keep_own(self.device)
        self._replicas = None if peers is None else Replicas(model, _relabelled(plan, self.device), peers)
        self._programs.accept_changes()

    def forward_backward(
        self,
        batch: Any,
        *,
        weight: Callable[[Any], Any] | None = None,
        normalizer: float | Tensor | None = None,
        scaler: torch.amp.GradScaler | None = None,
    ) -> StepResult:
        """Add this rank's part of the batch's gradient to `.grad`, as `Pipeline.forward_backward` does.

        A chunk of a new shape is traced first. Under `torch.no_grad()` it only evaluates the loss. Every rank
        gets the same result, whose `extras` are all None.

        Args:
            batch: The whole batch, the same on every rank.
            weight: `weight(chunk)` is the count that its loss is a mean over. By default the targets that its
                cross-entropy scores, or else its rows.
            normalizer: Replaces the sum of the weights, to accumulate over several calls.
            scaler: Scales the gradients. If they overflow on one rank, they do on all.
        """
        normalizer = check_step_arguments(None, weight, normalizer, scaler)
        trains, replicas = torch.is_grad_enabled(), self._replicas
        with nullcontext() if replicas is None else replicas.together(normalizer):
            sits_out = replicas is not None and has_no_rows(batch, self._main_input)
            pieces = Cut([], [], 0) if sits_out else self._cut(batch)
            self._agree(
                (trains, normalizer, [_contents(chunk) for chunk in pieces.chunks]),
                "make different calls. Give every stage the same batch, and seed them alike",
            )
            programs = self._programs.for_chunks(pieces.chunks)
            self._check(programs, trains)
            if weight is None:
                calls = list(zip(programs, pieces.chunks, pieces.rows, strict=True))
                weights = weigh(calls, lambda call: call[0].weight(*call[1:]))
            else:
                weights = weigh(pieces.chunks, weight)
            total = sum(weights) if replicas is None else replicas.total_weight(sum(weights))
            dtype = torch.float64 if programs and programs[0].loss_dtype == torch.float64 else torch.float32
            shares = torch.tensor([w and w / (normalizer or total) for w in weights], dtype=dtype)
            shares = shares.to(self.device, non_blocking=True)
            factors = shares if scaler is None or not trains else scaler.scale(shares)
            factors = factors if replicas is None else factors * replicas.size  # they average their gradients

            runs = defaultdict(list)  # torch's schedules need all chunks of a run to have one shape
            for index, program in enumerate(programs):
                if weights[index]:
                    runs[program].append(index)
            losses = self._run(runs, pieces, factors if trains else None, torch.zeros_like(shares))
            loss = (losses * shares).sum()
            if replicas is not None:
                loss = replicas.finish(loss)
        if trains and replicas is not None:
            self._ownership.equalise_tied_gradients()
        if trains and scaler is not None and scaler.is_enabled():
            self._ownership.share_overflow(self.device)
        return StepResult(loss, total, losses, [None] * len(weights))

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clip by the norm over all ranks, and return that norm. Torch's own function sees only one stage."""
        for name, value in (("max_norm", max_norm), ("norm_type", norm_type)):
            if not float(value) > 0:
                raise ValueError(f"{name} must be positive, not {value}.")
        norm = self._ownership.gradient_norm(float(norm_type), self.device)
        nn.utils.clip_grads_with_norm_(self.model.parameters(), float(max_norm), norm)
        return norm

    def no_sync(self) -> AbstractContextManager[None]:
        """Inside this block, replicas keep their gradients to themselves, as under `Pipeline.no_sync`."""
        return nullcontext() if self._replicas is None else self._replicas.no_sync()

    def __repr__(self) -> str:
        return f"Stage {self._channel.rank} of {type(self.model).__name__}: {self.plan}"

    def _compare_replicas(self, replica_group: dist.ProcessGroup) -> Channel:
        """Return a channel to this stage's replicas. If those of any stage differ, every stage raises."""
        with Startup(self._channel.group, [self.device]).together():
            peers = Channel(replica_group, [self.device])
            peers.check_alike(self._ownership.named_own())
        return peers

    def _run(
        self, runs: dict[Program, list[int]], pieces: Cut, factors: Tensor | None, losses: Tensor
    ) -> Tensor:
        channel = self._channel
        salt = channel.rank + (0 if self._replicas is None else self._replicas.rank * channel.size)
        used = {tensor for program in runs for tensor in program.users} if factors is not None else set()
        try:
            with self._ownership.summing_tied_gradients(used), own_numbers(salt, self.device):
                for program, indexes in runs.items():
                    chunks = [pieces.chunks[index] for index in indexes]
                    own = program.run(
                        chunks, None if factors is None else factors[indexes], self.plan.schedule
                    )
                    for index, loss in zip(indexes, own, strict=False):
                        losses[index] = loss
        except BaseException as error:
            channel.is_broken = True
            error.add_note(
                f"pipehelper: raised in stage {channel.rank} of {channel.size}. The ranks are now out of "
                "step: start them all again from the last checkpoint."
            )
            raise
        channel.broadcast([losses], channel.size - 1)
        return losses

    def _cut(self, batch: Any) -> Cut:
        pieces = cut(batch, self._chunks, main_input=self._main_input)
        if any(tensor.requires_grad for chunk in pieces.chunks for tensor in tensors_in(chunk)):
            raise ValueError(
                "A tensor of the batch requires grad, which only one rank would get. Detach it, or make what "
                "computes it a part of the model."
            )
        return pieces

    def _check(self, programs: Sequence[Program], trains: bool) -> None:
        for program in dict.fromkeys(programs):
            self._ownership.check(program.users)
            if trains and not program.is_differentiable:
                raise RuntimeError("The loss depends on no trainable parameter. To evaluate, use no_grad().")
        if len(programs) > 1:
            self._warnings.batch_norm()

    def _agree(self, description: object, difference: str) -> None:
        if self._channel.is_broken:
            raise RuntimeError("The ranks are out of step. Start them all again from the last checkpoint.")
        if (rank := first_to_differ(self._channel.compare([digest(description)]))) is not None:
            raise ValueError(f"Ranks 0 and {rank} {difference}.")


def _resolve(device: str | int | torch.device | None) -> torch.device:
    if device is None:
        device = int(os.environ.get("LOCAL_RANK", 0)) if torch.accelerator.is_available() else "cpu"
    return resolve_devices([device])[0]


def _check_crossing(stages: dist.ProcessGroup, replicas: dist.ProcessGroup) -> None:
    check_group(replicas)
    if len(set(dist.get_process_group_ranks(stages)) & set(dist.get_process_group_ranks(replicas))) > 1:
        raise ValueError(
            "process_group and replica_group may have only this rank in common. Take them from the two "
            "dimensions of a device mesh."
        )


def _relabelled(plan: Plan, device: torch.device) -> Plan:
    stages = tuple(dataclasses.replace(stage, device=device) for stage in plan.stages)
    return dataclasses.replace(plan, devices=(device,) * len(stages), stages=stages)


def _contents(chunk: Any) -> list[tuple[torch.Size, int]]:
    return [(tensor.shape, int(as_bytes(tensor).sum())) for tensor in tensors_in(chunk)]
