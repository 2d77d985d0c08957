import csv
import json

from pipehelper.cli import main
from pipehelper.schedules import build, layout, workload

SMALL = "--devices 2 --chunks 4 --hidden-size 16 --seq-length 8"


def output(capsys, line):
    assert main(["workload", *line.split()]) == 0
    return capsys.readouterr().out


def test_json_holds_the_functions_events_for_every_device(capsys):
    printed = json.loads(output(capsys, f"zb-v {SMALL} --dtype float32"))
    schedule = build("zb-v", layout("zb-v", 2), 4)
    assert [entry["rank"] for entry in printed["ranks"]] == [0, 1]
    for entry in printed["ranks"]:
        events = workload(schedule, entry["rank"], hidden_size=16, seq_length=8, dtype="float32")
        assert entry["events"] == [event._asdict() | {"turn": str(event.turn)} for event in events]


def test_csv_has_aicbs_columns_and_rows(capsys):
    lines = output(capsys, f"{SMALL} --rank 0 --csv").splitlines()
    assert lines[0].split(",")[:8] == [
        *("comm_type", "comm_group", "comm_group_size", "msg_size"),
        *("stage", "dst", "src", "additional"),
    ]
    # As AICB 23eec3c4 writes it.
    assert (
        lines[4]
        == "CommType.isend,CommGroup.pp_group,1,256,forward_step,None,None,send_next,None,None,None,1"
    )
    assert {len(row) for row in csv.reader(lines)} == {12}


def test_aicbs_options_choose_the_rank_and_the_chunks(capsys):
    options = "--world_size 12 --tensor_model_parallel_size 2 --pipeline_model_parallel 3 --global_batch 12"
    printed = json.loads(
        output(capsys, f"{options} --micro_batch 2 --hidden_size 1024 --seq_length 128 --rank 9")
    )
    (entry,) = printed["ranks"]
    assert (printed["chunks"], printed["world_size"], entry["device"]) == (3, 12, 2)
    assert [event["bytes"] for event in entry["events"][:3]] == [524288, 40, 2144]


def test_the_files_suffix_chooses_the_format(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for suffix in ("csv", "json"):
        assert output(capsys, f"auto {SMALL} --rank 1 -o rank.1.{suffix}") == ""
        assert (tmp_path / f"rank.1.{suffix}").read_text() == output(
            capsys, f"auto {SMALL} --rank 1 --{suffix}"
        )
