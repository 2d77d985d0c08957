"""Whatever the package writes, a failure gives the system's error and leaves the earlier file whole."""

import errno
import os
from contextlib import contextmanager

import pytest
from torch import nn

from pipehelper import save_checkpoint
from pipehelper.cli import main
from pipehelper.integrations.distributed import save
from pipehelper.schedules import build, simulate

resource = pytest.importorskip("resource")


@contextmanager
def files_limited_to(size):
    """Writes beyond `size` bytes fail part of the way through, as they do on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


WRITERS = {
    "last.pt": lambda path: save_checkpoint(path, model=nn.Linear(256, 256)),
    "folder": lambda path: save(path, model=nn.Linear(256, 256)),
    "step.svg": lambda path: simulate(build("1f1b", range(4), 128)).save(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_failed_write_names_its_cause_and_keeps_the_earlier_file(tmp_path, name):
    path, write = tmp_path / name, WRITERS[name]
    with files_limited_to(100_000), pytest.raises(OSError, match="Saving failed: "):
        write(path)
    assert not contents(tmp_path)
    write(path)
    before = contents(tmp_path)
    with files_limited_to(100_000), pytest.raises(OSError, match=r"the earlier \w+ is whole") as caught:
        write(path)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path))
    assert contents(tmp_path) == before


def test_a_command_keeps_the_earlier_file(tmp_path, capsys):
    (path := tmp_path / "events.json").write_text("earlier")
    with files_limited_to(1000):
        assert main(["workload", "-o", str(path)]) == 2
    assert f"the earlier file is whole: '{path}'" in capsys.readouterr().err
    assert contents(tmp_path) == {path: b"earlier"}


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert main(["workload", "-p", "2", "-m", "1", "-o", str(path)]) == 0
        assert path.is_fifo() and reader.read().startswith(b'{"schedule"')


def test_an_error_that_the_caller_is_handling_is_not_blamed(tmp_path):
    class Broken:
        def __reduce__(self):
            raise RuntimeError("cannot be saved")

    try:
        (tmp_path / "absent").read_text()
    except OSError:
        with pytest.raises(RuntimeError, match="cannot be saved"):
            save_checkpoint(tmp_path / "last.pt", value=Broken())
