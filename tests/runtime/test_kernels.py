"""Code that PyTorch cannot see into, with stand-ins for the kernels that only a GPU runs."""

import copy
import sys
import threading
import time
from functools import partial, reduce
from types import MethodType, ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pipehelper import Pipeline, parallelize
from pipehelper.check.outcome import tolerance_for
from tests.overlap import overlapping
from tests.support import WIDTH, LanguageModel, assert_same_gradients, language_loss, mlp, pairs, tokens
from tests.training.tools import Stack

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def launch(*operands):
    """A kernel reads raw pointers on the current device, so nothing can bring its operands together."""
    devices = {operand.device for operand in operands}
    assert len(devices) == 1, f"illegal address: {devices}"
    assert operands[0].is_cpu or operands[0].device.index == torch.accelerator.current_device_index()


class FusedHead(torch.autograd.Function):
    """Like Liger's, it makes the gradients in its forward pass."""

    devices = set()  # noqa: RUF012

    @staticmethod
    def forward(ctx, x, weight, labels):
        launch(x, weight, labels)
        FusedHead.devices.add(x.device)
        logits, scored = x @ weight.T, (labels >= 0)[:, None]
        error = (
            (logits.softmax(-1) - functional.one_hot(labels.clamp(min=0), len(weight)))
            * scored
            / scored.sum()
        )
        ctx.save_for_backward(error @ weight, error.T @ x)
        return functional.cross_entropy(logits, labels)

    @staticmethod
    def backward(ctx, gradient):
        launch(gradient, *ctx.saved_tensors)
        return *(gradient * each for each in ctx.saved_tensors), None


# Libraries keep it so, from before any pipeline exists. From torch 2.14 on, nothing can intercept that.
fused_head = FusedHead.apply if torch.__version__ < "2.14" else lambda *args: FusedHead.apply(*args)


def fused_forward(self, ids, labels, moves=False):
    x = self.embed(ids)
    for layer in self.layers:
        x = layer(x)
    x = self.norm(x).flatten(0, 1)
    if moves:  # as TRL does
        x, labels = x.to(self.head.weight.device), labels.to(self.head.weight.device)
    return fused_head(x, self.head.weight, labels.flatten())


@pytest.mark.parametrize("moves", [False, True])
@pytest.mark.parametrize("way", ["step", "direct", "parallelized"])
def test_a_fused_loss_on_a_tied_weight_finds_all_on_its_device(accelerators, way, moves):
    plain, batch = copy.deepcopy(model := LanguageModel()), tokens()
    (2 * fused_forward(plain, **batch)).backward()
    pipe = (
        Pipeline(model, accelerators, chunks=3)
        if way != "parallelized"
        else Pipeline.of(parallelize(model, accelerators, chunks=3))
    )
    model.forward = MethodType(partial(fused_forward, moves=moves), model)
    pipe.forward_backward(batch, lambda model, chunk: model(**chunk))
    FusedHead.devices.clear()
    if way == "step":
        pipe.forward_backward(batch, lambda model, chunk: model(**chunk))
        assert FusedHead.devices == {accelerators[-1]}
    else:
        model(**batch).backward()
    assert_same_gradients(model, plain)


class Kernelized(LanguageModel):
    """As in transformers, each change of mode gives the norm a new forward, or takes its forward away."""

    def train(self, mode=True):
        def forward(norm, x):
            launch(x, norm.weight)
            return nn.LayerNorm.forward(norm, x)

        vars(self.norm).pop("forward", None)
        if mode:
            self.norm.forward = MethodType(forward, self.norm)
        return super().train(mode)


@pytest.mark.parametrize("way", ["step", "direct", "copy"])
def test_a_kernel_that_is_swapped_in_later_gets_its_input_on_its_device(accelerators, way):
    plain, batch = copy.deepcopy(model := Kernelized(4, tied=False)), tokens()
    pipe = Pipeline(model, accelerators[:3], chunks=3, balance=[2, 2, 0])
    model = copy.deepcopy(model) if way == "copy" else model
    for mode in (True, False, True):
        language_loss(plain.train(mode), batch).backward()
        model.train(mode)
        if way == "step":
            with overlapping(model, backward=True):
                pipe.forward_backward(batch, language_loss)
        else:
            language_loss(model, batch).backward()
        assert_same_gradients(model, plain)


