"""Bringing a chunk's arguments to a device: activations by relay, weights on loan."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pipehelper.batch.tree import Rebuilt, map_tensors, write_back
from pipehelper.placement.devices import CPU
from pipehelper.runtime.loans import Loans, is_weight
from pipehelper.runtime.relay import Relay

if TYPE_CHECKING:
    from pipehelper.runtime.wiring import Wiring


class Porter:
    def __init__(self, wiring: Wiring, loans: Loans) -> None:
        self.relay, self.loans = Relay(wiring.links), loans
        self._host_is_a_stage = CPU in wiring.devices

    def send(self, args: Any, kwargs: Any, device: torch.device, at_gate: bool = False) -> Delivery:
        """Start the copies. What a model hands a layer on the host is there on purpose, unless a stage is."""
        self.relay.write_back()
        return Delivery(self, args, kwargs, device, spare_host=at_gate and not self._host_is_a_stage)

    def before_write(self, tensor: Tensor) -> None:
        self.relay.before_write(tensor)
        if is_weight(tensor):
            self.loans.expect_writes()

    def fetch(self, tensor: Tensor, device: torch.device) -> Tensor:
        """`tensor` on `device`, for use at once. A weight, or a view of one, is copied only once a step."""
        if tensor.device == device:
            return tensor
        if is_weight(tensor):
            return self.loans.borrow(tensor, device)
        self.relay.write_back()
        return self.relay.fetch(tensor, device)


class Delivery:
    """The arguments of one call. Their copies start before the wait for a turn, and are received after it."""

    def __init__(
        self, porter: Porter, args: Any, kwargs: Any, device: torch.device, spare_host: bool
    ) -> None:
        self._porter, self._device, self._spare_host = porter, device, spare_host
        # One tuple, which is the quickest to walk. A callee gets `kwargs` of its own, and cannot edit ours.
        self._given, self._names = (*args, *kwargs.values()), tuple(kwargs)
        self._absent: list[Tensor] = []
        self._rebuilt: list[Rebuilt] = []
        self._moved = map_tensors(self._there, self._given, rebuilt=self._rebuilt)
        self._shipments = porter.relay.send(self._absent, device) if self._absent else []
        self.parcels = [shipment.parcel for shipment in self._shipments]

    def receive(self) -> tuple[Any, Any]:
        """`args` and `kwargs`, on the device."""
        if self._shipments:
            self._porter.relay.receive(self._shipments)
            self._rebuilt.clear()
            self._moved = map_tensors(self._there, self._given, rebuilt=self._rebuilt)
        count = len(self._moved) - len(self._names)
        return self._moved[:count], dict(zip(self._names, self._moved[count:], strict=True))

    def hand_back(self) -> None:
        """Repeat on the caller's arguments what the call did to our copies of them."""
        self._porter.relay.write_back()
        if self._rebuilt:
            write_back(self._rebuilt)

    def _there(self, tensor: Tensor) -> Tensor:
        source, relay = tensor.device, self._porter.relay
        if source == self._device:
            if tensor.is_inference():  # we could not tell afterwards that the layer wrote to it
                relay.before_write(tensor)
            return tensor
        if (self._spare_host and source == CPU) or tensor.is_meta:
            return tensor
        if isinstance(tensor, nn.Parameter):
            return self._porter.loans.borrow(tensor, self._device)
        if (copy := relay.find(tensor, self._device)) is not None:
            return copy
        self._absent.append(tensor)
        return tensor
