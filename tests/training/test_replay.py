"""A recomputed layer runs again with what its first call found, however briefly that lasted."""

import contextvars
import copy
import gc
import warnings
import weakref
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from pipehelper.runtime.layers.replay_state import ReplayState
from tests.support import WIDTH, assert_same_gradients, assert_trains_like_unsplit, mlp, pairs, squared_error
from tests.training.test_shortcuts import Doubling
from tests.training.tools import Apply, Stack, layers_with, pipeline

GAIN = contextvars.ContextVar("gain", default=1.0)


@pytest.fixture(autouse=True)
def _stateful(_no_false_alarms):
    """This warning has tests of its own."""
    warnings.filterwarnings("ignore", "The model changes")


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.ones(1 << 19))  # too large to keep a copy of

    def forward(self, x):
        return x * self.table[:WIDTH]


def build():
    def rest():
        return [Apply(lambda x: GAIN.get() * x), Offset(), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh()]

    return layers_with(rest, 2)


@contextmanager
def hooks(model):
    with ExitStack() as stack:
        for layer in model:
            first = layer[0]
            stack.enter_context(first.register_forward_hook(lambda _, __, y: y + 1, always_call=True))
            stack.enter_context(first.register_forward_hook(lambda _, __, y: 2 * y, prepend=True))
            stack.enter_context(first.register_forward_hook(lambda _, a, k, y: y.sin(), with_kwargs=True))
            stack.enter_context(
                first.register_forward_pre_hook(lambda _, a, k: ((-a[0],), k), with_kwargs=True)
            )
        yield


@contextmanager
def global_hooks(_):
    with (
        register_module_forward_hook(lambda module, _, y: y + 1 if isinstance(module, nn.Linear) else y),
        register_module_forward_pre_hook(lambda module, a: 2 * a[0] if isinstance(module, nn.Tanh) else None),
    ):
        yield


@contextmanager
def swapped(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def gain(_):
    token = GAIN.set(3.0)
    yield
    GAIN.reset(token)


class Steeper(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(2 * args[0]) if func is torch.ops.aten.tanh.default else func(*args, **(kwargs or {}))


def steeper(self, x):
    return nn.functional.linear(2 * x, self.weight, self.bias)


BLOCKS = {
    "hooks": hooks,
    "global hooks": global_hooks,
    "child": lambda model: swapped(model[1], "3", nn.Sigmoid()),
    "class": lambda model: swapped(model[1][3], "__class__", nn.Sigmoid),
    "patch": lambda _: mock.patch.object(nn.Linear, "forward", steeper),
    "buffer": lambda model: swapped(model[1][2], "table", 2 * model[1][2].table),
    "frozen": lambda model: swapped(model[1][0].weight, "requires_grad", False),
    "function mode": lambda _: Doubling(),
    "dispatch mode": lambda _: Steeper(),
    "context variable": gain,
}


@pytest.mark.parametrize("form", ["loss", "call", "direct"])
@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_what_lasted_only_for_the_forward_pass(devices, block, form):
    def compute_loss(model, batch, call=None):
        with block(model):
            output = (call or model)(batch[0])
        return (output - batch[1].to(output.device)).square().mean()

    model, batch = build(), pairs(8)
    reference = copy.deepcopy(model)
    # Chunks that change a class or the global hooks would change them for each other.
    is_global = form == "loss" and block in (global_hooks, BLOCKS["class"], BLOCKS["patch"])
    pipe = pipeline(model, devices[:2], recompute=True, schedule="sequential" if is_global else "zb-h1")
    for _ in range(2):
        compute_loss(reference, batch).backward()
        if form == "loss":
            pipe.forward_backward(batch, compute_loss)
        else:
            compute_loss(model, batch, pipe if form == "call" else model).backward()
        assert_same_gradients(model, reference)
    torch.testing.assert_close(pipe(batch[0]).cpu(), reference(batch[0]))  # the replay left nothing behind


@pytest.mark.parametrize("name", ["hooks", "child", "class", "patch", "buffer", "frozen", "context variable"])
def test_what_came_only_after_the_forward_pass(devices, name):
    model, (x, _) = build(), pairs(8)
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2], recompute=True, schedule="zb-h1")
    for each, call in ((reference, reference), (model, pipe)):
        loss = call(x).square().mean()
        with BLOCKS[name](each):
            loss.backward()
    assert_same_gradients(model, reference)


