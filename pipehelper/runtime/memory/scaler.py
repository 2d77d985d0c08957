"""Two faults of PyTorch's gradient scaler that show only when the gradients are on several devices."""

from __future__ import annotations

from functools import cache
from typing import Any

from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from pipehelper import _torch


@cache
def let_scalers_span_devices() -> None:
    """From now on, in this process. It changes nothing for a model on one device."""
    _torch.make_scalers_copies_to_host_blocking()
    register_optimizer_step_pre_hook(_correct_for_fused_step)


def _correct_for_fused_step(optimizer: Optimizer, *_: Any) -> None:
    """A fused optimizer unscales and skips by itself, with two tensors that the scaler leaves on it."""
    given = vars(optimizer)
    if not isinstance(given.get("found_inf"), Tensor):
        return
    # This counts the devices that overflowed, but the kernels skip the step only if it is exactly 1.
    given["found_inf"] = given["found_inf"].clamp(max=1)
    # The optimizer would copy them to the host without waiting, and read them too soon.
    if any(weight.is_cpu for group in optimizer.param_groups for weight in group["params"]):
        given.update(
            {key: given[key].cpu() for key in ("found_inf", "grad_scale") if given.get(key) is not None}
        )
