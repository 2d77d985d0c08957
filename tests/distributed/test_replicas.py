import copy
import threading
import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from pipehelper import Pipeline, RampUpBatchSize
from pipehelper.batch import map_tensors
from pipehelper.integrations import apex
from pipehelper.replicas.channel import Channel
from tests import vdev
from tests.distributed.ranks import gathered, on_ranks
from tests.support import (
    SCHEDULES,
    LanguageModel,
    assert_same_gradients,
    language_loss,
    mlp,
    pairs,
    squared_error,
    tokens,
)

CPUS = ["cpu", "cpu"]


def share(batch, group, rows=None):
    """This replica's rows. By default, later replicas have more."""
    rows = rows or {1: [9], 2: [3, 6], 3: [1, 3, 5]}[group.size()]
    start = sum(rows[: group.rank()])
    return map_tensors(lambda tensor: tensor[start : start + rows[group.rank()]], batch)


def replicate(model, group, devices=CPUS, **options):
    """A pipeline of `model`, and an unsplit copy."""
    reference = copy.deepcopy(model)
    return Pipeline(model, devices, process_group=group, **{"chunks": 3, "timeout": 60, **options}), reference


def assert_step(pipe, reference, batch, own, loss=language_loss, steps=2):
    reference.zero_grad()
    expected = loss(reference, batch)
    expected.backward()
    for _ in range(steps):
        pipe.model.zero_grad()
        result = pipe.forward_backward(own, loss)
        torch.testing.assert_close(result.loss.cpu(), expected.detach())
        assert_same_gradients(pipe.model, reference)
    return result


def assert_identical(tensors, group):
    first, *others = gathered(torch.cat([tensor.detach().cpu().flatten() for tensor in tensors]), group)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.usefixtures("transformers")
@on_ranks(2, 3)
def test_transformers_match_the_unsplit_model_over_five_steps(group, name):
    from tests.distributed import models

    reference = models.build(name)
    batches = [models.padded(9) for _ in range(5)]
    torch.manual_seed(group.rank())  # only the first starts with the reference's weights
    model = models.build(name)
    pipe = Pipeline(model, CPUS, chunks=2, process_group=group)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (model, reference)]
    for batch in batches:
        expected = reference(**batch).loss
        expected.backward()
        result = pipe.forward_backward(share(batch, group))
        torch.testing.assert_close(result.loss, expected.detach())
        assert result.weight == (batch["labels"][:, 1:] != -100).sum()
        assert_same_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert_identical(model.parameters(), group)


@pytest.mark.parametrize("schedule", SCHEDULES)
@on_ranks(2)
def test_every_schedule(group, schedule):
    pipe, reference = replicate(LanguageModel(4), group, schedule=schedule)
    batch = tokens()
    assert_step(pipe, reference, batch, share(batch, group))


@on_ranks(2)
def test_the_check_keeps_the_replicas_in_step(group):
    def mean_of_rows(model, batch):
        each = functional.cross_entropy(
            model(batch["ids"]).transpose(1, 2), batch["labels"], reduction="none"
        )
        return (each.sum(1) / (batch["labels"] >= 0).sum(1)).mean()

    pipe, reference = replicate(LanguageModel(4), group, check=True)
    batch = tokens()
    assert_step(pipe, reference, batch, share(batch, group))
    assert not pipe.fallbacks
    with pytest.warns(UserWarning, match="the replicas are not"):
        pipe.forward_backward(share(batch, group), mean_of_rows)


@on_ranks(2)
def test_a_loss_that_is_taken_whole_is_averaged_over_the_replicas(group):
    def spread(model, batch):
        return model(batch[0]).var(0).mean()

    pipe, reference = replicate(mlp(4), group, check=True)
    batch = pairs()
    with pytest.warns(UserWarning, match="runs on the whole batch"):
        result = pipe.forward_backward(share(batch, group), spread)
    expected = (spread(reference, [batch[0][:3]]) + 2 * spread(reference, [batch[0][3:]])) / 3
    expected.backward()
    torch.testing.assert_close(result.loss, expected.detach())
    assert_same_gradients(pipe.model, reference)


