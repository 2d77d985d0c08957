"""The LoRA script and the notebook, on a tiny model made here."""

import codecs
import json
import re
import shutil
import unicodedata

import peft
import pytest
import tokenizers
import torch
import transformers as hf
from safetensors.torch import load_file

from examples import finetune_lora
from tests.integrations import tiny
from tests.integrations.notebook import run_each_cell_twice

LINES = [f"Le café numéro {number} est prêt." for number in range(12)]
FILES = {
    "data.txt": LINES,
    "data.jsonl": [json.dumps({"text": line}, ensure_ascii=False) for line in LINES],
}
SAVED = {
    "BOM": lambda text: codecs.BOM_UTF8 + text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", " \n\t\n\n")).encode(),
    "no last newline": lambda text: text.rstrip().encode(),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text).encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
}


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    """A model that reads bytes."""
    folder, bytewise = tmp_path_factory.mktemp("model"), tokenizers.pre_tokenizers.ByteLevel
    symbols = ["<pad>", "</s>", *sorted(bytewise.alphabet())]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = bytewise(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", chat_template=template
    ).save_pretrained(folder)
    torch.manual_seed(0)
    tiny.llama(vocab_size=len(symbols), num_hidden_layers=2).save_pretrained(folder)
    return folder


def write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), "utf-8")
    return path


@pytest.fixture
def run(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("peft.peft_model.infer_device", lambda: "cpu")  # safetensors knows no virtual devices

    def run(file, output, *options):
        small = "--devices cpu,cpu --chunks 2 --length 32 --batch-size 4 --learning-rate 0.01 --new-tokens 3"
        paths = [str(file), "--model", str(model_folder), "--output", str(tmp_path / output)]
        return finetune_lora.main([*paths, *small.split(), "--save-every", "2", *options])

    return run


def test_it_trains_evaluates_generates_and_resumes(run, tmp_path, capsys):
    file = write(tmp_path / "data.txt", LINES)
    before, after = run(file, "whole", "--steps", "4", "--prompt", "Le café")
    assert after < before - 0.05
    printed = capsys.readouterr()
    assert "Prompt: Le café\nContinuation: " in printed.out
    assert "4/4" in printed.err
    assert peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "whole").peft_config["default"].r == 8

    shutil.copytree(tmp_path / "whole", tmp_path / "broken")
    (tmp_path / "broken" / "checkpoint-4" / "trainer_state.json").unlink()  # stopped while it was written
    (tmp_path / "broken" / "adapter_model.safetensors").unlink()
    with pytest.raises(SystemExit, match="Add --resume"):
        run(file, "broken")
    with pytest.raises(SystemExit, match="differs in: data"):
        run(write(tmp_path / "other.txt", LINES[1:]), "broken", "--resume")
    with pytest.raises(SystemExit, match="no checkpoint"):
        run(file, "new", "--resume")
    with pytest.raises(SystemExit, match=r"after 2 steps\. Raise --steps"):
        run(file, "broken", "--steps", "2", "--resume")
    run(file, "broken", "--steps", "4", "--resume")
    whole, resumed = (
        load_file(tmp_path / name / "adapter_model.safetensors") for name in ("whole", "broken")
    )
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_json_lines_train_on_accelerators(run, tmp_path, accelerators):
    records = [{"prompt": f"{number}+1=", "completion": str(number + 1)} for number in range(12)]
    file = write(tmp_path / "data.jsonl", map(json.dumps, records))
    before, after = run(
        file, "out", "--steps", "3", "--recompute", "--devices", ",".join(map(str, accelerators[:2]))
    )
    assert after < before


def test_only_answers_are_scored(model_folder, capsys):
    tokenizer = hf.AutoTokenizer.from_pretrained(model_folder)
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    records = [
        {"prompt": "1+1=", "completion": "2"},
        {"messages": chat},
        {"prompt": "x" * 40, "completion": "y"},
    ]
    examples = finetune_lora.encode(records, tokenizer, 32)
    scored = [[label for label in example["labels"] if label != -100] for example in examples]
    assert [tokenizer.decode(labels) for labels in scored] == ["2</s>", "Yes?</s>"]
    assert "1 records exceed --length 32" in capsys.readouterr().out


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them_read_as_clean_ones(tmp_path, name, saved):
    file = write(tmp_path / name, FILES[name])
    clean = finetune_lora.read_records(file)
    assert "\n".join(record["text"] for record in clean) == "\n".join(LINES)
    file.write_bytes(SAVED[saved](file.read_text("utf-8")))
    assert finetune_lora.read_records(file) == clean


@pytest.mark.parametrize(
    "content",
    ['{"text": "cafe\\u0301\u2028\\r\\n", "id": 1}', '[\n  {\n    "text": "café\u2028\\n"\n  }\n]'],
    ids=["escapes", "array"],
)
def test_json_is_known_by_its_content(tmp_path, content):
    assert finetune_lora.read_records(write(tmp_path / "data", [content])) == [{"text": "café\u2028\n"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'{"text": "caf\xe9"}', "not plain text in UTF-8"),
        (b'{"text": "a"}\n\n{"text": "b"', "line 3, column 13 is not valid JSON"),
        (b'{"text": "a"}\n{"body": "b"}', 'line 2: a record needs "text"'),
        (b'{"text": null}', '"text" must be a string, not null'),
        (b'{"text": "\\ud83d"}', "half of a"),
        (b'{"messages": "hello"}', '"messages" must list'),
        (b'{"text": "a"}', "need two examples"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(run, tmp_path, content, message):
    (tmp_path / "data.jsonl").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        run(tmp_path / "data.jsonl", "out")
    assert not (tmp_path / "out").exists()


def test_the_notebooks_cells_can_be_run_again(model_folder, tmp_path):
    printed = run_each_cell_twice(tmp_path, f"MODEL, STEPS = {str(model_folder)!r}, 5")
    losses = [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", printed)]
    assert len(losses) == 4
    assert losses == sorted(losses, reverse=True), "the second run carries on from the first"
    assert printed.count("The pipelined step matches") == 2
    assert printed.count("A pipeline keeps") == 2
    assert (tmp_path / "pipeline-adapter" / "adapter_model.safetensors").exists()
