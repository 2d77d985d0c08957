"""Models that bitsandbytes or torchao has really quantised, spread over accelerators."""

import sys

import peft
import pytest
import torch
import transformers as hf
from torch import nn

from pipehelper import Pipeline, parallelize
from pipehelper.cli import main
from pipehelper.integrations.transformers import attach, load
from pipehelper.placement import make_plan, place
from tests.integrations import quantised, tiny
from tests.integrations.quantised import METHODS, on_one_device, reachable_tensors
from tests.integrations.trainers import assert_same_run, weights
from tests.overlap import overlapping
from tests.support import assert_same_gradients

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tests")  # ours point at their caller
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}


@pytest.fixture(autouse=True)
def _offline_and_uncompiled(monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "0")  # transformers knows none for virtual devices
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # bitsandbytes looks for one too
    with torch.compiler.set_stance("force_eager"):  # its portable kernels would be compiled for each shape
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    tiny.llama(**SIZES, initializer_range=0.05).save_pretrained(path := tmp_path_factory.mktemp("llama"))
    return path


def with_adapters(model, prepare=False, **options):
    if prepare:  # this also turns on transformers' checkpointing
        model = peft.prepare_model_for_kbit_training(model)
    torch.manual_seed(1)
    lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False, **options)
    return peft.get_peft_model(model, lora).train()


def on(device, batch):
    return {name: tensor.to(device) for name, tensor in batch.items()}


def logits(model, device):
    with torch.no_grad():
        return model(**on(device, {"input_ids": torch.arange(3, 15).view(2, 6)})).logits.cpu()


@pytest.mark.parametrize(
    ("method", "prepare"), [("nf4", False), ("nested", True), ("int8", True), ("torchao", False)]
)
def test_adapters_train_generate_and_save_as_on_one_device(
    folder, tmp_path, accelerators, monkeypatch, method, prepare
):
    devices, batch = accelerators[:2], tiny.texts(rows=4)
    plain = with_adapters(on_one_device(folder, method, devices[0]), prepare)
    expected = plain(**on(devices[0], batch)).loss
    expected.backward()

    model = with_adapters(load(folder, devices, quantization_config=quantised.config(method)).model, prepare)
    pipe = Pipeline(model, chunks=4, timeout=60)
    assert pipe.plan.devices == tuple(devices) and pipe.plan.balance == (1, 1)
    pipe.forward_backward(batch)  # 8-bit layers rearrange themselves in the first step
    model.zero_grad()
    with overlapping(model, backward=True):
        loss = pipe.forward_backward(batch).loss
    torch.testing.assert_close(loss.cpu(), expected.detach().cpu())
    assert_same_gradients(model, plain)
    assert pipe.verify(batch) and not pipe.fallbacks

    model.eval(), plain.eval()
    prompts, options = on(devices[0], tiny.prompts(rows=2)), {"max_new_tokens": 2, "do_sample": False}
    assert pipe.generate(**prompts, **options).tolist() == plain.generate(**prompts, **options).tolist()
    model.save_pretrained(tmp_path)
    monkeypatch.setattr("peft.peft_model.infer_device", lambda: "cpu")  # safetensors knows no virtual devices
    again = peft.PeftModel.from_pretrained(on_one_device(folder, method, devices[0]), tmp_path)
    torch.testing.assert_close(logits(again, devices[0]), logits(plain, devices[0]))


@pytest.mark.parametrize("method", ["nested", "int8"])
def test_trl_trains_like_on_one_device(folder, accelerators, arguments, method):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"input_ids": torch.randint(3, tiny.VOCABULARY, (8, 6)).tolist()})
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4, "bf16": False}

    def trainer(model):
        args = arguments(accelerators[0], trl.SFTConfig, **settings)
        return trl.SFTTrainer(
            with_adapters(model, prepare=True), args, train_dataset=rows, processing_class=tiny.tokenizer()
        )

    stock = trainer(on_one_device(folder, method, accelerators[0]))
    start = weights(stock.model)
    stock.train()
    if method == "int8":
        ours = attach(trainer(on_one_device(folder, method, accelerators[0])), accelerators[:2])
    else:
        ours = attach(
            trainer(load(folder, accelerators[:2], quantization_config=quantised.config(method)).model)
        )
    with overlapping(ours.model, backward=True):
        ours.train()
    assert_same_run(ours, stock, start, tolerance=2e-3)  # TRL keeps a quantised model's adapters in bfloat16
    assert {parameter.device for parameter in ours.model.parameters()} == set(accelerators[:2])


