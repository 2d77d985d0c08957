"""What each stage costs in time and memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import NamedTuple

from pipehelper._pickling import Stored
from pipehelper.schedules.schedule import check_placement

Amounts = float | Sequence[float]

MAX_COST = 1e30  # keeps every sum of costs finite
ROUNDING = 1e-9  # shares, and times relative to the whole, count as equal within this


@dataclass(frozen=True)
class Costs(Stored):
    """The cost of one chunk, in any one unit of time. Each field is one number per stage, or one for all.

    Attributes:
        forward: The forward pass.
        input: The part of the backward pass that the stage before waits for.
        weight: The part that can be put off. A whole backward takes `input + weight`.
        transfer: The delay from a stage to the next, and of the gradient back. It keeps no device busy, and
            is not paid between two stages on one device. The last stage's entry may be left out.
        activation: The size of what a forward keeps for its backward. Only the ratios among the stages of
            one device matter, because memory is counted in shares: one chunk on all stages of a device is 1.

    Raises:
        ValueError: A cost is negative, infinite or not a number.
    """

    forward: Amounts = 1.0
    input: Amounts = 1.0
    weight: Amounts = 1.0
    transfer: Amounts = 0.0
    activation: Amounts = 1.0

    def __post_init__(self) -> None:
        for field in fields(self):
            given = getattr(self, field.name)
            if isinstance(given, Sequence) and not isinstance(given, str | bytes):
                object.__setattr__(self, field.name, tuple(_amount(field.name, one) for one in given))
            else:
                object.__setattr__(self, field.name, _amount(field.name, given))

    @classmethod
    def per_device(
        cls,
        placement: Sequence[int],
        forward: Amounts = 1.0,
        input: Amounts = 1.0,
        weight: Amounts = 1.0,
        transfer: Amounts = 0.0,
    ) -> Costs:
        """Divide each device's costs evenly among its stages, so that different layouts compare fairly.

        Args:
            placement: The device of each stage.
            forward: The cost of all of a device's stages together: one number per device, or one for all.
            input: Likewise.
            weight: Likewise.
            transfer: As in the constructor: it belongs to a link, and is not divided.
        """
        placement = check_placement(placement)
        whole, stages = cls(forward, input, weight), Counter(placement)

        def divided(name: str) -> list[float]:
            amounts = broadcast(name, getattr(whole, name), max(placement) + 1, "device")
            return [amounts[device] / stages[device] for device in placement]

        return cls(divided("forward"), divided("input"), divided("weight"), transfer)


class StageCosts(NamedTuple):
    """`Costs` laid over a placement, with one entry per stage in every field."""

    placement: tuple[int, ...]
    forward: tuple[float, ...]
    input: tuple[float, ...]
    weight: tuple[float, ...]
    transfer: tuple[float, ...]  # to the next stage; 0 where that is on the same device
    share: tuple[float, ...]  # of one chunk's activations on the stage's device
    sizes: tuple[float, ...] = ()  # per chunk, if they differ: its part of the largest one's costs

    @classmethod
    def of(cls, placement: tuple[int, ...], costs: Costs | None = None) -> StageCosts:
        """Spell out `costs`; by default every device needs one unit of time for each kind of work."""
        if costs is None:
            costs = Costs.per_device(placement)
        if not isinstance(costs, Costs):
            raise ValueError(f"costs must be a Costs, such as Costs(forward=[1, 2]), not {costs!r}.")
        count = len(placement)
        links = costs.transfer
        if isinstance(links, Sequence) and len(links) == count - 1:
            links = (*links, 0.0)
        links = broadcast("transfer", links, count)
        following = (*placement[1:], placement[-1])
        sizes = broadcast("activation", costs.activation, count)
        totals = [0.0] * (max(placement) + 1)
        for device, size in zip(placement, sizes, strict=True):
            totals[device] += size
        return cls(
            placement,
            broadcast("forward", costs.forward, count),
            broadcast("input", costs.input, count),
            broadcast("weight", costs.weight, count),
            tuple(links[s] if placement[s] != following[s] else 0.0 for s in range(count)),
            tuple(size and size / totals[device] for device, size in zip(placement, sizes, strict=True)),
        )


def broadcast(name: str, amounts: Amounts, count: int, unit: str = "stage") -> tuple[float, ...]:
    """Repeat a single number `count` times, or check that there are as many."""
    if not isinstance(amounts, Sequence) or isinstance(amounts, str):
        return (amounts,) * count
    if len(amounts) != count:
        raise ValueError(
            f"{name} has {len(amounts)} values for {count} {unit}s; give one number, or one per {unit}."
        )
    return tuple(amounts)


def _amount(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ValueError(f"{name} must be a number or a list of numbers, not {value!r}.")
    if value < 0 or not value <= MAX_COST:  # NaN fails the second test
        raise ValueError(f"{name} must be a cost from 0 to {MAX_COST:g}, not {value}.")
    return float(value)
