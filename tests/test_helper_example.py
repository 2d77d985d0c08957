"""The example transformer's five parallel paths, each against its plain path."""

import copy
import importlib.util
from pathlib import Path

import pytest
import torch
from torch import nn

from pipehelper import PipelineHelper
from pipehelper.batch import leaves

PATH = Path(__file__).parents[1] / "examples" / "parlai_transformer.py"
spec = importlib.util.spec_from_file_location(PATH.stem, PATH)
example = importlib.util.module_from_spec(spec)
spec.loader.exec_module(example)

ROWS, WIDTH = 7, 8


@pytest.fixture(autouse=True)
def _chunks_of_three(monkeypatch):
    """The default size follows the machine's accelerators. Without any, it would make a single chunk."""
    split = PipelineHelper.split
    monkeypatch.setattr(PipelineHelper, "split", staticmethod(lambda item: split(item, 3)))


def ragged_mask(length):
    return torch.arange(length) <= torch.arange(ROWS)[:, None] % length


def compare(cls, devices, run, *inputs):
    """Run a plain and a spread model, compare outputs and gradients, and return the latter and its output."""
    plain = cls(nn.Embedding(11, WIDTH), 4, 2)
    spread = PipelineHelper(devices).make_parallel(copy.deepcopy(plain))
    spread._apply_plain = plain._apply_model_parallel = None
    assert {layer._mp_gpu for layer in spread.layers} == set(map(str, devices))
    outputs = run(spread, *PipelineHelper.chunk_to(inputs, devices[0])), run(plain, *inputs)
    torch.testing.assert_close(*outputs, check_device=False)
    for output in outputs:
        sum(tensor.square().mean().cpu() for tensor in leaves(output)).backward()
    gradients = [{name: p.grad for name, p in model.named_parameters()} for model in (spread, plain)]
    torch.testing.assert_close(*gradients, check_device=False)
    return spread, outputs[0]


@pytest.mark.parametrize("cls", [example.Encoder, example.EncoderWithWeights])
def test_encoders(cls, devices):
    _, output = compare(cls, devices, nn.Module.__call__, torch.randint(11, (ROWS, 5)), ragged_mask(5))
    assert {tensor.device for tensor in leaves(output)} == {devices[0]}


def decode(model, tokens, encoded, mask, *extra):
    """Two tokens at once, and then one more from the incremental state."""
    first, state = model(tokens[:, :2], encoded, mask, {}, *extra)
    second, state = model(tokens[:, 2:], encoded, mask, state, *extra, first_position=2)
    return first, second, state


def decoder_inputs():
    return torch.randint(11, (ROWS, 3)), torch.randn(ROWS, 5, WIDTH), ragged_mask(5)


def test_state_that_stays_on_each_layers_device(devices):
    model, (_, _, state) = compare(example.Decoder, devices, decode, *decoder_inputs())
    for number, layer in enumerate(model.layers):
        assert {str(tensor.device) for tensor in leaves(state[number])} == {layer._mp_gpu}


def test_state_that_travels_with_the_chunk(devices):
    _, output = compare(example.TravellingStateDecoder, devices, decode, *decoder_inputs())
    assert {tensor.device for tensor in leaves(output)} == {devices[0]}


@pytest.mark.parametrize("given", [0, 1, 2], ids=["neither", "no mask", "both"])
def test_an_extra_output_and_mask_that_may_be_none(given, devices):
    extra = [torch.randn(ROWS, 4, WIDTH), ragged_mask(4)][:given] + [None] * (2 - given)
    compare(example.ExtraOutputDecoder, devices, decode, *decoder_inputs(), *extra)


def test_decoding_step_by_step_equals_decoding_at_once():
    model, (tokens, encoded, mask) = example.Decoder(nn.Embedding(11, WIDTH), 2, 2), decoder_inputs()
    first, second, _ = decode(model, tokens, encoded, mask)
    torch.testing.assert_close(torch.cat([first, second], 1), model(tokens, encoded, mask, {})[0])


def test_the_script_runs(capsys):
    example.main()
    assert float(capsys.readouterr().out.split()[-1]) < 1e-5
