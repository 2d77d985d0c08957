from collections import Counter

import pytest
import torch
from torch import nn

from pipehelper import Pipeline
from pipehelper.schedules import NAMES, build, layout, workload
from tests.vdev._entry import device_of

DEVICES, CHUNKS, ROWS, TOKENS, WIDTH = 3, 4, 2, 5, 8


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.float32) for name in NAMES), ("1f1b", torch.bfloat16)]
)
def test_the_listed_bytes_are_those_that_the_runtime_moves(virtual, name, dtype):
    placement = layout(name, DEVICES)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, dtype=dtype) for _ in placement))
    batch = torch.randn(CHUNKS * ROWS, TOKENS, WIDTH, dtype=dtype)
    devices = [torch.device("vdev", index) for index in range(DEVICES)]
    with Pipeline(model, devices, chunks=CHUNKS, schedule=name, balance=[1] * len(placement)) as pipe:
        pipe.forward_backward(batch, lambda model, chunk: model(chunk).square().mean())
        with virtual.trace() as log:
            pipe.forward_backward(batch, lambda model, chunk: model(chunk).square().mean())

    moved = Counter()
    for entry in log:
        if entry.kind == "copy":
            link = device_of(entry.source), device_of(entry.target)
            if None not in link and link[0] != link[1]:
                moved[link] += entry.nbytes
    listed = Counter()
    sizes = {"hidden_size": WIDTH, "seq_length": TOKENS, "micro_batch": ROWS, "dtype": dtype}
    for rank in range(DEVICES):
        for event in workload(build(name, placement, CHUNKS), rank, **sizes):
            if event.type == "isend":
                listed[rank, event.peer] += event.bytes
    assert listed
    assert moved == listed
