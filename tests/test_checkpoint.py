import copy
import errno
import os
import random
import signal
from types import SimpleNamespace

import numpy
import pytest
import torch
from torch import nn

from pipehelper.batch_size import RampUpBatchSize
from pipehelper.checkpoint import load_checkpoint, save_checkpoint

DATA = torch.linspace(-1, 1, 80).reshape(20, 4)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "last.pt"


def make_run(devices=("cpu", "cpu"), dropout=0.5, width=8):
    model = nn.ModuleList(
        nn.Sequential(nn.Linear(*sizes), nn.Dropout(dropout)).to(device)
        for sizes, device in zip([(4, width), (width, 1)], devices, strict=True)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2),
        "scaler": torch.amp.GradScaler(torch.device(devices[0]).type, init_scale=8, growth_interval=2),
        "sizes": RampUpBatchSize(6, 2, start=2, increment=2, samples=12),
        "noise": torch.Generator().manual_seed(random.randrange(99)),
    }


def train(objects, steps):
    run, losses = SimpleNamespace(**objects), []
    loader = run.sizes.loader(DATA, shuffle=True)
    while True:
        for x in loader:
            x = x + torch.rand(4, generator=run.noise) * random.random()
            for layer in run.model:
                x = layer(x.to(layer[0].weight.device))
            loss = x.square().mean().to(run.model[0][0].weight.device)
            run.optimizer.zero_grad()
            run.scaler.scale(loss).backward()
            run.scaler.step(run.optimizer)
            run.scaler.update()
            run.scheduler.step()
            run.sizes.step()
            losses.append((loss.item(), run.scaler.get_scale()))
            if len(losses) == steps:
                return losses


def states(run):
    found = {name: item.state_dict() for name, item in run.items() if name != "noise"}
    return copy.deepcopy(found | {"noise": run["noise"].get_state(), "default": torch.get_rng_state()})


def test_a_resumed_run_replays_identical_losses(path, devices):
    run = make_run(devices[:2])
    train(run, 3)
    save_checkpoint(path, **run, step=3, notes={"best": [0.5, None]})
    expected = train(run, 5)
    resumed = make_run(devices[:2])
    assert load_checkpoint(path, **resumed) == {"step": 3, "notes": {"best": [0.5, None]}}
    assert train(resumed, 5) == expected


@pytest.mark.parametrize("placement", [(2, 2), (3, 0), None])
def test_it_loads_on_other_devices(path, accelerators, placement):
    run = make_run(accelerators[:2], dropout=0)
    train(run, 3)
    save_checkpoint(path, **run)
    expected = train(run, 3)
    resumed = make_run([accelerators[i] for i in placement] if placement else ["cpu"] * 2, dropout=0)
    load_checkpoint(path, **resumed)
    torch.testing.assert_close(train(resumed, 3), expected, rtol=1e-4, atol=1e-6)


def test_it_loads_where_the_devices_that_wrote_it_are_absent(path, accelerators, monkeypatch):
    model = nn.Linear(2, 2).to(accelerators[3])
    save_checkpoint(path, model=model)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    load_checkpoint(path, model=(other := nn.Linear(2, 2)))
    assert torch.equal(other.weight, model.weight.cpu())


def test_it_is_an_ordinary_file_and_any_part_loads(tmp_path):
    path, run = tmp_path / "new földer [1]" / "run 1.pt", make_run()
    save_checkpoint(str(path), **run, path="a name like any other")
    contents = torch.load(path, weights_only=True, map_location="cpu")
    torch.testing.assert_close(contents["model"], run["model"].state_dict())
    assert load_checkpoint(path, model=make_run()["model"]) == {"path": "a name like any other"}
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("value", [numpy.float32(1), SimpleNamespace(), lambda: 0, iter([]), os])
def test_a_value_that_would_not_load_is_refused_when_saving(path, value):
    save_checkpoint(path, step=1)
    with pytest.raises(TypeError, match="Cannot save 'odd':"):
        save_checkpoint(path, step=2, model=nn.Linear(1, 1), odd={"inside": value})
    assert load_checkpoint(path) == {"step": 1} and os.listdir(path.parent) == [path.name]


