"""The speed harness at toy sizes: that it runs, is fair, and notices wrong results. Nothing is timed."""

import json
import math
import sys
from functools import partial
from itertools import count
from xml.etree import ElementTree

import pytest
import torch

from benchmarks import host_bound
from benchmarks.speed import check, compare, emulated
from benchmarks.speed.cli import main
from benchmarks.speed.processes import Processes
from benchmarks.speed.rehearsal import Rehearsal
from benchmarks.speed.timing import alternate, ratio, spread
from benchmarks.speed.torch_contender import best_balance
from benchmarks.speed.torch_rank import Stage
from benchmarks.speed.workloads import WORKLOADS, Workload
from pipehelper import schedules

CPU = torch.device("cpu")


@pytest.fixture
def results(tmp_path):
    return tmp_path / "results.json"


@pytest.fixture
def run(results):
    """Run a command line at toy sizes, and return its records."""

    def run(line, status=0):
        arguments = line.split()
        assert main([*arguments, "--quick", "--rounds", "2", "--json", str(results)]) == status
        return json.loads(results.read_text())[arguments[0]]["records"]

    return run


def test_runs_alternate_and_their_warm_up_is_not_timed():
    calls, ticks = [], count()
    seconds = alternate({name: partial(calls.append, name) for name in "abc"}, 4, clock=lambda: next(ticks))
    assert seconds == {name: [1] * 4 for name in "abc"}
    rounds = ["".join(calls[start : start + 3]) for start in range(9, 21, 3)]
    assert len(calls) == 21 and {"".join(sorted(order)) for order in rounds} == {"abc"}
    assert len(set(rounds)) > 1


def test_ratios_are_taken_within_rounds():
    assert ratio([1, 30, 8], [1, 10, 2]).median == 3  # the medians' ratio is 4
    assert f"{spread([5, 1, 4, 2, 3]):.1f}" == "3.0 (2.0-4.0)"
    assert spread([7]) == (7, 7, 7)


@pytest.mark.parametrize(
    ("found", "error"),
    [
        ([("w", [3.0, 4.0])], 0),
        ([("w", [3.0, 4.5])], 0.1),
        ([("w", [3.0, 4.0]), ("w", [0.0, 0.0])], 1),
        ([("w", [3.0, 4.0]), ("w", [math.nan, 4.0])], math.inf),
        ([("w", [3.0])], math.inf),
        ([], math.inf),
    ],
)
def test_the_check_measures_the_worst_tensor(found, error):
    expected = {"w": torch.tensor([3.0, 4.0])}
    assert check.error([(name, torch.tensor(x)) for name, x in found], expected) == pytest.approx(error)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch's own interleaved schedules fail here in 2.11")
def test_all_contenders_agree_with_the_plain_model_and_are_charted(run, results, tmp_path, capsys):
    training, scoring = run("compare --workload transformer scoring --chunks 4")
    assert set(training["contenders"]) == set(scoring["contenders"]) == set(compare.DEFAULT)
    assert len(training["contenders"]["torch"]["trial"]) == 5

    assert capsys.readouterr().err.count("FSDP2") == 2  # each workload's table, as it came
    assert main(["chart", "--json", str(results), "--output", str(tmp_path / "speed.svg")]) == 0
    assert "geometric mean" in capsys.readouterr().out
    words = list(ElementTree.parse(tmp_path / "speed.svg").getroot().itertext())
    assert words.count("torch pipelining") == 2


@pytest.mark.parametrize("balance", [(2, 2), (1, 1, 1, 1)])
def test_a_rehearsal_counts_each_activation_once_each_way(virtual, balance):
    workload = WORKLOADS["transformer"]("quick", 2)
    ids, width = workload.batch["input_ids"], workload.model().embedding.embedding_dim
    activations = 2 * (len(balance) - 1) * ids.numel() * width * 4
    assert Rehearsal().traffic("transformer", "quick", 2, 2, balance) == activations + ids.nbytes


