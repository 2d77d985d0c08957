"""Compiled layers run inside the wrappers."""

import copy
import itertools
import threading

import pytest
import torch

from pipehelper import Pipeline
from tests import support


@pytest.fixture
def backend():
    """Counts the graphs that are compiled, and their calls."""

    def backend(graph, _):
        backend.graphs += 1

        def run(*inputs):
            backend.calls.append(None)
            backend.on_call()
            return graph(*inputs)

        return run

    backend.graphs, backend.calls, backend.on_call = 0, [], lambda: None
    yield backend
    torch.compiler.reset()


def in_place(layers, index, **options):
    layers[index].compile(**options)


def wrapped(layers, index, **options):
    layers[index] = torch.compile(layers[index], **options)


def forward_only(layers, index, **options):
    layers[index].forward = torch.compile(layers[index].forward, **options)


@pytest.mark.parametrize(
    ("how", "when"),
    [
        (in_place, "before"),
        (in_place, "after"),
        (wrapped, "before"),
        (forward_only, "before"),
        (forward_only, "after"),
    ],
)
def test_compiled_layers_overlap_and_compile_once(devices, backend, how, when):
    model, batch = support.LanguageModel(2), support.tokens(8)
    reference = copy.deepcopy(model)
    (2 * support.language_loss(reference, batch)).backward()

    def compile_layers():
        for index in range(2):
            how(model.layers, index, backend=backend, fullgraph=True)

    if when == "before":
        compile_layers()
    pipe = Pipeline(model, devices[:2], chunks=4, schedule="zb-h1", balance=[1, 1])
    if when == "after":
        compile_layers()
    pipe.forward_backward(batch, support.language_loss)
    # The second and third calls are the next chunk in the first stage and the first chunk in the next.
    barrier, numbers, met = threading.Barrier(2, timeout=20), itertools.count(), []
    backend.on_call = lambda: next(numbers) in (1, 2) and met.append(barrier.wait())
    pipe.forward_backward(batch, support.language_loss)

    assert len(met) == 2
    assert 1 <= backend.graphs <= 2
    assert len(backend.calls) == 2 * 4 * 2
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad)


def test_a_compiled_function_outside_the_layers(devices, backend):
    norm = torch.compile(lambda x: x / x.norm(dim=-1, keepdim=True), backend=backend, fullgraph=True)

    def loss(model, batch):
        return (norm(model(batch[0])) - batch[1]).square().mean()

    support.assert_trains_like_unsplit(support.mlp(2), devices[:2], support.pairs(8), loss)
    assert backend.calls


def test_wrappers_work_while_another_thread_compiles(accelerators):
    pipe, ids, outputs = (
        Pipeline(support.LanguageModel(), accelerators, chunks=2),
        support.tokens()["ids"],
        [],
    )
    expected = pipe(ids)

    def backend(graph, _):
        thread = threading.Thread(target=lambda: outputs.append(pipe(ids)))
        thread.start()
        thread.join()
        return graph

    torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(2))
    torch.testing.assert_close(outputs, [expected])


def test_a_compiled_model_is_refused_with_the_way_that_works(backend):
    with pytest.raises(ValueError, match=r"layer\.compile\(\)"):
        Pipeline(torch.compile(support.mlp(), backend=backend), ["cpu", "cpu"])


def test_compiling_a_placed_model_works_and_says_the_same(accelerators, backend):
    model, ids = support.LanguageModel(2), support.tokens()["ids"]
    expected = model(ids)
    Pipeline(model, accelerators[:2])
    with pytest.warns(UserWarning, match=r"layer\.compile\(\)"):
        torch.testing.assert_close(torch.compile(model, backend=backend)(ids), expected)


@pytest.mark.parametrize("how", [in_place, wrapped, forward_only])
def test_many_layers_compile_once_for_each_device_and_shape(virtual, backend, how):
    model, devices = support.mlp(16), [torch.device("vdev", index) for index in range(8)]
    for index in range(16):
        how(model, index, backend=backend, dynamic=False)
    pipe = Pipeline(model, devices, chunks=2, balance=[2] * 8)
    with torch.no_grad():
        for rows in (4, 6, 4):
            pipe(support.pairs(rows)[0])
    assert backend.graphs == 8 * 2
    assert len(backend.calls) == 3 * 2 * 16
