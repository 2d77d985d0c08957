"""Objects that stand in for a module's `forward`, on the instance.

Hooks would miss `layer.forward(x)` and switch off fused paths. Closures would break pickling, and leave a
deep copy computing with the original's weights.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import nn

from pipehelper import _torch
from pipehelper._pickling import Stored

PARALLEL_SLOTS = ("generate", _torch.APPLY)  # only a parallelized model has these
_SLOTS = ("forward", _torch.COMPILED_CALL, *PARALLEL_SLOTS)


class Forward(Stored):
    """Takes the place of whatever `slot` held, and calls it as `inner`. `method` is what it stands for."""

    method: ClassVar[str] = "forward"

    def __init__(self, module: nn.Module, slot: str = "forward") -> None:
        self._module = weakref.ref(module)  # weakly, so that a dropped model is freed at once
        self.replaced: Callable[..., Any] | None = vars(module).get(slot)
        if _torch.is_scripted(module) and hasattr(module, slot):
            self.replaced = getattr(module, slot)  # a scripted module's class has no forward
        vars(module)[slot] = self

    @property
    def module(self) -> Any:
        return self._module()

    def inner(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        module: Any = self._module()
        return getattr(type(module), self.method)(module, *args, **kwargs)

    __call__ = inner

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For `inspect.signature`, from which transformers learns what a model accepts."""
        return self.replaced or getattr(type(self.module), self.method).__get__(self.module)

    @property
    def __name__(self) -> str:
        return self.method

    def _fields(self) -> dict[str, Any]:
        return {**vars(self), "_module": self.module}

    def _load(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields, _module=weakref.ref(fields["_module"]))


def remove_forwards(model: nn.Module, slots: Sequence[str] = _SLOTS) -> None:
    """Give every module back the methods that it came with."""
    for module in model.modules():
        for slot in slots:
            while isinstance(ours := vars(module).get(slot), Forward):
                if ours.replaced is None:
                    del vars(module)[slot]
                else:
                    vars(module)[slot] = ours.replaced
