"""On a Mac the trainer picks the GPU, while the pipeline has CPU workers. A virtual device stands in."""

import copy

import pytest
import torch
import transformers as hf

from pipehelper import Pipeline
from pipehelper.integrations.transformers import PipelineTrainer, attach
from tests.integrations import tiny
from tests.integrations.trainers import assert_same_run, texts, weights


@pytest.mark.parametrize("door", ["attach", "PipelineTrainer"])
def test_batches_stay_on_the_host_with_the_workers(arguments, virtual, door):
    model, cpus = tiny.llama(), ["cpu", "cpu"]
    start, data = weights(model), dict.fromkeys(["train_dataset", "eval_dataset"], texts())
    stock = hf.Trainer(copy.deepcopy(model), arguments(torch.device("cpu")), **data)
    stock.train(), stock.evaluate()

    hf_arguments = arguments(torch.device("vdev:0"))
    if door == "attach":
        ours = attach(hf.Trainer(model, hf_arguments, **data), cpus, chunks=2)
    else:
        ours = PipelineTrainer(Pipeline(model, cpus, chunks=2), hf_arguments, **data)
    assert ours.args.device.type == "vdev"
    with virtual.trace() as log:
        ours.train(), ours.evaluate()
    assert_same_run(ours, stock, start)
    uploads = [entry.shapes[0] for entry in log if entry.kind == "copy" and entry.source == "cpu"]
    assert [shape for shape in uploads if len(shape) > 1] == []
