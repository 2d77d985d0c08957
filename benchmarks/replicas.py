"""What averaging gradients costs: a step of replicas beside one of DistributedDataParallel.

    python -m benchmarks.replicas

Each rank is one process with one CPU worker, so that only the reduction differs. They talk over gloo on
this machine. The exit status is 1 if a step takes more than 1.1 times DDP's.
"""

from __future__ import annotations

import argparse
import copy
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial

import torch
from torch import distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.speed import machine
from benchmarks.speed.processes import Processes
from benchmarks.speed.timing import alternate, ratio, spread
from benchmarks.speed.transformer import VOCABULARY, Transformer
from pipehelper import Pipeline

LIMIT = 1.1
# Width, blocks, and each rank's rows and their length. With few tokens, the reduction is much of a step.
CASES = [(256, 8, 8, 128), (512, 8, 2, 64)]
QUICK = [(64, 2, 2, 8)]


class Rank:
    def __init__(self, rank: int, size: int, store: str) -> None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        torch.set_num_threads(1)
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)

    def time(self, case: tuple[int, int, int, int], rounds: int) -> dict[str, list[float]]:
        return measure(dist.group.WORLD, case, rounds)


def measure(group: dist.ProcessGroup, case: tuple[int, int, int, int], rounds: int) -> dict[str, list[float]]:
    width, depth, rows, length = case
    torch.manual_seed(0)
    original = Transformer(width, depth, scores=False)
    alone, wrapped, placed = (copy.deepcopy(original) for _ in range(3))
    torch.manual_seed(group.rank())
    batch = dict(zip(("input_ids", "labels"), torch.randint(VOCABULARY, (2, rows, length)), strict=True))
    ddp = DistributedDataParallel(wrapped, process_group=group)
    pipe = Pipeline(placed, ["cpu"], chunks=1, process_group=group)

    def step(model: nn.Module, backward: Callable[[], object]) -> None:
        model.zero_grad()
        backward()
        dist.all_reduce(torch.zeros(1), group=group)  # a step lasts until its slowest rank is done

    runs = {
        "no reduction": partial(step, alone, lambda: alone(**batch)["loss"].backward()),
        "DDP": partial(step, wrapped, lambda: ddp(**batch)["loss"].backward()),
        "replicas": partial(step, placed, lambda: pipe.forward_backward(batch)),
    }
    seconds = alternate(runs, rounds, warmup=2)
    for ours, theirs in zip(placed.parameters(), wrapped.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=13)
    parser.add_argument("--quick", action="store_true", help="a tiny model, to see that the benchmark runs")
    options = parser.parse_args()
    if options.ranks < 2 or options.rounds < 1:
        parser.error("it takes at least 2 ranks and 1 round")

    print(f"Real CPU, gloo: {machine.describe([torch.device('cpu')] * options.ranks)}")
    print(f"Medians and quartiles of {options.rounds} alternating rounds; gradients checked against DDP's.\n")
    print("| model and each rank's batch | no reduction, ms | DDP, ms | replicas, ms | replicas / DDP |")
    print("|---|---|---|---|---|")
    worst = 0.0
    with tempfile.TemporaryDirectory() as folder:
        builders = [partial(Rank, rank, options.ranks, f"{folder}/store") for rank in range(options.ranks)]
        with Processes(builders) as ranks:
            for case in QUICK if options.quick else CASES:
                seconds = ranks.call("time", case, options.rounds)[0]
                times = [f"{spread(1e3 * s for s in column):.0f}" for column in seconds.values()]
                relative = ratio(seconds["replicas"], seconds["DDP"])
                title = "{1} blocks of width {0}, {2} rows of {3} tokens".format(*case)
                print(f"| {title} | {' | '.join(times)} | {relative:.2f} |", flush=True)
                worst = max(worst, relative.median)
    return int(worst > LIMIT and not options.quick)


if __name__ == "__main__":
    sys.exit(main())
