"""Forward hooks that keep tensors for the code after a call, which would get one chunk's, or one for each."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.calls.functions import variables_of
from pipehelper.runtime.state.walk import Walk


def variables_of_hooks(model: nn.Module) -> list[Any]:
    """All that the model's forward hooks can name, apart from its own modules."""
    modules = list(model.modules())
    hooks = (hook for module in modules for table in _torch.registries(module)[2] for hook in table.values())
    own = set(map(id, modules))
    return list({id(x): x for hook in hooks for x in variables_of(hook) if id(x) not in own}.values())


def features_in(variables: list[Any]) -> dict[int, Tensor]:
    """The tensors in them, by id. Single numbers without a gradient are left out, as statistics."""
    found = (place.value for place in Walk().add_shallowly(variables).places)
    return {id(x): x for x in found if isinstance(x, Tensor) and (x.dim() or x.requires_grad)}