def test_the_usual_recipe_overlaps_and_verifies_within_its_compute_dtype(folder, accelerators):
    config = quantised.config("nested", bnb_4bit_compute_dtype=torch.bfloat16)
    model = load(folder, accelerators[:2], quantization_config=config).model
    pipe, batch = Pipeline(with_adapters(model, prepare=True, lora_dropout=0.1), chunks=4), tiny.texts(rows=4)
    assert {p.dtype for p in model.parameters() if p.is_floating_point()} == {torch.float32}
    assert (verification := pipe.verify(batch)) and verification.tolerance > 1e-2
    with overlapping(model, backward=True):
        pipe.forward_backward(batch)
    assert not pipe.fallbacks


@pytest.mark.parametrize("method", METHODS)
def test_a_spread_model_saves_a_checkpoint_that_loads_on_other_devices(
    folder, tmp_path, accelerators, method
):
    pipe = load(folder, accelerators[:2], quantization_config=quantised.config(method))
    expected = logits(pipe, "cpu")
    pipe.model.save_pretrained(tmp_path)
    # The unquantised weights would not fit.
    again = load(tmp_path, accelerators[2:], balance=[2, 0], memory="120KiB", optimizer="none")
    assert again.plan.balance == (2, 0) and again.plan.devices == tuple(accelerators[2:])
    torch.testing.assert_close(logits(again, "cpu"), expected)


@pytest.mark.parametrize("method", ["nested", "int8", "torchao"])
@pytest.mark.parametrize("is_on_host", [False, True])
def test_a_model_on_one_device_is_spread_with_its_scales(folder, accelerators, method, is_on_host):
    home = "cpu" if is_on_host else accelerators[3]
    model = on_one_device(folder, method, home).train()
    expected = logits(model, home)  # a call hands an 8-bit weight's scales to its layer
    parallelize(model, accelerators[:2], chunks=2, check=False)
    assert Pipeline.of(model).plan.balance == (1, 1)
    assert {tensor.device for tensor in reachable_tensors(model)} == set(accelerators[:2])
    torch.testing.assert_close(logits(model, "cpu"), expected, rtol=0, atol=0.02 if is_on_host else 1e-5)


def test_weights_that_are_repacked_for_the_cpu_do_not_move(folder, accelerators):
    model = on_one_device(folder, "nf4", "cpu")
    model.model.layers[1].mlp.up_proj.weight.quant_state.packing_format_for_cpu = True
    with pytest.raises(ValueError, match=r"repacked.*place it before its first call"):
        Pipeline(model, accelerators[:2])
    assert {tensor.device.type for tensor in reachable_tensors(model)} == {"cpu"}


@pytest.mark.parametrize("method", ["nested", "int8"])
def test_a_failed_move_brings_the_scales_back(folder, accelerators, method):
    model = on_one_device(folder, method, accelerators[0])
    expected, moves = logits(model, accelerators[0]), iter(range(12))

    def move(tensor, device):
        if next(moves, None) is None:
            raise torch.OutOfMemoryError
        return tensor.to(device)

    with pytest.raises(torch.OutOfMemoryError):
        place(model, make_plan(model, accelerators[1:3]), move)
    torch.testing.assert_close(logits(model, accelerators[0]), expected)


@pytest.mark.parametrize("method", ["nested", "int8"])
def test_a_layer_that_is_called_from_another_stage_runs_beside_its_scales(
    folder, accelerators, monkeypatch, method
):
    def compute_loss(model, batch):
        base = model.get_base_model().model
        hidden, borrowed = base(batch["input_ids"]).last_hidden_state, base.layers[0].mlp.up_proj
        return borrowed(hidden.to(borrowed.weight.device) if model is plain else hidden).square().mean()

    plain, model = (with_adapters(on_one_device(folder, method, accelerators[0])) for _ in range(2))
    batch = tiny.texts(rows=2)
    compute_loss(plain, on(accelerators[0], batch)).backward()
    functions, seen = sys.modules["bitsandbytes.autograd._functions"], []
    function = functions.MatMul8bitLt if method == "int8" else functions.MatMul4Bit

    def spy(ctx, x, weight, out, bias, state, forward=function.forward):
        seen.append({x.device, weight.device, (state.SCB if method == "int8" else state.absmax).device})
        return forward(ctx, x, weight, out, bias, state)

    monkeypatch.setattr(function, "forward", staticmethod(spy))
    Pipeline(model, accelerators[:2], chunks=2).forward_backward(batch, compute_loss, weight=lambda _: 1)
    assert {len(devices) for devices in seen} == {1}
    assert_same_gradients(model, plain)


