"""The passage that this thread is on, for code that a model calls without arguments of ours."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipehelper.runtime.passage import Passage


class _Here(threading.local):
    passage: Passage | None = None


here = _Here()