def test_a_wrong_gradient_fails_the_run_and_is_not_charted(run, results, tmp_path, monkeypatch, capsys):
    shares = Workload.shares
    monkeypatch.setattr(Workload, "shares", lambda self, rows: shares(self, rows) * 1.01)
    (record,) = run("compare --workload transformer --contender pipehelper ceiling --chunks 2", status=1)
    assert record["contenders"]["pipehelper"]["error"] < 1e-5
    assert record["contenders"]["ceiling"]["error"] == pytest.approx(0.01, rel=0.01)
    assert capsys.readouterr().out.count("WRONG") == 1
    assert main(["chart", "--json", str(results), "--output", str(tmp_path / "speed.svg")]) == 1
    assert not (tmp_path / "speed.svg").exists()


def test_contenders_run_on_accelerators(run, virtual):
    line = "compare --workload transformer scoring --chunks 2 --devices vdev:0,vdev:1 --contender"
    names = {*compare.DEFAULT, "tuned", "parlai", "1f1b"}
    for record in run(" ".join([line, *sorted(names)])):
        assert set(record["skipped"]) == names - set(record["contenders"]) == {"torch", "fsdp"}


@pytest.mark.parametrize("name", ["distilgpt2", "lora", "encoder-decoder"])
def test_a_model_taken_apart_for_torch_gives_the_plain_gradient(name):
    workload = WORKLOADS[name]("quick", 2)
    model = workload.model()
    stages = [Stage([piece]) for piece in workload.take_apart(model)]
    for rows in torch.arange(len(workload.batch["labels"])).chunk(2):
        chunk = {key: tensor[rows] for key, tensor in workload.batch.items()}
        lengths = chunk["attention_mask"].sum(1) if workload.ragged else None
        state = ()
        for stage in stages:
            state = stage(*(state if isinstance(state, tuple) else [state]), lengths=lengths, **chunk)
        (state * workload.shares(chunk).sum()).backward()
    assert check.error(check.gradients(model), check.reference(workload, CPU)) < 1e-4
    assert {p for stage in stages for p in stage.parameters()} == set(model.parameters())


def test_torch_gets_a_large_head_on_a_stage_of_its_own():
    seconds = [0.1, 1, 1, 1, 1, 4]
    assert best_balance(schedules.build("1f1b", (0, 1), 8), seconds, seconds) == (5, 1)


def test_emulated_steps_sleep_as_often_as_is_simulated(run):
    records = run("emulated --workers 2 --schedule 1f1b zb-h1")  # it raises if they do not
    assert [record["simulated"] for record in records] == [3 * (8 + 1), 3 * 8 + 1]


def test_slow_products_end_with_their_block():
    x = torch.eye(2)
    with emulated.slow_products(0) as calls:
        assert torch.equal(x @ x, x)
    assert torch.equal(x @ x, x) and len(calls) == 1


def test_overhead_counts_turns(run):
    few, many, alone = run("overhead")
    assert (few["turns"], many["turns"], alone["name"]) == (2 * 8 * 8, 2 * 8 * 16, "transformer")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_measured_in_a_fresh_process(results):
    line = "memory --quick --workload transformer --schedule 1f1b --contender pipehelper --json"
    assert main([*line.split(), str(results)]) == 0
    entry = json.loads(results.read_text())["memory"]["records"][0]["contenders"]["pipehelper"]
    assert 0 < entry["baseline"][0] < entry["peak"][0]


def test_an_error_in_another_process_reaches_the_caller():
    with Processes([dict, dict]) as processes:
        assert processes.call("setdefault", "key", 1) == [1, 1]
        with pytest.raises(RuntimeError, match="KeyError: 'other'"):
            processes.call("pop", "other")


def test_a_file_that_holds_something_else_is_left_alone(results, capsys):
    results.write_text('{"name": "mine"}')
    with pytest.raises(SystemExit):
        main(["emulated", "--json", str(results)])
    assert "does not hold results" in capsys.readouterr().err
    assert results.read_text() == '{"name": "mine"}'


def test_the_step_that_the_host_limits_gets_a_figure(capsys):
    host_bound.main(["--layers", "2", "--workers", "2", "--chunks", "2", "--rounds", "1"])
    assert "of the loop's" in capsys.readouterr().out
