"""What users have stored keeps opening. The files in `stored/` stay as they are: add new ones.

Each holds a run of `build()` after one step of `train`, with a batch size that has consumed 8 samples.
"""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from pipehelper import ConstantBatchSize, Pipeline, load_checkpoint
from pipehelper.integrations import distributed
from tests.overlap import overlapping
from tests.support import assert_same_gradients, assert_trains_like_unsplit

STORED = Path(__file__).with_name("stored")
IDS = torch.arange(8) % 5


def build():
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3).eval(), nn.Tanh()) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(5, 3), *blocks)
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def loss(model, ids):
    return model(ids).square().mean()


def train(model, optimizer):
    loss(model, IDS).backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


@pytest.mark.parametrize(("load", "name"), [(load_checkpoint, "run-1.pt"), (distributed.load, "ranks-1")])
def test_a_checkpoint_resumes(load, name):
    (model, optimizer), sizes = build(), ConstantBatchSize(8, 2)
    assert load(STORED / name, model=model, optimizer=optimizer, sizes=sizes) == {"step": 1}
    assert sizes.consumed_samples == 8
    train(model, optimizer)
    torch.testing.assert_close(model.state_dict(), train(*train(*build()))[0].state_dict())


def test_a_pickled_model_runs_and_takes_a_new_pipeline():
    model, (reference, _) = torch.load(STORED / "model-1.pt", weights_only=False), train(*build())
    for each in (model, reference):
        loss(each, IDS).backward()
    assert_same_gradients(model, reference)
    model.zero_grad()
    assert_trains_like_unsplit(copy.deepcopy(model), ["cpu", "cpu"], IDS, loss)


def test_a_pickled_plan_opens():
    stored = pickle.loads((STORED / "plan-1.pickle").read_bytes())
    assert (stored.balance, stored.stages[1].layers, stored.chunks) == ((2, 1), ("2",), 2)
    assert str(stored) == str(
        Pipeline(build()[0], ["cpu", "cpu"], chunks=2, balance=[2, 1], recompute=True).plan
    )


def test_a_model_pickled_in_version_2_opens():
    model, (reference, _) = torch.load(STORED / "model-2.pt", weights_only=False), train(*build())
    for each in (model, reference):
        loss(each, IDS).backward()
    assert_same_gradients(model, reference)
    assert pickle.loads((STORED / "plan-2.pickle").read_bytes()) == pickle.loads(
        (STORED / "plan-1.pickle").read_bytes()
    )


def test_a_pickled_parallelized_model_opens_and_overlaps():
    model, (reference, _) = torch.load(STORED / "parallelized-2.pt", weights_only=False), train(*build())
    with overlapping(model, backward=True):
        loss(model, IDS).backward()
    loss(reference, IDS).backward()
    assert_same_gradients(model, reference)


def test_a_pickled_model_that_streams_opens(virtual):
    model, (reference, _) = torch.load(STORED / "streamed-3.pt", weights_only=False), train(*build())
    plan = pickle.loads((STORED / "plan-3.pickle").read_bytes())
    assert (plan.streamed, plan.slices) == ({"1", "2"}, 1)
    assert Pipeline.of(model).plan == plan
    for each in (model, reference):
        loss(each, IDS).backward()
    assert_same_gradients(model, reference)
    assert model[0].weight.device.type == "vdev" and model[1][0].weight.is_cpu


def test_a_new_pickle_names_one_function_of_ours():
    class Recording(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    named, pipe = set(), Pipeline(build()[0], ["cpu", "cpu"], recompute=True)
    Recording(io.BytesIO(pickle.dumps((pipe.model, pipe.plan)))).load()
    assert {pair for pair in named if pair[0].startswith("pipehelper")} == {
        ("pipehelper._pickling", "restore")
    }


def test_a_pickle_of_a_later_version_says_to_upgrade(monkeypatch):
    plan = Pipeline(build()[0], ["cpu", "cpu"]).plan
    with monkeypatch.context() as patch:
        patch.setattr("pipehelper._pickling._VERSION", 1000)
        stored = pickle.dumps(plan)
    with pytest.raises(ValueError, match="Upgrade pipehelper"):
        pickle.loads(stored)


def test_a_stored_model_opens_before_anything_else_is_imported(run_python):
    run_python(
        f"import torch; torch.load({str(STORED / 'model-1.pt')!r}, weights_only=False)(torch.arange(4))"
    )


def test_layers_that_are_traced_graphs_can_be_pickled():
    model = nn.Sequential(*(torch.fx.symbolic_trace(nn.Sequential(nn.Linear(3, 3))) for _ in range(2)))
    Pipeline(model, ["cpu", "cpu"], layers=model)
    x = torch.randn(2, 3)
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x), model(x))
