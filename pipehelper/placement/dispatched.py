"""Take over a model that accelerate has already spread over devices."""

from __future__ import annotations

from torch import nn


def remove_dispatch_hooks(model: nn.Module) -> None:
    """Take off accelerate's hooks, which copy arguments on the compute streams. The weights stay put."""
