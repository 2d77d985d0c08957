"""Change what a tensor holds, and keep the object."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from pipehelper._torch import swap_contents


def fill(tensor: Tensor, contents: Tensor) -> None:
    """Give a tensor other contents, on any device. Whoever holds the object sees them."""
    if type(contents) is not Tensor:  # setting `.data` would not replace a subclass's inner tensors
        contents = nn.Parameter(contents, False) if isinstance(tensor, nn.Parameter) else contents
        torch.utils.swap_tensors(tensor, contents.requires_grad_(tensor.requires_grad))
    elif tensor.is_meta or contents.is_meta:  # `.data` cannot move to or from the meta device
        swap_contents(tensor, contents.detach().requires_grad_(tensor.requires_grad))
    else:
        tensor.data = contents
