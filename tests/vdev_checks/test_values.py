"""The devices compute what the CPU computes."""

import copy
import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import accelerator, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("virtual")

SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(tie_word_embeddings=True, **SIZES))


def mixtral():
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(num_local_experts=4, **SIZES))


def batch(device):
    ids = torch.randint(3, 50, (3, 8), generator=torch.Generator().manual_seed(1))
    mask = torch.ones_like(ids)
    mask[0, 6:] = 0
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device), "labels": ids.to(device)}


def train(model, device, **options):
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=1e-2, **options)
    for _ in range(2):
        optimizer.zero_grad()
        model(**batch(device)).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model.state_dict()


def gradients(model):
    return [parameter.grad.cpu() for parameter in model.parameters()]


@pytest.mark.parametrize(
    ("build", "options"), [(llama, {}), (llama, {"foreach": True}), (llama, {"fused": True}), (mixtral, {})]
)
def test_training_is_bit_equal(build, options):
    model = build()
    trained = train(copy.deepcopy(model), "vdev:7", **options)
    with sdpa_kernel(SDPBackend.MATH):  # the only attention that the devices have
        assert_close(trained, train(model, "cpu", **options), rtol=0, atol=0, check_device=False)


def test_generate():
    model, prompt = llama().eval(), batch("cpu")["input_ids"]
    expected = model.generate(prompt, max_new_tokens=4)
    assert torch.equal(model.to("vdev:2").generate(prompt.to("vdev:2"), max_new_tokens=4).cpu(), expected)


def test_convolution_and_batch_norm():
    cpu = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2))
    placed, x = copy.deepcopy(cpu).to("vdev:3"), torch.randn(2, 2, 8, 8)
    cpu(x).square().sum().backward()
    placed(x.to("vdev:3")).square().sum().backward()
    assert_close(placed.state_dict(), cpu.state_dict(), check_device=False)
    assert_close(gradients(placed), gradients(cpu))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    cpu, x = kind(4, 4), torch.randn(3, 2, 4)
    placed = copy.deepcopy(cpu).to("vdev:1")
    cpu(x)[0].square().sum().backward()
    placed(x.to("vdev:1"))[0].square().sum().backward()
    assert_close(gradients(placed), gradients(cpu))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32])
def test_histc(dtype):
    counts = torch.tensor([0, 2, 2, 3, 4], dtype=dtype, device="vdev:1").histc(bins=4, min=0, max=3)
    assert_close(counts, torch.tensor([1, 0, 2, 1], dtype=dtype, device="vdev:1"))


@pytest.mark.parametrize("engine_threads", [True, False])
def test_threads_train_side_by_side(vdevs, engine_threads):
    layers, x = nn.ModuleList(nn.Linear(8, 8) for _ in range(4)), torch.randn(4, 8)

    def run(devices):
        for device in set(devices) - {"cpu"}:
            accelerator.set_stream(torch.Stream(device))
        mine, backward_threads = copy.deepcopy(layers), set()
        with torch.autograd.set_multithreading_enabled(engine_threads):
            for _ in range(10):
                hidden = x
                for layer, device in zip(mine, devices, strict=True):
                    hidden = layer.to(device)(hidden.to(device, non_blocking=True)).tanh()
                    hidden.register_hook(lambda _: backward_threads.add(threading.get_ident()))
                hidden.sum().backward()
        return gradients(mine), len(backward_threads - {threading.get_ident()})

    expected, _ = run(["cpu"] * 4)
    with ThreadPoolExecutor(4) as pool:
        for grads, other_threads in pool.map(run, [vdevs[i : i + 4] for i in range(4)]):
            assert_close(grads, expected, rtol=0, atol=0)
            assert other_threads == (4 if engine_threads else 0)


def test_moving_a_module_keeps_its_parameters():
    layer = nn.Linear(2, 2)
    weight = layer.weight
    assert layer.to("vdev:1").weight is weight
    assert weight.device == torch.device("vdev:1")


def test_views_share_memory_and_copies_do_not():
    x = torch.arange(6.0, device="vdev:2")
    x.view(2, 3).t()[0].zero_()
    file = io.BytesIO()
    torch.save(x, file)
    copies = [torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(x)]
    x.zero_()
    for kept in copies:
        assert kept.device == x.device
        assert kept.tolist() == [0, 1, 2, 0, 4, 5]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_grad_scaler(dtype):
    layer = nn.Linear(4, 4, device="vdev:1")
    optimizer, scaler = torch.optim.SGD(layer.parameters(), 0.1), torch.amp.GradScaler("vdev", init_scale=64)
    before = layer.bias.clone()
    with torch.autocast("vdev", dtype):
        out = layer(torch.ones(1, 4, device="vdev:1"))
        assert (out.dtype, out.softmax(-1).dtype) == (dtype, torch.float32)
    scaler.scale(out.sum()).backward()
    scaler.step(optimizer)
    assert_close(layer.bias, before - 0.1)


def test_each_device_has_its_own_generator(vdevs):
    before, cpu_before = [torch.vdev.get_rng_state(device) for device in vdevs], torch.get_rng_state()
    first = F.dropout(torch.ones(64, device="vdev:1"))
    with torch.random.fork_rng([2], device_type="vdev"):
        second = F.dropout(torch.ones(64, device="vdev:2"))
    assert torch.equal(first.cpu(), second.cpu())  # they were seeded alike, as on CUDA
    assert [i for i in range(8) if not torch.equal(torch.vdev.get_rng_state(i), before[i])] == [1]
    assert torch.equal(torch.get_rng_state(), cpu_before)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoint_replays_dropout(reentrant):
    x = torch.ones(64, device="vdev:2", requires_grad=True)
    out = checkpoint(F.dropout, x, use_reentrant=reentrant)
    out.square().sum().backward()
    assert torch.equal(x.grad, 4 * out)
