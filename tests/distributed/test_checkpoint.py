import errno
import os
import pathlib
import signal
import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.distributed import checkpoint as dcp

from pipehelper import Pipeline, load_checkpoint, save_checkpoint
from pipehelper.integrations.distributed import Stages, load, save
from tests.distributed.ranks import Ranks, on_ranks
from tests.distributed.test_replicas import share
from tests.distributed.test_stages import own
from tests.support import LanguageModel, language_loss, mlp, tokens
from tests.test_failed_writes import files_limited_to

TIMEOUT = 8


def batch_of(step):
    with torch.random.fork_rng([], device_type="cpu"):
        torch.default_generator.manual_seed(step)
        return tokens()


def start(seed=0, **options):
    torch.manual_seed(seed)
    model = LanguageModel(3, **options)
    matrices, rest = ([p for p in model.parameters() if (p.dim() > 1) is wanted] for wanted in (True, False))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": rest, "weight_decay": 0}], 0.01, eps=1e-3)
    return model, {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)}


def train(backward, objects, steps):
    for step in steps:
        backward(batch_of(step))
        objects["optimizer"].step()
        objects["optimizer"].zero_grad()
        objects["scheduler"].step()


def assert_trained(model, steps):
    reference, objects = start()
    train(lambda batch: language_loss(reference, batch).backward(), objects, range(steps))
    for name, parameter in own(model).items():
        torch.testing.assert_close(parameter.cpu(), reference.get_parameter(name))


def in_stages(model, group):
    options = {"device": "cpu", "chunks": 3, "balance": {2: [2, 1], 3: [1, 1, 1]}[group.size()]}
    return Stages(model, batch_of(0), language_loss, process_group=group, **options)


def advance(group, path, steps):
    model, objects = start(seed=steps.start)
    stages = in_stages(model, group)
    if steps.start:
        assert load(path, model=stages, **objects) == {"step": steps.start}
    train(stages.forward_backward, objects, steps)
    save(path, model=stages, step=steps.stop, **objects)


def test_a_run_moves_between_three_ranks_one_process_and_two_ranks(ranks, accelerators, tmp_path):
    ranks.run(3, advance, path=(path := tmp_path / "last"), steps=range(2))

    model, objects = start(seed=1)
    pipe = Pipeline(model, accelerators, chunks=2)
    assert load(path, model=pipe, **objects) == {"step": 2}
    train(lambda batch: pipe.forward_backward(batch, language_loss), objects, [2])
    save(path, model=pipe, step=3, **objects)

    ranks.run(2, advance, path=path, steps=range(3, 5))
    plain, _ = start(seed=2)
    with pytest.warns(UserWarning, match="single process"):  # torch alone can read the weights
        dcp.load({"model": plain.state_dict()}, checkpoint_id=path)
    assert_trained(plain, 5)
    assert os.listdir(tmp_path) == ["last"]


def run_five_steps(group, way, path, stroke=None):
    """The last rank gets the signal `stroke` in the middle of the fourth step."""
    model, objects = start()
    if way == "stages":
        stages = in_stages(model, group)
        backward, read, write, saved = stages.forward_backward, load, save, stages
    else:
        pipe = Pipeline(model, ["cpu", "cpu"], chunks=2, process_group=group)
        read, write, saved = load_checkpoint, save_checkpoint, model

        def backward(batch):
            pipe.forward_backward(share(batch, group), language_loss)

    first = read(path, model=saved, **objects)["step"] if path.exists() else 0
    assert first == (0 if stroke else 3)
    for step in range(first, 5):
        if stroke and step == 3:
            if group.rank() == group.size() - 1:
                model.norm.bias.register_hook(lambda _: os.kill(os.getpid(), stroke))
            began = time.monotonic()
            with pytest.raises(RuntimeError) as caught:
                backward(batch_of(step))
            assert time.monotonic() - began < 2 * TIMEOUT
            assert "from the last checkpoint" in " ".join(caught.value.__notes__)
            with pytest.raises(RuntimeError, match="Start them all again"):
                backward(batch_of(step))
            return
        train(backward, objects, [step])
        if way == "stages" or group.rank() == 0:
            write(path, model=saved, step=step + 1, **objects)
    assert_trained(model, 5)


