"""Running a case on a pipeline and on the unsplit model, and comparing the two after every call."""

import copy
import gc
import warnings
from contextlib import contextmanager

import torch
from torch.nn import functional

from pipehelper import Pipeline
from tests import vdev
from tests.programs.calls import Pipelined, Unsplit, perform
from tests.programs.model import Model

TIMEOUT = 30


class Masks:
    """The pipeline draws other masks than the unsplit model would, so the latter is given the former's."""

    def __init__(self):
        self._first = {}

    def draw(self, key, x):
        """A replay draws anew, so its gradient is wrong unless it draws the mask that was recorded."""
        mask = functional.dropout(torch.ones_like(x), 0.3)
        self._first.setdefault(key, mask)
        return mask

    def look_up(self, key, x):
        return self._first[key].cpu()


def check(case, accelerators):
    """Raise if the pipeline differs from the unsplit model. Return False if the program itself is invalid."""
    try:
        with _no_races(accelerators):
            _compare(case, accelerators)
    except Exception as error:
        if not _is_valid(case):
            return False
        error.add_note(f"To repeat it: python -m tests.programs --first {case.seed} --cases 1 --shrink")
        raise
    return True


def _compare(case, accelerators):
    torch.manual_seed(case.seed)
    options, masks, model = case.options, Masks(), Model(case.program)
    unsplit = Unsplit(copy.deepcopy(model), options.chunks)
    model.connect(lambda *args: masks.draw(*args))  # the object of a bound method would count as state
    unsplit.model.connect(masks.look_up)
    models = (model, unsplit.model)
    _register_hooks_if_due(models, options, -1)
    tensors = _tensors(model)
    devices = ["cpu" if index is None else accelerators[index] for index in options.workers]
    with _no_warnings():
        pipe = Pipeline(
            model,
            devices,
            layers="layers",
            schedule=options.schedule,
            balance=options.balance,
            chunks=options.chunks,
            recompute=options.recompute,
            timeout=TIMEOUT,
        )
    with pipe:
        for number, call in enumerate(case.calls):
            try:
                with _no_warnings():
                    device = devices[0] if call.on_device else "cpu"
                    found = perform(case, number, Pipelined(pipe, options.chunks), device)
                    expected = perform(case, number, unsplit, "cpu")
                for name in expected:
                    _assert_same(name, found[name], expected[name])
                _assert_same_models(model, unsplit.model, tensors)
            except Exception as error:
                error.add_note(f"In call {number} of the case: {call.kind}")
                raise
            _use_gradients(models, call.then)
            _register_hooks_if_due(models, options, number)


def _is_valid(case):
    """Whether the unsplit model gets through the calls alone."""
    torch.manual_seed(case.seed)
    model = Model(case.program)
    model.connect(lambda key, x: torch.ones_like(x))
    model.register_hooks()
    try:
        with _no_warnings():
            for number in range(len(case.calls)):
                perform(case, number, Unsplit(model, case.options.chunks), "cpu")
    except Exception:
        return False
    return True


def _register_hooks_if_due(models, options, last_call):
    if last_call == (0 if options.late_hooks else -1):
        for model in models:
            model.register_hooks()


def _use_gradients(models, how):
    for model in models:
        if how == "optimize":
            torch.optim.SGD(model.parameters(), lr=0.05).step()
        if how is not None:
            model.zero_grad(set_to_none=how == "optimize")


def _tensors(model):
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return parameters | dict(model.named_buffers(remove_duplicate=False))


def _assert_same_models(model, reference, tensors):
    now = _tensors(model)
    replaced = [name for name in tensors | now if tensors.get(name) is not now.get(name)]
    assert not replaced, f"parameters or buffers were replaced\n{replaced}"
    for (name, found), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        _assert_same("gradient", found.grad, expected.grad, name)
    for (name, found), expected in zip(model.named_buffers(), reference.buffers(), strict=True):
        _assert_same("buffer", found, expected, name)


def _assert_same(what, found, expected, name=""):
    """The first line of a message holds no particulars, so that failures can be grouped by it."""
    if found is None or expected is None:
        assert found is expected, f"{what} is {'missing' if found is None else 'not None'}\n{name}"
        return
    found, expected = found.detach().cpu(), expected.detach()
    assert found.shape == expected.shape, f"{what} has another shape\n{name} {found.shape} {expected.shape}"
    same = torch.allclose(found, expected, rtol=1e-8, atol=1e-10)
    assert same, f"{what} differs\n{name} by up to {(found - expected).abs().max():.2g}"


@contextmanager
def _no_warnings():
    """They are recorded and not raised, since the code under test might catch an exception."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "Worker . .* of the work|The last . calls each ran as one chunk")
        if torch.__version__ < "2.13":  # it takes the streams of two devices for a mismatch
            warnings.filterwarnings("ignore", "The AccumulateGrad node's stream")
        yield
    assert not said, f"warning: {said[0].message}"


@contextmanager
def _no_races(accelerators):
    """The races are taken after an error too, or the next case would be blamed for them."""
    try:
        yield
    finally:
        gc.collect()  # a missing record_stream shows when the memory is freed
        races = vdev.take_races() if torch.device(accelerators[0]).type == "vdev" else []
    assert not races, f"race: {races[0]}"