@on_ranks(1, 3)
def test_replicas_may_be_placed_differently(group):
    devices, balance = [(CPUS, [1, 3]), (["cpu"], None), (["cpu"] * 3, [2, 1, 1])][group.rank()]
    pipe, reference = replicate(LanguageModel(4), group, devices, balance=balance, chunks=group.rank() + 2)
    batch = tokens()
    with mock.patch("pipehelper.replicas.channel.BUCKET_BYTES", 600):
        assert_step(pipe, reference, batch, share(batch, group))


@pytest.mark.usefixtures("virtual")
@on_ranks(2)
def test_on_accelerators(group):
    devices = [f"vdev:{index}" for index in ([0, 1, 2], [3, 1])[group.rank()]]
    pipe, reference = replicate(LanguageModel(4), group, devices, schedule="zb-h1")
    batch = tokens()
    assert_step(pipe, reference, batch, share(batch, group), steps=3)
    assert all(parameter.grad.device == parameter.device for parameter in pipe.model.parameters())
    assert not vdev.take_races()


@pytest.mark.usefixtures("virtual")
@on_ranks(2)
def test_a_device_that_sends_for_all_holds_only_a_window_of_their_buckets(group):
    """As under NCCL with `device_id=`. The device is one without a stage, so all that it holds is buckets."""
    hub, layer_bytes = torch.device("vdev:7"), 4 * (64 * 64 + 64)
    pipe, reference = replicate(mlp(12, 64), group, ["vdev:0", "vdev:1", "vdev:2"])
    batch = pairs(width=64)

    def start_sum(channel, tensor):  # gloo knows no virtual devices
        dist.all_reduce(total := tensor.cpu(), group=group)
        tensor.copy_(total)
        return mock.Mock()

    torch.accelerator.reset_peak_memory_stats(hub)
    with (
        mock.patch.object(Channel, "start_sum", start_sum),
        mock.patch.object(Channel, "send_device", return_value=hub),
        mock.patch("pipehelper.replicas.channel.BUCKET_BYTES", layer_bytes),
        mock.patch("pipehelper.replicas.reduction.RELAY_BYTES", 2 * layer_bytes),
    ):
        assert_step(pipe, reference, batch, share(batch, group), squared_error)
    peak = torch.accelerator.max_memory_allocated(hub)
    assert 2 * layer_bytes <= peak < 3 * layer_bytes, f"{peak / layer_bytes} of the 12 buckets"
    assert not vdev.take_races()


@pytest.mark.parametrize("nothing", ["labels", "rows", "batch"])
@on_ranks(3)
def test_a_replica_with_nothing_to_score(group, nothing):
    pipe, reference = replicate(LanguageModel(2), group)
    batch = tokens()
    if nothing == "labels":
        batch["labels"][0] = -100
    own = share(batch, group, None if nothing == "labels" else [0, 4, 5])
    result = assert_step(pipe, reference, batch, None if nothing == "batch" and not group.rank() else own)
    assert result.weight == (batch["labels"] != -100).sum()


@on_ranks(2)
def test_nothing_to_score_anywhere(group):
    pipe, _ = replicate(LanguageModel(2), group)
    batch = tokens()
    batch["labels"][:] = -100
    result = pipe.forward_backward(share(batch, group), language_loss)
    assert result.loss == 0 == result.weight
    assert all(parameter.grad is None for parameter in pipe.model.parameters())


@on_ranks(2)
def test_evaluation_returns_the_global_loss(group):
    pipe, reference = replicate(LanguageModel(2), group)
    batch = tokens()
    with torch.no_grad():
        loss = pipe.forward_backward(share(batch, group), language_loss).loss
        torch.testing.assert_close(loss, language_loss(reference, batch))
    assert all(parameter.grad is None for parameter in pipe.model.parameters())


