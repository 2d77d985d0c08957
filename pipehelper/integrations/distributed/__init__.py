"""Train an unmodified model with one stage on each rank, on `torch.distributed.pipelining`."""

from pipehelper.integrations.distributed.checkpoint import load, save
from pipehelper.integrations.distributed.stages import Stages

__all__ = ["Stages", "load", "save"]
