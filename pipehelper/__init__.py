"""Pipeline parallelism in one process, for unmodified PyTorch models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipehelper._version import __version__

if TYPE_CHECKING:
    from pipehelper.batch import Along, Chunks, PerRow, Whole, register_type
    from pipehelper.batch_size import ConstantBatchSize, RampUpBatchSize
    from pipehelper.calls.training import StepResult
    from pipehelper.check.verification import Verification
    from pipehelper.checkpoint import load_checkpoint, save_checkpoint
    from pipehelper.helper import PipelineHelper, PipelineWorkItem
    from pipehelper.parallel import parallelize
    from pipehelper.pipeline import Pipeline
    from pipehelper.placement import Plan
    from pipehelper.runtime.timing.profile import Profile

__all__ = [
    "Along",
    "Chunks",
    "ConstantBatchSize",
    "PerRow",
    "Pipeline",
    "PipelineHelper",
    "PipelineWorkItem",
    "Plan",
    "Profile",
    "RampUpBatchSize",
    "StepResult",
    "Verification",
    "Whole",
    "__version__",
    "load_checkpoint",
    "parallelize",
    "register_type",
    "save_checkpoint",
]

# Imported on first use, so that `pipehelper.schedules` and its commands start without torch.
_HOMES = {
    "batch": ("Along", "Chunks", "PerRow", "Whole", "register_type"),
    "batch_size": ("ConstantBatchSize", "RampUpBatchSize"),
    "checkpoint": ("load_checkpoint", "save_checkpoint"),
    "helper": ("PipelineHelper", "PipelineWorkItem"),
    "parallel": ("parallelize",),
    "pipeline": ("Pipeline",),
    "placement": ("Plan",),
    "runtime.timing.profile": ("Profile",),
    "calls.training": ("StepResult",),
    "check.verification": ("Verification",),
}

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> Any:
        if name == "schedules":
            return import_module("pipehelper.schedules")
        for home, names in _HOMES.items():
            if name in names:
                return globals().setdefault(name, getattr(import_module(f"pipehelper.{home}"), name))
        raise AttributeError(f"module 'pipehelper' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "schedules"]
