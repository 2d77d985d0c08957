import pytest
import torch
from torch import nn

from pipehelper.integrations import apex
from pipehelper.integrations.apex import parallel_state


@pytest.fixture(autouse=True)
def _fresh_state():
    yield
    parallel_state.destroy_model_parallel()


def test_a_ramp_up_takes_the_sizes_of_apexs_own_test():
    calculator = apex.build_num_microbatches_calculator(0, ["256", "128", "500"], 1024, 2, 4)
    assert isinstance(calculator, apex.RampupBatchsizeNumMicroBatches)
    assert calculator.micro_batch_size == 2
    for size in (256, 640, 1024):  # apex 3c98f93d
        assert (calculator.get_current_global_batch_size(), calculator.get()) == (size, size // 8)
        calculator.update(size, True)


@pytest.mark.parametrize(
    ("ramp", "final", "consumed"),
    [(None, 64, 9), ([8, 8, 100], 96, 100), ([64, 16, 9], 64, 0), ([8, 8, 0], 64, 0)],
)
def test_the_final_size_is_reached_where_apex_fell_short_or_divided_by_zero(ramp, final, consumed):
    apex.setup_microbatch_calculator(0, ramp, final, 2, 1)
    apex.update_num_microbatches(consumed)
    assert apex.get_current_global_batch_size() == final
    assert (apex.get_num_microbatches(), apex.get_micro_batch_size()) == (final // 2, 2)


def test_a_refusal_leaves_the_calculator_as_it_was(monkeypatch):
    monkeypatch.setattr(apex.state, "calculator", None)
    with pytest.raises(RuntimeError, match="setup_microbatch_calculator"):
        apex.get_num_microbatches()
    apex.setup_microbatch_calculator(0, [4, 2, 60], 16, 4, 1)
    with pytest.raises(RuntimeError, match="already set up"):
        apex.setup_microbatch_calculator(0, None, 8, 4, 1)
    for ramp in ([16, 16], "816", ["8", "x", "1"], 8, [2, 2, 10]):
        with pytest.raises(ValueError, match=r"three whole numbers|start must lie"):
            apex._reconfigure_microbatch_calculator(0, ramp, 16, 4, 1)
    for consumed in (-1, 10):
        with pytest.raises(ValueError, match=r"at least 0|not divisible"):
            apex.update_num_microbatches(consumed)
    assert (apex.get_current_global_batch_size(), apex.get_num_microbatches()) == (4, 1)
    apex.update_num_microbatches(10, consistency_check=False)
    assert apex.get_current_global_batch_size() == 6


def test_the_calculator_outlives_the_pipeline_and_may_then_be_set_up_once_more():
    parallel_state.initialize_model_parallel(devices=["cpu"])
    apex.setup_microbatch_calculator(0, None, 6, 2, 1)
    parallel_state.destroy_model_parallel()
    assert apex.get_num_microbatches() == 3
    apex.setup_microbatch_calculator(0, None, 8, 2, 1)
    assert apex.get_num_microbatches() == 4
    with pytest.raises(RuntimeError, match="already set up"):
        apex.setup_microbatch_calculator(0, None, 8, 2, 1)


def test_the_kth_microbatch_of_any_batch():
    apex.setup_microbatch_calculator(0, None, 6, 2, 1)
    x = torch.arange(7)
    listed = apex.get_kth_microbatch((x, None, -x), 1)
    assert type(listed) is list
    torch.testing.assert_close(listed, [x[2:4], None, -x[2:4]])
    torch.testing.assert_close(apex.get_kth_microbatch(x, 2), x[4:6])
    torch.testing.assert_close(apex.get_kth_microbatch({"x": x}, 0), {"x": x[:2]})
    assert apex.get_kth_microbatch(None, 1) is None
    for batch, k, message in [(x, 3, "has 7 rows"), (x, -1, "at least 0"), ([x, x[:3]], 1, r"batch\[1\]")]:
        with pytest.raises(ValueError, match=message):
            apex.get_kth_microbatch(batch, k)


def test_weight_decay_groups_hold_each_trainable_parameter_once():
    first = nn.Sequential(nn.Embedding(4, 4), nn.LayerNorm(4), nn.MultiheadAttention(4, 1))
    last = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False))
    last[0].weight = first[0].weight
    names = {parameter: name for name, parameter in nn.Sequential(first, last).named_parameters()}
    groups = apex._get_params_for_weight_decay_optimization([first, last])
    assert [[names[parameter] for parameter in group["params"]] for group in groups] == [
        ["0.0.weight", "0.2.in_proj_weight", "0.2.out_proj.weight"],
        ["0.1.weight", "0.1.bias", "0.2.in_proj_bias", "0.2.out_proj.bias", "1.0.bias"],
    ]
    assert [group.get("weight_decay") for group in groups] == [None, 0.0]
    _, spared = apex._get_params_for_weight_decay_optimization(first, no_weight_decay_modules=[nn.Embedding])
    assert [names[parameter] for parameter in spared["params"][:2]] == ["0.0.weight", "0.1.bias"]


