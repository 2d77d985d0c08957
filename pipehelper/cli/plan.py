"""`pipehelper plan`: will a transformers model fit, and how fast will it run? It reads no weights."""

from __future__ import annotations

import argparse
import json
import math
import re
import sys
import textwrap
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipehelper import schedules
from pipehelper.cli.arguments import count_up_to, each, positive
from pipehelper.integrations._extras import require
from pipehelper.placement import Plan, make_plan
from pipehelper.placement.devices import accelerators
from pipehelper.placement.link import COMPUTE_RATE, LINK_RATE
from pipehelper.placement.link_rate import measure_link
from pipehelper.placement.memory import OPTIMIZERS
from pipehelper.placement.plan import counted
from pipehelper.placement.quantised import is_quantised, nbytes
from pipehelper.placement.sizes import parse_size
from pipehelper.placement.solve.refusal import DoesNotFit
from pipehelper.placement.solve.slices import sliced_order
from pipehelper.schedules.traits import traits

_LENGTH = 1024
_MOST_TOKENS = 2**26  # in a step; unlike the weights, the example's token ids take real memory
_QUANTISATIONS = {
    "nf4": {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "int8": {"quant_method": "bitsandbytes", "load_in_8bit": True},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face hub, a config.json, or its folder")
    add("--devices", type=count_up_to(256), metavar="N", help="how many (default: this machine's, or 2)")
    add("--memory", type=each(_size), metavar="SIZE", help="of a device, as in 24GiB or 24GiB,12GiB")
    add("--speeds", type=each(positive), metavar="A,B", help="relative, if the devices differ")
    add("--tflops", type=positive, metavar="RATE", help="what the fastest device sustains, to get seconds")
    add("--batch", type=count_up_to(4096), metavar="ROWS", help="rows in a step (default: 4 per device)")
    add("--length", type=count_up_to(2**20), metavar="TOKENS", help=f"of a row (default: up to {_LENGTH})")
    add("--chunks", type=count_up_to(4096), metavar="N", help="in a step (default: one per row)")
    add("--schedule", choices=("auto", *schedules.NAMES), default="auto")
    add("--in-flight", type=each(count_up_to(4096)), metavar="N", help="chunks a device may hold under auto")
    add("--dtype", choices=("float32", "bfloat16", "float16"), help="(default: the configuration's)")
    add(
        "--quantize",
        choices=tuple(_QUANTISATIONS),
        help="by bitsandbytes (default: as configured)",
    )
    add("--optimizer", choices=tuple(OPTIMIZERS), help="none is inference (default: adam, else none)")
    add("--recompute", action="store_true", help="run every layer again in the backward pass")
    add("--slices", type=count_up_to(4096), metavar="N", help="pieces of a row (default: as a step would)")
    add("--offload", action="store_true", help="stream the layers that do not fit from the host")
    add("--host-memory", type=_one_size, metavar="SIZE", help="for --offload (default: no limit)")
    add("--link", type=positive, metavar="GB/S", help="from the host (default: this machine's, or 25)")
    add("--lora", type=count_up_to(4096), metavar="RANK", help="train only adapters, on all linear layers")
    add("--device-map", action="store_true", help="print only a device_map for from_pretrained, as JSON")
    add("--trust-remote-code", action="store_true", help="run the model's own code from its repository")


def run(args: argparse.Namespace) -> int:
    """Print the plan. The status is 1 if the model does not fit."""
    memory = args.memory[0] if args.memory and len(args.memory) == 1 else args.memory
    in_flight = args.in_flight[0] if args.in_flight and len(args.in_flight) == 1 else args.in_flight
    listed = args.speeds or (memory if isinstance(memory, list) else ())
    count = args.devices or len(listed) or torch.accelerator.device_count() or 2
    _check_offload(args)
    model = _build(args)
    rows = args.batch or args.chunks or 4 * count
    example, shape = _example(model, rows, args.length)
    report = [f"{args.model}: {_weights(model)}; a step has {counted(rows, 'row')}{shape}."]
    can_train = args.lora or not any(map(is_quantised, model.parameters()))
    if not can_train:
        report.append("Quantised weights are frozen. Give --lora to plan for training adapters.")
    for optimizer in [args.optimizer] if args.optimizer else ["adam", "none"] if can_train else ["none"]:
        try:
            with _FusedAttention():
                plan = make_plan(
                    model,
                    ["cpu"] * count,  # the devices need not be here
                    schedule=args.schedule,
                    chunks=args.chunks or (rows if rows > 1 else None),  # 1 would rule out slices
                    recompute=args.recompute,
                    memory=memory,
                    speeds=args.speeds,
                    optimizer=optimizer,
                    example=example if optimizer != "none" else _without_loss(model, example),
                    in_flight=in_flight,
                    slices=args.slices,
                    offload=args.offload,
                    other_host=args.host_memory or math.inf,
                )
        except DoesNotFit as error:
            plan, fits = error.plan, False
            report.append(_paragraph(_as_flags(str(error))))
        else:
            fits = True
            use = "inference" if optimizer == "none" else f"training with {optimizer}"
            verdict = f"It fits for {use}." if memory else "Give --memory to learn whether it fits."
            speed = "" if plan.streamed else _speed(plan, rows, args.tflops)  # such a plan prints its own
            report.append(_paragraph(f"{verdict} {speed}"))
            break
    plan = _with_rates(_numbered(plan), args) if plan.streamed else _numbered(plan)
    if args.device_map and not fits:
        print(report[-1], file=sys.stderr)
        return 1
    print(json.dumps(plan.device_map, indent=2) if args.device_map else "\n\n".join([*report, str(plan)]))
    return 0 if fits else 1


def _check_offload(args: argparse.Namespace) -> None:
    if args.offload and not args.memory:
        raise ValueError("--offload needs the size of a device, as in --memory 24GiB")
    if not args.offload and (args.link or args.host_memory):
        raise ValueError("--link and --host-memory are about streamed layers; give --offload as well")


def _with_rates(plan: Plan, args: argparse.Namespace) -> Plan:
    link = args.link and args.link * 1e9
    if not link and (present := accelerators()):
        link = measure_link(present[0])
    return replace(plan, _rates=(link or LINK_RATE, args.tflops * 1e12 if args.tflops else COMPUTE_RATE))


def _build(args: argparse.Namespace) -> Any:
    require("transformers")
    from pipehelper.integrations.transformers import loading

    trust = {"trust_remote_code": args.trust_remote_code}
    config = loading.read_config(args.model, **trust, **({"dtype": args.dtype} if args.dtype else {}))
    try:
        model = loading.build_empty(loading.class_for(config), config, **trust)
    except Exception as error:  # a model checks its configuration only by failing on it
        raise ValueError(f"transformers cannot build {args.model}: {error!r}") from error
    settings = _QUANTISATIONS.get(args.quantize) or loading.quantisation_of(config)
    if settings and not loading.predict_quantised(model, settings):
        print(
            f"The size of {settings.get('quant_method')} weights cannot be predicted on this machine, so "
            "they count as unquantised. Install that method's package, or give --quantize instead.",
            file=sys.stderr,
        )
    if args.lora:
        peft = require("peft")
        with torch.device("meta"):
            peft.get_peft_model(model, peft.LoraConfig(r=args.lora, target_modules="all-linear"))
    return model


def _weights(model: Any) -> str:
    size = sum(parameter.numel() for parameter in model.parameters())
    dtype = str(model.dtype).removeprefix("torch.")
    if not (packed := list(filter(is_quantised, model.parameters()))):
        return f"{size:,} parameters in {dtype}"
    count = sum(parameter.numel() for parameter in packed)
    bits = 8 * sum(map(nbytes, packed)) / count
    return f"{size:,} parameters in {dtype}, {count / size:.0%} of them quantised to {bits:.2f} bits"


def _example(model: Any, rows: int, length: int | None) -> tuple[dict[str, Tensor] | None, str]:
    """A batch of zeros in the shape that the model's main input asks for, and words for that shape."""
    config = model.config.get_text_config()
    longest = getattr(config, "max_position_embeddings", 0) or getattr(config, "max_target_positions", 0)
    # Some models keep their first positions for padding.
    length = length or (min(_LENGTH, 1 << longest.bit_length() - 1) if longest > 0 else _LENGTH)
    if rows * length > _MOST_TOKENS:
        raise ValueError(f"{rows} rows of {length} tokens are too many for a step; lower --batch or --length")
    tokens = torch.zeros(1, length, dtype=torch.long).expand(rows, -1)
    labels = {} if model.get_output_embeddings() is None else {"labels": tokens}
    if model.main_input_name == "input_ids":
        return {"input_ids": tokens, **labels}, f" of {length} tokens"
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        shape = (getattr(config, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side))
    elif hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shape = (config.num_mel_bins, 2 * config.max_source_positions)
    else:
        return None, ""
    inputs = torch.zeros(shape, dtype=model.dtype).expand(rows, *shape)
    return {model.main_input_name: inputs, **labels}, f" of shape {shape}"


def _without_loss(model: Any, example: dict[str, Tensor] | None) -> dict[str, Tensor] | None:
    if example is None or "labels" not in example:
        return example
    inputs = {model.main_input_name: example[model.main_input_name]}
    return inputs | ({"decoder_input_ids": example["labels"]} if model.config.is_encoder_decoder else {})


class _FusedAttention(TorchFunctionMode):
    """A GPU's fused attention keeps no scores, even with dropout. The CPU's does so only without."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = {**kwargs, "dropout_p": 0.0}
        return func(*args, **kwargs)


def _speed(plan: Plan, rows: int, tflops: float | None) -> str:
    placement, chunks, costs = [stage.worker for stage in plan.stages], plan.chunks or 1, plan.costs
    slices = plan._expected_slices
    if plan.optimizer == "none":
        schedule = schedules.forward_only(placement, chunks)
    elif slices > 1:
        schedule = sliced_order(plan.schedule, placement, chunks, slices)
    elif traits(plan.schedule).is_tuned:
        schedule = schedules.auto(placement, chunks, costs, plan.in_flight[: max(placement) + 1])
    else:
        schedule = schedules.build(plan.schedule, placement, chunks)
    timeline = schedules.simulate(schedule, costs)
    words = (
        f"Simulated, with free transfers, a step is {sum(timeline.busy):.2f} times as fast as with one "
        f"device working at a time, and the devices are idle {timeline.bubble:.0%} of the time."
    )
    if not plan.measured:
        return words
    if tflops is None:
        return f"{words} Give --tflops for the time in seconds."
    seconds = timeline.makespan / slices / (tflops * 1e12)
    return f"{words} At {tflops:g} TFLOP/s it takes {seconds:.3g} s: {rows / seconds:.3g} rows a second."


def _numbered(plan: Plan) -> Plan:
    """Name the workers as the GPUs that they stand for."""
    devices = tuple(torch.device("cuda", index) for index in range(len(plan.devices)))
    stages = tuple(replace(stage, device=devices[stage.worker]) for stage in plan.stages)
    return replace(plan, devices=devices, stages=stages)


def _as_flags(message: str) -> str:
    message = re.sub(r"=\[([\d, ]+)\]", lambda m: f" {m[1].replace(' ', '')}", message)
    message = re.sub(r"\b(\w+)=(?:True|'?([\w-]+)'?)", lambda m: f"--{m[1]} {m[2] or ''}".strip(), message)
    return re.sub(r"(--)?in_flight", "--in-flight", message)


def _paragraph(text: str) -> str:
    return textwrap.fill(text, 100, break_on_hyphens=False)


def _one_size(text: str) -> int:
    first, *rest = each(_size)(text)
    if rest:
        raise argparse.ArgumentTypeError("takes one size, as in 128GiB")
    return first


def _size(text: str) -> int:
    if text[-1:].isdigit():
        raise ValueError(f"{text!r} needs a unit, as in 24GiB")
    return parse_size(text)
