import pytest
import torch


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    """Makes them for a device, which Trainer takes for a GPU. SGD shows a wrong scale; Adam hides it."""
    hf = pytest.importorskip("transformers")
    monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
    monkeypatch.setattr("peft.peft_model.infer_device", lambda: "cpu")  # safetensors knows no virtual devices

    def make(device, kind=hf.TrainingArguments, **options):
        if options.get("fp16") and device.type == "vdev":  # older releases go by a list of real devices
            pytest.importorskip("accelerate", minversion="1.16")
        monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", str(device))
        defaults = {
            "output_dir": tmp_path,
            "use_cpu": device.type == "cpu",
            "per_device_train_batch_size": 7,
            "per_device_eval_batch_size": 10,
            "gradient_accumulation_steps": 2,
            "max_steps": 2,
            "optim": "sgd",
            "learning_rate": 0.1,
            "max_grad_norm": 0,
            "logging_steps": 1,
            "save_strategy": "no",
            "disable_tqdm": True,
            "dataloader_pin_memory": False,
        }
        return kind(**{**defaults, **options})

    yield make
    make(torch.device("cpu"))  # accelerate keeps its state in a global
