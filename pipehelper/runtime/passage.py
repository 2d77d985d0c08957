"""One chunk's way through the model: what happens at each gate, and between them."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pipehelper import _torch
from pipehelper.batch import first_device
from pipehelper.runtime import glue, randomness, targets
from pipehelper.runtime.here import here
from pipehelper.runtime.porter import Porter
from pipehelper.runtime.recompute import Call, Checkpointed, Recomputation, learn_which_inputs_are_lost

if TYPE_CHECKING:
    from pipehelper.runtime.batch_norm import Moments
    from pipehelper.runtime.gates import Gate
    from pipehelper.runtime.itinerary import Itinerary
    from pipehelper.runtime.linear import Account
    from pipehelper.runtime.loans import Loans
    from pipehelper.runtime.state import Watch
    from pipehelper.runtime.survey import Scout
    from pipehelper.runtime.wiring import Wiring


@dataclass(slots=True)
class Shared:
    """What the chunks of one step have in common."""

    loans: Loans
    fused: Container[Tensor] = ()  # the weights whose gradients bypass autograd
    casts: bool = False  # autocast is on
    handles_linears: bool = False
    met_checkpoint: bool = False  # the model has checkpoints of its own
    ignored: set[int] = field(default_factory=set)  # by the losses that the glue mode saw


class Passage:
    """Each part that may be None is left out where the step has no use for it, and then costs nothing."""

    def __init__(self, wiring: Wiring, shared: Shared, device: torch.device) -> None:
        self.wiring, self.shared, self.device = wiring, shared, device
        self.porter = Porter(wiring, shared.loans) if wiring.moves else None
        self.itinerary: Itinerary | None = None
        self.dice: randomness.Dice | None = None
        self.guard: randomness.Dice | None = None  # holds all generators during a backward turn
        self.scout: Scout | None = None
        self.watch: Watch | None = None
        self.moments: list[Moments] | None = None
        self.denominators: list[Tensor] | None = None
        self.open_account: Account | None = None
        self.layer: Gate | None = None  # the one that it is inside
        self.inputs_to_check: list[tuple[Gate, Tensor, int | None]] = []
        self.hooks: object = None  # the saved-tensor hooks that we expect; any others are a checkpoint's
        self._glued = False
        self._last_layer: str | None = None
        self._visits: dict[Gate, int] = {}
        self._checkpointed = Checkpointed()

    @contextmanager
    def entered(self, glued: bool, forward: bool = False) -> Iterator[None]:
        """Make this the thread's passage."""
        outer, here.passage = here.passage, self
        was_glued, self._glued = self._glued, glued
        try:
            if forward:
                self.hooks = _torch.saved_tensor_hooks()
                if self.dice is not None:
                    self.dice.begin("")
            # A backward pass that the model starts itself stays on this thread, which holds its generators.
            with glue.Switched(glued), torch.autograd.set_multithreading_enabled(False):
                yield
            if forward and self.inputs_to_check:
                learn_which_inputs_are_lost(self.inputs_to_check)
        finally:
            here.passage, self._glued = outer, was_glued
            if self.dice is not None:
                self.dice.end()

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
            if gate.opens is not None and gate.opens[0] == self._last_layer:
                self._open(gate.opens[1])
            output = self._run(gate, args, kwargs)
        elif self._glued:
            with glue.Switched(False):
                output = self._cross(gate, args, kwargs)
        else:
            output = self._cross(gate, args, kwargs)
        if dice is not None:
            dice.begin(gate.after)
        return output

    def _open(self, stage: int) -> None:
        """Begin a stage at an outer module, such as a downsampler, whose weights would else be borrowed."""
        self.device = self.wiring.stage_devices[stage]
        if self.itinerary is not None:
            if self.watch is not None:
                self.watch.look(everywhere=True)
            with glue.Switched(False):
                self.itinerary.reach(stage)

    def _cross(self, gate: Gate, args: Any, kwargs: Any) -> Any:
        self._last_layer = gate.name
        stage = gate.stages[0] if len(gate.stages) == 1 else self._next_place(gate)
        self.device, itinerary = self.wiring.stage_devices[stage], self.itinerary
        if self.watch is not None and itinerary is not None:
            self.watch.look(everywhere=stage != itinerary.stage)
        if self.scout is not None:
            self.scout.at_gate((args, kwargs), self.device)
        output = self._deliver(gate, args, kwargs, stage)
        if len(gate.stages) > 1 and gate in self._checkpointed:
            self._checkpointed.latest(gate).source = first_device(args)
        return output

    def _deliver(self, gate: Gate, args: Any, kwargs: Any, stage: int | None) -> Any:
        """Run a layer on `self.device`, in the turn of `stage`. A replay has none: it stays in its turn."""
        delivery = None if self.porter is None else self.porter.send(args, kwargs, self.device, at_gate=True)
        if self.itinerary is not None and stage is not None:
            self.itinerary.reach(stage, () if delivery is None else delivery.parcels)
        if delivery is None:
            return self._run(gate, args, kwargs, replay=stage is None)
        output = self._run(gate, *delivery.receive(), replay=stage is None)
        delivery.hand_back()
        return output

    def _run(self, gate: Gate, args: Any, kwargs: Any, replay: bool = False) -> Any:
        dice = self.dice
        recomputed = gate.recomputed and torch.is_grad_enabled()
        checkpointed = not replay and self.notice_checkpoint()
        if dice is not None:
            (dice.resume if replay else dice.begin)(gate.name, self.device if recomputed else None)
        if not (recomputed or checkpointed):
            output = self.run_layer(gate, args, kwargs)
        else:
            call = Call(gate, self.device, None if dice is None else dice.seed)
            run = Recomputation(self, call).run if recomputed else partial(self.run_layer, gate)
            output = run(args, kwargs)
            call.returned()
            if checkpointed:
                self._checkpointed.add(call)
        if dice is not None:
            dice.end()
        return output

    def run_layer(self, gate: Gate, args: Any, kwargs: Any) -> Any:
        """The module's own forward, with the glue mode on if it needs that or we do not know yet."""
        if not gate.stages:
            return gate.inner(*args, **kwargs)
        learning = self.scout is not None or (gate.needs_glue is None and self.porter is not None)
        glued = learning or gate.needs_glue or (self.shared.casts and gate.has_uncast_weights)
        outer, self.layer = self.layer, gate
        try:
            if not glued or gate.compiled:
                return gate.inner(*args, **kwargs)
            with glue.Switched(True):
                output = gate.inner(*args, **kwargs)
            gate.needs_glue = bool(gate.needs_glue)
            return output
        except RuntimeError:
            gate.needs_glue = gate.needs_glue or None  # perhaps it met another device's tensor: look again
            raise
        finally:
            self.layer = outer

    def _next_place(self, gate: Gate) -> int:
        nth = self._visits[gate] = self._visits.get(gate, -1) + 1
        return gate.stages[nth % len(gate.stages)]

    # Running a layer again, for our checkpoint or for the model's

    def recompute(self, call: Call, arguments: Callable[[], Any]) -> Any:
        """Run a layer that we recompute as it first ran, on whichever thread asks for it."""
        device, self.device = self.device, call.device
        try:
            with others_put_down(), self._as_during(call) as dice, self.entered(glued=False):
                if dice is not None:
                    dice.resume(call.gate.name, call.device)
                return self.run_layer(call.gate, *arguments())
        finally:
            self.device = device

    def _replay(self, gate: Gate, args: Any, kwargs: Any) -> Any:
        """The model's own checkpoint runs a gate again. The backward pass takes the turns, not the gate."""
        if self.itinerary is not None and self.open_account is not None:
            self.itinerary.stop_if_cancelled()
        call = self._checkpointed.find(gate, first_device(args))
        if gate.stages or gate in self._checkpointed:
            self.device = call.device
        with self._as_during(call) as dice:
            if not gate.stages:
                output = self._run(gate, args, kwargs, replay=True)
            else:
                with glue.Switched(False):
                    output = self._deliver(gate, args, kwargs, None)
        if dice is not None:
            dice.leave_seeded()
        return output

    @contextmanager
    def _as_during(self, call: Call) -> Iterator[randomness.Dice | None]:
        """With the call's seed, attributes and buffers, and with nobody taking notes."""
        dice = None if call.seed is None or self.dice is None else self.dice.fork(call.seed)
        kept, self.dice, self.scout = (self.dice, self.scout), dice, None
        try:
            with call.rewound():
                yield dice
        finally:
            if dice is not None:
                dice.end()
            self.dice, self.scout = kept

    # For the glue mode and the linear layers

    def notice_checkpoint(self) -> bool:
        """Whether this is inside one of the model's own checkpoints, or something that looks like one."""
        inside = _torch.saved_tensor_hooks() != self.hooks or _torch.in_custom_function()
        if inside and not _torch.in_backward():
            self.shared.met_checkpoint = True
        return inside

    def used_glue(self) -> None:
        if self.layer is not None:
            self.layer.needs_glue = True

    def saw_loss(self, target: Tensor, options: Mapping[str, Any]) -> None:
        if _torch.in_backward():
            return
        self.used_glue()
        self.shared.ignored.add(targets.ignored_by(options))
        if self.scout is not None:
            self.scout.targets.saw_loss(target, options)
        if self.denominators is not None and (count := targets.denominator(target, options)) is not None:
            self.denominators.append(count)

    def account(self) -> Account | None:
        """Where weight gradients may go, if this is the runtime's own backward pass."""
        return self.open_account if _torch.backward_fills_every_grad() else None

    def close(self) -> None:
        if self.porter is not None:
            self.porter.relay.clear()
        self.inputs_to_check.clear()
        self._checkpointed.clear()
        self.scout = self.watch = self.open_account = None  # not the itinerary: it stops a straggler


@contextmanager
def others_put_down() -> Iterator[None]:
    """Free the generators that this thread holds, before something else takes them in order."""
    if (passage := here.passage) is None:
        try:
            yield
        except KeyboardInterrupt:  # it may strike between taking a lock and noting that
            randomness.let_go()
            raise
        return
    with ExitStack() as stack:
        for dice in filter(None, (passage.dice, passage.guard)):
            stack.enter_context(dice.put_down())
        yield
