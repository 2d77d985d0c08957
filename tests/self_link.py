"""Makes stages that share an accelerator send their activations over a link from that device to itself.

The runtime copies nothing between such stages, so on one card its copy streams would never run. This hook
copies a stage's input as if it came from another card: on the link's stream, started before the wait for the
turn, received after it, and with the gradient going back the same way.
"""

from contextlib import contextmanager
from unittest import mock

from torch import Tensor, nn

from pipehelper import _torch
from pipehelper.batch import tensors
from pipehelper.runtime.context import LayerHook
from pipehelper.runtime.memory.aliases import is_plain
from pipehelper.runtime.memory.links import Link
from pipehelper.runtime.run_config import RunConfig


@contextmanager
def self_links():
    """Every pipelined step inside the block gets the hook."""
    hooks_for, copy = RunConfig.hooks_for, Link._copy

    def copy_even_at_home(link, tensor):
        return tensor.clone() if link.source == link.target else copy(link, tensor)

    with (
        mock.patch.object(RunConfig, "hooks_for", lambda *args: [SelfLink(), *hooks_for(*args)]),
        mock.patch.object(Link, "_copy", copy_even_at_home),
    ):
        yield


class SelfLink(LayerHook):
    def __init__(self):
        self._pending = []

    def before_layer(self, call):
        context = call.context
        if context.cursor is None or call.stage in (None, context.cursor.stage) or call.layer.is_outer:
            return
        if call.device == context.device and call.device.type != "cpu":
            self._pending = context.activations.send(_input_of(call), call.device)

    def run_layer(self, proceed, call):
        pending, self._pending = self._pending, []
        if pending:
            # The cache repeats on the original whatever the layer writes to the copy.
            call.context.activations.receive(pending)
            call.args = (call.context.activations.find(call.args[0], call.device), *call.args[1:])
        return proceed(call)


def _input_of(call):
    """The first argument, unless another shares its memory: a copy of one alone would part the two."""
    if not call.args or not isinstance(first := call.args[0], Tensor) or isinstance(first, nn.Parameter):
        return []
    if first.device != call.device or not is_plain(first):
        return []
    others = filter(is_plain, tensors((call.args[1:], call.kwargs)))
    return [] if any(_torch.share_memory(first, other) for other in others) else [first]
