import argparse
import codecs
import gzip
import re
import unicodedata

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipehelper import Pipeline
from pipehelper._text import read_text
from pipehelper.cli import demo, demo_size, main
from pipehelper.cli.demo_model import Block
from pipehelper.cli.demo_text import Corpus
from pipehelper.placement import default_chunks

TEXT = "Le café était déjà fermé, dit Zoë.\nIl pleuvait [bold]encore[/] sur 東京.\n" * 8
SECTIONS = ["Placement", "Gradient", "Training", "Speed", "One step, as it ran", "What it writes"]


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "[red]story.txt"
    path.write_text(TEXT, "utf-8")
    return path


@pytest.fixture
def run(monkeypatch, capsys, file):
    """The demo on a tiny model. It returns the status, the output in one line, and the errors."""
    monkeypatch.setattr(demo, "size_for", lambda _: demo_size.Size(width=32, length=8, rows=2))
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(demo, "SAMPLE_TOKENS", 4)
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.chdir(file.parent)

    def run(*options, devices="cpu,cpu"):
        status = main(["demo", "--steps", "1", "--text", file.name, "--devices", devices, *options])
        out, err = capsys.readouterr()
        return status, " ".join(out.split()), err

    return run


def figure(pattern, out):
    return float(re.search(pattern.replace("#", r"(\d[\d.e+-]*\d)"), out)[1])


@pytest.mark.filterwarnings("error")
def test_it_learns_and_shows_every_part(run, devices):
    status, out, err = run("--steps", "12", devices=f"{devices[0]},{devices[1]}")
    assert (status, err) == (0, "")
    assert re.search(".*".join(SECTIONS), out)
    assert "tokens of [red]story.txt" in out
    assert f"1 {devices[1]} " in out
    assert figure("in any parameter is #", out) < 1e-4
    assert figure("The loss fell from #", out) > 2 * figure(r"The loss fell from \S+ to #", out)
    assert "step 12/12" in out
    assert "makespan" in out
    assert "\x1b" not in out


def test_the_speed_up_compares_alternating_steps_on_the_same_workers(run, monkeypatch):
    timed = []

    def seconds(pipe, batch):
        timed.append(pipe.plan)
        return 0.3 if pipe.plan.schedule == "sequential" else 0.4

    monkeypatch.setattr(demo, "_seconds", seconds)
    out = run()[1]
    assert [plan.schedule for plan in timed[1:]] == ["sequential", "auto"] * 5
    assert len({(plan.devices, plan.balance, plan.chunks) for plan in timed}) == 1
    assert "Speed-up 0.75x" in out


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_wrong_gradient_stops_it(run, monkeypatch, factor):
    class Faulty(Pipeline):
        def forward_backward(self, *args):
            super().forward_backward(*args)
            self.model.blocks[1].up.bias.grad *= factor

    monkeypatch.setattr(demo, "Pipeline", Faulty)
    status, out, _ = run()
    assert status == 1
    assert "DIFFERS from the unsplit model" in out
    assert "Training" not in out


