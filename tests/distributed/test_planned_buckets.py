"""The plan of a replica leaves room for its buckets."""

import pytest
import torch

from pipehelper import Pipeline
from tests.distributed.ranks import on_ranks
from tests.support import mlp, pairs, squared_error


@pytest.mark.usefixtures("virtual")
@on_ranks(2)
def test_the_predicted_peak_covers_the_buckets(group):
    devices, batch = ["vdev:4", "vdev:5"], pairs(4, 128)
    options = {"chunks": 2, "optimizer": "sgd", "example": batch, "compute_loss": squared_error}
    alone = Pipeline(mlp(8, 128), ["cpu", "cpu"], **options).plan.memory
    before = torch.accelerator.memory_allocated(devices[1])
    torch.accelerator.reset_peak_memory_stats(devices[1])
    pipe = Pipeline(mlp(8, 128), devices, process_group=group, **options)
    pipe.forward_backward(batch, squared_error)
    first, last = pipe.plan.memory
    peak = torch.accelerator.max_memory_allocated(devices[1]) - before
    assert last.peak == pytest.approx(peak, rel=0.05) and alone[1].peak < 0.8 * peak
    assert first.activations == first.gradients + last.gradients, "it may have to send the other's buckets"
