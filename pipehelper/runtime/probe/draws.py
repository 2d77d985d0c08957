"""How a run uses the random generators, and whether its chunks drew where nobody expected them to."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import nn

from pipehelper.placement import Plan
from pipehelper.placement.devices import CPU
from pipehelper.runtime.config import Layer
from pipehelper.runtime.layers.generators import States, generators_of
from pipehelper.runtime.layers.rng import RNGPolicy
from pipehelper.runtime.observations import Observations
from pipehelper.runtime.probe.facts import ModelFacts
from pipehelper.runtime.probe.reach import set_generators


def rng_policy(
    plan: Plan, facts: ModelFacts, layers: int, grad: bool, compiled: bool, is_probe: bool
) -> RNGPolicy:
    """`layers` counts the modules that have a `Layer`, and `compiled` says whether any of them is."""
    devices = [stage.device for stage in plan.stages]
    recomputes, checkpoints = grad and bool(plan.recomputed), grad and facts.checkpoints
    draws = facts.missed_draws or any(facts.draws.values())
    replays_alone = recomputes or (checkpoints and not facts.restores_generators)
    seeds_in_case = replays_alone and (compiled or bool(facts.set_generators) or set(devices) != {CPU})
    all_seen = len(facts.draws) >= 1 + 2 * layers  # the start, and each layer with the code after it
    shares_generators = len(set(devices)) < len({stage.worker for stage in plan.stages})
    is_private = facts.draws_privately and not compiled
    return RNGPolicy(
        generators_of(devices),
        {segment: used - {CPU} for segment, used in facts.draws.items()} if is_private else facts.draws,
        facts.set_generators,
        watches_all=is_probe or facts.missed_draws,
        contended=grad and (draws or seeds_in_case),
        expects_replays=checkpoints or recomputes,
        checkpoints=checkpoints,
        restores_generators=grad and facts.restores_generators,
        intercepts=checkpoints or recomputes or (grad and shares_generators),
        is_idle=all_seen and not (draws or checkpoints or recomputes),
    )


def draws_privately(probe: Observations, layers: Iterable[tuple[nn.Module, Layer]]) -> bool:
    """The code counts too: it may rewind the generator in a backward pass, which the probe does not see."""
    draws_on_cpu = any(CPU in used for used in probe.draws.values())
    return draws_on_cpu and not probe.needs_cpu_generator and not set_generators(layers)


class MissedDraws(NamedTuple):
    """Draws from a default generator that no segment had seeded.

    Attributes:
        happened: Whether there were any.
        may_be_replayed: Whether a checkpoint may have drawn other numbers in their place.
    """

    happened: bool = False
    may_be_replayed: bool = False


class GeneratorWatch:
    """Surrounds one run. Segments put the generators back as they were, so any change is a missed draw."""

    def __init__(self, policy: RNGPolicy, was_watched: bool) -> None:
        self._policy, self._was_watched, self._before = policy, was_watched, States(policy.devices)

    def finish(self, chunks: Sequence[Observations], ran_backward: bool) -> MissedDraws:
        moved = self._before.moved()
        checkpoints = self._policy.checkpoints or any(seen.checkpoints for seen in chunks)
        if checkpoints and ran_backward:
            self._before.restore()  # checkpoints on several threads restore each other's states
            if self._was_watched:  # and those of a watched chunk had our seeds, so the change proves nothing
                return MissedDraws()
        # On the CPU every draw in a forward pass can be intercepted. An accelerator's fused kernels cannot.
        is_unexplained = not (self._was_watched or any(seen.drew_in_backward for seen in chunks))
        return MissedDraws(bool(moved), checkpoints and is_unexplained and bool(moved - {CPU}))
