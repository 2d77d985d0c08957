"""Times a trace as GPUs and their host would run it.

The devices:

- A stream runs its entries in order. A wait holds it until the event's stream has reached the record.
- A copy between devices starts when the current streams of both are idle, and holds both until it ends.
- A device runs one kernel at a time. Its link carries one copy in each direction, whether the other end is
  the host or a device. The first that is ready goes first.

The host:

- A thread issues its entries in order. Each costs the time that the trace measured before it, and a launch.
  Threads take turns to spend that time, as under one interpreter lock.
- A thread stands still during a host_sync, a pageable copy and a host_op, and while the queue of the stream
  that it launches on is full. It keeps its locks meanwhile, but not the interpreter's.
- A lock has one holder at a time, and goes to whoever asks first in the replay.
- A thread goes on only after the thread that woke it, filled its queue or notified its condition.
- Nothing is issued before the previous entry of its stream, or before the record that it waits for. That
  keeps the order of turns where the traced thread came late enough not to wait.
"""

from tests.vdev.replay._machine import Machine
from tests.vdev.replay._run import Replay, replay
from tests.vdev.replay._steady import steadied

__all__ = ["Machine", "Replay", "replay", "steadied"]
