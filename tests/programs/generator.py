"""From a seed to a case.

Each case uses only some of the features, so that one fault does not hide the others in most seeds.
"""

import random
from dataclasses import replace

from pipehelper import schedules
from tests import support
from tests.programs.cases import BITS, CHECKPOINTS, Call, Case, Layer, Op, Options, Program, When

# The kinds of statement that each feature brings.
IN_LAYERS = {
    "branches": ("second_linear",),
    "shared": ("shared_buffer", "shared_module"),
    "foreign": ("read_holder", "read_closure", "peer_by_list", "peer_by_closure"),
    "containers": ("append", "append_input", "store", "read_containers"),
    "writes": ("write_input", "write_other", "return_input"),
    "hooks": ("tensor_hook",),
    "dropout": ("dropout",),
    "inner checkpoints": CHECKPOINTS,
}
BETWEEN_LAYERS = {
    "skips": ("keep", "add_kept", "new_side"),
    "foreign": ("hold", "add_weight"),
    "containers": ("read_containers",),
    "writes": ("write_x", "write_side", "add_to_side"),
    "hooks": ("tensor_hook",),
    "dropout": ("dropout",),
}
HOOKS = ("pre_hook", "forward_hook", "residual_hook", "linear_hook", "parameter_hook")
FEATURES = (*IN_LAYERS, "skips", "revisits", "repeats", "ties", "frozen", "aliases", "checkpoints")
CALLS = ("train",) * 5 + ("backward",) * 2 + ("two_calls", "evaluate", "no_grad", "inference_mode")
CALLS += ("direct", "generate", "verify")


def generate(seed):
    rng = random.Random(seed)
    options, places = _options(rng)
    return Case(seed, _Writer(rng, places).program(), options, _calls(rng, options.chunks))


def _options(rng):
    """The options, and how many places the list of layers has."""
    count, schedule = rng.choice([1, 2, 2, 2, 2, 3, 3, 4]), rng.choice(support.SCHEDULES)
    pool = rng.choice([[None], range(4), range(4), range(4), [None, 0, 1, 2]])
    distinct = len(pool) > 1 and rng.random() < 0.8
    workers = rng.sample(pool, count) if distinct else rng.choices(pool, k=count)
    stages = len(schedules.layout(schedule, count))
    balance = [
        rng.choice([1, 2, 3] if stages < 3 else [1, 1, 2] if stages < 5 else [1]) for _ in range(stages)
    ]
    if stages > 1 and rng.random() < 0.25:
        balance[-1] = 0
    options = Options(
        workers=tuple(workers),
        schedule=schedule,
        balance=tuple(balance) if rng.random() < 0.9 else None,
        chunks=rng.choice([1, 2, 2, 3, 3, 4]),
        recompute=rng.choice([False, False, False, True, True, 2, 3]),
        late_hooks=rng.random() < 0.3,
    )
    return options, sum(balance)


def _calls(rng, chunks):
    calls, step = [], 0
    for _ in range(rng.choice([2, 2, 3, 3, 4, 5])):
        count = 1 if rng.random() < 0.12 else rng.randint(chunks, 2 * chunks)
        rows = [rng.getrandbits(BITS) for _ in range(count)]
        # Calls that begin with no bit set leave the other branches to later chunks and later calls.
        if rng.random() < 0.5:
            rows[0] = 0
        if rng.random() < 0.25:
            rows = rows[:1] * count
        call = Call(
            kind=rng.choice(CALLS),
            step=step,
            rows=tuple(rows),
            in_eval_mode=rng.random() < 0.15,
            input_gradient=rng.random() < 0.25,
            on_device=rng.random() < 0.2,
            then=rng.choice([None, "optimize", "optimize", "zero_in_place"]),
        )
        calls.append(call)
        step += rng.random() < 0.7
    return tuple(calls)