def test_an_autotuner_serves_one_thread_at_a_time(monkeypatch):
    class Autotuner:
        """Triton's keeps the arguments on itself while it tunes, and clears them at the end of any call."""

        def run(self, x):
            self.nargs = x
            time.sleep(0.002)
            result, self.nargs = self.nargs.tanh(), None
            return result

    monkeypatch.setitem(sys.modules, "triton.runtime.autotuner", module := ModuleType("autotuner"))
    module.Autotuner, tuner = Autotuner, Autotuner()

    class Layer(nn.Linear):
        def forward(self, x):
            return tuner.run(super().forward(x))

    model, (x, _) = nn.Sequential(*(Layer(WIDTH, WIDTH) for _ in range(4))), pairs(16)
    expected, pipe = model(x), Pipeline(model, ["cpu"] * 4, chunks=8)
    with overlapping(model):
        torch.testing.assert_close(pipe(x), expected)


def test_cudnn_attention_is_left_out_once_shapes_keep_changing(accelerators):
    model, seen = mlp(2), []
    model[0][0].register_forward_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
    pipe = Pipeline(model, accelerators[:2], chunks=2, recompute=True)
    for length in [3] * 8:
        pipe(torch.randn(4, length, WIDTH)).sum().backward()
    assert all(seen)
    for length in range(4, 9):
        seen.clear()
        pipe(torch.randn(4, length, WIDTH)).sum().backward()
        assert len(seen) == 4 and len(set(seen)) == 1  # a replay finds what its first run did
    assert not any(seen) and torch.backends.cuda.cudnn_sdp_enabled()


class Meets(nn.Module):
    """A layer with dropout, whose replay can wait for that of another."""

    def __init__(self, meet, wrap):
        super().__init__()
        self.linear, self.meet, self.wrap = nn.Linear(WIDTH, WIDTH), meet, wrap

    def forward(self, x):
        return self.wrap(self.compute, x)

    def compute(self, x):
        self.meet(x.device)
        return self.linear(functional.dropout(x, 0.5)).tanh()


# A reentrant one around a stage's first layer is replayed in the turn before, and waits for this generator.
@pytest.mark.parametrize(("where", "reentrant"), [("inside", False), ("inside", True), ("around", False)])
@pytest.mark.distinct_devices(2)  # on one card, checkpointed layers take turns at its generator
def test_the_models_own_checkpoints_overlap_under_dropout(accelerators, where, reentrant):
    barrier, waits, met = threading.Barrier(2, timeout=20), {}, []

    def meet(device):
        """The second stage's second replay waits for the first stage's first."""
        if torch._C._current_graph_task_id() != -1 and device in waits:
            waits[device] -= 1
            met.extend([barrier.wait()] if waits[device] == 0 else [])

    def gradients(wrap, meets):
        def call(function, x):
            return function(x)

        inside, around = (wrap or call, call) if where == "inside" else (call, wrap or call)
        torch.manual_seed(0)
        layers = [Meets(meet, inside) for _ in range(2)]
        model = Stack(layers, lambda model, x: reduce(lambda x, layer: around(layer, x), model.layers, x))
        pipe, x = Pipeline(model, accelerators[:2], chunks=4, schedule="gpipe"), pairs(8)[0].requires_grad_()
        for step in range(2):
            waits.update(zip(accelerators, (1, 2), strict=False) if meets and step else {})
            pipe.forward_backward(x, lambda model, x: model(x).mean())
        return model

    expected = gradients(None, meets=False)
    assert_same_gradients(gradients(partial(checkpoint, use_reentrant=reentrant), meets=True), expected)
    assert len(met) == 2


def test_rounding_allows_for_tf32_however_it_was_switched_on():
    on_cuda, matmul = SimpleNamespace(devices=[torch.device("cuda", 0)]), torch.backends.cuda.matmul
    exact, before = tolerance_for(mlp(), on_cuda, ()), matmul.fp32_precision
    try:
        matmul.fp32_precision = "tf32"
        assert tolerance_for(mlp(), on_cuda, ()) > 10 * exact
    finally:
        matmul.fp32_precision = before
