"""Several pipelines that train one model, each on its own part of the batch. Private."""

from pipehelper.replicas.replicas import Replicas, has_no_rows
from pipehelper.replicas.startup import Startup

__all__ = ["Replicas", "Startup", "has_no_rows"]