class Routed(nn.Module):
    """Each row picks a head. It may also take a detour through the last layer before the first."""

    def __init__(self):
        super().__init__()
        self.layers = mlp(4)
        self.heads = nn.ModuleDict({str(index): nn.Linear(8, 8) for index in range(3)})

    def forward(self, x, head, detour):
        if detour.any():
            last = self.layers[-1][0]
            x = x + detour[:, None] * functional.linear(x, last.weight, last.bias)
        x = self.layers(x)
        return sum((head == index)[:, None] * self.heads[str(index)](x) for index in head.unique().tolist())


def routed_loss(model, batch):
    return model(*batch).square().mean()


@on_ranks(2)
def test_parameters_that_some_or_no_replicas_use(group):
    pipe, reference = replicate(Routed(), group)
    batch = torch.randn(9, 8), (torch.arange(9) >= 3).long(), torch.zeros(9)
    assert_step(pipe, reference, batch, share(batch, group), routed_loss)
    assert pipe.model.heads["2"].weight.grad is None


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1"])
@on_ranks(2)
def test_a_gradient_that_grows_after_its_worker_is_done(group, schedule):
    pipe, reference = replicate(Routed(), group, schedule=schedule, balance=[2, 2])
    batch = torch.randn(9, 8), torch.zeros(9, dtype=torch.long), torch.zeros(9)
    assert_step(pipe, reference, batch, share(batch, group), routed_loss)

    def dawdle(module, inputs, output):
        output.register_hook(lambda _: time.sleep(0.02))

    pipe.model.layers[0].register_forward_hook(dawdle)
    batch[2][-1] = 1  # in one replica's last chunk only, and never before
    assert_step(pipe, reference, batch, share(batch, group), routed_loss)


@on_ranks(2)
def test_a_stage_is_sent_while_earlier_ones_still_work(group):
    pipe, reference = replicate(mlp(4), group, schedule="1f1b", balance=[2, 2])
    sent, seen, start_sum = threading.Event(), [], Channel.start_sum

    def spy(channel, tensor):
        sent.set()
        return start_sum(channel, tensor)

    def hold_last_backward(_):
        seen.append(len(seen) < 2 or sent.wait(20))

    pipe.model[0][0].bias.register_hook(hold_last_backward)
    batch = pairs()
    with mock.patch.object(Channel, "start_sum", spy):
        assert_step(pipe, reference, batch, share(batch, group), squared_error, steps=1)
    assert seen == [True] * 3


@pytest.mark.parametrize("syncs", ["001", "111", "101"])
@on_ranks(3)
def test_accumulation_counts_each_call_once(group, syncs):
    pipe, reference = replicate(LanguageModel(2), group, schedule="zb-h1")
    batches = [tokens() for _ in syncs]
    whole = {key: torch.cat([batch[key] for batch in batches]) for key in batches[0]}
    expected = language_loss(reference, whole)
    expected.backward()
    for set_to_none in (True, False):
        with pipe.no_sync():  # a call that is thrown away
            pipe.forward_backward(share(tokens(), group), language_loss)
        pipe.model.zero_grad(set_to_none)
        loss = 0
        for batch, sync in zip(batches, syncs, strict=True):
            with nullcontext() if sync == "1" else pipe.no_sync():
                count = (whole["labels"] != -100).sum()
                loss += pipe.forward_backward(share(batch, group), language_loss, normalizer=count).loss
        torch.testing.assert_close(loss, expected.detach())
        assert_same_gradients(pipe.model, reference)


@on_ranks(2)
def test_no_sync_sends_no_gradient(group):
    pipe, _ = replicate(mlp(2), group)
    with pipe.no_sync(), mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        pipe.forward_backward(share(pairs(), group), squared_error)
    assert {call.args[0].numel() for call in all_reduce.call_args_list} == {1}


@on_ranks(2)
def test_backward_through_a_call_averages_as_ddp_does(group):
    pipe, reference = replicate(mlp(4), group)
    batch = pairs(8)
    squared_error(reference, batch).backward()
    squared_error(pipe, share(batch, group, [4, 4])).backward()
    assert_same_gradients(pipe.model, reference)


