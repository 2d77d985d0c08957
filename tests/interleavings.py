"""Random models, placements and schedules under shuffled thread timing, each against the unsplit model.

The tests run a few hundred cases. For more: `python -m tests.interleavings --cases 10000`.
"""

import argparse
import copy
import random
import sys
import time
import warnings
from contextlib import contextmanager

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pipehelper import Chunks, Pipeline, schedules
from tests import support, vdev

WIDTH = 4


class _Dawdle(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, pause):
        ctx.pause = pause
        pause()
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.pause()
        return gradient, None


class Layer(nn.Module):
    def __init__(self, rng, pause):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, bias=rng.random() < 0.5)
        self.activation = rng.choice([nn.Tanh(), nn.ReLU(inplace=True), nn.LayerNorm(WIDTH)])
        self.dropout = nn.Dropout(0.0)
        self.pause = pause

    def forward(self, x, side):
        return self.dropout(self.activation(_Dawdle.apply(self.linear(x), self.pause))) + 0.5 * x * side


class Model(nn.Module):
    """Ties, frozen layers, long skips, checkpoints, a second pass, and layers that some chunks skip."""

    def __init__(self, rng, layers, pause):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(Layer(rng, pause) for _ in range(layers))
        self.last = nn.Linear(WIDTH, WIDTH)
        linears = [self.first, *(layer.linear for layer in self.layers), self.last]
        if rng.random() < 0.4:
            one, other = rng.sample(linears, 2)
            one.weight = other.weight
        for linear in linears[: rng.choice([0, 0, 1, layers // 2])]:
            linear.requires_grad_(False)
        self.skips = {rng.randrange(layers) for _ in range(rng.randrange(3))}
        self.optional = set(rng.sample(range(layers), rng.choice([0, 0, layers // 2])))
        self.checkpointed = set(rng.sample(range(layers), rng.choice([0, 0, 0, layers // 2])))
        self.passes = rng.choice([1, 1, 1, 2])

    def forward(self, x, flags):
        side = x.sigmoid()
        x = start = self.first(x)
        for index, layer in [*enumerate(self.layers)] * self.passes:
            if index in self.optional and not flags[0][index]:
                continue
            x = (
                checkpoint(layer, x, side, use_reentrant=False)
                if index in self.checkpointed
                else layer(x, side)
            )
            if index in self.skips:
                x = x + start
        return self.last(x)


def loss(model, chunk):
    return (model(chunk["x"], chunk["flags"]) - chunk["y"]).square().mean()


def run_case(seed, accelerators):
    rng, timing = random.Random(seed), random.Random(seed)
    torch.manual_seed(seed)
    workers, schedule = rng.randint(1, 4), rng.choice(support.SCHEDULES)
    pool = rng.choice([["cpu"], accelerators, accelerators, ["cpu", *accelerators]])
    devices = (
        rng.sample(pool, workers) if len(pool) > 1 and rng.random() < 0.8 else rng.choices(pool, k=workers)
    )
    stages = len(schedules.layout(schedule, workers))
    balance = [rng.choice([1, 1, 2]) for _ in range(stages)]
    model = Model(rng, sum(balance), lambda: time.sleep(timing.choice([0, 0, 0, 1e-5, 3e-4]))).double()
    chunks = [_chunk(rng, sum(balance)) for _ in range(rng.randint(1, 6))]
    rows = sum(len(chunk["x"]) for chunk in chunks)
    reference = copy.deepcopy(model)
    for chunk in chunks:
        (2 * loss(reference, chunk) * len(chunk["x"]) / rows).backward()

    recompute = rng.choice([False, False, True, 2])
    with Pipeline(
        model, devices, schedule=schedule, balance=balance, recompute=recompute, timeout=60
    ) as pipe:
        for _ in range(2):
            pipe.forward_backward(Chunks(chunks), loss)
        support.assert_same_gradients(model, reference, rtol=1e-9, atol=1e-11)
        if schedule != "auto" and rng.random() < 0.3:
            _check_that_dropout_repeats(pipe, chunks, seed)


def _check_that_dropout_repeats(pipe, chunks, seed):
    for layer in pipe.model.layers:
        layer.dropout.p = 0.3
    runs = []
    for _ in range(3):
        torch.manual_seed(seed)
        pipe.model.zero_grad()
        pipe.forward_backward(Chunks(chunks), loss)
        runs.append(support.gradients(pipe.model))
    torch.testing.assert_close(runs[0], runs[1], rtol=1e-9, atol=1e-11)  # the first may plan for another path
    torch.testing.assert_close(runs[1], runs[2], rtol=0, atol=0)


def _chunk(rng, layers):
    x, y = torch.randn(2, rng.randint(1, 3), WIDTH, dtype=torch.float64)
    return {"x": x, "y": y, "flags": [tuple(rng.random() < 0.5 for _ in range(layers))]}


@contextmanager
def hasty_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        yield
    finally:
        sys.setswitchinterval(interval)


def run_cases(seeds, accelerators):
    with hasty_switches(), warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "The last . calls each ran as one chunk")  # some cases have one row
        for seed in seeds:
            try:
                run_case(seed, accelerators)
            except BaseException as error:
                error.add_note(f"To repeat it: python -m tests.interleavings --first {seed} --cases 1")
                raise


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    torch.set_num_threads(1)
    vdev.install(8)
    for seed in range(options.first, options.first + options.cases):
        run_cases([seed], [f"vdev:{index}" for index in range(4)])
        if races := vdev.take_races():
            sys.exit(f"Seed {seed}: {races[0]}")
    print(f"{options.cases} cases: no hang, no race, no differing gradient")


if __name__ == "__main__":
    main()
