"""Time a step whose layers are so small that the host is the limit, against a plain loop over its chunks.

It needs only torch, so it also runs on free-threaded Python.
"""

from __future__ import annotations

import copy
import sys
from argparse import ArgumentParser
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.speed import check, machine
from benchmarks.speed.timing import alternate, ratio, spread
from pipehelper import Pipeline
from pipehelper.cli.arguments import count

_WIDTH, _RANK, _LENGTH = 16, 4, 8


class _Adapted(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.base = nn.Linear(inputs, outputs, bias=False).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, _RANK, bias=False), nn.Linear(_RANK, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + 2 * self.up(self.down(x))


class _Block(nn.Module):
    """A Llama layer with LoRA on each of its seven products."""

    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (_Adapted(_WIDTH, _WIDTH) for _ in range(4))
        self.gate, self.up = (_Adapted(_WIDTH, 2 * _WIDTH) for _ in range(2))
        self.down = _Adapted(2 * _WIDTH, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        normed = functional.rms_norm(x, [_WIDTH])
        heads = self.query(normed), self.key(normed), self.value(normed)
        x = x + self.out(functional.scaled_dot_product_attention(*heads, is_causal=True))
        normed = functional.rms_norm(x, [_WIDTH])
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


def _loss(model: nn.Module, x: Tensor) -> Tensor:
    return model(x).square().mean()


def main(arguments: Sequence[str] | None = None) -> None:
    parser = ArgumentParser(prog="python -m benchmarks.host_bound", description=__doc__)
    for name, default in {"layers": 16, "workers": 8, "chunks": 16, "rounds": 41}.items():
        parser.add_argument(f"--{name}", type=count, default=default, help="default: %(default)s")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    model = nn.Sequential(*(_Block() for _ in range(options.layers)))
    twin, x = copy.deepcopy(model), torch.randn(options.chunks, _LENGTH, _WIDTH)

    def looped() -> None:
        twin.zero_grad()
        for chunk in x.split(1):
            (_loss(twin, chunk) / len(x)).backward()

    def pipelined() -> None:
        model.zero_grad()
        pipe.forward_backward(x, _loss)

    with machine.intra_op_threads(1), Pipeline(model, ["cpu"] * options.workers, chunks=len(x)) as pipe:
        seconds = alternate({"loop": looped, "pipeline": pipelined}, options.rounds)
    if not (error := check.error(check.gradients(model), dict(check.gradients(twin)))) <= check.TOLERANCE:
        raise SystemExit(f"The gradient differs from the loop's by {error:.2%}.")
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    python = f"Python {sys.version.split()[0]} {'with' if has_gil else 'without'} the GIL"
    print(f"{machine.describe(pipe.plan.devices)}, {python}")
    share = ratio(seconds["pipeline"], seconds["loop"])
    print(f"A step takes {share:.2f} of the loop's {spread(seconds['loop']).median:.2f} s.")


if __name__ == "__main__":
    main()