@on_ranks(2)
def test_freezing_between_steps(group):
    pipe, reference = replicate(mlp(4), group)
    batch = pairs()
    for trains in (True, False, True):
        for model in (pipe.model, reference):
            model[1].requires_grad_(trains)
        assert_step(pipe, reference, batch, share(batch, group), squared_error, steps=1)


@on_ranks(3)
def test_sparse_gradients_stay_sparse(group):
    model = LanguageModel(2, tied=False)
    model.embed.sparse = True
    pipe, reference = replicate(model, group)
    batch = tokens()
    language_loss(reference, batch).backward()
    pipe.forward_backward(share(batch, group, [0, 2, 7]), language_loss)
    assert model.embed.weight.grad.is_sparse
    for parameter in (model.embed.weight, reference.embed.weight):
        parameter.grad = parameter.grad.to_dense()
    assert_same_gradients(model, reference)


@on_ranks(2)
def test_mixed_dtypes_and_memory_formats(group):
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Conv2d(3, 2, 2)).to(memory_format=torch.channels_last)
    model[1].register_parameter("gain", nn.Parameter(torch.tensor(2.0, dtype=torch.float64)))
    pipe, reference = replicate(model, group)
    batch = torch.randn(9, 2, 4, 4)
    own = share(batch, group, [0, 9])
    assert_step(pipe, reference, batch, own, lambda m, x: (m(x) * m[1].gain).square().mean())
    assert model[0].weight.grad.stride() == model[0].weight.stride()


@on_ranks(2)
def test_buffers_start_equal_and_stay_equal(group):
    model = nn.Sequential(nn.BatchNorm1d(8), *mlp(2))
    model[1].register_buffer("table", torch.full([50], group.rank() == 0))
    pipe, _ = replicate(model, group, chunks=1)
    assert model[1].table.all()
    batch = pairs()
    with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
        pipe.forward_backward(share(batch, group, [0, 9]), squared_error)
    torch.testing.assert_close(model[0].running_mean, 0.1 * batch[0].mean(0))  # of the one that had rows
    assert [call.args[0].nbytes for call in broadcast.call_args_list] == [2 * 8 * 4 + 8]  # not the table
    pipe.forward_backward(share(batch, group), squared_error)
    assert_identical(model.buffers(), group)


@on_ranks(2)
def test_dropout_differs_between_replicas(group):
    pipe, _ = replicate(LanguageModel(2, dropout=0.5), group)
    assert not torch.equal(*gathered(pipe.forward_backward(tokens(), language_loss).chunk_losses, group))


