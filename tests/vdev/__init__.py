"""Virtual accelerators for tests: ``vdev.install(8)`` gives ``vdev:0`` to ``vdev:7``.

They compute real values with the CPU's kernels, and keep CUDA's rules for devices, streams and memory.
docs/contributing.md says what they can and cannot show.
"""

from tests.vdev._backend import install, take_races
from tests.vdev._build import NoCompiler
from tests.vdev._entry import Entry
from tests.vdev._faults import break_link, fail_allocation, fail_copy, set_capacity
from tests.vdev._shapes import shapes_only
from tests.vdev._trace import EventClock, trace

__all__ = [
    "Entry",
    "EventClock",
    "NoCompiler",
    "break_link",
    "fail_allocation",
    "fail_copy",
    "install",
    "set_capacity",
    "shapes_only",
    "take_races",
    "trace",
]
