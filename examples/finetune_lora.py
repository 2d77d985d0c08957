"""Fine-tune a language model with LoRA on your own file, across all your devices.

    python examples/finetune_lora.py notes.txt --output notes-adapter
    python examples/finetune_lora.py notes.txt --output notes-adapter --steps 200 --resume

The file is plain text, or JSON Lines whose records have "text", or "prompt" and "completion", or a chat in
"messages". Only completions, and the last message of a chat, are scored. A tenth is held out for evaluation.
The output folder gets checkpoints and the adapter, which peft loads without pipehelper.
"""

import argparse
import hashlib
import json
import math
import random
import re
import sys
import unicodedata
from pathlib import Path

import charset_normalizer
import peft
import torch
import transformers

from pipehelper import Pipeline
from pipehelper.integrations.transformers import PipelineTrainer, load

IGNORED = -100
FORMS = '"text", or "prompt" and "completion", or "messages"'


def read_text(path):
    """The same text however an editor saved it: no byte order mark, plain line ends, composed accents."""
    # Old code pages are not guessed, because a wrong guess would garble the text silently.
    match = charset_normalizer.from_path(
        Path(path).expanduser(), cp_isolation=["utf_8", "utf_16", "utf_32"], threshold=math.inf
    ).best()
    if match is None or (text := str(match)).startswith(("%PDF-", "{\\rtf")):
        raise ValueError(f"{path} is not plain text in UTF-8. Save it again as that.")
    if "\0" in text:
        raise ValueError(f"{path} has NUL characters. Remove them, or save it again as UTF-8 text.")
    text = re.sub(r"\r\r?\n|\r", "\n", text.replace("\ufeff", "").removesuffix("\x1a"))
    if not text.strip():
        raise ValueError(f"{path} is empty. Give a file with some text in it.")
    return unicodedata.normalize("NFC", text)


