"""A case as plain data: the program, the pipeline's options and the calls. It prints readably."""

from dataclasses import dataclass, fields

WIDTH, VOCABULARY = 4, 11
LENGTH = 9  # more than any batch has rows, so that no shape leaves the rows in doubt
BITS = 3  # how many yes-or-no answers a row's tag holds
CHECKPOINTS = ("checkpoint", "reentrant")


@dataclass(frozen=True)
class When:
    """A condition on the chunk's data and on the step. The default always holds."""

    bit: int | None = None
    is_set: bool = True
    from_step: int = 0

    def holds(self, cue):
        in_chunk = self.bit is None or bool(cue.tag >> self.bit & 1) == self.is_set
        return in_chunk and cue.step >= self.from_step

    def __str__(self):
        parts = [] if self.bit is None else [f"{'' if self.is_set else 'not '}bit {self.bit}"]
        parts += [f"step >= {self.from_step}"] if self.from_step else []
        return " if " + " and ".join(parts) if parts else ""


@dataclass(frozen=True)
class Op:
    """One statement of the model or of a layer. `model.py` says what each kind does.

    Where the condition of a checkpoint fails, its body runs without one. Any other statement is left out.
    """

    kind: str
    when: When = When()
    place: int | None = None  # an index into the model's list of layers
    other: str | None = None  # which tensor a layer gets beside its input
    body: tuple["Op", ...] = ()


@dataclass(frozen=True)
class Layer:
    ops: tuple[Op, ...] = ()
    hooks: tuple[Op, ...] = ()
    tied_to: int | None = None  # the place of the layer whose weight it takes
    frozen: bool = False


@dataclass(frozen=True)
class Program:
    listing: tuple[int, ...]  # for each place in the model's list, an index into `layers`
    layers: tuple[Layer, ...]
    ops: tuple[Op, ...]
    writes: bool = False  # whether tensors are overwritten, so that autograd must not save them
    tied_head: bool = False
    large_head: bool = False  # the gradients of large weights take another way than those of small ones
    final_norm: bool = False
    frozen_embedding: bool = False
    step_is_attribute: bool = False
    tags_are_tensor: bool = False  # reading one makes the host wait, which can hide a race


@dataclass(frozen=True)
class Options:
    workers: tuple[int | None, ...]  # indexes of accelerators, and None for the CPU
    schedule: str
    balance: tuple[int, ...] | None
    chunks: int
    recompute: bool | int = False
    late_hooks: bool = False  # whether the hooks are registered only after the first call


@dataclass(frozen=True)
class Call:
    """`calls.py` says what each kind does."""

    kind: str
    step: int
    rows: tuple[int, ...]  # each row's bits; a chunk follows those of its first row
    in_eval_mode: bool = False
    input_gradient: bool = False
    on_device: bool = False  # whether the batch is on the first worker's device already
    then: str | None = None  # what happens to the gradients afterwards


@dataclass(frozen=True)
class Case:
    seed: int
    program: Program
    options: Options
    calls: tuple[Call, ...]

    def __str__(self):
        program = self.program
        lines = [f"seed {self.seed}", f"options: {_settings(self.options)}"]
        lines.append(f"program: {_settings(program, 'layers', 'ops')}")
        for index, layer in enumerate(program.layers):
            if layer != Layer():
                lines.append(f"layer {index}: {_settings(layer, 'ops', 'hooks')}".rstrip())
                lines += _lines(layer.hooks + layer.ops)
        lines += ["forward:", *_lines(program.ops), "calls:"]
        lines += [f"    {call.kind}: {_settings(call, 'kind')}" for call in self.calls]
        return "\n".join(lines)


def walk(ops):
    for op in ops:
        yield op
        yield from walk(op.body)


def _settings(item, *left_out):
    """The fields that do not have their default."""
    shown = [f for f in fields(item) if f.name not in left_out and getattr(item, f.name) is not f.default]
    return ", ".join(f"{field.name}={getattr(item, field.name)!r}" for field in shown)


def _lines(ops, depth=1):
    for op in ops:
        operands = ", ".join(str(value) for value in (op.place, op.other) if value is not None)
        yield f"{'    ' * depth}{op.kind}({operands}){op.when}"
        yield from _lines(op.body, depth + 1)
