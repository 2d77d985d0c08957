import copy
import itertools
import pickle
import random
import re

import pytest
import torch
from torch import nn

from pipehelper.placement import make_plan
from pipehelper.placement.solve.refusal import DoesNotFit
from tests.placement.models import Block, Language, gpt2, llama, squared, stack, where

TWO, FOUR = ["cpu"] * 2, ["cpu"] * 4
BLOCK = 4 * sum(parameter.numel() for parameter in Block().parameters())  # bytes


def slowest(plan):
    return max(map(sum, zip(plan.costs.forward, plan.costs.input, plan.costs.weight, strict=True)))


def every_balance(layers, stages):
    for inner in itertools.combinations(range(1, layers + 1), stages - 1):
        yield [stop - start for start, stop in itertools.pairwise([0, *inner, layers])]


@pytest.mark.parametrize("seed", range(12))
def test_no_balance_that_fits_is_faster(seed):
    draw = random.Random(seed)
    model = Language(0, vocabulary=draw.choice([8, 64]), tied=draw.random() < 0.5)
    model.blocks.extend(Block(8, draw.choice([4, 8, 32])) for _ in range(7))
    draw.choice(model.blocks).requires_grad_(False)
    total = 5 * sum(parameter.nbytes for parameter in model.parameters())
    options = {
        "speeds": [draw.choice([1, 2, 3]) for _ in range(3)],
        "memory": [total * draw.uniform(0.25, 0.6) for _ in range(3)],
        "optimizer": "adam",
    }

    def time(balance):
        try:
            return slowest(make_plan(model, ["cpu"] * 3, balance=balance, **options))
        except DoesNotFit:
            return float("inf")

    assert time(None) == pytest.approx(min(map(time, every_balance(7, 3))))


def test_a_faster_device_takes_more_and_a_smaller_one_less():
    assert make_plan(stack(8), TWO, speeds=[3, 1]).balance == (6, 2)
    assert make_plan(stack(8), TWO, memory=[BLOCK * 10, "1MB"]).balance == (2, 6)


def test_frozen_layers_are_cheaper():
    model = stack(8)
    model[:6].requires_grad_(False)
    plan = make_plan(model, TWO)
    assert plan.balance == (6, 2)
    assert plan.memory[0].peak == 6 * BLOCK


def test_a_heavy_head_gets_a_stage_of_its_own():
    with torch.device("meta"):  # distilgpt2's sizes
        model = gpt2(n_embd=768, n_layer=6, n_head=12, vocab_size=50257)
    plan = make_plan(model, TWO)
    assert plan.balance == (6, 0)
    assert plan.stages[1].others == ("transformer.ln_f", "lm_head")
    tied = model.lm_head.weight.nbytes
    # A copy, and its gradient.
    assert tied < plan.memory[1].weights == plan.memory[1].gradients < 1.001 * tied
    assert plan.memory[1].optimizer < tied / 1000


@pytest.mark.parametrize(
    ("options", "workers"),
    [
        ({"schedule": "1f1b"}, [0, 1]),
        ({"schedule": "interleaved"}, [0, 1, 0, 1]),
        ({"schedule": "zb-v"}, [0, 1, 1, 0]),
        ({"schedule": "interleaved", "balance": [1, 1, 2, 2, 1, 1]}, [0, 1, 0, 1, 0, 1]),
        ({"balance": [8]}, [0]),
    ],
)
def test_the_schedule_and_the_balance_decide_the_stages(options, workers):
    assert [stage.worker for stage in make_plan(stack(8), TWO, **options).stages] == workers


@pytest.mark.parametrize("schedule", ["interleaved", "zb-v"])
def test_stages_that_share_a_worker_share_its_memory(schedule):
    plan = make_plan(stack(12), TWO, schedule=schedule, memory=[4 * BLOCK, 8 * BLOCK])
    assert [need.peak for need in plan.memory] == [4 * BLOCK, 8 * BLOCK]


@pytest.mark.parametrize(
    ("copies", "optimizer"), [(5, "adam"), (4, "fused-adam"), (3, "momentum"), (2, "sgd"), (1, "none")]
)
def test_only_what_surely_cannot_fit_is_refused(copies, optimizer):
    assert make_plan(stack(8), TWO, memory=4 * BLOCK * copies).optimizer == optimizer
    with pytest.raises(ValueError, match="which is 1 B short"):
        make_plan(stack(8), TWO, memory=4 * BLOCK * copies - 1, optimizer=optimizer)


