"""Several pipelines that train one model, each on its own part of the batch. Private."""

from pipehelper.replicas.channel import RELAY_BYTES
from pipehelper.replicas.replicas import Replicas, has_no_rows
from pipehelper.replicas.startup import Startup

__all__ = ["RELAY_BYTES", "Replicas", "Startup", "has_no_rows"]