def read_records(path):
    """A list of dicts, each in one of the `FORMS`. A plain text is a single record."""
    text = read_text(path)
    lines = [(number, line.rstrip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    start = "".join(text[:200].split())
    if Path(path).suffix.lower() not in (".jsonl", ".ndjson", ".json") and not start.startswith(
        ('{"', '[{"')
    ):
        return [{"text": "\n".join(line for _, line in lines)}]
    if start.startswith("["):  # one JSON array
        return [check(record, f"{path}, record {n}") for n, record in enumerate(parse(text, path, 1), 1)]
    return [check(parse(line, path, number), f"{path}, line {number}") for number, line in lines]


def parse(text, path, first_line):
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{path}, line {first_line + error.lineno - 1}, column {error.colno} is not valid JSON "
            f'({error.msg}). Put one whole record on each line, as in {{"text": "..."}}.'
        ) from None


def check(record, where):
    """The fields of `record` that count, spelt as `read_text` would spell them."""

    def string(fields, name):
        if not isinstance(value := fields.get(name), str):
            raise ValueError(f'{where}: "{name}" must be a string, not {json.dumps(value)[:40]}.')
        if any("\ud800" <= character <= "\udfff" for character in value):
            raise ValueError(f'{where}: "{name}" has half of a \\u escape pair. Restore or remove it.')
        return unicodedata.normalize("NFC", value.replace("\r\n", "\n"))

    keys = set(record) if isinstance(record, dict) else set()
    if "messages" in keys:
        chat = record["messages"]
        if not isinstance(chat, list) or len(chat) < 2 or not all(isinstance(turn, dict) for turn in chat):
            raise ValueError(f'{where}: "messages" must list two or more objects with "role" and "content".')
        return {"messages": [{name: string(turn, name) for name in ("role", "content")} for turn in chat]}
    for names in (("prompt", "completion"), ("text",)):
        if keys.issuperset(names):
            return {name: string(record, name) for name in names}
    raise ValueError(f"{where}: a record needs {FORMS}, but this is {json.dumps(record)[:60]}.")


def encode(records, tokenizer, length):
    """Examples of at most `length` tokens. A long text gives several; a long completion is cut short."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    examples, too_long = [], 0
    for record in records:
        if "text" in record:
            ids = tokenizer(record["text"], verbose=False).input_ids + end
            pieces = [ids[start : start + length] for start in range(0, len(ids) - 1, length)]
            examples += [{"input_ids": piece, "labels": piece} for piece in pieces]
            continue
        if "prompt" in record:
            prompt = tokenizer(record["prompt"]).input_ids
            ids = prompt + tokenizer(record["completion"], add_special_tokens=False).input_ids + end
        elif tokenizer.chat_template is None:
            raise ValueError(
                'The model has no chat template for "messages". Choose an instruction-tuned one.'
            )
        else:
            prompt = tokenizer.apply_chat_template(
                record["messages"][:-1], add_generation_prompt=True
            ).input_ids
            ids = tokenizer.apply_chat_template(record["messages"]).input_ids
        too_long += len(ids) > length
        if max(len(prompt), 1) < min(len(ids), length):
            labels = [IGNORED] * len(prompt) + ids[len(prompt) :]
            examples.append({"input_ids": ids[:length], "labels": labels[:length]})
    if too_long:
        print(f"{too_long} records exceed --length {length}: cut short, or dropped if the prompt alone does.")
    if len(examples) < 2:
        raise ValueError(
            f"Training and evaluation need two examples, and the file gives {len(examples)} of up to "
            f"{length} tokens. Add more, or use a {'larger' if too_long else 'smaller'} --length."
        )
    return examples


def find_checkpoint(options, examples):
    """Where to resume from, if anywhere. A run is neither overwritten nor continued on other data."""
    run = {
        name: getattr(options, name) for name in ("model", "length", "batch_size", "rank", "learning_rate")
    }
    run["data"] = hashlib.sha256(json.dumps(examples).encode()).hexdigest()
    note = options.output / "run.json"
    # The trainer writes its state last, so a checkpoint that was interrupted has none.
    complete = [state.parent for state in options.output.glob("checkpoint-*/trainer_state.json")]
    if not options.resume:
        if complete or (options.output / "adapter_config.json").exists():
            raise ValueError(
                f"{options.output} holds an earlier run. Add --resume, or choose another --output."
            )
        options.output.mkdir(parents=True, exist_ok=True)
        note.write_text(json.dumps(run), "utf-8")
        return None
    if not complete or not note.exists():
        raise ValueError(f"{options.output} has no checkpoint to resume from. Leave out --resume.")
    earlier = json.loads(note.read_text("utf-8"))
    if changed := [name for name in run if run[name] != earlier.get(name)]:
        raise ValueError(
            f"The run in {options.output} differs in: {', '.join(changed)}. Choose another --output."
        )
    done = max(int(folder.name.removeprefix("checkpoint-")) for folder in complete)
    last = options.output / f"checkpoint-{done}"
    if done >= options.steps:
        raise ValueError(f"{last} already has the adapter after {done} steps. Raise --steps to carry on.")
    return str(last)


def adapted_pipeline(options):
    # The frozen weights need no room for an optimizer.
    on_cpu = set(options.devices) == {"cpu"} if options.devices else not torch.accelerator.is_available()
    model = load(
        options.model,
        options.devices,
        model_class=transformers.AutoModelForCausalLM,
        dtype=torch.float32 if on_cpu else "auto",
        optimizer="none",
    ).model
    if options.length > (positions := getattr(model.config, "max_position_embeddings", math.inf)):
        raise ValueError(f"{options.model} reads at most {positions} tokens. Use a smaller --length.")
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        target_modules="all-linear",
        r=options.rank,
        lora_alpha=2 * options.rank,
        lora_dropout=0.05,
        fan_in_fan_out=any(isinstance(module, transformers.Conv1D) for module in model.modules()),
    )
    torch.manual_seed(0)
    model = peft.get_peft_model(model, lora)
    return Pipeline(model, options.devices, chunks=options.chunks, recompute=options.recompute)


def report(trainer, when):
    loss = trainer.evaluate()["eval_loss"]
    print(f"Held-out loss {when}: {loss:.4f} (perplexity {torch.tensor(loss).exp():.1f})")
    return loss


def show_sample(pipe, tokenizer, example, options):
    """Continue the user's prompt, or else that of a held-out example."""
    if options.prompt:
        ids = tokenizer(options.prompt).input_ids
    else:
        ids = example["input_ids"][: example["labels"].count(IGNORED) or min(16, options.length // 2)]
    prompt = torch.tensor([ids])
    pipe.model.eval()
    tokens = pipe.generate(
        input_ids=prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=options.new_tokens,
        do_sample=False,
        pad_token_id=tokenizer.pad_token_id,
        use_cache=True,
    )
    print(f"Prompt: {tokenizer.decode(ids)}\nContinuation: {tokenizer.decode(tokens[0, len(ids) :])}")


def fine_tune(options):
    records = read_records(options.file)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.pad_token or tokenizer.eos_token, "right"
    examples = encode(records, tokenizer, options.length)
    checkpoint = find_checkpoint(options, examples)
    random.Random(0).shuffle(examples)
    held_out = min(256, math.ceil(len(examples) / 10))
    print(f"{len(examples) - held_out} examples to train on, {held_out} held out")

    pipe = adapted_pipeline(options)
    print(pipe.plan)
    arguments = transformers.TrainingArguments(
        options.output,
        use_cpu=pipe.plan.devices[0].type == "cpu",
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        learning_rate=options.learning_rate,
        lr_scheduler_type="constant",  # so that a finished run can be resumed with more steps
        logging_steps=max(1, options.save_every // 5),
        eval_strategy="steps",
        eval_steps=options.save_every,
        save_steps=options.save_every,
        save_total_limit=2,
        dataloader_pin_memory=False,
    )
    trainer = PipelineTrainer(
        pipe,
        arguments,
        train_dataset=examples[held_out:],
        eval_dataset=examples[:held_out],
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer),  # pads the labels too
    )
    before = report(trainer, "of the base model")
    trainer.train(checkpoint)
    after = report(trainer, f"after {trainer.state.global_step} steps")
    trainer.save_model()
    print(f"The adapter is in {options.output}")
    show_sample(pipe, tokenizer, examples[0], options)
    return before, after


def positive(kind):
    def number(text):
        if not 0 < (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be positive, not {text}")
        return value

    return number


def main(arguments=None):
    """Return the held-out loss before and after."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, count = parser.add_argument, positive(int)
    add("file", help="plain text or JSON Lines")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="hub name or folder (%(default)s)")
    add("--output", type=Path, default=Path("lora-adapter"), help="folder to write to (%(default)s)")
    add("--resume", action="store_true", help="carry on from the last checkpoint in that folder")
    add("--devices", type=lambda text: text.split(","), help="as in cuda:0,cuda:1 (all)")
    add("--steps", type=count, default=100, help="optimizer steps in all (%(default)s)")
    add(
        "--save-every", type=count, default=25, help="steps between evaluations and checkpoints (%(default)s)"
    )
    add("--batch-size", type=count, default=8, help="examples in a step (%(default)s)")
    add("--chunks", type=count, help="micro-batches in a step (chosen by size)")
    add("--length", type=count, default=256, help="most tokens in an example (%(default)s)")
    add("--rank", type=count, default=8, help="of the adapters (%(default)s)")
    add("--learning-rate", type=positive(float), default=2e-4, help="(%(default)s)")
    add("--recompute", action="store_true", help="trade time for memory")
    add("--prompt", help="text to continue at the end (the start of a held-out example)")
    add("--new-tokens", type=count, default=40, help="how far to continue it (%(default)s)")
    options = parser.parse_args(arguments)
    if options.length < 2:
        parser.error("--length must be at least 2")
    try:
        return fine_tune(options)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Add --resume to carry on from the last checkpoint.")


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack the characters of the sample
    main()
