"""Several pipelines that train one model, each on its own part of the batch. Private."""

from pipehelper.replicas.channel import check_group
from pipehelper.replicas.replicas import Replicas, has_no_rows

__all__ = ["Replicas", "check_group", "has_no_rows"]
