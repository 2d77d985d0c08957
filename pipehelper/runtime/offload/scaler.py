"""A gradient scaler hands its scale to each device without waiting, and the host would read it too soon."""

from __future__ import annotations

from functools import cache
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from pipehelper import _torch


@cache
def make_scalers_wait_for_the_host() -> None:
    """From now on, in this process. It changes nothing where all gradients are on accelerators."""
    _torch.make_scalers_copies_to_host_blocking()
    register_optimizer_step_pre_hook(_bring_to_host)


def _bring_to_host(optimizer: Optimizer, *_: Any) -> None:
    """A fused optimizer unscales by itself, with the two tensors that the scaler leaves on it."""
    given = {
        name: x for name in ("grad_scale", "found_inf") if isinstance(x := vars(optimizer).get(name), Tensor)
    }
    if given and any(weight.is_cpu for group in optimizer.param_groups for weight in group["params"]):
        vars(optimizer).update({name: x.cpu() for name, x in given.items()})
