"""Each kind of call, once through the pipeline and once as a plain loop over the same chunks."""

from contextlib import nullcontext

import torch
from torch.nn import functional

from pipehelper import Chunks
from tests.programs.cases import BITS, CHECKPOINTS, LENGTH, VOCABULARY, WIDTH, walk

GRAD_MODES = {"evaluate": torch.no_grad, "no_grad": torch.no_grad, "inference_mode": torch.inference_mode}


class Unsplit:
    """Stands in for a pipeline, and does what the manual says that one does."""

    def __init__(self, model, chunks):
        self.model, self.chunks = model, chunks

    def step(self, batch):
        chunks = _cut(batch, self.chunks)
        counts = torch.stack([(chunk["labels"] != -100).sum() for chunk in chunks]).double()
        shares, losses = counts / counts.sum(), []
        for chunk, share in zip(chunks, shares, strict=True):
            loss = compute_loss(self.model, chunk)
            if torch.is_grad_enabled():
                (loss * share).backward()
            losses.append(loss.detach())
        return {"loss": torch.stack(losses) @ shares, "chunk losses": torch.stack(losses)}

    def call(self, inputs):
        return torch.cat([self.model(**chunk) for chunk in _cut(inputs, self.chunks)])

    def generate(self, inputs):
        return self.model.generate(**inputs)

    def verify(self, batch):
        """A verification leaves no trace, so there is nothing to do."""


class Pipelined:
    def __init__(self, pipe, chunks):
        self.pipe, self.model, self.chunks = pipe, pipe.model, chunks

    def step(self, batch):
        result = self.pipe.forward_backward(batch, compute_loss)
        return {"loss": result.loss, "chunk losses": result.chunk_losses}

    def call(self, inputs):
        return self.pipe(**inputs)

    def generate(self, inputs):
        return self.pipe.generate(**inputs)

    def verify(self, batch):
        # Rows whose bits differ are not independent. A batch that comes in chunks is verified chunk by chunk.
        independent = len({int(tag) % 2**BITS for tag in batch["tags"]}) == 1
        pieces = batch if independent else Chunks(_cut(batch, self.chunks))
        verification = self.pipe.verify(pieces, compute_loss)
        assert verification, f"verify is false\n{verification}"


def compute_loss(model, chunk):
    return functional.cross_entropy(model(**_inputs(chunk)).flatten(0, 1), chunk["labels"].flatten())


def perform(case, number, runner, device):
    """Make one call of the case, and return its results by name."""
    call, model = case.calls[number], runner.model
    model.train(not call.in_eval_mode)
    if case.program.step_is_attribute:
        model.step = call.step
    batch = _batch(case, call, 2 * number, device)
    inputs = _inputs(batch)
    with GRAD_MODES.get(call.kind, nullcontext)():
        match call.kind:
            case "train" | "evaluate":
                results = runner.step(batch)
            case "no_grad" | "inference_mode":
                results = {"output": runner.call(inputs)}
            case "backward":
                results = _backward(runner.call(inputs))
            case "two_calls":
                second = _inputs(_batch(case, call, 2 * number + 1, device))
                results = _backward(runner.call(inputs) * runner.call(second))
            case "direct":
                output = model(**inputs)
                results = {"output": output} if _beyond_direct_calls(case) else _backward(output)
            case "generate":
                results = {"tokens": runner.generate(inputs)}
            case "verify":
                runner.verify(batch)
                results = {}
            case _:
                raise ValueError(call.kind)
    return {**results, "input gradient": batch["features"].grad}


def _backward(output):
    output.sin().mean().backward()
    return {"output": output}


def _batch(case, call, number, device):
    """Odd numbers get the rows' bits in reverse, so that two calls before one backward go different ways."""
    generator, rows = torch.Generator().manual_seed(100 * case.seed + number), len(call.rows)
    ids, labels = torch.randint(VOCABULARY, (2, rows, LENGTH), generator=generator)
    labels[torch.arange(LENGTH) > torch.randint(LENGTH, (rows, 1), generator=generator)] = -100
    features = torch.randn(rows, WIDTH, dtype=torch.float64, generator=generator)
    bits = call.rows[::-1] if number % 2 else call.rows
    tags = [(100 * number + row) << BITS | bits[row] for row in range(rows)]
    return {
        "ids": ids.to(device),
        "features": features.to(device).requires_grad_(call.input_gradient),
        "tags": torch.tensor(tags).to(device) if case.program.tags_are_tensor else tags,
        "step": None if case.program.step_is_attribute else call.step,
        "labels": labels.to(device),
    }


def _inputs(batch):
    return {name: value for name, value in batch.items() if name != "labels"}


def _cut(batch, chunks):
    rows = torch.arange(len(batch["ids"]))
    return [
        {name: value if name == "step" else value[part[0] : part[-1] + 1] for name, value in batch.items()}
        for part in rows.tensor_split(min(chunks, len(rows)))
    ]


def _beyond_direct_calls(case):
    """The manual rules out a direct call's backward where a checkpoint's own code combines two devices."""
    if len(set(case.options.workers)) == 1:
        return False
    program = case.program
    statements = [*program.ops, *(op for layer in program.layers for op in layer.ops)]
    kinds = {inner.kind for op in walk(statements) if op.kind in CHECKPOINTS for inner in walk(op.body)}
    around_layers = any(op.kind.endswith(CHECKPOINTS) for op in walk(program.ops))
    hooks_mix = any(hook.kind == "residual_hook" for layer in program.layers for hook in layer.hooks)
    harmless = {"call", "call_by_keyword", "call_in_checkpoint", "call_in_reentrant", "second_linear"}
    harmless |= {"keep", "hold", "write_x", "write_side", "tensor_hook", "dropout"}
    return not kinds <= harmless or (around_layers and hooks_mix)
