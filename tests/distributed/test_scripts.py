"""The examples, alone and under torchrun, and the benchmarks."""

import os
import re
import runpy
import sys

import pytest

from benchmarks import replicas, scaling
from tests.conftest import ROOT
from tests.distributed.ranks import PATIENCE, forked, loopback, on_ranks


def launch(script, ranks, arguments, output):
    os.environ.update(loopback(), CUDA_VISIBLE_DEVICES="")
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    sys.path.insert(0, str(script.parent))
    if not ranks:
        sys.argv = [str(script), *arguments]
        runpy.run_path(str(script), run_name="__main__")
        return
    from torch.distributed import run

    here = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    quickly = ["--run-path", "--start-method=fork", f"--log-dir={output.parent}"]  # nothing is imported again
    run.main([f"--nproc-per-node={ranks}", *here, *quickly, str(script), *arguments])


def losses_of(name, ranks, folder, *arguments):
    output = folder / "output"
    process = forked().Process(target=launch, args=(ROOT / "examples" / name, ranks, arguments, output))
    process.start()
    process.join(PATIENCE)
    process.terminate()  # if it hangs; torchrun then ends its ranks
    assert process.exitcode == 0
    return [float(loss) for loss in re.findall(r"loss (\S+)", output.read_text())]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    losses = losses_of("data_parallel.py", 0, tmp_path_factory.mktemp("alone"))
    assert len(losses) == 10
    assert losses[-1] < 0.7 * losses[0]
    return losses


@pytest.mark.parametrize("name", ["data_parallel.py", "stages_on_ranks.py"])
def test_examples_print_the_same_losses_under_torchrun(name, alone, tmp_path):
    losses = losses_of(name, 2, tmp_path, f"--checkpoint={tmp_path / 'last'}")
    assert losses == pytest.approx(alone, abs=1e-3)
    assert (tmp_path / "last").exists()


@on_ranks(2)
def test_the_benchmark_runs_and_agrees_with_ddp(group):
    seconds = replicas.measure(group, (64, 2, 2, 8), rounds=1)
    assert [len(column) for column in seconds.values()] == [1, 1, 1]


def test_the_simulation_agrees_with_the_closed_forms():
    model = scaling.Model("small", 16, 1024)
    chunks, stages = scaling.ROWS // 128, scaling.DEVICES
    work = 6 * model.parameters / stages * scaling.LENGTH / scaling.OPERATIONS
    ring = 2 * 127 / 128 * model.parameters * scaling.GRADIENT_BYTES
    outcome = scaling.step(model, span=1, replicas=128, network=(slow := 1e6))
    assert outcome.sent == pytest.approx(ring)
    assert outcome.busy == pytest.approx(chunks * work / (ring / slow), rel=1e-3)
    assert scaling.step(model, span=4, replicas=1, network=slow) is None
