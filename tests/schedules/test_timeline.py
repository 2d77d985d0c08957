import itertools
import json
import math
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipehelper.schedules import Kind, Span, Timeline, Turn, build, chart, layout, simulate

SVG = "{http://www.w3.org/2000/svg}"


def span(word, device, start, end):
    return Span(Turn(int(word[0]), Kind(word[1]), int(word[2:])), device, start, end)


@st.composite
def recordings(draw):
    """Spans as a real run may leave them: unsorted, overlapping, empty, and on any clock."""
    origin, scale = draw(st.sampled_from([0, 1.7e9, -5])), draw(st.sampled_from([0, 1e-7, 1, 1e6]))
    turns = st.builds(Turn, st.integers(0, 3), st.sampled_from(Kind), st.integers(0, 200))
    entries = draw(
        st.lists(st.tuples(turns, st.integers(0, 2), st.floats(0, 9), st.floats(0, 2)), max_size=8)
    )
    spans = [
        Span(turn, device, origin + at * scale, origin + (at + size) * scale)
        for turn, device, at, size in entries
    ]
    return Timeline(
        spans, draw(st.lists(st.text(), max_size=4)), draw(st.sampled_from(["", "s", "ms", "us"]))
    )


def test_figures_of_a_recording():
    spans = [
        span("0B0", 0, 106, 110),
        span("0F0", 0, 100, 102),
        span("1F0", 2, 102, 104),
        span("1B0", 2, 103, 106),
    ]
    timeline = Timeline(spans, ["cuda:0"], "s")
    assert timeline.labels == ("cuda:0", "device 1", "device 2")
    assert timeline.makespan == 10
    assert timeline.busy == (0.6, 0, 0.4)
    assert timeline.idle == (0.4, 1, 0.6)
    assert timeline.peak == (1, 0, 1)
    assert repr(timeline) == "<Timeline of 4 turns: makespan 10 s, idle 66.7%>"


def test_peaks_do_not_add_up_over_steps_or_evaluations():
    words = ["0F0", "0F1", "0B0", "0I1", "0W1", "0F0", "0F1", "0F2", "0F0", "0B0"]
    assert Timeline(span(word, 0, at, at + 1) for at, word in enumerate(words)).peak == (2,)


def test_the_chart():
    assert chart.draw(simulate(build("1f1b", (0, 1), 2)), width=46).splitlines() == [
        "device 0  F0──F1──········B0──────····B1──────",
        "device 1  ····F0──B0──────F1──B1──────········",
        "          ╵0                  ╵5",
        "          F forward, B backward",
        "",
        "            busy    idle   peak",
        "device 0   66.7%   33.3%      2",
        "device 1   66.7%   33.3%      1",
        "makespan 9, idle 33.3%, peak activations 2",
    ]


def test_a_crowded_chart_shows_how_busy_each_device_is():
    first, second = chart.draw(simulate(build("sequential", (0, 1), 200)), width=30).splitlines()[:2]
    assert (first, second) == ("device 0  " + 20 * "▒", "device 1  " + 20 * "▒")


def test_the_picture_has_a_bar_for_every_turn_in_its_place(tmp_path):
    timeline = simulate(build("zb-v", layout("zb-v", 2), 3))
    timeline.save(tmp_path / "step.SVG")
    bars = ElementTree.parse(tmp_path / "step.SVG").findall(f"{SVG}g/{SVG}rect")
    starts = [span.start for row in timeline.rows for span in row]
    offsets = [float(bar.get("x")) - float(bars[0].get("x")) for bar in bars]
    assert offsets == pytest.approx([start * offsets[1] / starts[1] for start in starts], abs=0.2)


def test_the_trace_counts_microseconds_from_the_first_turn(tmp_path):
    Timeline([span("0F0", 0, 50, 50.25), span("1F0", 1, 50.25, 51)], ["a", "b"], "s").save(
        str(tmp_path / "t.json")
    )
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices = [
        (tracks[event["tid"]], event["name"], event["ts"], event["dur"])
        for event in events
        if event["ph"] == "X"
    ]
    assert slices == [("a", "0F0", 0, 250_000), ("b", "1F0", 250_000, 750_000)]


def test_labels_stay_text():
    label = '<script a="1">&\x1b[2J\x00\ud800'
    timeline = Timeline([span("0F0", 0, 0, 1)], [label])
    for page in (timeline._repr_svg_(), timeline._repr_html_()):
        root = ElementTree.fromstring(page)
        assert '<script a="1">& [2J  ' in root.itertext()
        assert not [element for element in root.iter() if "script" in element.tag]
    assert "\x1b" not in str(timeline)


@given(recordings())
def test_any_recording_can_be_shown(tmp_path_factory, timeline):
    assert all(0 <= busy <= 1 for busy in timeline.busy)
    rows = chart.draw(timeline, width=60).splitlines()[: len(timeline.labels)]
    assert len({len(row) for row in rows}) <= 1
    assert all(len(row) <= 60 for row in rows)
    ElementTree.fromstring(timeline._repr_svg_())
    path = tmp_path_factory.getbasetemp() / "any.json"
    timeline.save(path)
    slices = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    assert len(slices) == len(timeline.spans)
    for first, second in itertools.pairwise(slices):
        assert first["tid"] != second["tid"] or first["ts"] + first["dur"] <= second["ts"] * (1 + 1e-15)


def test_refusals(tmp_path):
    with pytest.raises(ValueError, match=r"\.svg for a picture or \.json for a trace"):
        Timeline([]).save(tmp_path / "step.png")
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match="Unknown time unit 'h'"):
        Timeline([], unit="h")
    with pytest.raises(ValueError, match="device index"):
        Timeline([span("0F0", -1, 0, 1)])
    for end in (-1, math.nan, math.inf):
        with pytest.raises(ValueError, match="0F0 cannot last from 0"):
            Timeline([span("0F0", 0, 0, end)])
