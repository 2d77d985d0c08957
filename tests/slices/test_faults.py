"""After an error or Ctrl-C in any slice, the model is as it was and the next step is exact."""

import copy
import itertools
import os
import signal

import pytest
import torch

from pipehelper import Pipeline
from tests.slices.tools import chunks_run, llama, rows
from tests.support import assert_same_gradients
from tests.versions import enable_checkpointing


class Fault(Exception):
    pass


def fail():
    raise Fault


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


@pytest.fixture
def bench(accelerators):
    model, batch = llama(), rows()
    enable_checkpointing(model, {"use_reentrant": False})
    reference = copy.deepcopy(model)
    reference(**batch).loss.backward()
    pipe = Pipeline(model, accelerators[:2], slices=3, timeout=60)

    def recovers():
        assert model.model.layers[0].gradient_checkpointing
        model.zero_grad()
        with chunks_run(pipe, 3):
            pipe.forward_backward(batch)
        assert_same_gradients(model, reference)

    return pipe, batch, recovers


def test_in_each_forward_pass_and_replay(bench):
    pipe, batch, recovers = bench
    countdown = [iter(())]
    pipe.model.model.layers[1].mlp.register_forward_pre_hook(lambda *_: next(countdown[0], lambda: None)())
    recovers()
    for call in range(5):  # an interrupt in the last of the six might come after the step
        for action, error in [(fail, Fault), (interrupt, KeyboardInterrupt)]:
            countdown[0] = iter([lambda: None] * call + [action])
            with pytest.raises(error):
                pipe.forward_backward(batch)
        recovers()


def test_running_out_of_memory_anywhere(bench, virtual):
    pipe, batch, recovers = bench
    recovers()
    for after in itertools.count(0, 149):
        try:
            with virtual.fail_allocation(1, after=after):
                pipe.forward_backward(batch)
            break
        except torch.OutOfMemoryError:
            recovers()
    assert after > 300
