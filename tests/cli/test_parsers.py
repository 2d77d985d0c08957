import argparse
import contextlib
import io
import math
import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipehelper._version import __version__
from pipehelper.cli import COMMANDS, arguments, main, schedule
from pipehelper.schedules import NAMES

texts = st.text() | st.text("0123456789,.-+e_ naif") | st.just("9" * 5000)
values = st.sampled_from(
    ["0", "1", "2", "3", "-1", "1,2", "0,0", "0,1,0", "5e-324", "1e30", "1e999", "9" * 15, ""]
)
values |= st.text(st.characters(exclude_categories=["Nd"]), max_size=5).filter(lambda text: text[:1] != "-")
OPTIONS = {
    "schedule": "--stages-per-device --placement --in-flight --forward --input --weight --transfer "
    "--width -p -m",
    "workload": "--stages-per-device --global-batch --micro-batch --seq-length --hidden-size --dtype --rank "
    "--tensor-parallel --world-size --format -p -m",
}


def run(*argv):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        return main(argv), out.getvalue(), err.getvalue()


@given(texts)
@pytest.mark.parametrize(
    ("parse", "least"),
    [(arguments.count, 1), (arguments.index, 0), (arguments.indices, 0), (arguments.amounts, 0)],
)
def test_any_text_is_parsed_or_refused(parse, least, text):
    try:
        parsed = parse(text)
    except argparse.ArgumentTypeError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert all(least <= value < math.inf for value in (parsed if isinstance(parsed, tuple) else [parsed]))


@given(st.lists(st.floats(0, allow_infinity=False), min_size=2))
def test_amounts_round_trip(numbers):
    assert arguments.amounts(",".join(map(repr, numbers))) == tuple(numbers)


@settings(max_examples=150)
@given(st.sampled_from(list(OPTIONS)), st.sampled_from([*NAMES, "auto", "all", "zb"]), st.data())
def test_any_command_line_gives_a_result_or_one_line(command, name, data):
    pairs = data.draw(st.lists(st.tuples(st.sampled_from(OPTIONS[command].split()), values), max_size=3))
    flags = data.draw(st.sampled_from([[], ["--json"]]))
    status, out, err = run(command, name, "-m", "2", *flags, *(word for pair in pairs for word in pair))
    assert (status, bool(out), len(err.splitlines())) in [(0, True, 0), (2, False, 1)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train", "invalid choice: 'train'"),
        ("schedule zb-h9", "Unknown schedule 'zb-h9'; choose from auto, sequential"),
        ("schedule --devices 0", "must be at least 1"),
        ("schedule --chunks -3", "must be at least 1"),
        ("schedule --chunks many", "expected a whole number"),
        ("schedule --devices 1000000000", "devices must be from 1 to 4096"),
        ("schedule --chunks 1000000000", "above this command's limit"),
        ("schedule --forward -1", "cannot be negative"),
        ("schedule --weight -1,2,1,1", "cannot be negative"),
        ("schedule --transfer nan", "NaN"),
        ("schedule zb-v --forward 1,2", "one per device (4) or per stage (8)"),
        ("schedule --in-flight 0", "at least 1"),
        ("schedule 1f1b --in-flight 2", "limits only auto"),
        ("schedule --placement 0,1 --devices 3", "give it alone"),
        ("schedule all -o step.svg", "writes one schedule"),
        ("schedule -o step.png", "end it in .svg"),
        ("schedule -o missing/step.svg", "No such file"),
        ("workload --rank 4", "rank must be from 0 to 3"),
        ("workload --csv", "choose it with --rank"),
        ("workload --world-size 6", "multiple of devices times --tensor-parallel (4), not 6"),
        ("workload --global-batch 7 --micro-batch 2", "multiple of replicas times --micro-batch (2), not 7"),
        ("workload --dtype int3", "Unknown dtype 'int3'"),
    ],
)
def test_mistakes_get_one_line_and_status_2(line, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = run(*line.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_help_and_version():
    assert run("--version") == (0, f"pipehelper {__version__}\n", "")
    assert run() == run("--help")
    assert all(name in run()[1] for name in COMMANDS)
    assert "--transfer" in run("schedule", "--help")[1]


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (KeyboardInterrupt(), (130, "", "")),
        (ImportError("install\n  the extra"), (2, "", "pipehelper: error: install the extra\n")),
    ],
)
def test_a_command_that_stops(error, outcome, monkeypatch):
    def fail(args):
        raise error

    monkeypatch.setattr(schedule, "run", fail)
    assert run("schedule") == outcome


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        command = [sys.executable, "-m", "pipehelper", "schedule", "1f1b"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, timeout=60)
    assert (done.returncode, done.stderr) == (141, b"")


def test_an_ascii_terminal_still_gets_its_chart():
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as out:
        assert main(["schedule", "1f1b", "--width", "80"]) == 0
    assert b"device 3  ......F0B0--F1" in out.buffer.getvalue()
