"""The TRL script, on a tiny model made here."""

import codecs
import json
import re

import peft
import pytest
import transformers as hf

from tests.integrations import tiny
from tests.overlap import overlapping

datasets = pytest.importorskip("datasets")
trl_sft = pytest.importorskip("examples.trl_sft")

ROWS = [{"prompt": f"w{3 + row} w9, é ", "completion": " w7 w8" if row else " 007"} for row in range(10)]
TEXTS = {
    "data.jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "data.json": json.dumps(ROWS, indent=1),
    "data.csv": "prompt,completion\n" + "".join('"{prompt}",{completion}\n'.format(**row) for row in ROWS),
    "excel.CSV": "Prompt;Completion\n"
    + "".join("{prompt};{completion}\n".format(**row) for row in ROWS)
    + ";\n",
}


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.mark.parametrize("name", TEXTS)
def test_a_file_from_windows_reads_as_a_clean_one(tmp_path, name):
    (path := tmp_path / name).write_bytes(
        codecs.BOM_UTF8 + (TEXTS[name] + "\n").replace("\n", "\r\n").encode()
    )
    assert trl_sft.read_examples(path).to_list() == ROWS


def test_a_table_of_one_column_keeps_its_cells_as_text(tmp_path):
    (path := tmp_path / "data.csv").write_text('text\n007\nNA\n"a, b"\n', "utf-8")
    assert list(trl_sft.read_examples(path)["text"]) == ["007", "NA", "a, b"]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("data.docx", b"", "must end in"),
        ("data.txt", "café\nthé\n".encode("cp1252"), "UTF-8"),
        ("data.txt", b"one line\n\n", "two examples"),
        ("data.jsonl", b'{"question": "a"}\n', "but has .'question'"),
        ("data.jsonl", b'{"prompt": "a", "completion": "b"}\n{"prompt": "c"}\n', 'example 2 .* "completion"'),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, name, contents, message):
    (path := tmp_path / name).write_bytes(contents)
    with pytest.raises(SystemExit, match=message):
        trl_sft.main([str(path)])


@pytest.mark.parametrize("options", [[], ["--4bit"]])
def test_it_learns_overlaps_and_saves_an_adapter(tmp_path, capsys, options):
    tiny.llama(hidden_size=64, intermediate_size=64, num_hidden_layers=2).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    (path := tmp_path / "data.jsonl").write_text(TEXTS["data.jsonl"], "utf-8")
    options = [
        *options,
        "--model",
        str(tmp_path / "model"),
        "--output",
        str(tmp_path / "out"),
        "--devices",
        "cpu,cpu",
    ]
    trainer = trl_sft.main(
        [str(path), *options, "--steps", "3", "--accumulate", "3", "--learning-rate", "0.01"]
    )
    before, after = map(float, re.findall(r"loss \w+: (\d+\.\d+)", capsys.readouterr().out))
    assert after < before
    with overlapping(trainer.model, backward=True):
        trainer.train()
    saved = peft.PeftModel.from_pretrained(
        hf.LlamaForCausalLM.from_pretrained(tmp_path / "model"), tmp_path / "out", torch_device="cpu"
    )
    assert any(parameter.any() for name, parameter in saved.named_parameters() if "lora_B" in name)
    with pytest.raises(SystemExit, match="holds an adapter"):
        trl_sft.main([str(path), *options])
