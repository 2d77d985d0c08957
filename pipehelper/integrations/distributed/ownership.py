"""Which ranks hold each weight, and what follows from that for gradients."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch import distributed as dist

from pipehelper.placement import Plan
from pipehelper.placement.apply.materialise import initialise
from pipehelper.placement.apply.move import fill
from pipehelper.placement.discover.parts import tensors_of
from pipehelper.replicas.channel import Channel, as_bytes
from pipehelper.runtime.layers.generators import own_numbers


class Ownership:
    """A tensor is held by the ranks that use it; one that none uses, by its stage in the plan."""

    def __init__(
        self, model: nn.Module, plan: Plan, users: Mapping[Tensor, Collection[int]], channel: Channel
    ) -> None:
        self._model, self._channel = model, channel
        self._names = {tensor: name for name, tensor in reversed(list(tensors_of(model)))}
        planned: dict[Tensor, int] = {}
        for rank, stage in enumerate(plan.stages):
            for name in (*stage.layers, *stage.others):
                planned = dict.fromkeys((t for _, t in tensors_of(model.get_submodule(name))), rank) | planned
        self._holders = {t: sorted(users.get(t) or [planned.get(t, 0)]) for _, t in tensors_of(model)}
        self._own = [tensor for tensor, ranks in self._holders.items() if channel.rank in ranks]

    def named_own(self) -> list[tuple[str, Tensor]]:
        """The tensors that this rank holds, or will hold after `keep_own`."""
        return [(self._names[tensor], tensor) for tensor in self._own]

    @torch.no_grad()
    def keep_own(self, device: torch.device) -> None:
        """Move this rank's tensors to `device` and the rest to the meta device, keeping objects and ties."""
        if any(tensor.is_meta for tensor in self._holders):
            blank = [tensor for tensor in self._own if tensor.is_meta]
            with ExitStack() as undo, own_numbers(self._channel.rank, device):
                for tensor in blank:
                    undo.callback(fill, tensor, tensor.detach())
                    fill(tensor, torch.empty_like(tensor, device=device))
                initialise(self._model, blank, undo)
                undo.pop_all()
        for tensor, ranks in self._holders.items():
            if tensor.is_leaf:
                tensor.grad = None
            fill(tensor, tensor.detach().to(device if self._channel.rank in ranks else "meta"))
        for tensor in self._own:
            if len(self._holders[tensor]) > 1:
                self._broadcast(tensor, self._holders[tensor])

    def check(self, users: Mapping[Tensor, Collection[int]]) -> None:
        for tensor, ranks in users.items():
            if missing := set(ranks).difference(self._holders.get(tensor, ())):
                raise ValueError(
                    f"This call needs {self._names.get(tensor, 'a weight that was added later')} on rank "
                    f"{min(missing)}, where the example did not. Build Stages with an example that uses it."
                )

    @contextmanager
    def summing_tied_gradients(self, used: Collection[Tensor]) -> Iterator[None]:
        """Give each copy of a weight the gradient that all copies gain in this block."""
        tied = [t for t in self._own if len(self._holders[t]) > 1 and t.requires_grad and t in used]
        earlier = [weight.grad for weight in tied]
        for weight in tied:
            weight.grad = None
        try:
            yield
            for weight in tied:
                weight.grad = self._sum(weight)
        finally:
            for weight, before in zip(tied, earlier, strict=True):
                if before is not None:
                    weight.grad = before if weight.grad is None else before.add_(weight.grad)

    @torch.no_grad()
    def equalise_tied_gradients(self) -> None:
        """Give all copies of a tied weight the first one's gradient, so that they do not drift apart.

        Each stage averages over its own replicas, which may round differently.
        """
        for tensor in self._own:
            if len(self._holders[tensor]) > 1 and tensor.is_leaf and tensor.grad is not None:
                self._broadcast(tensor.grad, self._holders[tensor])

    @torch.no_grad()
    def gradient_norm(self, order: float, device: torch.device) -> Tensor:
        """The norm of the whole model's gradient, in which a tied weight counts once."""
        gradients = [
            tensor.grad.coalesce().values() if tensor.grad.is_sparse else tensor.grad
            for tensor in self._own
            if tensor.grad is not None and self._holders[tensor][0] == self._channel.rank
        ]
        own = nn.utils.get_total_norm(gradients, order).to(self._channel.default_device).to(torch.float64)
        norm = torch.linalg.vector_norm(torch.stack(self._channel.gather(own)), order)
        dtypes = (tensor.dtype for tensor in self._holders)
        return norm.to(torch.float64 if torch.float64 in dtypes else torch.float32).to(device)

    @torch.no_grad()
    def share_overflow(self, device: torch.device) -> None:
        """If any rank's gradient is not finite, make that so on all, so that their scalers skip together."""
        # Adding this spreads an overflow without reading the norm, which would make the host wait.
        nan_or_zero = self.gradient_norm(math.inf, device) * 0
        for gradient in (tensor.grad for tensor in self._own if tensor.grad is not None):
            values = gradient.values() if gradient.is_sparse and gradient.is_coalesced() else gradient
            if values.layout is torch.strided and values.numel():
                values[(0,) * values.dim()].add_(nan_or_zero)

    def _sum(self, weight: Tensor) -> Tensor:
        # The first holder adds the parts up. An all-reduce would need a process group of the holders, and
        # making one takes a call on every rank of the world.
        channel, (first, *others) = self._channel, self._holders[weight]
        total = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
        with channel.communicating():
            if channel.rank != first:
                dist.send(total.to(channel.default_device).contiguous(), group=channel.group, group_dst=first)
            for other in others if channel.rank == first else ():
                part = torch.empty(total.shape, dtype=total.dtype, device=channel.default_device)
                dist.recv(part, group=channel.group, group_src=other)
                total.add_(part.to(total.device))
        self._broadcast(total, self._holders[weight])
        return total

    def _broadcast(self, tensor: Tensor, ranks: list[int]) -> None:
        channel, (first, *others) = self._channel, ranks
        flat = as_bytes(tensor.to(channel.default_device))
        with channel.communicating():
            if channel.rank != first:
                dist.recv(flat, group=channel.group, group_src=first)
                tensor.copy_(flat.view(tensor.dtype).view(tensor.shape))
            for other in others if channel.rank == first else ():
                dist.send(flat, group=channel.group, group_dst=other)