class _Writer:
    def __init__(self, rng, places):
        self.rng, self.places = rng, places
        share = rng.choice([0.2, 0.35, 0.6])
        self.features = {feature for feature in FEATURES if rng.random() < share}

    def program(self):
        rng = self.rng
        self.listing = self._listing()
        self.layers = tuple(self._layer() for _ in range(max(self.listing) + 1))
        ops = self._pass(range(self.places))
        if self._uses("revisits", 0.6):
            ops += (Op("second_pass", self._when(), body=self._pass(range(self.places))),)
        final_norm = rng.random() < 0.5
        return Program(
            listing=self.listing,
            layers=self.layers,
            ops=ops,
            writes="writes" in self.features,
            tied_head=rng.random() < 0.6,
            large_head=rng.random() < 0.1,
            final_norm=final_norm,
            frozen_embedding=final_norm and self._uses("frozen", 0.7),  # the norm leaves something to train
            step_is_attribute=rng.random() < 0.3,
            tags_are_tensor=rng.random() < 0.3,
        )

    def _uses(self, feature, chance):
        return feature in self.features and self.rng.random() < chance

    def _kinds(self, table):
        return [kind for feature, kinds in table.items() if feature in self.features for kind in kinds]

    def _when(self, always=0.35):
        rng = self.rng
        if rng.random() < always:
            return When()
        bit, step = rng.randrange(BITS), rng.randint(1, 2)
        return rng.choice(
            [When(bit), When(bit), When(bit, False), When(from_step=step), When(bit, True, step)]
        )

    def _op(self, kind):
        names_a_layer = kind in ("peer_by_list", "peer_by_closure", "add_weight")
        when = When() if kind in ("linear_hook", "parameter_hook") else self._when()  # these see no cue
        return Op(kind, when, self.rng.randrange(self.places) if names_a_layer else None)

    def _listing(self):
        listing, chance = [0], self.rng.choice([0.3, 0.6, 1])
        while len(listing) < self.places:
            listing.append(self.rng.choice(listing) if self._uses("repeats", chance) else max(listing) + 1)
        return tuple(listing)

    def _layer(self):
        rng, kinds = self.rng, self._kinds(IN_LAYERS)
        chosen = rng.choices(kinds, k=rng.choice([0, 1, 1, 2, 3])) if kinds else []
        return Layer(
            ops=tuple(self._inner_checkpoint(k) if k in CHECKPOINTS else self._op(k) for k in chosen),
            hooks=tuple(self._op(kind) for kind in HOOKS if self._uses("hooks", 0.2)),
            tied_to=rng.randrange(self.places) if self._uses("ties", 0.4) else None,
            frozen=self._uses("frozen", 0.5),
        )

    def _inner_checkpoint(self, kind):
        kinds = ["second_linear", "shared_buffer", "shared_module", "peer_by_list", "peer_by_closure"]
        # A reentrant checkpoint cannot differentiate an activation that is not among its arguments.
        kinds += ["read_holder", "read_closure"] if kind == "checkpoint" else []
        allowed = ["second_linear", *(k for k in self._kinds(IN_LAYERS) if k in kinds)]
        return Op(kind, self._when(), body=tuple(map(self._op, self.rng.choices(allowed, k=2))))

    def _pass(self, places):
        """Statements that go through these places in order, with some runs of them in a checkpoint."""
        rng, ops, places = self.rng, [], list(places)
        while places:
            if self._uses("checkpoints", 0.3):
                count = rng.randint(1, 4)
                body = tuple(op for place in places[:count] for op in self._visit(place))
                ops.append(Op(rng.choice(CHECKPOINTS), self._when(0.6), body=body))
            else:
                count = 1
                ops += self._visit(places[0])
            del places[:count]
        return tuple(ops)

    def _visit(self, place):
        rng, kinds = self.rng, self._kinds(BETWEEN_LAYERS)
        ops = [self._call(place, self._when(0.5) if "branches" in self.features else When())]
        if self._uses("revisits", 0.15):
            ops.append(self._call(rng.randrange(self.places), self._when()))
        if kinds:
            ops += map(self._op, rng.choices(kinds, k=rng.choice([0, 0, 1, 2])))
        return ops

    def _call(self, place, when):
        rng, others = self.rng, ["side"]
        others += ["x", "row_view", "column_view"] if "aliases" in self.features else []
        others += ["kept"] if "skips" in self.features else []
        kind = rng.choice(["call", "call", "call_by_keyword", "call_and_add"])
        call = Op(kind, when, place, rng.choice(others))
        if self._uses("writes", 0.3):
            return replace(call, kind="call_and_overwrite")
        # A checkpoint would run a layer that overwrites its arguments on other values the second time.
        writes = any(op.kind in IN_LAYERS["writes"] for op in self.layers[self.listing[place]].ops)
        if not writes and self._uses("checkpoints", 0.3):
            return replace(call, kind=f"call_in_{rng.choice(CHECKPOINTS)}")
        return call
