"""An optimizer's state must lie with its parameters, but a framework may move all of it to one device.

Lightning does so when it resumes. We never see the optimizer, so one hook looks at every optimizer's step.
"""

from __future__ import annotations

import weakref
from functools import cache
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

_models: weakref.WeakSet[nn.Module] = weakref.WeakSet()


def keep_state_with_parameters(model: nn.Module) -> None:
    """From now on, each optimizer's step begins by bringing back the state of this model's parameters."""
    _models.add(model)
    _register()


@cache
def _register() -> None:
    register_optimizer_step_pre_hook(_bring_back)


def _bring_back(optimizer: Optimizer, *_: Any) -> None:
    # State on the host stays there, since step counts and offloaded moments are meant to.
    strays = [
        (parameter, state, key)
        for parameter, state in (optimizer.state.items() if _models else ())
        if isinstance(parameter, Tensor) and isinstance(state, dict)
        for key, value in state.items()
        if isinstance(value, Tensor) and not value.is_cpu and value.device != parameter.device
    ]
    ours = {parameter for model in list(_models) for parameter in model.parameters()} if strays else ()
    for parameter, state, key in strays:
        if parameter in ours:
            state[key] = state[key].to(parameter.device)
