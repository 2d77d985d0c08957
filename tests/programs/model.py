"""The model that runs a program. It knows nothing of pipelines or devices.

In a program that writes, autograd saves only tensors that nothing overwrites, so every program is valid.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tests.programs.cases import CHECKPOINTS, VOCABULARY, WIDTH


class Cue(NamedTuple):
    """What a statement branches on. It travels as an argument, since modules may keep no state of a call."""

    tag: int  # that of the chunk's first row, which no other row of the case has
    step: int
    draw: Callable
    site: tuple  # the way to this statement, which is the same in a replay

    def at(self, index):
        return self._replace(site=(*self.site, index))

    def drop(self, x):
        return x * self.draw((self.tag, self.site), x)


class Holder:
    """An object that the pipeline cannot look into."""

    def __init__(self, tensor):
        self.tensor = tensor


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.rand(WIDTH) + 0.5)

    def forward(self, x):
        return x * self.gain


class Block(nn.Module):
    def __init__(self, layer, writes, offset, gain):
        super().__init__()
        kinds = {inner.kind for op in layer.ops for inner in (op, *op.body)}
        self.ops, self.writes = layer.ops, writes
        self.linear = nn.Linear(WIDTH, WIDTH)
        if "second_linear" in kinds:
            self.second = nn.Linear(WIDTH, WIDTH, bias=False)
        if "shared_buffer" in kinds:
            self.register_buffer("offset", offset)
        if "shared_module" in kinds:
            self.gain = gain

    def forward(self, x, cue, other, holder, closure, notes, table):
        h, returns_input = self.linear(x.tanh() if self.writes else x), False
        for index, op in enumerate(self.ops):
            if op.kind in CHECKPOINTS:
                read = partial(self._read_all, op.body, cue, holder, closure)
                h = _checkpointed(op.kind, read, h) if op.when.holds(cue) else read(h)
            elif op.when.holds(cue):
                match op.kind:
                    case "append":
                        notes.append(h)
                    case "append_input":
                        notes.append(x)
                    case "store":
                        table[len(table) % 3] = h
                    case "read_containers":
                        h = _read_containers(h, notes, table)
                    case "write_input":
                        x.mul_(0.7).add_(0.1 * h)
                    case "write_other":
                        other.mul_(0.8)
                    case "return_input":
                        returns_input = True
                    case "tensor_hook":
                        h = _hooked(h.clone())
                    case "dropout":
                        h = cue.at(index).drop(h) if self.training else h
                    case _:
                        h = self._read(op, holder, closure, h)
        update = (h + 0.3 * other).tanh()
        return x.mul_(0.5).add_(update) if returns_input else 0.5 * x + update

    def _read_all(self, ops, cue, holder, closure, h):
        for op in ops:
            if op.when.holds(cue):
                h = self._read(op, holder, closure, h)
        return h.sin()

    def _read(self, op, holder, closure, h):
        match op.kind:
            case "second_linear":
                return h + self.second(h)
            case "shared_buffer":
                return h * self.offset
            case "shared_module":
                return self.gain(h)
            case "read_holder":
                return h * holder.tensor
            case "read_closure":
                return h + closure()
            case "peer_by_list":
                return h + h @ self.peers[op.place].weight
            case "peer_by_closure":
                return h + nn.functional.linear(h, self.peer_weight(op.place))
        raise ValueError(op.kind)


@dataclass
class State:
    """The local variables of one forward."""

    x: Tensor
    side: Tensor
    kept: Tensor  # the start of a long skip, which may be `x` itself
    held: Tensor  # layers get it only through a holder or a closure, and nothing overwrites it
    notes: list
    table: dict


class Model(nn.Module):
    """Call `connect` on it, and on each copy, before use."""

    def __init__(self, program):
        super().__init__()
        self.program, self.step = program, 0
        offset, gain = torch.rand(WIDTH, dtype=torch.float64) + 0.5, Gain()
        blocks = [Block(layer, program.writes, offset, gain) for layer in program.layers]
        entries = 2**15 // WIDTH if program.large_head else VOCABULARY
        self.embed = nn.Embedding(entries, WIDTH).requires_grad_(not program.frozen_embedding)
        self.layers = nn.ModuleList(blocks[index] for index in program.listing)
        self.norm = nn.LayerNorm(WIDTH) if program.final_norm else nn.Identity()
        self.head = nn.Linear(WIDTH, entries, bias=False)
        if program.tied_head:
            self.head.weight = self.embed.weight
        for block, layer in zip(blocks, program.layers, strict=True):
            if layer.tied_to is not None:
                block.linear.weight = self.layers[layer.tied_to].linear.weight
            block.requires_grad_(not layer.frozen)
        self.double()

    def connect(self, draw):
        """Set the functions, which a deep copy would share with its original."""
        self.draw = draw
        linears = [block.linear for block in self.layers]
        for block in self.layers:
            if any(inner.place is not None for op in block.ops for inner in (op, *op.body)):
                block.peers, block.peer_weight = linears, lambda place: linears[place].weight

    def register_hooks(self):
        for index, layer in enumerate(self.program.layers):
            for hook in layer.hooks:
                _register(hook, self.layers[self.program.listing.index(index)])

    def forward(self, ids, features, tags, step=None):
        cue = Cue(int(tags[0]), self.step if step is None else step, self.draw, (ids.shape[1],))
        side = features.unsqueeze(1).repeat(1, ids.shape[1], 1)
        x = self.embed(ids) + side
        state = State(x, side, x, x.tanh(), [], {})
        self._run(self.program.ops, cue, state)
        logits = self.head(self.norm(_read_containers(state.x, state.notes, state.table)))
        return logits[..., :VOCABULARY] if self.program.large_head else logits

    @torch.no_grad()
    def generate(self, ids, **inputs):
        for _ in range(2):
            ids = torch.cat([ids, self(ids, **inputs)[:, -1:].argmax(-1)], 1)
        return ids

    def _run(self, ops, cue, state):
        for index, op in enumerate(ops):
            if op.kind in CHECKPOINTS and op.when.holds(cue):
                self._run_in_checkpoint(op, cue.at(index), state)
            elif op.body and (op.kind in CHECKPOINTS or op.when.holds(cue)):
                self._run(op.body, cue.at(index), state)
            elif op.when.holds(cue) and op.kind.startswith("call"):
                self._call(self.layers[op.place], op, cue.at(index), state)
            elif op.when.holds(cue):
                self._between_layers(op, cue.at(index), state)

    def _run_in_checkpoint(self, op, cue, state):
        """Only `x` comes out. The body works on containers of its own, since it runs twice."""
        keys, count = list(state.table), len(state.notes)

        def body(x, side, kept, held, *items):
            # A hook on an argument would be registered twice, and a write to one would change the replay.
            x = x.clone()
            if self.program.writes:
                side, kept = side.clone(), kept.clone()
            table = dict(zip(keys, items[count:], strict=True))
            inner = State(x, side, kept, held, list(items[:count]), table)
            self._run(op.body, cue, inner)
            return inner.x

        tensors = (state.x, state.side, state.kept, state.held, *state.notes, *state.table.values())
        state.x = _checkpointed(op.kind, body, *tensors)
        self._spare_saved_tensors(state)

    def _spare_saved_tensors(self, state):
        """A checkpoint has saved its arguments, so later writes must go to copies."""
        if self.program.writes:
            state.side, state.kept = state.side.clone(), state.kept.clone()

    def _call(self, layer, op, cue, state):
        x, other = state.x, _other(op.other, state)
        # A reentrant checkpoint cannot differentiate an activation that is not among its arguments.
        held = state.held.detach() if op.kind == "call_in_reentrant" else state.held
        args = (x, cue, other, Holder(held), lambda: held)
        match op.kind:
            case "call":
                state.x = layer(*args, state.notes, state.table)
            case "call_by_keyword":
                names = ("other", "holder", "closure", "notes", "table")
                state.x = layer(
                    x, cue, **dict(zip(names, (*args[2:], state.notes, state.table), strict=True))
                )
            case "call_and_add":
                state.x = layer(*args, state.notes, state.table) + 0.2 * x
            case "call_and_overwrite":
                state.x += layer(*args, state.notes, state.table)
            case "call_in_checkpoint" | "call_in_reentrant":
                state.x = _checkpointed(op.kind.removeprefix("call_in_"), lambda *a: layer(*a, [], {}), *args)
                self._spare_saved_tensors(state)
            case _:
                raise ValueError(op.kind)

    def _between_layers(self, op, cue, state):
        match op.kind:
            case "keep":
                state.kept = state.x
            case "add_kept":
                state.x = state.x + 0.3 * state.kept
            case "new_side":
                state.side = 0.5 * state.side + state.x.tanh()
            case "hold":
                state.held = state.x.tanh()
            case "add_weight":
                state.x = state.x + self.layers[op.place].linear.weight[0]
            case "read_containers":
                state.x = _read_containers(state.x, state.notes, state.table)
            case "write_x":
                state.x.mul_(0.9)
            case "write_side":
                state.side.mul_(0.9)
            case "add_to_side":
                state.side += 0.1 * state.x
            case "tensor_hook":
                _hooked(state.x)
            case "dropout":
                state.x = cue.drop(state.x) if self.training else state.x
            case _:
                raise ValueError(op.kind)


def _other(name, state):
    if name == "row_view":
        return state.x[:, :1]
    return state.x[..., 1:2] if name == "column_view" else getattr(state, name)


def _read_containers(x, notes, table):
    for index, item in enumerate([*notes, *table.values()]):
        x = x + item / (index + 4)
    return x


def _checkpointed(kind, function, x, *args):
    """PyTorch warns of a reentrant checkpoint whose input needs no gradient, so models leave it out there."""
    if kind == "reentrant" and not (torch.is_grad_enabled() and x.requires_grad):
        return function(x, *args)
    return checkpoint(function, x, *args, use_reentrant=kind == "reentrant")


def _hooked(tensor):
    if tensor.requires_grad:
        tensor.register_hook(lambda gradient: None if gradient is None else 0.75 * gradient)
    return tensor


def _register(hook, block):
    def applies(args):
        return hook.when.holds(args[1])

    match hook.kind:
        case "pre_hook":
            block.register_forward_pre_hook(lambda _, a: (0.9 * a[0], *a[1:]) if applies(a) else None)
        case "forward_hook":
            block.register_forward_hook(lambda _, a, output: 1.1 * output if applies(a) else None)
        case "residual_hook":
            block.register_forward_hook(lambda _, a, output: output + 0.1 * a[0] if applies(a) else None)
        case "linear_hook":
            block.linear.register_forward_hook(lambda _, a, output: 1.2 * output)
        case "parameter_hook":
            _hooked(block.linear.weight)
        case _:
            raise ValueError(hook.kind)
