"""Calling a placed model, or a part of it, without the pipeline: one chunk, no turns, the caller's thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from pipehelper import _torch
from pipehelper.batch import first_device, map_tensors
from pipehelper.runtime import glue, randomness
from pipehelper.runtime.loans import Loans
from pipehelper.runtime.passage import Passage, Shared, others_put_down

if TYPE_CHECKING:
    from pipehelper.runtime.gates import Door
    from pipehelper.runtime.wiring import Wiring


def call_directly(door: Door, args: Any, kwargs: Any) -> Any:
    """As with accelerate's `device_map`, the result goes to the device of the first input."""
    replay = _torch.in_backward()
    with alone(
        door.wiring, door.device, seeded=replay or (torch.is_grad_enabled() and door.module.training)
    ) as passage:
        if replay or (porter := passage.porter) is None:
            return door(*args, **kwargs)
        home = first_device((args, kwargs))
        with glue.Switched(False):
            delivery = porter.send(args, kwargs, door.device)
            args, kwargs = delivery.receive()
        output = door(*args, **kwargs)
        with glue.Switched(False):
            delivery.hand_back()
            if home is None:
                return output
            return map_tensors(lambda t: t if isinstance(t, nn.Parameter) else porter.fetch(t, home), output)


def run_directly(wiring: Wiring, function: Callable[[Any, Any], Any], model: nn.Module, batch: Any) -> Any:
    """`function(model, batch)`, all of which may mix devices."""
    with alone(wiring, wiring.stage_devices[0], seeded=True) as passage:
        return function(model, map_tensors(lambda tensor: wiring.links.move(tensor, passage.device), batch))


@contextmanager
def alone(wiring: Wiring, device: torch.device, seeded: bool) -> Iterator[Passage]:
    """A passage without turns. `seeded` is for checkpoints, which replay only their arguments' generators."""
    replay = _torch.in_backward()
    passage = Passage(wiring, Shared(Loans(wiring.links, {})), device)
    with others_put_down():
        if seeded:
            seed = randomness.chunk_seed(randomness.peek_seed(), 0)
            passage.dice = randomness.Dice(seed, wiring.generators, wiring.direct_draws)
            passage.dice.exclusive = True
        try:
            with passage.entered(glued=wiring.moves, forward=not replay):
                yield passage
        finally:
            passage.shared.loans.clear()
            passage.close()
            if passage.dice is not None and passage.dice.drew:
                randomness.spend_seed()
