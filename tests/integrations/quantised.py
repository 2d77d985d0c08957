"""Really quantised tiny models: the methods, and what each takes in memory."""

import pytest
import torch
import transformers as hf

METHODS = ("nf4", "nested", "int8", "torchao")


def config(method, **options):
    """The test is skipped if the method's package is absent."""
    if method == "torchao":
        pytest.importorskip("torchao")
        from torchao.quantization import Int8WeightOnlyConfig

        return hf.TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False), **options)
    pytest.importorskip("bitsandbytes")
    if method == "int8":
        return hf.BitsAndBytesConfig(load_in_8bit=True, **options)
    four_bits = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": method == "nested"}
    return hf.BitsAndBytesConfig(load_in_4bit=True, **four_bits, **options)


def on_one_device(folder, method, device, **options):
    """As transformers loads it without us."""
    quantisation = config(method, **options)
    return hf.AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantisation, device_map={"": str(device)}
    )


def reachable_tensors(model):
    """All that hold data, found by following attributes without knowing any format."""
    seen, found, waiting = set(), [], [model]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor) and not hasattr(value, "__tensor_flatten__"):
            found.append(value)
        if isinstance(value, dict):
            waiting += value.values()
        elif isinstance(value, torch.Tensor | torch.nn.Module) or "bitsandbytes" in type(value).__module__:
            waiting += vars(value).values()
    return found