def test_layers_that_are_still_to_be_quantised_are_refused(accelerators):
    layer = pytest.importorskip("bitsandbytes").nn.Linear4bit
    model = nn.Sequential(layer(64, 64), layer(64, 64))
    with pytest.raises(ValueError, match=r'0\.weight is not quantised yet; call model\.to\("cpu"\)'):
        Pipeline(model, accelerators[:2])
    x = torch.randn(2, 64)
    expected = model.to("cpu")(x)
    torch.testing.assert_close(Pipeline(model, accelerators[:2])(x), expected, rtol=0, atol=0.02)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((method, {}) for method in METHODS),
        ("nf4", {"llm_int8_skip_modules": ["mlp.up_proj"]}),
        ("torchao", {"modules_to_not_convert": ["lm_head", "model.layers.0"]}),
    ],
)
def test_predicted_bytes_are_the_real_ones_and_no_weight_is_read_to_refuse(
    folder, tmp_path, accelerators, method, options
):
    model = on_one_device(folder, method, accelerators[0], **options)
    storages = (tensor.untyped_storage() for tensor in reachable_tensors(model))
    real = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    plan = make_plan(model, accelerators[:1])
    model.config.save_pretrained(tmp_path)  # without any weights
    with pytest.raises(ValueError, match="does not fit even for inference") as refusal:
        load(tmp_path, accelerators[:1], memory=1000)
    assert "quantised weights" not in str(refusal.value)
    predicted = refusal.value.plan
    assert predicted.memory[0].weights == plan.memory[0].weights == pytest.approx(real, rel=0.01)
    assert predicted.layer_parameters == plan.layer_parameters == 36_992


@pytest.mark.parametrize("method", ["nf4", "torchao"])
def test_memory_decides_the_cut_before_loading(folder, accelerators, method):
    def plan(**options):
        return load(folder, accelerators[:2], quantization_config=quantised.config(method), **options).plan

    wanted = plan(balance=[2, 0])
    found = plan(memory=[need.weights for need in wanted.memory], optimizer="none")
    assert found.balance == wanted.balance == (2, 0)
    assert "balance" in wanted._given - found._given


@pytest.mark.parametrize("method", ["nested", "torchao"])
def test_an_example_is_measured_like_that_of_frozen_plain_weights(folder, accelerators, method):
    options = {"example": tiny.texts(rows=4, length=32), "chunks": 2, "balance": [1, 1]}
    plain = make_plan(with_adapters(tiny.llama(**SIZES)), accelerators[:2], **options)
    plan = make_plan(with_adapters(on_one_device(folder, method, "cpu")), accelerators[:2], **options)
    assert plan.measured and plan.costs.forward == pytest.approx(plain.costs.forward, rel=0.1)
    assert plan.costs.activation == pytest.approx(plain.costs.activation, rel=0.1)


@pytest.mark.parametrize(("flag", "method"), [("nf4", "nested"), ("int8", "int8")])
def test_the_command_predicts_what_loading_gives(folder, capsys, flag, method):
    plan = load(folder, ["cpu"], quantization_config=quantised.config(method)).plan
    assert main(["plan", str(folder), "--devices", "1", "--length", "8", "--quantize", flag]) == 0
    assert f"cuda:0  {plan.memory[0].weights / 1024:.1f} KiB" in capsys.readouterr().out


@torch.no_grad()
def test_outliers_that_depend_on_the_chunk_count_as_rounding(tmp_path, accelerators):
    tiny.llama(**SIZES).save_pretrained(tmp_path)
    config = quantised.config("int8", llm_int8_threshold=2.5)
    pipe = load(tmp_path, accelerators[:2], quantization_config=config, chunks=2, check=True)
    whole, cut = logits(pipe.model, "cpu"), logits(pipe, "cpu")
    assert 1e-3 < (cut - whole).norm() / whole.norm() < 1e-1 and not pipe.fallbacks


def test_a_model_of_diffusers_is_predicted_too(tmp_path):
    diffusers, quantisation = pytest.importorskip("diffusers"), quantised.config("torchao").quant_type
    from pipehelper.integrations.diffusers import load

    model = diffusers.DiTTransformer2DModel(2, 16, num_layers=2, sample_size=2, num_embeds_ada_norm=2)
    model.save_pretrained(tmp_path)
    options = {"quantization_config": diffusers.TorchAoConfig(quantisation), "dtype": torch.bfloat16}
    with pytest.raises(ValueError, match="does not fit") as refusal:
        load(tmp_path, ["cpu"], memory=1000, **options)
    real = load(tmp_path, ["cpu"], **options).plan.memory[0].weights
    assert refusal.value.plan.memory[0].weights == pytest.approx(real, rel=0.01)


def test_weights_that_must_stay_are_loaded_by_the_given_balance(folder, accelerators):
    class Immovable(hf.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, *args, **options):
            model = hf.LlamaForCausalLM.from_pretrained(*args, **options)
            model.is_quantized, model.quantization_method = True, "hqq"
            return model

    plan = load(folder, accelerators[:2], model_class=Immovable, balance=[2, 0]).plan
    assert plan.balance == (2, 0) and plan.dispatched == (accelerators[0] != accelerators[1])