def test_lists_types_and_losses_of_one_process():
    stage = nn.Linear(1, 1)
    stages = apex.listify_model(stage)
    assert stages == [stage]
    assert apex.listify_model(stages) is stages
    assert apex.get_model_type(stage) is apex.ModelType.encoder_or_decoder
    averaged = apex.average_losses_across_data_parallel_group([stage.bias, torch.tensor(3.0)])
    assert (averaged.tolist(), averaged.requires_grad) == ([stage.bias.item(), 3.0], False)
    with pytest.raises(ValueError, match=r"holds \[\[2\], 'float'\]"):
        apex.average_losses_across_data_parallel_group([torch.ones(2), 1.0])


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((2, 2), "no tensor parallelism"),
        ((1, 0), "at least 1"),
        ((1, 2, None, 2), "split"),
        ((1, 3), "2 entries"),
    ],
)
def test_impossible_sizes_are_refused(sizes, message):
    with pytest.raises(ValueError, match=message):
        parallel_state.initialize_model_parallel(*sizes, devices=["cpu", "cpu"])
    assert not parallel_state.model_parallel_is_initialized()


def ranks_where(question):
    found = []
    for rank in range(parallel_state.get_pipeline_model_parallel_world_size()):
        parallel_state.set_pipeline_model_parallel_rank(rank)
        found += [rank] * getattr(parallel_state, question)()
    return found


@pytest.mark.parametrize(
    ("question", "unsplit", "split"),
    [
        ("is_pipeline_first_stage", [0], [0]),
        ("is_pipeline_last_stage", [3], [3]),
        ("is_pipeline_stage_at_split", [0, 1, 2, 3], [1]),
        ("is_rank_in_embedding_group", [0, 3], [0, 2, 3]),
        ("is_rank_in_position_embedding_group", [0], [0, 2]),
        ("is_rank_in_encoder_relative_position_embedding_group", [0], [0, 1]),
        ("is_rank_in_decoder_relative_position_embedding_group", [0], [2, 3]),
    ],
)
def test_each_rank_knows_its_part(question, unsplit, split):
    parallel_state.initialize_model_parallel(1, 4, devices=["cpu"] * 4)
    assert ranks_where(question) == unsplit
    parallel_state.set_pipeline_model_parallel_split_rank(2)
    assert ranks_where(question) == split


def test_a_split_at_0_leaves_no_encoder_unless_there_is_one_device():
    for size, encoder in [(2, []), (1, [0])]:
        parallel_state.initialize_model_parallel(1, size, None, 0, devices=["cpu"] * size)
        assert ranks_where("is_pipeline_stage_before_split") == encoder
        assert ranks_where("is_pipeline_stage_after_split") == list(range(size))
        parallel_state.destroy_model_parallel()


def test_chosen_ranks_hold_until_they_are_cleared():
    def ends(**options):
        first, last = parallel_state.is_pipeline_first_stage, parallel_state.is_pipeline_last_stage
        return first(**options), last(**options)

    assert parallel_state.is_unitialized() and parallel_state.get_rank_info() == (0, 0, 0, 0)
    parallel_state.initialize_model_parallel(1, 2, devices=["cpu"] * 2)
    assert not parallel_state.is_unitialized() and parallel_state.get_rank_info() == (0, 0, 0, None)
    parallel_state.set_virtual_pipeline_model_parallel_world_size(3)
    for virtual, expected in enumerate([(True, False), (False, False), (False, True)]):
        parallel_state.set_virtual_pipeline_model_parallel_rank(virtual)
        assert (ends(), ends(ignore_virtual=True)) == (expected, (True, True))
    parallel_state.set_pipeline_model_parallel_rank(1)
    assert parallel_state.get_rank_info() == (0, 0, 1, 2)
    with pytest.raises(ValueError, match="from 0 to 1, not 2"):
        parallel_state.set_pipeline_model_parallel_rank(2)
    parallel_state.set_pipeline_model_parallel_rank(None)
    assert ends(ignore_virtual=True) == (True, True)
    parallel_state.destroy_model_parallel()
    assert ends() == (True, True)


