"""What each rank would send, receive and compute if a schedule ran with one process per device.

The events, their fields and the CSV are those of AICB's Megatron workload, so its consumers can read them.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pipehelper.schedules.costs import Costs
from pipehelper.schedules.schedule import F, Schedule, Turn, W, check_count
from pipehelper.schedules.simulator import simulate

ELEMENT_SIZES = {
    "float64": 8,
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
}
CSV_HEADER = (
    "comm_type,comm_group,comm_group_size,msg_size,stage,dst,src,additional,_elapsed_time,algbw,busbw,count"
)

_MAX_SIZE = 2**40
_FORWARD, _BACKWARD = "forward_step", "backward_step"


class Event(NamedTuple):
    """One entry of a rank's workload.

    Attributes:
        type: `isend`, `irecv`, `broadcast` or `computation`.
        group: `pp_group` for a send or receive, `tp_group` for a broadcast.
        bytes: The size of the message.
        stage: AICB's word for the phase: `forward_step` or `backward_step`. A receive that is exchanged for
            a send has the phase of that send.
        label: `send_next` or `recv_prev` for activations, `send_prev` or `recv_next` for gradients;
            `FORWARD`, `BACKWARD`, `INPUT` or `WEIGHT` for a computation.
        group_size: The ranks in a broadcast; 1 for a send or receive, as in AICB.
        src: 0 for a broadcast, the first of its group. For a receive, `peer` if the label does not imply it.
        dst: For a send, `peer` if the label does not imply it: `next` implies the next device, and `prev`
            the one before.
        peer: The global rank at the other end of a send or receive.
        turn: The turn that is computed, or that needs the message.
    """

    type: str
    group: str | None
    bytes: int
    stage: str
    label: str
    group_size: int | None
    src: int | None
    dst: int | None
    peer: int | None
    turn: Turn

    def csv(self) -> str:
        """Return the event as a row of AICB's workload files."""
        group = self.group and f"CommGroup.{self.group}"
        known = (self.group_size, self.bytes, self.stage, self.dst, self.src, self.label)
        return ",".join(map(str, (f"CommType.{self.type}", group, *known, None, None, None, 1)))


class _Message(NamedTuple):
    """Every rank handles its messages in their sort order: by time, gradients first, then furthest along."""

    time: float
    is_activation: bool
    to_go: int  # falls along the message's way
    turn: Turn
    sender: int
    receiver: int


def workload(
    schedule: Schedule,
    rank: int,
    *,
    hidden_size: int,
    seq_length: int,
    micro_batch: int = 1,
    dtype: object = "bfloat16",
    tensor_parallel: int = 1,
    data_parallel: int = 1,
) -> list[Event]:
    """List one rank's sends, receives, broadcasts and computations for one step, in order.

    Every send has its receive, and the ranks' lists can be replayed one blocking event at a time without
    deadlock. Stages that follow each other on one device exchange no message.

    Args:
        schedule: Any valid schedule.
        rank: A global rank. Each device of the schedule stands for `tensor_parallel * data_parallel`
            consecutive ranks.
        hidden_size: The width of what passes between stages.
        seq_length: The tokens in a row.
        micro_batch: The rows in a chunk.
        dtype: A `torch.dtype`, or the name of a floating-point one.
        tensor_parallel: The size of the group that the batch is broadcast to.
        data_parallel: The number of replicas.

    Raises:
        ValueError: The schedule is not valid, or a size or the rank is impossible.
    """
    sizes = (hidden_size, seq_length, micro_batch, dtype, tensor_parallel, data_parallel)
    return Traffic(schedule, *sizes).events(rank)


class Traffic:
    """The messages of one step, worked out once for all ranks. The arguments are those of `workload`."""

    def __init__(
        self,
        schedule: Schedule,
        hidden_size: int,
        seq_length: int,
        micro_batch: int,
        dtype: object,
        tensor_parallel: int,
        data_parallel: int,
    ) -> None:
        self._group_size = check_count("tensor_parallel", tensor_parallel)
        self._ranks_per_device = self._group_size * check_count("data_parallel", data_parallel)
        self._world = self._ranks_per_device * len(schedule.orders)
        rows = check_count("micro_batch", micro_batch)
        tokens = rows * check_count("seq_length", seq_length, high=_MAX_SIZE)
        self._bytes = tokens * check_count("hidden_size", hidden_size, high=_MAX_SIZE) * _element_size(dtype)
        self._broadcasts = (40, 8 * (self._world + tokens))  # AICB's sizes for the batch's shape and data
        # Each message passes at the moment when its receiver starts to use it, in a run where all turns take
        # time. That puts all events of all ranks in one order, and ranks that follow it cannot deadlock.
        self._rows = simulate(schedule, Costs()).rows
        self._messages: list[list[_Message]] = [[] for _ in schedule.orders]
        for message in sorted(self._needed(schedule.placement)):
            self._messages[message.sender].append(message)
            self._messages[message.receiver].append(message)

    def events(self, rank: int) -> list[Event]:
        """List the events of a global rank."""
        device = check_count("rank", rank, 0, self._world - 1) // self._ranks_per_device
        messages = self._messages[device]
        sends = {(m.time, m.receiver): m.is_activation for m in messages if m.sender == device}
        timed = [(message.time, self._transfer(message, rank, sends)) for message in messages]
        timed += [(span.start, event) for span in self._rows[device] for event in self._compute(span.turn)]
        return [event for _, event in sorted(timed, key=lambda entry: entry[0])]

    def _needed(self, placement: tuple[int, ...]) -> Iterator[_Message]:
        for row in self._rows:
            for turn, device, start, _ in row:
                source = turn.stage - 1 if turn.kind == F else turn.stage + 1
                if turn.kind != W and 0 <= source < len(placement) and placement[source] != device:
                    to_go = -turn.stage if turn.kind == F else turn.stage
                    yield _Message(start, turn.kind == F, to_go, turn, placement[source], device)

    def _transfer(self, message: _Message, rank: int, sends: dict[tuple[float, int], bool]) -> Event:
        time, is_activation, _, turn, sender, receiver = message
        distance = (receiver - sender) * self._ranks_per_device
        implied = receiver - sender == (1 if is_activation else -1)
        if sender == rank // self._ranks_per_device:
            kind, label, forward = "isend", "send_next" if is_activation else "send_prev", is_activation
            peer = rank + distance
            src, dst = None, None if implied else peer
        else:
            kind, label = "irecv", "recv_prev" if is_activation else "recv_next"
            forward, peer = sends.get((time, sender), is_activation), rank - distance
            src, dst = None if implied else peer, None
        return Event(
            kind, "pp_group", self._bytes, _FORWARD if forward else _BACKWARD, label, 1, src, dst, peer, turn
        )

    def _compute(self, turn: Turn) -> Iterable[Event]:
        phase = _FORWARD if turn.kind == F else _BACKWARD
        for size in self._broadcasts if turn.kind == F else ():
            yield Event("broadcast", "tp_group", size, phase, "", self._group_size, 0, None, None, turn)
        yield Event("computation", None, 0, phase, turn.kind.name, None, None, None, None, turn)


def _element_size(dtype: object) -> int:
    size = (
        ELEMENT_SIZES.get(dtype.removeprefix("torch."))
        if isinstance(dtype, str)
        else getattr(dtype, "itemsize", None)
    )
    if not isinstance(size, int):
        raise ValueError(f"Unknown dtype {dtype!r}; give a torch.dtype or one of {', '.join(ELEMENT_SIZES)}.")
    return size
