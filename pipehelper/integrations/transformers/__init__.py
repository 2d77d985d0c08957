"""Load, train and generate with Hugging Face transformers. It needs the `transformers` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipehelper.integrations._extras import require

require("transformers")

from pipehelper.integrations.transformers.loading import load  # noqa: E402

if TYPE_CHECKING:
    from pipehelper.integrations.transformers.attachment import attach
    from pipehelper.integrations.transformers.trainer import PipelineTrainer

__all__ = ["PipelineTrainer", "attach", "load"]

# Importing `Trainer` takes seconds, which planning and loading need not pay.
_HOMES = {"PipelineTrainer": "trainer", "attach": "attachment"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("accelerate", "transformers")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
