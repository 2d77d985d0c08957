"""`Pipeline.generate`. Private."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from pipehelper.batch import leaves, map_tensors
from pipehelper.runtime.engine import Engine


def generate(engine: Engine, args: Any, kwargs: Any) -> Any:
    home = next((leaf.device for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor)), None)
    move, first = engine.wiring.links.move, engine.plan.stages[0].device
    args, kwargs = map_tensors(lambda tensor: move(tensor, first), (args, kwargs))
    output = engine.model.generate(*args, **kwargs)  # type: ignore[operator]
    return output if home is None else map_tensors(lambda tensor: move(tensor, home), output)
