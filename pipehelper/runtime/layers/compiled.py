"""Letting like layers share their compiled code."""

from __future__ import annotations

from torch import nn

from pipehelper.runtime.layers.batch_norm import BatchNormForward
from pipehelper.runtime.layers.embedding import EmbeddingForward
from pipehelper.runtime.layers.linear import LinearForward


def prepare_for_compiling(layer: nn.Module) -> None:
    """Dynamo then compiles a kind of layer once for each device and shape, and not once for each layer."""
    # It tells modules apart by the identity of such a stand-in, which does nothing in compiled code anyway.
    for module in layer.modules():
        forward = vars(module).get("forward")
        if (
            isinstance(forward, LinearForward | EmbeddingForward | BatchNormForward)
            and forward.replaced is None
        ):
            del vars(module)["forward"]
