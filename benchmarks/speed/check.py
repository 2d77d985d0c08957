"""A time counts only if the work was right: gradients, or scores, against the plain model's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from benchmarks.speed.workloads import Workload, moved

Named = list[tuple[str, Tensor]]

TOLERANCE = 1e-3  # float32 summed in another order is off by about 1e-6


def gradients(model: nn.Module) -> Named:
    return [(name, p.grad.cpu()) for name, p in model.named_parameters() if p.grad is not None]


def reference(workload: Workload, device: torch.device) -> dict[str, Tensor]:
    """What one call of the plain model gives for the whole batch."""
    model = workload.model().to(device)
    with torch.set_grad_enabled(workload.trains):
        output = model(**moved(workload.batch, device))
    if not workload.trains:
        return {"scores": output["scores"].cpu()}
    output["loss"].backward()
    return dict(gradients(model))


def error(found: Iterable[tuple[str, Tensor]], expected: Mapping[str, Tensor]) -> float:
    """The largest distance of a tensor from its namesake, relative to that one's norm.

    A name may come twice, as two ranks' copies of a tied weight do. What is missing, extra, of another shape
    or not a number is infinitely wrong.
    """
    found = list(found)
    if {(name, t.shape) for name, t in found} != {(name, t.shape) for name, t in expected.items()}:
        return math.inf
    errors = [float((t - expected[name]).norm() / expected[name].norm().clamp(1e-30)) for name, t in found]
    return math.inf if any(map(math.isnan, errors)) else max(errors)