@on_ranks(3)
def test_scalers_skip_a_step_together(group):
    pipe, reference = replicate(mlp(2), group)
    optimizer = torch.optim.SGD(pipe.model.parameters(), 1.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    for overflows in (True, False):
        batch = pairs()
        batch[1][-1] = torch.inf if overflows else 0
        optimizer.zero_grad()
        pipe.forward_backward(share(batch, group, [0, 4, 5]), squared_error, scaler=scaler)
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 4
    squared_error(reference, batch).backward()  # which holds only if the first step changed no weight
    assert_same_gradients(pipe.model, reference)


@on_ranks(3)
def test_a_ramp_up_gives_the_same_steps_as_on_one_machine(group):
    pipe, reference = replicate(mlp(2), group)
    data = torch.utils.data.TensorDataset(*pairs(30))
    alone, shared = (RampUpBatchSize(12, 2, size, start=6, increment=6, samples=6) for size in (1, 3))
    loaders = alone.loader(data, shuffle=True), shared.loader(data, shuffle=True, rank=group.rank())
    sizes = []
    for batch, own in zip(*loaders, strict=True):
        sizes.append(assert_step(pipe, reference, batch, own, squared_error, steps=1).weight)
        alone.step()
        shared.step()
    assert sizes == [6, 12, 12]


class ApexStage(nn.Linear):
    def set_input_tensor(self, tensors):
        (self.input_tensor,) = tensors

    def forward(self, x):
        return super().forward(x if self.input_tensor is None else self.input_tensor)


@on_ranks(3)
def test_apex_averages_losses_and_gradients(group):
    def forward_step(batch, model):
        def loss_func(output):
            loss = functional.mse_loss(output, batch[1])
            return loss, apex.average_losses_across_data_parallel_group([loss])

        return model(batch[0]), loss_func

    apex.parallel_state.initialize_model_parallel(1, 2, devices=CPUS, data_parallel_group=group)
    try:
        apex.setup_microbatch_calculator(group.rank(), None, 12, 2, group.size())
        batch = pairs(12)
        reference = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        model = apex.build_model(lambda **_: ApexStage(8, 8))
        stages = nn.Sequential(*(m for part in model for m in part.modules() if isinstance(m, ApexStage)))
        stages.load_state_dict(reference.state_dict())
        expected = squared_error(reference, batch)
        expected.backward()
        for _ in range(2):
            stages.zero_grad()
            own = list(share(batch, group, [4, 4, 4]))
            reports = apex.get_forward_backward_func(None, 2)(forward_step, own, model, forward_only=False)
            torch.testing.assert_close(torch.cat(reports).mean(), expected.detach())
            assert_same_gradients(stages, reference)
    finally:
        apex.parallel_state.destroy_model_parallel()


@pytest.mark.parametrize("when", ["batch", "forward", "backward"])
@on_ranks(3)
def test_an_error_on_one_replica_reaches_all_and_they_can_retry(group, when):
    pipe, reference = replicate(mlp(4), group)
    batch, failing = pairs(), threading.Event()

    def fail(*_):
        if failing.is_set():
            raise torch.OutOfMemoryError("no room")

    first = pipe.model[0][0]
    first.register_forward_hook(fail) if when == "forward" else first.bias.register_hook(fail)
    own = share(batch, group)
    assert_step(pipe, reference, batch, own, squared_error, steps=1)
    if group.rank() == 1:
        failing.set()
        with pytest.raises(ValueError if when == "batch" else torch.OutOfMemoryError):
            pipe.forward_backward((own[0], batch[1]) if when == "batch" else own, squared_error)
        failing.clear()
    else:
        with pytest.raises(RuntimeError, match="failed on replica 1"):
            pipe.forward_backward(own, squared_error)
    assert_step(pipe, reference, batch, own, squared_error, steps=1)


@on_ranks(2)
def test_replicas_that_make_different_calls_are_told_so(group):
    pipe, reference = replicate(mlp(2), group)
    batch = pairs()
    own = share(batch, group)
    for block, message in [(pipe.no_sync(), "no_sync"), (torch.no_grad(), "no_grad")]:
        with pytest.raises(RuntimeError, match=message), block if group.rank() else nullcontext():
            pipe.forward_backward(own, squared_error)
    with pytest.raises(RuntimeError, match="total weight over all replicas"):
        pipe.forward_backward(own, squared_error, normalizer=len(own[0]))
    pipe.model[0].requires_grad_(group.rank() == 0)
    with pytest.raises(RuntimeError, match="train different parameters"):
        pipe.forward_backward(own, squared_error)
    pipe.model.requires_grad_()
    assert_step(pipe, reference, batch, own, squared_error)


@on_ranks(2)
def test_different_models_and_false_groups_are_refused(group):
    with pytest.raises(ValueError, match="4 parameters and buffers on rank 0, but 6 on rank 1"):
        replicate(mlp(2 + group.rank()), group)
    with pytest.raises(ValueError, match=r"shape or dtype of 0\.0\.weight"):
        replicate(mlp(2, 8 + group.rank()), group)
    for false in (True, "gloo", dist.GroupMember.NON_GROUP_MEMBER):
        with pytest.raises(ValueError, match="a group that this process belongs to"):
            replicate(mlp(2), false)


def assert_refused_and_untouched(model, group, error, message, **options):
    def state():
        tensors = [*model.parameters(), *model.buffers()]
        values = [(id(t), t.device, None if t.is_meta else t.tolist()) for t in tensors]
        return values, [sorted(vars(module)) for module in model.modules()], torch.get_rng_state().tolist()

    before = state()
    with pytest.raises(error, match=message):
        Pipeline(model, **{"devices": ["vdev:0", "vdev:1"], "process_group": group, **options})
    assert state() == before


@pytest.mark.usefixtures("virtual")
@pytest.mark.parametrize("built_on", ["cpu", "meta"])
@on_ranks(2)
def test_a_refusal_on_any_replica_leaves_every_model_as_it_was(group, built_on):
    rank = group.rank()
    with torch.device(built_on):
        longer, wider, model = mlp(2 + rank), mlp(2, 8 + rank), mlp(2)
    assert_refused_and_untouched(longer, group, ValueError, "but 6 on rank 1")
    assert_refused_and_untouched(wider, group, ValueError, "shape or dtype")
    for options, message in [
        ({"memory": 8}, "does not fit"),
        ({"devices": ["vdev:99"]}, "not available"),
        ({"timeout": -1}, "timeout"),
    ]:
        own = options if rank else {}
        assert_refused_and_untouched(model, group, ValueError, message if rank else "on rank 1", **own)
    pipe = Pipeline(model, CPUS, process_group=group)  # the ranks are still in step
    assert_identical(pipe.model.parameters(), group)


@pytest.mark.usefixtures("virtual")
@on_ranks(2)
def test_a_replica_that_cannot_place_its_model_makes_all_undo_theirs(group):
    rank = group.rank()
    with torch.device("meta" if rank else "cpu"):
        model = mlp(2)
        model[1].register_buffer("scale", torch.ones(1))  # no initialiser sets it
    assert_refused_and_untouched(model, group, ValueError, "Nothing gives values" if rank else "on rank 1")
    with torch.device("meta"):
        model = mlp(2)
    with vdev.fail_allocation(0, after=1) if rank else nullcontext():
        error, message = (torch.OutOfMemoryError, None) if rank else (RuntimeError, "on rank 1")
        assert_refused_and_untouched(model, group, error, message, devices=["vdev:0"])


def test_a_group_needs_torch_distributed():
    with pytest.raises(ValueError, match="torchrun"):
        Pipeline(mlp(), CPUS, process_group=True)


@on_ranks(1)
def test_ddp_is_refused_either_way_round(group):
    with pytest.raises(ValueError, match="process_group="):
        Pipeline(DistributedDataParallel(mlp(2), process_group=group), CPUS)
    with Pipeline(model := mlp(2), CPUS) as pipe:
        for wrapped in (model, nn.Sequential(model), pipe):
            with pytest.raises((ValueError, AttributeError), match="process_group="):
                DistributedDataParallel(wrapped, process_group=group)
        DistributedDataParallel(copy.deepcopy(model), process_group=group)
    DistributedDataParallel(model, process_group=group)


@pytest.mark.parametrize(
    ("backends", "bound", "alike", "expected"),
    [
        ("cuda:nccl", None, True, "cuda:2"),
        ("cuda:nccl", None, False, "cuda:1"),
        ("cpu:gloo,cuda:nccl", torch.device("cuda:0"), True, "cuda:0"),
        ("cpu:gloo,cuda:gloo", None, False, "cuda:2"),
        ("cpu:gloo", None, True, "cpu"),
    ],
)
def test_nccl_is_given_only_devices_whose_communicators_match(backends, bound, alike, expected):
    devices = [torch.device("cuda:1"), torch.device("cuda:2")]
    with mock.patch.object(dist, "get_backend_config", return_value=backends):
        channel = Channel(mock.Mock(bound_device_id=bound), devices)
    assert channel.send_device(devices[1], alike) == torch.device(expected)
