"""Ctrl-C may strike between any two lines of the caller's thread. The next call must be exact anyway."""

import copy
import itertools
import sys
import threading

import pytest
import torch

from pipehelper import _torch
from tests.support import LanguageModel, assert_same_gradients, language_loss, tokens
from tests.training.tools import pipeline

# An exception in these finalisers is printed and dropped, so it would interrupt nothing.
FINALISERS = ("__del__", "_on_module_freed", "_let_go", "<lambda>", "remove", "_remove")


def interrupt_at(count):
    """A trace function that raises as a function returns, which is where a `with` block is unprotected."""
    events = itertools.count()

    def trace(frame, event, _):
        if frame.f_code.co_name in FINALISERS or frame.f_code.co_filename == threading.__file__:
            return None
        is_switch = frame.f_code.co_name in ("__enter__", "__exit__", "__init__", "set_stream", "_switch")
        if event == "return" and is_switch and next(events) == count:
            raise KeyboardInterrupt
        frame.f_trace_lines = False
        return trace

    return trace


def thread_state(devices):
    streams = [torch.accelerator.current_stream(device) for device in devices if device.type != "cpu"]
    modes, hooks = torch._C._len_torch_function_stack(), _torch.saved_tensor_hooks()
    return torch.is_grad_enabled(), torch._C._is_multithreading_enabled(), modes, hooks, streams


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", ["step", "call", "direct"])
def test_the_thread_is_left_as_it_was(devices, kind):
    model, batch = LanguageModel(2), tokens(4)
    reference = copy.deepcopy(model)
    language_loss(reference, batch).backward()
    pipe = pipeline(model, devices[:2], chunks=2, schedule="zb-h1", recompute=[0])
    run = {
        "step": lambda: pipe.forward_backward(batch, language_loss),
        "call": lambda: pipe(batch["ids"]),
        "direct": lambda: model(batch["ids"]),
    }[kind]
    run()
    before = thread_state(devices)
    for count in itertools.count():
        sys.settrace(interrupt_at(count))
        try:
            run()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert thread_state(devices) == before, count
        model.zero_grad()
        pipe.forward_backward(batch, language_loss)
        assert_same_gradients(model, reference)
    assert count > 10
