"""Fine-tune a language model on your own file with TRL and LoRA, across all your devices.

    python examples/trl_sft.py chats.jsonl --output chats-adapter
    python examples/trl_sft.py notes.txt --model Qwen/Qwen3-8B --4bit --accumulate 32

The file is JSON, JSON Lines, CSV or Parquet with "text", or "prompt" and "completion", or "messages". In a
plain text file, each line is an example. Apart from `load` and `attach`, this is an ordinary TRL script.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import datasets
import pandas
import peft
import torch
import transformers
import trl

from pipehelper import Pipeline
from pipehelper.integrations.transformers import attach, load

FORMS = [["messages"], ["prompt", "completion"], ["text"]]


def read_csv(path: str) -> datasets.Dataset:
    """Cells stay the text that they are, even "007" or "NA"."""
    with open(path, encoding="utf-8-sig") as file:
        separator = max(",;\t", key=file.readline().count)
    return datasets.Dataset.from_pandas(pandas.read_csv(path, sep=separator, dtype=str, na_filter=False))


READERS = {
    ".txt": partial(datasets.Dataset.from_text, encoding="utf-8-sig"),
    ".json": datasets.Dataset.from_json,
    ".jsonl": datasets.Dataset.from_json,
    ".csv": read_csv,
    ".parquet": datasets.Dataset.from_parquet,
}


def read_examples(path: Path) -> datasets.Dataset:
    if (reader := READERS.get(path.suffix.lower())) is None:
        raise ValueError(f"The name of {path} must end in one of {', '.join(READERS)}.")
    if not path.is_file() or not path.stat().st_size:
        raise ValueError(f"{path} is empty, or is no file.")
    try:
        data = reader(str(path))
    except Exception as error:
        raise ValueError(
            f"Cannot read {path} as {path.suffix} in UTF-8. {error.__cause__ or error}"
        ) from None
    data = data.rename_columns({name: name.strip().lower() for name in data.column_names})
    if (form := next((form for form in FORMS if set(form) <= set(data.column_names)), None)) is None:
        raise ValueError(
            f'{path} needs "text", or "prompt" and "completion", or "messages", but has {data.column_names}.'
        )
    rows, data = len(data), data.select_columns(form).filter(lambda row: any(map(is_filled, row.values())))
    if len(data) < rows:
        print(f"Left out {rows - len(data)} rows of {path} that have no text.")
    for number, row in enumerate(data, 1):
        if missing := [name for name in form if not is_filled(row[name])]:
            raise ValueError(
                f'{path}: example {number} has no text in "{missing[0]}". Add it, or remove the example.'
            )
    if len(data) < 2:
        raise ValueError(f"Training and evaluation need two examples, and {path} has {len(data)}.")
    return data


def is_filled(value: object) -> bool:
    return bool(value.strip() if isinstance(value, str) else isinstance(value, list) and value)


def fine_tune(options: argparse.Namespace) -> trl.SFTTrainer:
    examples = read_examples(options.file)
    if (options.output / "adapter_config.json").exists():
        raise ValueError(f"{options.output} holds an adapter already. Choose another --output.")
    data = examples.train_test_split(test_size=min(256, max(1, len(examples) // 10)), seed=0)
    on_cpu = set(options.devices) == {"cpu"} if options.devices else not torch.accelerator.is_available()
    dtype = torch.float32 if on_cpu else torch.bfloat16
    loading = {"dtype": dtype, "optimizer": "none"}  # the frozen weights need no room for an optimizer
    if options.four_bits:
        loading["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    model = load(
        options.model, options.devices, model_class=transformers.AutoModelForCausalLM, **loading
    ).model

    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(
            options.output,
            use_cpu=on_cpu,
            bf16=not on_cpu,
            max_steps=options.steps,
            max_length=options.length,
            per_device_train_batch_size=options.batch_size,
            per_device_eval_batch_size=options.batch_size,
            gradient_accumulation_steps=options.accumulate,
            learning_rate=options.learning_rate,
            save_strategy="no",
            dataloader_pin_memory=not on_cpu,
        ),
        train_dataset=data["train"],
        eval_dataset=data["test"],
        processing_class=transformers.AutoTokenizer.from_pretrained(options.model),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.05),
    )
    attach(trainer)

    print(Pipeline.of(trainer.model).plan)
    print(f"Held-out loss before: {trainer.evaluate()['eval_loss']:.4f}")
    trainer.train()
    trainer.save_model()
    print(f"Held-out loss after: {trainer.evaluate()['eval_loss']:.4f}. The adapter is in {options.output}")
    return trainer


def count(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return value


def main(arguments: list[str] | None = None) -> trl.SFTTrainer:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("file", type=Path, help="your examples")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub name or folder (%(default)s)")
    add("--output", type=Path, default=Path("sft-adapter"), help="folder to write to (%(default)s)")
    add("--devices", type=lambda text: text.split(","), help="as in cuda:0,cuda:1 (all)")
    add("--4bit", dest="four_bits", action="store_true", help="quantise the frozen weights with bitsandbytes")
    add("--batch-size", type=count, default=1, help="examples in a batch (%(default)s)")
    add("--accumulate", type=count, default=16, help="batches in a step, which overlap (%(default)s)")
    add("--steps", type=count, default=100, help="optimizer steps (%(default)s)")
    add("--length", type=count, default=1024, help="most tokens in an example (%(default)s)")
    add("--learning-rate", type=float, default=2e-4, help="(%(default)s)")
    try:
        return fine_tune(parser.parse_args(arguments))
    except (ValueError, OSError, ImportError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
