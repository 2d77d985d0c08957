"""Every private PyTorch name that pipehelper relies on, so that a new release is checked in one place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

BatchNorm = nn.modules.batchnorm._BatchNorm
NormBase = nn.modules.batchnorm._NormBase
no_function_modes = torch._C.DisableTorchFunction
push_function_mode = torch._C._push_on_torch_function_stack
pop_function_mode = torch._C._pop_torch_function_stack


def version(tensor: Tensor) -> int | None:
    """How often the tensor was written in place. Inference tensors keep no count."""
    return None if tensor.is_inference() else tensor._version


def registered_modules(module: nn.Module) -> dict[str, nn.Module | None]:
    """A module's children. Unlike `named_children`, it repeats one that is registered twice."""
    return module._modules


def move_own_tensors(module: nn.Module, device: torch.device | str) -> None:
    """Like ``module.to(device)``, but the submodules stay where they are."""
    nn.Module._apply(module, lambda tensor: tensor.to(device), recurse=False)
