"""Several pipelines that train one model, each on its own part of the batch. Private."""

from __future__ import annotations

from typing import Any


def check_group(group: Any) -> None:
    raise NotImplementedError("process_group is not supported yet")


Replicas: Any = None
