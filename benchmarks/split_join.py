"""Time splitting and joining 100 tensors against the bare torch calls, and scheduling against its length.

    python benchmarks/split_join.py [--repeats 31]

Each figure is the median ratio of alternating runs, in CPU time on one thread, with its quartiles.
"""

import argparse
import gc
import statistics
import time

import torch
from torch import nn

from pipehelper import PipelineHelper
from pipehelper.batch import cut, join

LEAVES, ROWS, CHUNKS = 100, 32, 8
TARGET = 1.5


def seconds(work):
    start = time.process_time()
    for _ in range(5):
        work()
    return (time.process_time() - start) / 5


def compare(ours, bare, repeats):
    """The bare calls' median time, and the quartiles of our time over theirs."""
    ours(), bare()
    pairs = [(seconds(ours), seconds(bare)) for _ in range(repeats)]
    return statistics.median(b for _, b in pairs), statistics.quantiles([a / b for a, b in pairs], n=4)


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
    parser.add_argument("--repeats", type=int, default=31, help="pairs of runs for each figure, at least 2")
    repeats = max(2, parser.parse_args().repeats)
    torch.set_num_threads(1)
    gc.disable()  # As timeit does: a collection would land on either side by chance.

    print(f"{LEAVES} tensors of {ROWS} rows in {CHUNKS} chunks; the target is {TARGET}x\n")
    print(f"{'batch':<12}{'row':<11}{'call':<22}{'bare':>10}   ratio (quartiles)")
    for nested in (False, True):
        for shape in [(8,), (16, 64)]:
            for name, (ours, bare) in contests(shape, nested).items():
                base, (low, ratio, high) = compare(ours, bare, repeats)
                print(
                    f"{'50 dicts' if nested else 'one dict':<12}{list(shape)!s:<11}{name:<22}"
                    f"{base * 1e6:>7.0f} us   {ratio:.2f} ({low:.2f}-{high:.2f})"
                    + "  missed"
                    * (ratio > TARGET)
                )

    layers = [nn.Identity() for _ in range(8)]
    for index, layer in enumerate(layers):
        layer._mp_gpu = f"cuda:{index}"
    print("\nschedule_work_items, 8 stages")
    for count in (100, 1000, 10_000):
        spent = seconds(lambda count=count: list(PipelineHelper.schedule_work_items(layers, range(count))))
        print(f"{count:>7} chunks: {spent / (count * len(layers)) * 1e6:.2f} us an item")


if __name__ == "__main__":
    main()