@pytest.mark.parametrize("way", ["replicas", "stages"])
def test_a_killed_rank_stops_the_others_and_the_run_resumes(ranks, tmp_path, way):
    doomed = Ranks(tmp_path, TIMEOUT)
    try:
        outcomes = doomed.outcomes(3, run_five_steps, way=way, path=tmp_path / "last", stroke=signal.SIGKILL)
    finally:
        doomed.stop()
    assert outcomes == ["", "", "died"]
    ranks.run(3, run_five_steps, way=way, path=tmp_path / "last")


@on_ranks(2)
def test_dropout_goes_on_where_it_stopped(group, tmp_path):
    stages = in_stages(start(dropout=0.5)[0], group)
    save(tmp_path, model=stages)
    expected = stages.forward_backward(batch_of(0)).loss
    load(tmp_path, model=stages)
    assert stages.forward_backward(batch_of(0)).loss == expected


@on_ranks(2)
def test_a_save_that_fails_does_so_on_every_rank(group, tmp_path):
    stages = in_stages(start()[0], group)
    with pytest.raises(RuntimeError if group.rank() else TypeError, match=r"on rank 0|Cannot save 'hook'"):
        save(tmp_path / "last", model=stages, hook=lambda: None)
    with pytest.raises(ValueError, match="pass its Stages"):
        save(tmp_path / "last", model=stages.model)


@pytest.mark.parametrize(("full_rank", "room"), [(0, 100), (0, 50_000), (1, 50_000)])
@on_ranks(2)
def test_a_failed_write_raises_its_oserror_on_every_rank(group, tmp_path, full_rank, room):
    stages, path = in_stages(start(width=128)[0], group), tmp_path / "last"
    save(path, model=stages, step=1)
    limit = files_limited_to(room) if group.rank() == full_rank else nullcontext()
    with limit, pytest.raises(OSError, match="earlier checkpoint is whole") as caught:
        save(path, model=stages, step=2)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert load(path, model=stages) == {"step": 1}
    save(path, model=stages, step=3)


@pytest.mark.parametrize("moment", ["writing", "renaming"])
def test_an_interrupted_save_leaves_the_last_one(tmp_path, moment):
    model, path, rename = mlp(2), tmp_path / "last", pathlib.Path.rename
    save(path, model=model, step=1)

    def only_aside(source, target):
        if target == path:
            raise KeyboardInterrupt
        return rename(source, target)

    stroke = (dcp, "save", mock.Mock(side_effect=KeyboardInterrupt))
    stroke = stroke if moment == "writing" else (pathlib.Path, "rename", only_aside)
    with mock.patch.object(*stroke), pytest.raises(KeyboardInterrupt):
        save(path, model=model, step=2)
    assert load(path, model=model) == {"step": 1}
    save(path, model=model, step=3)
    assert load(path, model=model) == {"step": 3}
    assert os.listdir(tmp_path) == ["last"]


def test_other_files_are_never_replaced(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path, notes):
        with pytest.raises(FileExistsError, match="something else"):
            save(path, model=mlp(2))
        with pytest.raises(ValueError, match="not written by save"):
            load(path, model=mlp(2))
    assert notes.read_text() == "mine"


def test_a_checkpoint_that_does_not_fit_changes_nothing(tmp_path):
    with pytest.raises(FileNotFoundError):
        load(tmp_path, model=mlp(2))
    save(tmp_path, model=(saved := mlp(2)), optimizer=torch.optim.Adam(saved.parameters()))
    for model, message in [(mlp(1), "only in the checkpoint"), (mlp(3), "missing"), (mlp(2, 4), "has shape")]:
        with pytest.raises(ValueError, match=message):
            load(tmp_path, model=model)
    before = (model := mlp(2))[0][0].weight.clone()
    with pytest.raises(ValueError, match=r"has Adam with 1 group\(s\), not SGD"):
        load(tmp_path, model=model, optimizer=torch.optim.SGD(model.parameters()))
    os.truncate(data := next(tmp_path.glob("*.distcp")), data.stat().st_size - 1)
    with pytest.raises(ValueError, match="cut short"):
        load(tmp_path, model=model)
    assert torch.equal(model[0][0].weight, before)