def test_a_refusal_gives_the_shortfall_and_remedies_that_work(accelerators):
    model = stack(8)
    before = where(model)
    with pytest.raises(ValueError, match=r"even for inference.*needs 2.2 KiB.*576 B short.*3 devices of"):
        make_plan(model, accelerators[:2], memory=3 * BLOCK)
    assert where(model) == before
    assert make_plan(model, accelerators[:3], memory=3 * BLOCK).optimizer == "none"
    with pytest.raises(ValueError, match="help: leaving out balance"):
        make_plan(model, TWO, memory=4 * BLOCK, balance=[7, 1])


def test_a_refusal_for_activations_names_options_that_fit():
    options = dict(example=torch.zeros(512, 8), compute_loss=squared, schedule="gpipe", chunks=16)
    model = stack(8)
    need = make_plan(model, TWO, **options).memory[0].peak
    with pytest.raises(ValueError, match="for training with 'sgd'") as refused:
        make_plan(model, TWO, memory=0.75 * need, **options)
    assert re.search("recompute=True; schedule='1f1b'", str(refused.value))
    for remedy in ({"schedule": "1f1b"}, {"recompute": True}):
        assert make_plan(model, TWO, memory=0.75 * need, **options | remedy).optimizer != "none"


def test_chunks_left_to_the_plan_get_as_small_as_memory_demands():
    options = dict(example=torch.zeros(512, 8), compute_loss=squared)
    roomy = make_plan(stack(4), TWO, **options)
    tight = make_plan(stack(4), TWO, memory=roomy.memory[0].peak / 3, **options)
    assert (roomy.chunks, tight.chunks, tight.optimizer) == (1, 16, "adam")
    assert make_plan(stack(4), TWO, chunks=1000, **options).chunks == 1000


def test_fewer_chunks_are_in_flight_where_memory_is_short():
    options = dict(
        example=torch.zeros(2048, 8), compute_loss=squared, chunks=8, optimizer="sgd", balance=[1] * 4
    )
    assert make_plan(stack(4), FOUR, **options).in_flight == (4, 4, 4, 4)
    frugal = make_plan(stack(4), FOUR, schedule="1f1b", **options).memory
    plan = make_plan(stack(4), FOUR, memory=[None, None, None, frugal[3].peak], **options)
    assert plan.in_flight[0] == 4 and plan.in_flight[3] == 1
    assert plan.memory[3].peak <= plan.limits[3]


def holding(in_flight, devices=FOUR, layers=4, **options):
    """A plan in which activations outweigh all else."""
    step = dict(example=torch.zeros(2048, 8), compute_loss=squared, chunks=8, optimizer="sgd")
    return make_plan(stack(layers), devices, in_flight=in_flight, **step, **options)


def test_the_predicted_peak_follows_in_flight():
    plans = [holding(count) for count in (1, 2, 4, 7)]
    assert [plan.in_flight for plan in plans] == [(count,) * 4 for count in (1, 2, 4, 7)]
    assert all(a.memory[0].peak < b.memory[0].peak for a, b in itertools.pairwise(plans))


def test_a_small_in_flight_fits_where_the_default_is_refused():
    memory = 0.8 * holding(None).memory[0].peak
    with pytest.raises(DoesNotFit, match="in_flight=") as refused:
        holding(None, memory=memory)
    count = int(re.search(r"in_flight=(\d+)", str(refused.value))[1])
    assert all(need.peak <= memory for need in holding(count, memory=memory).memory)


@pytest.mark.parametrize("in_flight", [8, 1000, [4, 4, 4, 8]])
def test_a_large_in_flight_is_refused_with_the_largest_that_fits(in_flight):
    memory = 1.2 * holding(None).memory[0].peak
    with pytest.raises(DoesNotFit, match=re.escape(f"and in_flight={in_flight}:")) as refused:
        holding(in_flight, memory=memory)
    assert max(need.peak for need in refused.value.plan.memory) > memory
    remedies = str(refused.value).partition("would help")[2]
    assert "the default in_flight" in remedies and "1f1b" not in remedies
    count = int(re.search(r"in_flight=(\d+)", remedies)[1])
    holding(count, memory=memory)
    with pytest.raises(DoesNotFit):
        holding(count + 1, memory=memory)


def test_the_cut_leaves_room_for_in_flight():
    memory = [holding(None, TWO, 8).memory[0].peak * 1.2, None]
    assert holding(None, TWO, 8, memory=memory).balance == (4, 4)
    assert holding([4, 1], TWO, 8, memory=memory).balance[0] < 4