def test_without_torch_distributed_there_are_no_groups():
    parallel_state.initialize_model_parallel(1, 2, devices=["cpu"] * 2)
    assert parallel_state.get_tensor_model_parallel_world_size() == 1
    assert parallel_state.get_tensor_model_parallel_group() is None
    assert parallel_state.get_tensor_model_parallel_src_rank() == 0
    assert parallel_state.get_data_parallel_src_rank() == 0


def test_each_local_process_takes_accelerators_of_its_own(virtual, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "1")
    with pytest.raises(ValueError, match="one process for each pipeline"):
        parallel_state.initialize_model_parallel(1, 5)
    parallel_state.initialize_model_parallel(1, 3)
    assert [device.index for device in apex.state.get_layout().devices] == [3, 4, 5]
    with pytest.raises(RuntimeError, match="destroy_model_parallel"):
        parallel_state.initialize_model_parallel(1, 3)


# One import of torch serves both ranks: the second is forked before any thread has started.
TWO_REPLICAS = """
import datetime, multiprocessing, os, sys, pytest, torch
from torch import distributed
from tests.integrations.test_apex import *

def main(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group(
        "gloo", "file://" + os.path.abspath("store"), datetime.timedelta(seconds=60), 2, rank
    )
    losses = [torch.tensor(6e4 - 2e4 * rank).half(), torch.tensor([float(rank)]).half()]
    averaged = apex.average_losses_across_data_parallel_group(losses)
    torch.testing.assert_close(averaged, torch.tensor([5e4, 0.5]).half())

    parallel_state.initialize_model_parallel(1, 2, devices=["cpu", "cpu"])
    assert parallel_state.get_data_parallel_rank() == rank
    with pytest.raises(ValueError, match="data_parallel_size is 1, but the data-parallel group's is 2"):
        apex.setup_microbatch_calculator(rank, None, 12, 2, 1)
    apex.setup_microbatch_calculator(rank, None, 12, 2, 2)
    torch.manual_seed(0)
    batch = pairs(12)
    torch.manual_seed(rank)
    model = apex.build_model(Stage)
    reference = unsplit(model, batch)
    mine, run = [x[6 * rank : 6 * rank + 6] for x in batch], apex.get_forward_backward_func(None, 2)
    for forward_only in (False, True, False):
        blocks(model).zero_grad()
        reports = run(forward_step, mine, model, forward_only=forward_only)
        loss = torch.cat([report["avg"] for report in reports]).mean()
        torch.testing.assert_close(loss, functional.mse_loss(reference(batch[0]), batch[1]))
    assert_same_gradients(blocks(model), reference)
    with pytest.raises(RuntimeError, match="do not average the replicas' gradients"):
        apex.forward_step(forward_step, mine, model[0], None, [])

    own, value = parallel_state.get_model_parallel_group(), torch.tensor(rank + 1)
    assert own is parallel_state.get_pipeline_model_parallel_group()
    distributed.all_reduce(value, group=own)
    distributed.broadcast(value, parallel_state.get_pipeline_model_parallel_last_rank(), own)
    assert (value, parallel_state.get_data_parallel_src_rank()) == (rank + 1, 0)

    parallel_state.destroy_model_parallel()
    alone, _ = distributed.new_subgroups(1)
    parallel_state.initialize_model_parallel(devices=["cpu"], data_parallel_group=alone)
    assert apex.average_losses_across_data_parallel_group(losses)[1] == rank
    assert parallel_state.get_data_parallel_src_rank() == rank
    distributed.barrier()
    distributed.destroy_process_group()

other = multiprocessing.get_context("fork").Process(target=main, args=(1,), daemon=True)
other.start()
main(0)
other.join()
sys.exit(other.exitcode)
"""


def test_two_replicas_agree_on_losses_sizes_and_gradients(run_python, tmp_path):
    assert run_python(TWO_REPLICAS, cwd=tmp_path).returncode == 0
