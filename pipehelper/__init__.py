"""Pipeline parallelism in one process, for unmodified PyTorch models."""

from pipehelper._version import __version__
from pipehelper.batch import Along, Chunks, Whole
from pipehelper.batch_size import ConstantBatchSize, RampUpBatchSize
from pipehelper.checkpoint import load_checkpoint, save_checkpoint
from pipehelper.helper import PipelineHelper, PipelineWorkItem
from pipehelper.pipeline import Pipeline
from pipehelper.placement import Plan
from pipehelper.runtime.profile import Profile
from pipehelper.training import StepResult
from pipehelper.verification import Verification

__all__ = [
    "Along",
    "Chunks",
    "ConstantBatchSize",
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
    "save_checkpoint",
]
