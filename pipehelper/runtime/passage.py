"""One chunk's way through the model: what happens at each gate, and between them."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.batch import leaves, map_tensors, write_back
from pipehelper.runtime import glue, randomness, targets
from pipehelper.runtime.here import here
from pipehelper.runtime.recompute import Recomputation, buffers_protected
from pipehelper.runtime.relay import Relay, Shipment

if TYPE_CHECKING:
    from pipehelper.runtime.batch_norm import Moments
    from pipehelper.runtime.gates import Gate
    from pipehelper.runtime.itinerary import Itinerary
    from pipehelper.runtime.linear import Account
    from pipehelper.runtime.loans import Loans
    from pipehelper.runtime.survey import Scout, Watch
    from pipehelper.runtime.wiring import Wiring


@dataclass(slots=True)
class Shared:
    """What the chunks of one step have in common."""

    loans: Loans
    fused: Container[Tensor] = ()  # the weights whose gradients bypass autograd
    casts: bool = False  # autocast is on
    handles_linears: bool = False
    replays: bool = False  # the model's own checkpoints may replay a gate, and must draw the same numbers


class Passage:
    """Each part that may be None is left out where the step has no use for it, and then costs nothing."""

    def __init__(self, wiring: Wiring, shared: Shared, device: torch.device) -> None:
        self.wiring, self.shared, self.device = wiring, shared, device
        self.relay = Relay(wiring.links) if wiring.moves else None
        self.itinerary: Itinerary | None = None
        self.dice: randomness.Dice | None = None
        self.scout: Scout | None = None
        self.watch: Watch | None = None
        self.moments: list[Moments] | None = None
        self.denominators: list[Tensor] | None = None
        self.open_account: Account | None = None
        self.layer: Gate | None = None  # the one that it is inside
        self._glued = False
        self._calls: dict[Gate, int] = {}

    @contextmanager
    def entered(self, glued: bool, stretch: str | None = None) -> Iterator[None]:
        """Make this the thread's passage, and perhaps begin its first stretch of random numbers."""
        outer, here.passage = here.passage, self
        was_glued, self._glued = self._glued, glued
        try:
            if stretch is not None and self.dice is not None:
                self.dice.begin(stretch)
            with glue.Switched(glued):
                yield
        finally:
            if self.dice is not None:
                self.dice.end()
            here.passage, self._glued = outer, was_glued

    def through(self, gate: Gate, args: Any, kwargs: Any) -> Any:
        """Take a call through a gate: wait for the layer's turn, move its arguments, and run it."""
        if self.layer is not None:  # a layer that calls another runs it in its own turn
            return gate.inner(*args, **kwargs)
        if _torch.in_backward():
            return self._replay(gate, args, kwargs)
        dice = self.dice
        if dice is not None:
            dice.end()
        if not gate.stages:
            output = self._run_outer(gate, args, kwargs)
        elif self._glued:
            with glue.Switched(False):
                output = self._cross(gate, args, kwargs)
        else:
            output = self._cross(gate, args, kwargs)
        if dice is not None:
            dice.begin(gate.after)
        return output

    def _cross(self, gate: Gate, args: Any, kwargs: Any) -> Any:
        stage = gate.stages[0] if len(gate.stages) == 1 else self._next_place(gate)
        self.device = self.wiring.stage_devices[stage]
        itinerary, dice = self.itinerary, self.dice
        if self.watch is not None and itinerary is not None:
            self.watch.look(everywhere=stage != itinerary.stage)
        if self.scout is not None:
            self.scout.before_call([x for x in leaves((args, kwargs)) if isinstance(x, Tensor)], self.device)

        rebuilt: list[Any] = []
        if self.relay is not None:
            args, kwargs = self.bring((args, kwargs), self.device, rebuilt, stage)
        elif itinerary is not None:
            itinerary.reach(stage)

        recomputed = gate.recomputed and torch.is_grad_enabled()
        if dice is not None:
            dice.begin(gate.name, self.device if recomputed else None)
        output = (
            Recomputation(self, gate).run(args, kwargs) if recomputed else self.run_layer(gate, args, kwargs)
        )
        if dice is not None:
            dice.end()
        if self.relay is not None:
            self.hand_back(rebuilt)
        return output

    def bring(self, tree: Any, device: torch.device, rebuilt: list[Any], stage: int | None = None) -> Any:
        """`tree` on `device`. Its copies start before the wait for `stage`'s turn, and land after it."""
        relay = self.relay
        assert relay is not None
        absent: list[Tensor] = []
        # What a model keeps on the host is there on purpose, unless a stage is.
        host_stays = stage is not None and randomness.CPU not in self.wiring.devices

        def there(tensor: Tensor) -> Tensor:
            source = tensor.device
            if source == device:
                if _torch.version(tensor) is None:  # we could not tell afterwards that the layer wrote to it
                    relay.before_write(tensor)
                return tensor
            if (host_stays and source == randomness.CPU) or tensor.is_meta:
                return tensor
            if isinstance(tensor, nn.Parameter):
                return self.shared.loans.borrow(tensor, device)
            if (copy := relay.find(tensor, device)) is None:
                absent.append(tensor)
            return tensor if copy is None else copy

        relay.write_back()
        moved = map_tensors(there, tree, rebuilt=rebuilt)
        shipments: Sequence[Shipment] = relay.send(absent, device) if absent else ()
        if self.itinerary is not None and stage is not None:
            self.itinerary.reach(stage, [shipment.parcel for shipment in shipments])
        if not shipments:
            return moved
        relay.receive(shipments)
        rebuilt.clear()
        return map_tensors(there, tree, rebuilt=rebuilt)

    def hand_back(self, rebuilt: list[Any]) -> None:
        """Repeat on the caller's arguments what a layer did to our copies of them."""
        assert self.relay is not None
        self.relay.write_back()
        if rebuilt:
            write_back(rebuilt)

    def run_layer(self, gate: Gate, args: Any, kwargs: Any, checkpointed: bool = False) -> Any:
        scout = self.scout
        learning = scout is not None or (gate.needs_glue is None and self.relay is not None)
        glued = learning or gate.needs_glue or (self.shared.casts and gate.has_uncast_weights)
        outer, self.layer = self.layer, gate
        try:
            if not glued or gate.compiled:
                return gate.inner(*args, **kwargs)
            with (
                glue.Switched(True),
                scout.inside_our_checkpoint() if scout and checkpointed else nullcontext(),
            ):
                output = gate.inner(*args, **kwargs)
            gate.needs_glue = bool(gate.needs_glue)
            return output
        except RuntimeError:
            gate.needs_glue = gate.needs_glue or None  # perhaps it met another device's tensor: look again
            raise
        finally:
            self.layer = outer

    def _run_outer(self, gate: Gate, args: Any, kwargs: Any) -> Any:
        if self.dice is None:
            return gate.inner(*args, **kwargs)
        self.dice.begin(gate.name)
        output = gate.inner(*args, **kwargs)
        self.dice.end()
        return output

    def _next_place(self, gate: Gate) -> int:
        if _torch.in_backward():  # replayed in the turn of the place in question
            return next(
                (s for s in gate.stages if self.wiring.stage_devices[s] == self.device), gate.stages[0]
            )
        nth = self._calls[gate] = self._calls.get(gate, -1) + 1
        return gate.stages[nth % len(gate.stages)]

    # Recomputation

    def _replay(self, gate: Gate, args: Any, kwargs: Any) -> Any:
        """The model's own checkpoint runs a gate again. The backward pass takes the turns, so this does not."""
        seed = randomness.replayed_seed() if self.shared.replays else None
        dice = None if seed is None or self.dice is None else self.dice.fork(seed)
        with self._borrowed(dice), buffers_protected(gate.module):
            if gate.stages:
                with glue.Switched(False):
                    output = self._cross(gate, args, kwargs)
            else:
                output = self._run_outer(gate, args, kwargs)
        if dice is not None:
            dice.leave_seeded()
        return output

    @contextmanager
    def replaying(self, gate: Gate, device: torch.device, seed: int | None) -> Iterator[None]:
        """The surroundings in which a layer that we recompute first ran, on whichever thread asks for it."""
        dice = None if seed is None or self.dice is None else self.dice.fork(seed)
        with others_put_down(), self._borrowed(dice), self.entered(glued=False):
            self.device = device
            if dice is not None:
                dice.resume(gate.name, device)
            yield

    @contextmanager
    def _borrowed(self, dice: randomness.Dice | None) -> Iterator[None]:
        """Use the passage for a replay: with other dice, off the schedule, and unobserved."""
        kept = self.dice, self.itinerary, self.scout, self.watch, self.device
        self.dice, self.itinerary, self.scout, self.watch = dice, None, None, None
        try:
            yield
        finally:
            if dice is not None:
                dice.end()
            self.dice, self.itinerary, self.scout, self.watch, self.device = kept

    # For the glue mode and the linear layers

    def fetch(self, tensor: Tensor, device: torch.device) -> Tensor:
        """`tensor` on `device`, for use at once. A weight, or a view of one, is copied only once a step."""
        if self.relay is None or tensor.device == device:
            return tensor
        if isinstance(tensor, nn.Parameter):
            return self.shared.loans.borrow(tensor, device)
        base = _torch.base_of(tensor)
        if isinstance(base, nn.Parameter) and _is_plain_view(tensor, base):
            with torch.set_grad_enabled(torch.is_grad_enabled() and tensor.requires_grad):
                whole = self.shared.loans.borrow(base, device)
                return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        self.relay.write_back()
        return self.relay.fetch(tensor, device)

    def used_glue(self) -> None:
        if self.layer is not None:
            self.layer.needs_glue = True

    def saw_loss(self, target: Tensor, options: Mapping[str, Any]) -> None:
        if _torch.in_backward():
            return
        self.used_glue()
        if self.scout is not None:
            self.scout.targets.saw_loss(target, options)
        if self.denominators is not None and (count := targets.denominator(target, options)) is not None:
            self.denominators.append(count)

    def account(self) -> Account | None:
        """Where weight gradients may go, if this is the runtime's own backward pass."""
        return self.open_account if _torch.backward_fills_every_grad() else None

    def close(self) -> None:
        if self.relay is not None:
            self.relay.clear()
        self.itinerary = self.scout = self.watch = self.open_account = None


def others_put_down() -> AbstractContextManager[None]:
    """Free the generators that this thread's passage holds, before something else takes them in order."""
    passage = here.passage
    return nullcontext() if passage is None or passage.dice is None else passage.dice.put_down()


def _is_plain_view(view: Tensor, base: Tensor) -> bool:
    whole = view.numel() == base.numel()  # a slice is cheaper to send by itself
    return whole and view.dtype == base.dtype and base.is_contiguous() and base.storage_offset() == 0
