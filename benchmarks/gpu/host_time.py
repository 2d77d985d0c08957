"""What a layer costs the host. One interpreter feeds all devices, so this limits how many stay busy."""

from __future__ import annotations

from benchmarks.gpu import llama
from benchmarks.gpu.hardware import Hardware
from benchmarks.gpu.report import Report, table
from benchmarks.speed.machine import synchronize
from benchmarks.speed.timing import alternate, ratio, spread
from pipehelper import Pipeline

_HEADS = ("Tokens in a chunk", "Plain loop on one device", "Pipeline", "Pipeline over plain")


def run(hardware: Hardware, report: Report) -> bool:
    hardware.free_memory()
    chunks, rounds = llama.chunks(hardware), 2 if hardware.is_toy else 7
    report.add(
        "### Host time for each layer",
        f"Milliseconds of a step, for each layer and each of {chunks} chunks, forward and backward together: "
        f"medians of {rounds} alternating rounds, with quartiles. With the fewest tokens a device waits for "
        "the host, so that row is the host's time. With more, the device's own time shows.",
    )
    plain, model, rows = llama.build(hardware), llama.build(hardware), []
    with hardware.linked(), Pipeline(model, hardware.workers, chunks=chunks, optimizer="sgd") as pipe:
        for length in (8,) if hardware.is_toy else (8, 1024):
            batch = llama.batch(hardware, chunks, length)

            def loop(batch: llama.Batch = batch) -> None:
                for ids in batch["input_ids"].split(1):
                    plain(input_ids=ids, labels=ids).loss.backward()
                plain.zero_grad()
                synchronize(hardware.cards)

            def step(batch: llama.Batch = batch) -> None:
                pipe.forward_backward(batch)
                model.zero_grad()
                synchronize(hardware.cards)

            seconds = alternate({"loop": loop, "step": step}, rounds)
            scale = 1000 / (chunks * model.config.num_hidden_layers)
            times = [f"{spread(scale * each for each in seconds[name]):.2f}" for name in ("loop", "step")]
            rows.append((length, *times, f"{ratio(seconds['step'], seconds['loop']):.2f}"))
            report.draft(table(_HEADS, rows))
    report.add(table(_HEADS, rows))
    return True