def test_a_lone_worker_needs_room_for_one_chunk_only():
    assert holding(8, ["cpu"], memory=2 * holding(None, ["cpu"]).memory[0].peak).in_flight == (8,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "fast"}, "Unknown schedule 'fast'.*1f1b"),
        ({"chunks": 0}, "chunks must be from 1"),
        ({"chunks": 2.5}, "whole number"),
        ({"balance": [1, 2]}, "adds up to 3, but the model has 4 layers"),
        ({"balance": []}, "adds up to 0, but the model has 4 layers"),
        ({"balance": [1, 1, 2], "schedule": "1f1b"}, "3 stages.*runs 2 on 2 devices"),
        ({"balance": [0, 4]}, "leaves a stage empty"),
        ({"balance": [5, -1]}, "entry of balance"),
        ({"balance": 2}, "must list the layers"),
        ({"layers": "h"}, "'h' is not a module.*'blocks'"),
        ({"layers": nn.ModuleList()}, "ModuleList given is not a module"),
        ({"layers": "head"}, "'head' is a Linear.*'blocks'"),
        ({"layers": ["blocks", "blocks.0"]}, "overlap"),
        ({"layers": []}, "holds no module"),
        ({"layers": 3}, "modules of the model or their names"),
        ({"recompute": 0}, "k >= 1"),
        ({"recompute": [4]}, "layer 4, but there are 4"),
        ({"recompute": "head"}, "'head' is not a layer"),
        ({"recompute": 0.5}, "recompute takes"),
        ({"memory": "lots"}, "24GiB"),
        ({"memory": [1, 2, 3]}, "3 values for 2 devices"),
        ({"in_flight": 0}, "positive whole number"),
        ({"in_flight": [1, 2, 3]}, "2 of them"),
        ({"in_flight": 2, "schedule": "1f1b"}, "fixed order"),
        ({"speeds": [1, 0]}, "positive"),
        ({"speeds": [1]}, "1 values for 2 devices"),
        ({"optimizer": torch.optim.Adam}, "Unknown optimizer.*momentum"),
        ({"compute_loss": squared}, "pass example="),
        ({"compute_loss": 1, "example": torch.zeros(2)}, "must be a function"),
        ({"example": torch.zeros(0, 2)}, "rows|empty"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        make_plan(Language(), TWO, **options)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Block(), r"Block has no nn\.ModuleList"),
        (nn.Sequential(), "has no"),
        (nn.Sequential(nn.LazyLinear(2)), "0.weight has no shape yet"),
        ([Block()], "must be a torch.nn.Module, not a list"),
    ],
)
def test_bad_models(model, message):
    with pytest.raises(ValueError, match=message):
        make_plan(model, TWO)


def test_a_model_without_weights_is_spread_evenly():
    assert make_plan(nn.Sequential(*(nn.Tanh() for _ in range(6))), TWO).balance == (3, 3)


def test_a_plan_is_plain_data_and_prints_as_a_table():
    plan = make_plan(Language(), TWO, chunks=4, recompute=2, memory="1MiB", balance=[3, 1])
    assert pickle.loads(pickle.dumps(plan)) == copy.deepcopy(plan) == plan
    assert plan.layer_parameters == BLOCK / 4
    assert str(plan).splitlines()[:6] == [
        "4 layers in 2 stages on 2 devices, schedule auto, 4 chunks, 2 recomputed",
        "",
        "stage  device  work  layers      with",
        "-----  ------  ----  ----------  ----------",
        "    0  cpu      70%  blocks.0-2  embed",
        "    1  cpu      30%  blocks.3    norm, head",
    ]


def test_the_device_map_covers_every_weight_and_keeps_ties_together(accelerators):
    from accelerate.utils import check_device_map

    model = llama(tie_word_embeddings=True)
    device_map = make_plan(model, accelerators).device_map
    check_device_map(model, device_map)
    assert device_map["lm_head"] == device_map["model.embed_tokens"]
    assert torch.device(device_map["model.norm"]) == accelerators[3]


@pytest.mark.parametrize("schedule", ["interleaved", "zb-v", "v-half"])
@pytest.mark.parametrize("layers", [10, 26, 27])
def test_stages_that_share_a_worker_even_out_its_load(schedule, layers):
    plan = make_plan(stack(layers), FOUR, schedule=schedule)
    loads = [sum(len(stage.layers) for stage in plan.stages if stage.worker == worker) for worker in range(4)]
    assert max(loads) == -(-layers // 4)
