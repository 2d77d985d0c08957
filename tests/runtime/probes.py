"""Layers that let a test act inside a step. They keep nothing on themselves, which would count as state."""

import threading

import torch
from torch import nn

from tests.support import WIDTH, squared_error


class _OnBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, action):
        ctx.action = action
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.action()
        return gradient, None


class Probe(nn.Module):
    """A linear layer that calls `action(phase, layer, chunk)`. Column 0 carries the chunk's number along."""

    def __init__(self, index, action):
        super().__init__()
        self.index, self.action, self.linear = index, action, nn.Linear(WIDTH, WIDTH - 1)

    def forward(self, x):
        chunk = int(x[0, 0].detach())
        self.action("recompute" if torch._C._current_graph_task_id() != -1 else "forward", self.index, chunk)
        y = _OnBackward.apply(self.linear(x).tanh(), lambda: self.action("backward", self.index, chunk))
        return torch.cat([x[:, :1].detach(), y], dim=1)


class Script:
    """The action of some probes, which a test may change between steps without touching the model."""

    def __init__(self):
        self.action = lambda *_: None

    def __call__(self, *where):
        self.action(*where)

    def __deepcopy__(self, memo):
        return Script()

    def model(self, layers):
        return nn.Sequential(*(Probe(index, self) for index in range(layers)))

    def loss(self, model, batch):
        loss = squared_error(model, batch)
        self("loss", None, int(batch[0][0, 0]))
        return loss

    def meet(self, *places):
        """From now on, fail unless all of `places` are under way at once."""
        barrier, met = threading.Barrier(len(places), timeout=20), []
        self.action = lambda *where: where in places and met.append(barrier.wait())
        return met


def numbered(chunks, rows=2):
    x, y = torch.randn(2, chunks * rows, WIDTH)
    x[:, 0] = torch.arange(chunks).repeat_interleave(rows)
    return x, y


def worker_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("pipehelper")}
