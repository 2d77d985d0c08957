import argparse
import contextlib
import json
import re
import string
import sys

import pytest
import transformers  # noqa: F401 (its logger must not bind to the stderr of one test)
from hypothesis import given
from hypothesis import strategies as st

from pipehelper.cli import main, plan

# Llama 3 70B's sizes, with a twentieth of its 80 layers.
LARGE = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 4,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}


@pytest.fixture
def ask(tmp_path, capsys):
    def ask(*arguments, config=LARGE):
        (tmp_path / "config.json").write_bytes(
            config if isinstance(config, bytes) else json.dumps(config).encode()
        )
        status = main(["plan", str(tmp_path), *arguments])
        printed = capsys.readouterr()
        return status, " ".join((printed.out + printed.err).split())

    return ask


def test_a_model_that_fits_gets_a_table_and_a_time(ask):
    status, text = ask("--devices", "2", "--memory", "80GiB", "--tflops", "100", "--batch", "16")
    assert status == 0
    assert "5,523,972,096 parameters in bfloat16; a step has 16 rows of 1024 tokens" in text
    assert "It fits for training with adam" in text and "0 cuda:0 " in text and "lm_head" in text
    speedup, seconds = map(float, re.search(r"is (\S+) times as fast.* takes (\S+) s", text).groups())
    multiplied = 5_523_972_096 - 128256 * 8192  # an embedding is only looked up
    assert 1.5 < speedup <= 2
    assert 1 < speedup * seconds / (6 * multiplied * 16 * 1024 / 100e12) < 1.15


def test_it_says_what_does_not_fit_and_what_does(ask):
    status, text = ask("--devices", "2", "--memory", "12GiB")
    assert status == 0
    assert re.search(r"does not fit for training.* GiB short.*--optimizer none.*It fits for inference", text)
    assert ask("--devices", "2", "--memory", "4GiB", "--optimizer", "none")[0] == 1
    status, text = ask("--devices", "2", "--memory", "12GiB", "--lora", "8", "--recompute")
    assert status == 0 and "It fits for training" in text


def test_in_flight_counts_towards_the_memory(ask):
    step = ["--devices", "2", "--memory", "48GiB", "--optimizer", "sgd", "--batch", "64"]
    assert ask(*step, "--in-flight", "2")[0] == 0
    status, text = ask(*step, "--in-flight", "64,60")
    assert status == 1 and re.search(r"and --in-flight 64,60: .* would help: .*--in-flight \d", text)


def test_the_device_map_is_json_for_from_pretrained(ask):
    status, text = ask("--memory", "4GiB,24GiB", "--optimizer", "none", "--device-map")
    device_map = json.loads(text)
    assert status == 0 and device_map["model.embed_tokens"] == device_map["model.layers.0"] == 0
    assert device_map["model.layers.1"] == device_map["lm_head"] == 1


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        ({"model_type": "t5", "num_layers": 1, "decoder_start_token_id": 0}, "of 1024 tokens"),
        ({"model_type": "roberta", "num_hidden_layers": 2, "max_position_embeddings": 514}, "of 512 tokens"),
        ({"model_type": "vit", "num_hidden_layers": 2}, "of shape (3, 224, 224)"),
        ({"model_type": "whisper", "encoder_layers": 1, "decoder_layers": 1}, "of shape (80, 3000)"),
    ],
)
def test_other_kinds_of_model_are_measured(ask, config, shape):
    status, text = ask("--devices", "2", config=config)
    assert status == 0 and shape in text and "Pass example" not in text


def test_a_configuration_saved_on_windows(ask):
    text = json.dumps({"model_type": "gpt2", "n_layer": 1, "note": "é"}, indent=1, ensure_ascii=False)
    for encoding in ("utf-8-sig", "utf-16"):
        assert ask("--optimizer", "none", config=text.replace("\n", "\r\n").encode(encoding))[0] == 0


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ([], b"", "not valid JSON"),
        ([], b'{"model_type": "\xe9"}', "not valid JSON in UTF-8"),
        ([], [], 'no "model_type"'),
        ([], {"model_type": "lama"}, "'lama', which transformers"),
        ([], {**LARGE, "hidden_size": "wide"}, "not a valid llama configuration"),
        ([], {**LARGE, "vocab_size": -1}, "cannot build"),
        (["--devices", "0"], LARGE, "--devices: must be at least 1"),
        (["--memory", "24G"], LARGE, "such as '24GiB'"),
        (["--memory", "24"], LARGE, "needs a unit"),
        (["--memory", "1GiB,2GiB", "--devices", "3"], LARGE, "2 values for 3 devices"),
        (["--length", "1000000", "--batch", "4000"], LARGE, "too many"),
    ],
)
def test_a_mistake_gets_one_line(ask, arguments, config, message):
    status, text = ask(*arguments, config=config)
    assert status == 2 and text.startswith("pipehelper: error:") and message in text


