"""What one run gave, and whether two runs gave the same but for rounding."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipehelper.batch import describe, named_leaves
from pipehelper.batch.tree import SCALARS, Path
from pipehelper.placement import Plan

_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}
_NOISE = 1e-3  # a gradient this far below the largest is judged by that size: some are zero but for rounding
_WIDTH = 1021  # a prime, so that no stride of a tensor puts numbers that cancel into one sum
_HUGE = 1e30  # masks are filled with numbers beyond this, which would drown all others


@dataclass(frozen=True)
class Digest:
    """Stands for a tensor that is too large to keep."""

    shape: torch.Size
    values: Tensor
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> Digest:
        tensor = tensor.detach().to_padded_tensor(0) if tensor.is_nested else tensor.detach().to_dense()
        if tensor.is_floating_point() and tensor.dim():
            tensor = torch.where(tensor.abs() < min(_HUGE, torch.finfo(tensor.dtype).max), tensor, 0)
        return cls(tensor.shape, folded(tensor), tensor.dtype)


@dataclass(frozen=True)
class Outcome:
    """What one run gave. All of it is on the host.

    Attributes:
        outputs: The digests of what it returned.
        gradients: Those of the model's parameters that got one, whole or `folded`.
        state: The digests of the model's attributes that it changed, by name.
    """

    outputs: Mapping[Path, Any]
    gradients: Mapping[str, Tensor]
    state: Mapping[str, Mapping[Path, Any]]

    @property
    def loss(self) -> float:
        return float(self.outputs[()].values)

    def evidence(self, like: Outcome) -> Tensor:
        """What best shows how a loss is weighted. Rows differ far more in their gradients than in loss."""
        parts = [self.gradients.get(name, torch.zeros_like(each)) for name, each in like.gradients.items()]
        return torch.cat(parts) if parts else self.outputs[()].values


def folded(tensor: Tensor) -> Tensor:
    """A short vector on the host, linear in the tensor, whose relative error is about the tensor's own."""
    flat = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).flatten()
    if len(flat) <= _WIDTH:
        return flat.cpu().double()
    wide = torch.promote_types(flat.dtype, torch.float32)
    body, tail = flat.split([len(flat) - len(flat) % _WIDTH, len(flat) % _WIDTH])
    # Without signs, what all the numbers have in common would add up and drown their differences.
    signs = torch.randint(
        2, (len(body) // _WIDTH, 1), generator=torch.Generator().manual_seed(0), device="cpu"
    )
    signed = body.view(-1, _WIDTH) * (2 * signs - 1).to(body.device, torch.int8)
    sums = signed.sum(0, dtype=wide) + functional.pad(tail.to(wide), (0, _WIDTH - len(tail)))
    return sums.cpu().double()


def digests(tree: Any) -> dict[Path, Any]:
    """Tensors become digests and plain values stay. Of anything else only the type is kept."""
    return {
        path: Digest.of(leaf) if isinstance(leaf, Tensor) else leaf if type(leaf) in SCALARS else type(leaf)
        for path, leaf in named_leaves(tree, caches=True)
    }


def tolerance_for(model: nn.Module, plan: Plan, dtypes: Iterable[torch.dtype]) -> float:
    """The largest relative error of a gradient that rounding explains, in a run that computed in `dtypes`."""
    dtypes = {*dtypes, *(parameter.dtype for parameter in model.parameters())}
    dtypes |= {
        getattr(module, "compute_dtype", torch.float64) for module in model.modules()
    }  # as in bitsandbytes
    uses_cudnn = any(isinstance(each, nn.RNNBase) or hasattr(each, "kernel_size") for each in model.modules())
    on_cuda = any(device.type == "cuda" for device in plan.devices)
    if on_cuda and (uses_cudnn or torch.backends.cuda.matmul.fp32_precision == "tf32"):
        dtypes.add(torch.float16)  # TF32 has as few digits, and convolutions use it by default
    return max((_TOLERANCES[dtype] for dtype in dtypes if dtype in _TOLERANCES), default=1e-3)


def gradient_errors(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    """The norm of each difference over the expected norm. A gradient that is missing counts as zero."""

    def wide(gradients: Mapping[str, Tensor], name: str) -> Tensor:
        gradient = gradients.get(name, torch.zeros((), device="cpu"))
        return gradient.to(torch.promote_types(gradient.dtype, torch.float32))

    norms = {name: float(torch.linalg.vector_norm(wide(expected, name))) for name in {**expected, **found}}
    floor = _NOISE * max(norms.values(), default=0.0) or math.ulp(0)
    return {
        name: float(torch.linalg.vector_norm(wide(found, name) - wide(expected, name))) / max(norm, floor)
        for name, norm in norms.items()
    }


def difference(
    found: Outcome, expected: Outcome, tolerance: float, matters: Callable[[str], bool]
) -> str | None:
    """The name of something in which the two differ. `matters(name)` says whether an attribute counts."""
    if (path := _first_to_differ(found.outputs, expected.outputs, tolerance)) is not None:
        return describe(path, "output") if path else "the result"
    errors = gradient_errors(found.gradients, expected.gradients)
    if differing := [name for name, error in errors.items() if not error <= tolerance]:
        return f"the gradient of {differing[-1]}"  # those before it may only have inherited the difference
    for name in filter(matters, {**expected.state, **found.state}):
        one, other = found.state.get(name, {}), expected.state.get(name, {})
        # Other objects, such as the hooks that a model installs on first use, are made anew in each run.
        is_data = not all(isinstance(value, type) for value in (*one.values(), *other.values()))
        if is_data and _first_to_differ(one, other, tolerance) is not None:
            return f"what the call leaves in {name}"
    return None


def _first_to_differ(
    found: Mapping[Path, Any], expected: Mapping[Path, Any], tolerance: float
) -> Path | None:
    for path in {**expected, **found}:
        if path not in found or path not in expected or not are_close(found[path], expected[path], tolerance):
            return path
    return None


def are_close(found: Any, expected: Any, tolerance: float) -> bool:
    """For two of `digests`' values. They have been rounded less often than a gradient, so may differ less."""
    if isinstance(found, float) and isinstance(expected, float):
        found, expected = Digest.of(torch.tensor(found)), Digest.of(torch.tensor(expected))
    if not (isinstance(found, Digest) and isinstance(expected, Digest)):
        return type(found) is type(expected) and found == expected
    if found.shape != expected.shape:
        return False
    one, other = (
        found.values.nan_to_num(_HUGE, _HUGE, -_HUGE),
        expected.values.nan_to_num(_HUGE, _HUGE, -_HUGE),
    )
    return float((one - other).norm()) <= tolerance / 3 * max(float(other.norm()), _NOISE)
