"""Whether a long run stays flat, and whether ten times the layers, chunks or leaves costs ten times as much.

Run as `python -m benchmarks.long_run`. It uses the tests' virtual devices, whose memory is counted exactly.
"""

from __future__ import annotations

import argparse
import gc
import random
import statistics
import threading
import time
import tracemalloc

import psutil
import torch

from pipehelper import Pipeline
from tests import support, vdev

DEVICES = [f"vdev:{index}" for index in range(4)]
USUAL = {"layers": 16, "chunks": 8, "leaves": 10}


def long_run(steps: int) -> None:
    rng, model = random.Random(0), support.LanguageModel(4, dropout=0.1)
    pipe, optimizer = Pipeline(model, DEVICES, chunks=4), torch.optim.AdamW(model.parameters())
    print("| Steps | Device bytes | Process MiB | Python objects | Threads |\n|---|---|---|---|---|")
    for step in range(1, steps + 1):
        pipe.forward_backward(support.tokens(rng.randint(1, 9), rng.randint(2, 40)), support.language_loss)
        optimizer.step()
        optimizer.zero_grad()
        if step % max(1, steps // 5) == 0 or step == steps // 20:
            held = sum(torch.accelerator.memory_allocated(device) for device in DEVICES)
            resident = psutil.Process().memory_info().rss / 2**20
            gc.collect()
            objects, threads = len(gc.get_objects()), threading.active_count()
            print(f"| {step} | {held} | {resident:.0f} | {objects} | {threads} |")


def cost(layers: int, chunks: int, leaves: int) -> tuple[float, int]:
    """The processor time of a step, and its peak of Python and device memory."""
    batch = {**support.tokens(chunks), "more": [torch.zeros(chunks, 2) for _ in range(leaves - 2)]}
    with Pipeline(support.LanguageModel(layers), DEVICES, chunks=chunks, schedule="1f1b") as pipe:
        seconds = []
        for _ in range(8):
            start = time.process_time()
            pipe.forward_backward(batch, support.language_loss)
            seconds.append(time.process_time() - start)
        for device in DEVICES:
            torch.accelerator.reset_peak_memory_stats(device)
        tracemalloc.start()
        pipe.forward_backward(batch, support.language_loss)
        peak = tracemalloc.get_traced_memory()[1] + sum(map(torch.accelerator.max_memory_allocated, DEVICES))
        tracemalloc.stop()
    return statistics.median(seconds[1:]), peak


def scaling() -> None:
    print("\n| Ten times the | Time | Memory |\n|---|---|---|")
    for name, usual in USUAL.items():
        (seconds, peak), (more_seconds, more_peak) = cost(**USUAL), cost(**{**USUAL, name: 10 * usual})
        ratios = f"{more_seconds / seconds:.1f}x | {more_peak / peak:.1f}x"
        print(f"| {name} ({usual} to {10 * usual}) | {ratios} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    torch.set_num_threads(1)
    vdev.install(8)
    long_run(parser.parse_args().steps)
    scaling()
