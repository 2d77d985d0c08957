"""Time splitting and joining 100 tensors against the bare torch calls, and scheduling against its length.

    python -m benchmarks.split_join [--rounds 31]

Each figure is the median ratio of alternating runs, in CPU time on one thread, with its quartiles.
"""

import argparse
import gc
import time

import torch
from torch import nn

from benchmarks.speed.timing import alternate, ratio, spread
from pipehelper import PipelineHelper
from pipehelper.batch import cut, join

LEAVES, ROWS, CHUNKS = 100, 32, 8
TARGET = 1.5


def cpu_seconds(runs, rounds):
    return alternate(runs, rounds, warmup=1, repeat=5, clock=time.process_time)


def contests(shape, nested):
    tensors = [torch.randn(ROWS, *shape) for _ in range(LEAVES)]
    if nested:  # As a decoder's cache is.
        batch = {i: {"key": tensors[2 * i], "value": tensors[2 * i + 1]} for i in range(LEAVES // 2)}
    else:
        batch = {f"leaf{i}": tensor for i, tensor in enumerate(tensors)}
    size = ROWS // CHUNKS

    def bare_split():
        return [torch.split(tensor, size) for tensor in tensors]

    def bare_cat():
        return [torch.cat(parts) for parts in pieces]

    pieces, chunks, rows = bare_split(), PipelineHelper.split(batch, size), [size] * CHUNKS
    torch.testing.assert_close(PipelineHelper.join(chunks), batch)
    torch.testing.assert_close(join(cut(batch, CHUNKS).chunks, rows), batch)
    return {
        "PipelineHelper.split": (lambda: PipelineHelper.split(batch, size), bare_split),
        "PipelineHelper.join": (lambda: PipelineHelper.join(chunks), bare_cat),
        "Pipeline's cut": (lambda: cut(batch, CHUNKS), bare_split),
        "Pipeline's join": (lambda: join(chunks, rows), bare_cat),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=31, help="pairs of runs for each figure")
    rounds = max(1, parser.parse_args().rounds)
    torch.set_num_threads(1)
    gc.disable()  # As timeit does: a collection would land on either side by chance.

    print(f"{LEAVES} tensors of {ROWS} rows in {CHUNKS} chunks; the target is {TARGET}x\n")
    print(f"{'batch':<12}{'row':<11}{'call':<22}{'bare':>10}   ratio (quartiles)")
    for nested in (False, True):
        for shape in [(8,), (16, 64)]:
            for name, (ours, bare) in contests(shape, nested).items():
                seconds = cpu_seconds({"ours": ours, "bare": bare}, rounds)
                base, cost = spread(seconds["bare"]).median, ratio(seconds["ours"], seconds["bare"])
                verdict = "  missed" if cost.median > TARGET else ""
                print(
                    f"{'50 dicts' if nested else 'one dict':<12}{list(shape)!s:<11}{name:<22}"
                    f"{base * 1e6:>7.0f} us   {cost:.2f}{verdict}"
                )

    layers = [nn.Identity() for _ in range(8)]
    for index, layer in enumerate(layers):
        layer._mp_gpu = f"cuda:{index}"
    print("\nschedule_work_items, 8 stages")
    runs = {
        str(count): lambda count=count: list(PipelineHelper.schedule_work_items(layers, range(count)))
        for count in (100, 1000, 10_000)
    }
    for count, seconds in cpu_seconds(runs, min(rounds, 5)).items():
        each = spread(1e6 * total / (int(count) * len(layers)) for total in seconds)
        print(f"{count:>7} chunks: {each:.2f} us an item")


if __name__ == "__main__":
    main()