def test_functional_call(devices):
    def compute_loss(model, batch):
        doubled = {name: 2 * parameter for name, parameter in model.named_parameters()}
        return squared_error(partial(torch.func.functional_call, model, doubled), batch)

    assert_trains_like_unsplit(build(), devices[:2], pairs(), compute_loss, recompute=True)


def test_a_mode_that_is_still_on_applies_once(devices):
    def penalty(model, batch):
        x = batch[0].clone().requires_grad_()
        with Steeper():
            (slope,) = torch.autograd.grad(model(x).sum(), x)
        return squared_error(model, (batch[0] + slope, batch[1]))

    assert_trains_like_unsplit(build(), devices[:2], pairs(), penalty, recompute=True)


def test_a_replay_adds_nothing_to_a_collection_in_a_context_variable(devices):
    collector, collected = contextvars.ContextVar("collector"), {"rows": []}
    model = layers_with(lambda: [Apply(lambda x: collector.get()["rows"].append(len(x)) or x), nn.Tanh()], 2)
    pipe = pipeline(model, devices[:2], recompute=True, schedule="1f1b", balance=[1, 1])
    collector.set(collected)
    pipe.forward_backward(pairs(8), squared_error)
    assert collected == {"rows": [2] * 8}


def test_the_models_own_checkpoint_misses_a_removed_hook_as_on_one_device(devices):
    def run(model, x):
        for layer in model.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return x

    def compute_loss(model, batch):
        with model.layers[1][0].register_forward_hook(lambda _, __, y: y + 1):
            return squared_error(model, batch)

    assert_trains_like_unsplit(Stack(mlp(2), run), devices[:2], pairs(), compute_loss)


def test_a_hook_that_holds_a_feature_leaks_nothing_without_a_backward_pass(devices):
    model = mlp(2)
    pipe = pipeline(model, devices[:2], recompute=True)

    def extract():
        features = []
        with model[1][1].register_forward_hook(lambda _, __, y: features.append(y)):
            pipe(pairs()[0])
        return weakref.ref(features[-1])

    feature = extract()
    pipe(pairs()[0])  # the pipeline remembers the model's hooks until its next call
    gc.collect()
    assert feature() is None


def test_two_stages_may_replay_a_module_that_they_share():
    module = nn.Identity()
    with module.register_forward_hook(lambda _, __, y: y + 1):
        state = ReplayState(module)
    first, second = state.rewound(), state.rewound()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert module(0) == 1
    second.__exit__(None, None, None)
    assert module(0) == 0


@pytest.mark.parametrize("form", ["loss", "call"])
def test_activated_lora(devices, form):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, use_cache=False, **sizes))
    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    model = peft.get_peft_model(base, peft.LoraConfig(alora_invocation_tokens=[1, 2], **options)).train()
    ids = torch.randint(3, 50, (4, 8))
    for row in range(4):
        ids[row, row + 1 : row + 3] = torch.tensor([1, 2])
    batch = {"input_ids": ids, "labels": ids}
    reference, pipe = copy.deepcopy(model), pipeline(model, devices[:2], chunks=2, recompute=True)
    for _ in range(2):
        reference(**batch).loss.backward()
        if form == "loss":
            pipe.forward_backward(batch, lambda model, chunk: model(**chunk).loss)
        else:
            pipe(**batch).loss.backward()
        assert_same_gradients(model, reference, rtol=1e-4, atol=1e-6)


def test_a_checkpoint_around_one_layer_is_replayed_without_the_device_mode(accelerators):
    """The mode costs the host a tenth of a step."""
    depths = []

    def run(model, x):
        for layer in model.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        x.register_hook(lambda _: depths.append(len(torch.overrides._get_current_function_mode_stack())))
        return x

    pipe = pipeline(Stack(layers_with(lambda: [nn.Tanh()]), run), accelerators[:2])
    for _ in range(2):
        depths.clear()
        pipe.forward_backward(pairs(), squared_error)
    assert depths == [0] * 4