def test_a_missing_file(tmp_path, capsys):
    assert main(["plan", str(tmp_path / "absent")]) == 2
    assert "absent does not exist" in capsys.readouterr().err


@given(
    st.sampled_from(["--devices", "--memory", "--speeds", "--tflops", "--length"]),
    st.text(string.printable + "²٣") | st.text("0123456789.,GiB"),
)
def test_any_argument_is_read_or_refused(flag, text):
    parser = argparse.ArgumentParser(exit_on_error=False)
    plan.add_arguments(parser)
    with contextlib.suppress(argparse.ArgumentError):
        value = vars(parser.parse_args(["model", f"{flag}={text}"]))[flag[2:]]
        assert all(0 < number < 2**63 for number in (value if isinstance(value, list) else [value]))


@pytest.mark.hub
def test_a_name_on_the_hub(capsys):
    assert main(["plan", "distilbert/distilgpt2", "--devices", "2", "--memory", "8GiB"]) == 0
    assert "81,912,576 parameters" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("settings", "flags", "bits"),
    [
        (None, ["--quantize", "nf4"], "4.13"),
        (None, ["--quantize", "int8"], "8.00"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, [], "4.50"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128}, [], "4.16"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, [], "8.00"),
    ],
)
def test_quantised_weights_count_at_their_size_without_their_package(ask, monkeypatch, settings, flags, bits):
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    config = {**LARGE, "num_hidden_layers": 2, **({"quantization_config": settings} if settings else {})}
    status, text = ask("--devices", "1", "--memory", "6GiB", "--length", "8", *flags, config=config)
    assert status == 0 and f"45% of them quantised to {bits} bits" in text
    assert "Give --lora" in text and "It fits for inference" in text


def test_only_adapters_train_on_quantised_weights(ask):
    status, text = ask("--memory", "5GiB,5GiB", "--quantize", "nf4", "--lora", "16", "--recompute")
    assert status == 0 and "It fits for training with adam" in text
    shares = re.findall(r"GiB (\S+) MiB (\S+) MiB", text)
    adapters = 4 * 4 * 16 * (2 * 16384 + 2 * 9216 + 3 * 36864) / 2**20  # four layers, in float32
    assert sum(float(gradients) for gradients, _ in shares) == pytest.approx(adapters, rel=0.01)


def test_an_unknown_quantisation_is_said_to_count_in_full(ask):
    config = {**LARGE, "quantization_config": {"quant_method": "novel"}}
    assert (
        "novel weights cannot be predicted" in ask("--length", "8", "--optimizer", "none", config=config)[1]
    )


def test_offload_says_what_streams_and_how_fast(ask):
    config = {**LARGE, "num_hidden_layers": 8, "vocab_size": 256}
    step = ["--devices", "1", "--memory", "6GiB", "--optimizer", "none", "--batch", "4"]
    status, text = ask(*step, config=config)
    assert status == 1 and "What would help: --offload, which streams" in text

    status, text = ask(*step, "--offload", "--link", "10", "--tflops", "100", config=config)
    assert status == 0 and "7 streamed" in text and "host 11.2 GiB" in text
    seconds, share = map(float, re.search(r"4,096 tokens takes (\S+) s, which is (\d+)%", text).groups())
    upload, compute = 11.16 * 2**30 / 10e9, 4096 * 12.75 * 2**30 / 100e12
    assert upload < seconds < 1.1 * upload and share == pytest.approx(100 * compute / seconds, rel=0.15)
    assert re.search(r"a step needs [\d,]+ tokens to hide the link", text)

    status, text = ask(*step, "--offload", "--host-memory", "8GiB", "--link", "10", config=config)
    assert status == 1 and "the host needs 11.2 GiB (weights 11.2 GiB) and has 8.0 GiB" in text
    assert ask("--offload")[0] == ask("--link", "5")[0] == 2


def test_one_long_row_is_planned_in_slices(ask):
    step = ["--devices", "2", "--batch", "1", "--length", "4096", "--lora", "4"]
    _, text = ask(*step)
    assert "each row in 8 slices" in text and float(re.search(r"is (\S+) times as fast", text)[1]) > 1.5
    _, text = ask(*step, "--slices", "1")
    assert "1 chunk, 1 slice" in text and "is 1.00 times as fast" in text