def test_a_terminal_gets_a_live_bar_and_one_device_no_speed_up(run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    status, out, _ = run("--steps", "3", devices="cpu")
    assert status == 0
    assert all(f"{step}/3" in out for step in (1, 2, 3))
    assert re.search("loss [0-9.]+ █[▁-█]▁", out)
    assert "\x1b[?25h" in out  # the cursor is back
    assert "nothing to overlap" in out
    assert "Speed-up" not in out


@pytest.mark.parametrize("count", [2, 4, 8])
def test_on_accelerators_a_chunk_has_the_work_that_the_library_asks_for(virtual, count):
    devices = [torch.device("vdev", index) for index in range(count)]
    for device in devices:
        virtual.set_capacity(device, 24 * 2**30)
    size = demo_size.size_for(devices)
    with torch.device("meta"):
        parameters = sum(parameter.numel() for parameter in Block(size.width).parameters())
    # float32 takes at least four times as long as the 16 bits that the library's floor is for.
    work = 4 * count * size.rows * size.length * 4 * parameters
    assert default_chunks(0.9 * work, devices) < default_chunks(work, devices) == 4 * count
    assert not size.is_cut_short

    virtual.set_capacity(1, 2**29)
    short = demo_size.size_for(devices)
    assert short.is_cut_short and 0 < short.rows < size.rows
    assert demo_size.size_for([devices[0], torch.device("cpu")]) == (128, 64, 4, False)


def test_the_command_needs_only_torch_and_rich(run_python):
    program = """
import runpy, sys
absent = ["numpy", "transformers", "accelerate", "safetensors", "charset_normalizer"]
sys.modules.update(dict.fromkeys(absent))
from pipehelper.cli import demo, demo_size
demo_size.ON_CPU, demo.SAMPLE_TOKENS = demo_size.Size(32, 8, 1), 10
sys.argv[1:] = ["demo", "--steps", "2"]
runpy.run_module("pipehelper", run_name="__main__")
"""
    done = run_python(program, env={"PYTHONIOENCODING": "ascii", "CUDA_VISIBLE_DEVICES": ""})
    assert all(words in " ".join(done.stdout.split()) for words in [*SECTIONS, "Python's help topics"])
    assert done.stderr == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--steps", "0"], "must be at least 1"),
        (["--devices", "gpu"], "'gpu' is not a device"),
        (["--devices", "cpu,99"], "Device 99 is not available"),
        (["--devices", ",".join(["cpu"] * 17)], "at most 16 devices"),
        (["--text", "missing.txt"], "'missing.txt' does not exist"),
        (["--text", "."], "is a folder"),
    ],
)
def test_mistakes_get_one_line(run, options, message):
    status, out, err = run(*options)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@given(st.text() | st.text("cpuvdea:,0129- ") | st.just("9" * 5000))
def test_any_device_list_is_parsed_or_refused(text):
    try:
        assert len(demo.device_list(text)) == text.count(",") + 1
    except argparse.ArgumentTypeError as error:
        assert str(error)


@pytest.mark.parametrize(
    "data",
    [
        *(
            f"\ufeff{TEXT}".encode(code)
            for code in ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
        ),
        *(TEXT.replace("\n", end).encode() for end in ["\r\n", "\r", "\r\r\n"]),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\n\ufeff").encode() + b"\x1a",
        unicodedata.normalize("NFD", TEXT).encode(),
    ],
    ids=lambda _: "",
)
def test_text_is_the_same_however_it_was_saved(file, data):
    file.write_bytes(data)
    assert read_text(file) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b" \r\n", "is empty"),
        (b"Hello.", "too short: it has 6 of the 200 characters"),
        ("one\r\ntwo\r\ncafé au lait".encode("cp1252"), "iconv -f windows-1252"),
        (TEXT.encode("utf-16")[:-1], "not text in UTF-8"),
        (TEXT.encode("utf-16-le"), "UTF-16 with a byte order mark"),
        (codecs.BOM_UTF16_BE + bytes(400), "NUL characters"),
        (gzip.compress(TEXT.encode()), "an archive"),
        (b"{\\rtf1 Hello.}", "formatted document"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_text_is_refused_with_its_cause(run, file, data, message):
    file.write_bytes(data)
    status, _, err = run()
    assert status == 2
    assert file.name in err
    assert message in err


def test_a_text_of_one_word_will_do(run, file):
    file.write_text("no " * 100)
    status, out, _ = run(devices="cpu")
    assert status == 0
    assert out.endswith(" no" * 7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_large_file_is_cut_between_characters(file, encoding):
    text = "Zoë 東京😀 😀é" * 9
    file.write_text(f"\ufeff{text}", encoding)
    for size in range(40, 60):
        start = read_text(file, max_bytes=size)
        assert text.startswith(start)
        assert size - 20 < len(start.encode(encoding)) <= size


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_an_untidy_text_is_read_as_it_is(file, encoding):
    text = "# coding: latin-1\n│½±в\x1b[0m{東}─\n" * 9
    file.write_text(text, encoding)
    assert read_text(file) == text


@given(st.text(min_size=1).filter(str.strip))
def test_tokens_spell_any_text_without_its_control_codes(text):
    corpus = Corpus(text)
    assert corpus.decode(corpus.tokens.tolist()) == "".join(
        filter(str.isprintable, " ".join(["", *text.split()]))
    )
    batch = corpus.batch(3, 5)
    assert torch.equal(batch["ids"][:, 1:], batch["labels"][:, :-1])
