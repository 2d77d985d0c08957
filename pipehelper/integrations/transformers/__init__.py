"""Load, train and generate with Hugging Face transformers. It needs the `transformers` extra."""

from typing import TYPE_CHECKING, Any

from pipehelper.integrations._extras import require

require("transformers")

from pipehelper.integrations.transformers.loading import load  # noqa: E402

if TYPE_CHECKING:
    from pipehelper.integrations.transformers.trainer import PipelineTrainer

__all__ = ["PipelineTrainer", "load"]


def __getattr__(name: str) -> Any:
    if name != "PipelineTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("accelerate", "transformers")
    from pipehelper.integrations.transformers import trainer  # seconds that planning and loading need not pay

    return trainer.PipelineTrainer
