import re

import pytest
import torch

from pipehelper import __version__
from pipehelper.cli import doctor, main
from pipehelper.cli.demo_model import Block


@pytest.fixture
def run(monkeypatch, capsys):
    """It returns the status, the report, and each of its lines by subject."""
    monkeypatch.setattr(doctor, "PAYLOAD_BYTES", 2**16)

    def run(devices):
        status = main(["doctor", "--devices", ",".join(map(str, devices))])
        out, err = capsys.readouterr()
        assert err == ""
        assert out.isascii() and "\x1b" not in out
        return status, out, {line[:22].strip(): line[23:] for line in out.splitlines()}

    return run


def test_a_sound_machine(run, devices, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "0")
    monkeypatch.setenv("HF_TOKEN", "not-for-posting")
    status, out, lines = run(devices[:3])
    assert status == 0
    assert out.endswith("No problems found.\n")
    assert (lines["pipehelper"], lines["torch"]) == (__version__, torch.__version__)
    assert lines["CUDA_LAUNCH_BLOCKING"] == "'0'"
    assert "not-for-posting" not in out
    assert lines["pipelined step"].startswith("ok")
    places = {"cpu", *map(str, devices[:3])}
    links = {subject: line for subject, line in lines.items() if "->" in subject}
    assert set(links) == {f"{a} -> {b}" for a in places for b in places if a != b}
    assert all(re.fullmatch(r"ok, [\d.]+ \w+/s", line) for line in links.values())


def test_a_corrupting_link_is_named_and_the_step_goes_round_it(run, virtual):
    virtual.set_capacity(1, 2**30)
    with virtual.break_link(0, 1):
        status, out, lines = run([0, 1])
    assert status == 1
    assert re.search(r"free of 1(\.0+)? GiB", lines["vdev:1"])
    assert "through the host they are intact" in lines["vdev:0 -> vdev:1"]
    assert lines["vdev:1 -> vdev:0"].startswith("ok")
    assert lines["pipelined step"].startswith("ok")
    assert "warning: Direct copies from vdev:0 to vdev:1" in out
    assert out.endswith("1 problem found: vdev:0 -> vdev:1.\n")


def test_a_device_that_receives_zeros_fails_the_step_too(run, virtual):
    with virtual.break_link("cpu", 1):
        status, _, lines = run([1])
    assert status == 1
    assert "Do not train on this device" in lines["cpu -> vdev:1"]
    assert "FAILED: the gradients differ" in lines["pipelined step"]


def test_a_link_with_no_way_round(run, virtual):
    with virtual.break_link(0, 1), virtual.break_link("cpu", 1):
        lines = run([0, 1])[2]
    assert "even through the host" in lines["vdev:0 -> vdev:1"]
    assert lines["pipelined step"].startswith("FAILED: RuntimeError")


def test_corruption_that_only_large_copies_show(run, accelerators, monkeypatch):
    class Truncating(doctor.Link):
        def finish(self, copies, arrival):
            super().finish(copies, arrival)
            copies[0][10_000:] = 0

    monkeypatch.setattr(doctor, "Link", Truncating)
    assert run(accelerators[:1])[2][f"cpu -> {accelerators[0]}"].startswith("FAILED")


def test_an_error_is_reported_and_the_other_checks_still_run(run, virtual):
    with virtual.fail_copy(1, 0):
        status, _, lines = run([0, 1])
    assert status == 1
    assert lines["vdev:1 -> vdev:0"].startswith("FAILED: RuntimeError")
    assert lines["pipelined step"].startswith("ok")


def test_the_step_is_checked_without_tf32(run, monkeypatch, request):
    matmul, seen, forward = torch.backends.cuda.matmul, set(), Block.forward
    monkeypatch.setattr(Block, "forward", lambda *args: seen.add(matmul.fp32_precision) or forward(*args))
    monkeypatch.setenv("TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "1")  # torch has read it already, to this effect:
    matmul.allow_tf32 = True
    request.addfinalizer(lambda: setattr(matmul, "allow_tf32", False))
    status, out, _ = run(["cpu"])
    assert (status, seen, matmul.fp32_precision) == (0, {"ieee"}, "tf32")
    assert "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE '1'" in out