def test_a_full_disk_leaves_the_previous_save(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    save_checkpoint(path, step=1)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        save_checkpoint(path, step=2)
    assert load_checkpoint(path) == {"step": 1} and os.listdir(path.parent) == [path.name]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_save_leaves_the_previous_one_whole(path):
    class Dies:
        def __reduce__(self):
            os.kill(os.getpid(), signal.SIGKILL)

    save_checkpoint(path, step=1)
    if not (child := os.fork()):
        try:
            save_checkpoint(path, step=2, value=Dies())
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert load_checkpoint(path) == {"step": 1}

    (leftover,) = set(path.parent.iterdir()) - {path}
    save_checkpoint(path, step=3)
    assert leftover.exists()  # For all that anyone knows, it is still being written.
    os.utime(leftover, (0, 0))
    save_checkpoint(path, step=4)
    assert os.listdir(path.parent) == [path.name]


def test_a_link_is_followed_and_permissions_are_kept(path):
    save_checkpoint(path, step=1)
    path.chmod(0o600)
    (link := path.with_name("link.pt")).symlink_to(path)
    save_checkpoint(link, step=2)
    assert link.is_symlink() and load_checkpoint(path) == {"step": 2} and path.stat().st_mode & 0o777 == 0o600


def flip_a_weight(data, model):
    at = data.index(model[0][0].weight.detach().numpy().tobytes())
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, _: b"",
        lambda data, _: data[: len(data) // 2],
        lambda data, _: data[:-1],
        lambda data, _: data.replace(b"\n", b"\r\n"),
        lambda data, _: b"version https://git-lfs.github.com/spec/v1\n",
        flip_a_weight,
    ],
    ids=["empty", "half", "one byte short", "line ends", "text", "one bit"],
)
def test_damage_is_found_before_anything_changes(path, damage):
    saved, run = make_run(), make_run()
    save_checkpoint(path, **saved)
    path.write_bytes(damage(path.read_bytes(), saved["model"]))
    before = states(run)
    with pytest.raises(ValueError, match=r"last.pt is damaged"):
        load_checkpoint(path, **run)
    torch.testing.assert_close(states(run), before, rtol=0, atol=0)


def backwards(run):
    return torch.optim.AdamW(list(run["model"].parameters())[::-1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda run: make_run(width=9), r"model: 0.0.weight has shape \[8, 4\] in the file, \[9, 4\] here"),
        (lambda run: {"model": run["model"][:1]}, "model: 1.0.weight is only in the file"),
        (lambda run: {"model": run["model"].append(nn.Linear(1, 1))}, "2.weight is missing from the file"),
        (
            lambda run: {"optimizer": torch.optim.SGD(run["model"].parameters())},
            "AdamW in the file, SGD here",
        ),
        (lambda run: {"optimizer": torch.optim.AdamW(run["model"][0].parameters())}, r"\[4\] parameters"),
        (lambda run: {"optimizer": backwards(run)}, "another order"),
        (lambda run: {"ema": nn.Linear(1, 1)}, "no object named 'ema', only .*'model'"),
    ],
)
def test_a_file_that_does_not_fit_changes_nothing(path, change, message):
    train(saved := make_run(), 1)
    save_checkpoint(path, **saved)
    run = make_run()
    run |= change(run)
    before = states(run)
    with pytest.raises(ValueError, match=message):
        load_checkpoint(path, **run)
    torch.testing.assert_close(states(run), before, rtol=0, atol=0)


def test_an_object_that_refuses_its_state_undoes_the_others(path):
    saved = make_run() | {"scaler": torch.amp.GradScaler("cpu", enabled=False)}
    train(saved, 2)
    save_checkpoint(path, **saved)
    train(run := make_run(), 1)
    before = states(run)
    with pytest.raises(RuntimeError, match="while loading 'scaler'"):
        load_checkpoint(path, **run)
    torch.testing.assert_close(states(run), before, rtol=0, atol=0)


def test_ties_lazy_layers_and_the_meta_device(path):
    untied, tied = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    tied[1].weight = tied[0].weight
    save_checkpoint(path, untied=untied, tied=tied)
    with pytest.raises(ValueError, match="tied here, but differ in the file"):
        load_checkpoint(path, untied=tied)
    with pytest.raises(ValueError, match="meta device"):
        load_checkpoint(path, untied=copy.deepcopy(untied).to("meta"))
    lazy = nn.Sequential(nn.LazyLinear(2), nn.LazyLinear(2))
    load_checkpoint(path, tied=tied, untied=lazy)
    assert tied[1].weight is tied[0].weight and torch.equal(lazy[1].weight, untied[1].weight)


def test_other_mistakes(path):
    with pytest.raises(FileNotFoundError):
        load_checkpoint(path)
    with pytest.raises(IsADirectoryError, match="Name a file"):
        save_checkpoint(path.parent, step=1)
    with pytest.raises(ValueError, match="is taken"):
        save_checkpoint(path, pipehelper=1)
    with pytest.raises(TypeError, match=r"load_checkpoint\(...\)\['step'\]"):
        load_checkpoint(path, step=0)
    torch.save(nn.Linear(1, 1).state_dict(), path)
    with pytest.raises(ValueError, match="not written by save_checkpoint"):
        load_checkpoint(path)
    torch.save({"pipehelper": {"version": 2}}, path)
    with pytest.raises(ValueError, match="has format 2"):
        load_checkpoint(path)
