"""A contest on four simulated GPUs, with models of published shapes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock

import diffusers
import torch
from torch import nn

from benchmarks.simulation import Machine, build, simulate_loop, virtual_gpus
from benchmarks.simulation.models import blank, settings_of
from benchmarks.speed.machine import intra_op_threads
from benchmarks.workflows.as_on_cuda import trainers_as_on_cuda
from benchmarks.workflows.contest import SPECIAL_TOKENS, Contest, Setup
from pipehelper import Pipeline
from pipehelper.check.joins import LearningJoiner

COLUMNS = (
    "device_map, s",
    "Speed-up",
    "With a free host",
    "Balance",
    "Devices busy",
    "Host busy",
    "Host, s",
    "Under device_map, s",
)
WARMUP = 3  # the auto schedule measures two steps, and under SFT's trainer the first is not one of them
_GPUS = 4
_FREE_HOST = Machine(host_scale=0, launch=0)
_LLAMA = "llama-8b"
_WIDTHS = ("hidden_size", "intermediate_size", "vocab_size", "num_attention_heads", "num_key_value_heads")


@dataclass(frozen=True)
class PublishedShapes(Setup):
    """Llama 3.1 8B and the transformer of FLUX.1 schnell. `layers` and `width` scale both alike."""

    layers: int = 32
    length: int = 2048
    width: int = 4096

    dtype = torch.bfloat16
    prompt_length = 512  # Flux's pipeline pads every prompt to that

    @property
    def image_side(self) -> int:
        return 16 * int((2 * self.length) ** 0.5)  # 1,024 pixels by default

    def __str__(self) -> str:
        side = self.image_side
        return f"{self.layers} layers of width {self.width}, {self.length} tokens, {side} x {side} pixels"

    def llama(self) -> nn.Module:
        sizes = {name: self._narrowed(settings_of(_LLAMA)[name]) for name in _WIDTHS}
        return build(_LLAMA, num_hidden_layers=self.layers, **sizes, **SPECIAL_TOKENS)

    def flux(self) -> nn.Module:
        double = max(1, 19 * self.layers // PublishedShapes.layers)
        sizes = {"num_attention_heads": self._narrowed(24), "joint_attention_dim": self._narrowed(4096)}
        make = partial(
            diffusers.FluxTransformer2DModel, num_layers=double, num_single_layers=2 * double, **sizes
        )
        return blank(lambda: make().to(self.dtype))

    def _narrowed(self, size: int) -> int:
        return max(1, size * self.width // PublishedShapes.width)


@contextmanager
def gpus() -> Iterator[list[torch.device]]:
    """Build and time a contest inside the block."""
    # All outputs are zeros here. The check takes that as no evidence, and would neither cut nor trim a call.
    rows_differ = property(lambda _: True, lambda *_: None)
    with (
        intra_op_threads(1),  # the host's time is that of the threads that launch
        virtual_gpus(_GPUS) as devices,
        trainers_as_on_cuda(devices[0]),
        mock.patch.object(LearningJoiner, "saw_rows_differ", rows_differ, create=True),
        mock.patch("pipehelper.check.trimmer.ends_in_zeros", return_value=True),
    ):
        yield devices


def row(name: str, contest: Contest, warmup: int) -> tuple[str, ...]:
    ours, pipe = simulate_loop(contest.ours.loop, warmup=warmup), Pipeline.of(contest.model)
    if pipe.fallbacks:
        raise SystemExit(f"{name}: zeros may have misled the check. {pipe.fallbacks[0]}")
    stock = simulate_loop(contest.stock.loop, warmup=min(1, warmup))  # it has no schedule to tune
    return (
        f"{stock.seconds:.2f}",
        f"{stock.seconds / ours.seconds:.2f}",
        f"{stock.seconds_on(_FREE_HOST) / ours.seconds_on(_FREE_HOST):.2f}",
        " ".join(map(str, pipe.plan.balance)),
        " ".join(f"{share:.0%}" for share in ours.busy.values()),
        f"{ours.host:.0%}",
        f"{ours.host * ours.seconds:.2f}",
        f"{stock.host * stock.seconds:.2f}",
    )
