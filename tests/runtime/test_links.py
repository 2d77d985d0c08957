"""What links and workers do for the sake of real cards, seen in the virtual devices' log."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from pipehelper import Pipeline
from pipehelper.runtime.memory import links
from tests.self_link import self_links
from tests.support import assert_trains_like_unsplit, mlp, pairs, squared_error

CPU, CARD = torch.device("cpu"), "vdev:0"


class Sources(TorchFunctionMode):
    """Notes the address of each tensor that is moved."""

    def __init__(self):
        super().__init__()
        self.addresses = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.to:
            self.addresses.append(args[0].data_ptr())
        return function(*args, **kwargs or {})


def test_a_pinned_batch_is_uploaded_from_where_it_is_and_may_then_be_refilled(virtual):
    batch = torch.arange(8.0).pin_memory()
    with virtual.trace() as log, Sources() as sources:
        copy = links.Links().move(batch, torch.device(CARD))
    assert sources.addresses == [batch.data_ptr()]
    (upload,), (wait,) = ([entry for entry in log if entry.kind == kind] for kind in ("copy", "host_sync"))
    assert wait.stream == upload.stream != "0/0", "the host waits for the upload, and not for compute"
    assert copy.tolist() == list(range(8))


def test_a_device_without_streams_gets_plain_copies(virtual, monkeypatch):
    """A virtual device stands in for Apple's GPU, on which `record_stream` raises."""
    monkeypatch.setattr(links, "_WITHOUT_STREAMS", frozenset({"vdev"}))
    with virtual.trace() as log:
        assert_trains_like_unsplit(mlp(4), ["cpu", CARD], pairs(), squared_error)
    assert {entry.stream for entry in log if entry.kind == "copy"} == {"0/0"}
    assert not any(entry.kind == "record_stream" for entry in log)


def test_a_worker_calls_the_runtime_before_its_first_kernel(virtual):
    """On CUDA that binds the context, which cuBLAS would otherwise miss."""
    batch = [tensor.to(CARD) for tensor in pairs()]
    with Pipeline(mlp(4), [CARD] * 2, chunks=4, schedule="1f1b") as pipe, virtual.trace() as log:
        pipe.forward_backward(batch, squared_error)
    first = {entry.thread: entry for entry in reversed(log)}
    workers = {entry.thread for entry in log if entry.what == "aten::addmm"}
    assert len(workers) > 1 and {first[thread].kind for thread in workers} == {"record"}


def test_a_link_from_a_card_to_itself_runs_the_copy_streams(virtual):
    with self_links(), virtual.trace() as log:
        assert_trains_like_unsplit(mlp(4), [CARD] * 2, pairs(8), squared_error, steps=1)
    copies = [entry for entry in log if entry.kind == "copy" and entry.source == entry.target != "0/0"]
    assert len(copies) == 1 + 2 * 4, "the link's check, and then each chunk's activation and gradient"


@pytest.mark.parametrize("lost", ["finish", "_keep_for"])
def test_a_link_from_a_card_to_itself_needs_its_waits(virtual, monkeypatch, lost):
    batch = [tensor.to(CARD) for tensor in pairs()]
    with self_links(), Pipeline(mlp(4), [CARD] * 2, chunks=4) as pipe:
        monkeypatch.setattr(links.Link if lost == "finish" else links, lost, lambda *_: None)
        pipe.forward_backward(batch, squared_error)
    assert virtual.take_races()


def test_a_gradient_that_has_crossed_its_link_is_freed(accelerators, virtual):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(4)))
    pipe, x, held = Pipeline(model, accelerators, chunks=1), torch.randn(4096, 8), []
    model[0].weight.register_hook(lambda _: held.append(torch.accelerator.memory_allocated(accelerators[2])))
    before = torch.accelerator.memory_allocated(accelerators[2])
    pipe.forward_backward(x, lambda model, x: model(x).mean())
    assert held[-1] - before < x.nbytes
