"""A training script as apex's users wrote it, against the same layers in one piece."""

import copy
import gc
import pickle
import threading
import time
import warnings
import weakref
from collections import defaultdict
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pipehelper.batch import map_tensors
from pipehelper.integrations import apex
from pipehelper.integrations.apex import parallel_state
from tests.support import WIDTH, Block, assert_same_gradients, gradients, pairs

pytestmark = pytest.mark.filterwarnings("error")


class Layers(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.block = Block(dropout=dropout)

    def forward(self, x):
        return self.block(x if self.input_tensor is None else self.input_tensor)


class Stage(nn.Module):
    """As in Megatron, the input is kept by a module further down."""

    def __init__(self, dropout=0.0, *, pre_process, post_process):
        super().__init__()
        self.flags = pre_process, post_process
        self.layers = Layers(dropout)

    def set_input_tensor(self, tensors):
        (self.layers.input_tensor,) = tensors

    def forward(self, x):
        return self.layers(x)


def forward_step(batch, model):
    def loss_func(output):
        loss = functional.mse_loss(output, batch[1])
        return loss, {"avg": apex.average_losses_across_data_parallel_group([loss])}

    return model(batch[0]), loss_func


@pytest.fixture(autouse=True)
def _fresh_state():
    yield
    parallel_state.destroy_model_parallel()


def start(devices, virtual=None, microbatches=4, provider=Stage, **options):
    parallel_state.initialize_model_parallel(1, len(devices), virtual, devices=devices)
    apex.setup_microbatch_calculator(0, None, 2 * microbatches, 2, 1)
    model = apex.build_model(provider, True, virtual, **options)
    return model, apex.get_forward_backward_func(virtual, len(devices))


def blocks(model):
    return nn.Sequential(*(stage.layers.block for stage in model))


def unsplit(model, batch):
    reference = copy.deepcopy(blocks(model)).cpu()
    functional.mse_loss(reference(batch[0]), batch[1]).backward()
    return reference


@pytest.mark.parametrize(
    ("ranks", "virtual", "microbatches"), [(1, 2, 3), (3, None, 5), (4, None, 2), (3, 2, 6), (2, 3, 3)]
)
def test_each_schedule_gives_the_unsplit_gradient(devices, ranks, virtual, microbatches):
    model, run = start(devices[:ranks], virtual, microbatches)
    count = ranks * virtual if virtual and ranks > 1 else ranks
    assert [stage.flags for stage in model] == [(i == 0, i == count - 1) for i in range(count)]
    assert [next(stage.parameters()).device for stage in model] == [devices[i % ranks] for i in range(count)]
    batch = pairs(2 * microbatches)
    reference = unsplit(model, batch)
    losses = (reference(batch[0]) - batch[1]).detach().square().view(microbatches, -1).mean(1)
    for forward_only in (False, True, False):
        blocks(model).zero_grad()
        reports = run(
            forward_step, batch, model, forward_only=forward_only, tensor_shape=(1, 2, 3), unknown=1
        )
        torch.testing.assert_close(torch.cat([report["avg"].cpu() for report in reports]), losses)
        if forward_only:
            assert set(gradients(blocks(model)).values()) == {None}
        else:
            assert_same_gradients(blocks(model), reference)


@pytest.mark.parametrize(("virtual", "forward_only"), [(None, False), (None, True), (2, False)])
def test_stages_overlap(devices, virtual, forward_only):
    model, run = start(devices[:2], virtual)
    meet, met = threading.Barrier(2, timeout=20), []

    def step(batch, stage):
        if meets and (model.index(stage), batch[2][0]) in [(0, "c"), (1, "a")]:
            met.append(meet.wait())
        return forward_step(batch, stage)

    batch = (*pairs(8), list("abcdefgh"))
    reference = unsplit(model, batch)
    for meets in (False, True, True):  # noqa: B007  (in the first step, one micro-batch goes ahead alone)
        blocks(model).zero_grad()
        run(step, batch, model, forward_only=forward_only)
    assert sorted(met) == [0, 0, 1, 1]
    if not forward_only:
        assert_same_gradients(blocks(model), reference)


@pytest.mark.parametrize(("virtual", "order"), [(None, "FFFBFBFBFBBB"), (2, "FFFFFFFFBFBFBFBFBBBBBBBB")])
def test_the_first_rank_works_in_the_order_of_apex(virtual, order):
    model, run = start(["cpu"] * 3, virtual, 6)

    def step(batch, stage):
        output, loss_func = forward_step(batch, stage)
        if parallel_state.is_pipeline_first_stage(ignore_virtual=True):
            seen.append("F")
            output.register_hook(lambda _: seen.append("B"))
        return output, loss_func

    for _ in range(2):
        seen = []
        run(step, pairs(12), model, forward_only=False)
    assert "".join(seen) == order


def test_code_sees_the_rank_and_device_of_its_stage(accelerators):
    def where():
        return (
            parallel_state.get_pipeline_model_parallel_rank(),
            parallel_state.get_virtual_pipeline_model_parallel_rank(),
            parallel_state.is_pipeline_first_stage(),
            parallel_state.is_pipeline_last_stage(),
            torch.accelerator.current_device_index(),
        )

    built, ran = [], set()
    model, run = start(accelerators[1:3], 2, provider=lambda **flags: built.append(where()) or Stage(**flags))
    run(lambda *args: ran.add(where()) or forward_step(*args), pairs(8), model, forward_only=False)
    assert built == [(i % 2, i // 2, i == 0, i == 3, accelerators[1 + i % 2].index) for i in range(4)]
    assert ran == set(built)
    assert where()[:4] == (0, 0, True, True)


def test_reports_are_untouched_and_inference_needs_no_loss_or_batch(devices):
    model, run = start(devices[:2])
    made = []

    def step(batch, stage):
        def loss_func(output):
            made.append({"logits": output})
            return output, made[-1]

        assert batch is None
        return stage(torch.ones(2, WIDTH, device=next(stage.parameters()).device)), loss_func

    reports = run(step, None, model, forward_only=True)
    assert list(map(id, reports)) == list(map(id, made))
    assert len(reports) == 4
    assert not reports[0]["logits"].requires_grad


def test_dtype_turns_on_autocast_and_the_scaler_scales(devices):
    model, run = start(devices[:2])
    batch, kind, seen = pairs(8), devices[0].type, set()
    reference = unsplit(model, batch)

    def step(batch, stage):
        seen.add(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind))
        return forward_step(batch, stage)

    scaler = torch.amp.GradScaler(kind, init_scale=32)
    run(step, batch, model, forward_only=False, dtype=torch.half, disable_autocast=True, grad_scaler=scaler)
    assert seen == {False}
    for parameter in reference.parameters():
        parameter.grad *= 32
    assert_same_gradients(blocks(model), reference)
    run(step, batch, model, forward_only=False, dtype=torch.bfloat16)
    assert seen == {False, torch.bfloat16}


def test_weights_tied_after_building_and_a_ramp_up(devices):
    model, run = start(devices[:2])
    apex._reconfigure_microbatch_calculator(0, [2, 4, 8], 10, 2, 1)
    model[1].layers.block.up.weight = model[0].layers.block.up.weight
    consumed, counts = 0, []
    for _ in range(4):
        apex.update_num_microbatches(consumed)
        batch = pairs(apex.get_current_global_batch_size())
        blocks(model).zero_grad()
        reference = plain_copy(model, tied=True)
        functional.mse_loss(reference(batch[0]), batch[1]).backward()
        counts.append(len(run(forward_step, batch, model, forward_only=False)))
        assert_same_gradients(blocks(model), reference)
        consumed += len(batch[0])
    assert counts == [1, 1, 3, 5]


def plain_copy(model, tied=False):
    reference = nn.Sequential(*(Block() for _ in model))
    if tied:
        reference[1].up.weight = reference[0].up.weight
    reference.load_state_dict(blocks(model).state_dict())
    return reference


def test_ignored_targets_are_not_passed_over_in_silence():
    model, run = start(["cpu"] * 2, microbatches=2)
    batch = torch.randn(4, WIDTH), torch.tensor([1, -100, 2, 3])
    reference = plain_copy(model)
    functional.cross_entropy(reference(batch[0]), batch[1]).backward()

    def step(batch, stage):
        return stage(batch[0]), lambda output: (functional.cross_entropy(output, batch[1]), None)

    run(step, batch, model, forward_only=False, weight=lambda batch: (batch[1] >= 0).sum())
    assert_same_gradients(blocks(model), reference)
    with pytest.warns(UserWarning, match="Pass weight="):
        run(step, batch, model, forward_only=False)


class Pause(nn.Module):
    """Lets other threads draw random numbers just when a replay has set the generator."""

    def forward(self, x):
        time.sleep(0.003)
        return x


@pytest.mark.parametrize(
    ("virtual", "expected"), [(None, ["0101", "0000"]), (2, ["0110", "0111", "1111", "1001"])]
)
def test_partial_checkpoints_follow_apex_and_change_no_gradient(devices, virtual, expected):
    model, run = start(devices[:2], virtual, dropout=0.5)
    batch, flags = pairs(8), defaultdict(str)

    def step(batch, stage, everything):
        flags[stage] += str(int(everything))
        x = batch[0] if stage.flags[0] else stage.layers.input_tensor
        slow = nn.Sequential(Pause(), stage.layers.block)
        output = checkpoint(slow, x, use_reentrant=False) if everything and checkpoints else slow(x)
        return output, lambda output: (functional.mse_loss(output, batch[1]), None)

    found = []
    for checkpoints in (False, True, True, True):  # noqa: B007
        flags.clear()
        torch.manual_seed(1)
        blocks(model).zero_grad()
        run(step, batch, model, forward_only=False, num_micro_batches_with_partial_activation_checkpoints=1)
        found.append(gradients(blocks(model)))
    assert [flags[stage] for stage in model] == expected
    torch.testing.assert_close(found[1:], found[:1] * 3)


class Translator(nn.Module):
    def __init__(self, *, pre_process, post_process, add_encoder, add_decoder):
        super().__init__()
        self.flags = pre_process, post_process, add_encoder, add_decoder
        self.block = Block()

    def set_input_tensor(self, tensors):
        self.inputs = tensors

    def forward(self, source, target):
        first, _, encodes, _ = self.flags
        if encodes:
            return self.block(source if first else self.inputs[0])
        return self.block(target if first else self.inputs[0], mask=self.inputs[-1])


def test_every_decoder_stage_gets_the_encoders_output(devices):
    warnings.filterwarnings("ignore", "The AccumulateGrad node")  # torch 2.11's, about two devices' streams
    parallel_state.initialize_model_parallel(1, 4, None, 1, devices=devices)
    apex.setup_microbatch_calculator(0, None, 8, 2, 1)
    model = apex.build_model(Translator, model_type=apex.ModelType.encoder_and_decoder)
    flags = [(1, 1, 1, 0), (1, 0, 0, 1), (0, 0, 0, 1), (0, 1, 0, 1)]
    assert [stage.flags for stage in model] == flags
    assert apex.get_model_type(model[2]) is apex.ModelType.encoder_and_decoder
    ours, batch = nn.ModuleList(stage.block for stage in model), pairs(8)
    reference = copy.deepcopy(ours).cpu()
    memory, x = reference[0](batch[0]), batch[1]
    for block in reference[1:]:
        x = block(x, memory)
    x.square().mean().backward()
    scheduled = partial(apex.forward_backward_pipelining_without_interleaving, forward_only=False)
    for run in (scheduled, step_by_hand, scheduled):
        ours.zero_grad()
        run(lambda batch, stage: (stage(*batch), lambda output: (output.square().mean(), None)), batch, model)
        assert_same_gradients(ours, reference)


def step_by_hand(step, batch, model, listed=False, **options):
    """Each micro-batch goes forward through all stages and then back, as in a script's own schedule."""
    reports = []
    for number in range(apex.get_num_microbatches()):
        piece, passed, records = apex.get_kth_microbatch(batch, number), [None] if listed else None, []
        for stage in model:
            output = apex.forward_step(step, piece, stage, passed, reports, torch.float32)
            records.append((passed, output))
            passed = map_tensors(lambda tensor: tensor.detach().requires_grad_(), output)
        gradient = None
        for passed, output in reversed(records):
            gradient = apex.backward_step(passed, output, gradient, apex.get_model_type(stage), **options)
        assert gradient == ([None] if listed else None)
    return reports


@pytest.mark.parametrize("listed", [False, True])
def test_single_steps_give_the_unsplit_gradient(devices, listed):
    model, _ = start(devices[:2], 2, microbatches=2)
    batch = pairs(4)
    reference = unsplit(model, batch)
    for parameter in reference.parameters():
        parameter.grad *= 4
    scaler = torch.amp.GradScaler(devices[0].type, init_scale=4)
    reports = step_by_hand(forward_step, batch, model, listed, grad_scaler=scaler)
    loss = torch.cat([report["avg"].cpu() for report in reports]).mean()
    torch.testing.assert_close(loss, functional.mse_loss(reference(batch[0]), batch[1]))
    assert_same_gradients(blocks(model), reference)


def test_a_single_step_of_a_stage_made_by_hand_needs_its_rank():
    start(["cpu"] * 2)
    stage, reports = Stage(pre_process=True, post_process=True), []

    def step(batch, stage, everything):
        return stage(batch[0]), lambda output: (output.sum(), (everything, torch.is_autocast_enabled("cpu")))

    arguments = step, pairs(2), stage, None, reports, torch.bfloat16, False, True
    with pytest.raises(RuntimeError, match="set_pipeline_model_parallel_rank"):
        apex.forward_step(*arguments)
    for rank, shape in enumerate([(2, WIDTH), ()]):
        parallel_state.set_pipeline_model_parallel_rank(rank)
        assert apex.forward_step(*arguments).shape == shape
    assert reports == [(True, True)]


def test_stages_can_be_made_by_hand_copied_and_dropped():
    parallel_state.initialize_model_parallel(devices=["cpu"])
    apex.setup_microbatch_calculator(0, None, 4, 2, 1)
    stage, batch = Stage(pre_process=True, post_process=True), pairs(4)
    reference, keys = unsplit([stage], batch), list(stage.state_dict())
    apex.forward_backward_no_pipelining(forward_step, batch, stage, forward_only=False)
    twin = pickle.loads(pickle.dumps(stage))
    apex.forward_backward_no_pipelining(forward_step, batch, [twin], forward_only=False)
    assert_same_gradients(blocks([stage]), reference)
    assert_same_gradients(blocks([twin]), reference)
    assert list(stage.state_dict()) == keys
    alive = weakref.ref(stage)
    del stage
    gc.collect()
    assert alive() is None


def test_mistakes_are_explained_and_the_next_step_is_right():
    with pytest.raises(RuntimeError, match="initialize_model_parallel"):
        apex.build_model(Stage)
    model, run = start(["cpu"] * 2)
    batch = pairs(8)
    for error, message, function, *arguments in [
        (RuntimeError, "pass the whole list", run, forward_step, batch, model[0]),
        (RuntimeError, "not 2 and 2", apex.forward_backward_no_pipelining, forward_step, batch, model),
        (RuntimeError, "not a Stage", apex.get_forward_backward_func(2, 2), forward_step, batch, model[0]),
        (ValueError, "has 6 rows, but 4 micro-batches of 2", run, forward_step, pairs(6), model),
        (TypeError, "no set_input_tensor", run, forward_step, batch, [Block(), Block()]),
        (TypeError, r"\(output, loss_func\)", run, lambda batch, stage: stage(batch[0]), batch, model),
        (TypeError, r"\(loss, report\)", run, lambda b, stage: (stage(b[0]), torch.sum), batch, model),
    ]:
        with pytest.raises(error, match=message):
            function(*arguments, forward_only=False)
    with pytest.raises(RuntimeError, match="where its decoder starts"):
        apex.build_model(Translator, model_type=apex.ModelType.encoder_and_decoder)
    parallel_state.set_pipeline_model_parallel_split_rank(2)
    with pytest.raises(ValueError, match="split rank must be below"):
        apex.build_model(Translator, model_type=apex.ModelType.encoder_and_decoder)
    reference = unsplit(model, batch)
    with pytest.warns(UserWarning, match="last 1 rows of the batch are not used"):
        run(forward_step, [torch.cat([x, x[:1]]) for x in batch], model, forward_only=False)
    assert_same_gradients(blocks(model), reference)
    apex._reconfigure_microbatch_calculator(0, None, 16, 2, 2)
    with pytest.raises(ValueError, match="data_parallel_size is 2, but the data-parallel group's is 1"):
        run(forward_step, batch, model, forward_only=False)
