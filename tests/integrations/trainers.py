"""What the tests of trainers share: their data, and what is compared."""

import pytest
import torch

from tests.integrations import tiny


def rows_of(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def texts():
    return rows_of(tiny.texts(rows=17))  # three batches: the last optimizer step of an epoch has only one


def classes():
    return rows_of({**tiny.texts(rows=17), "labels": torch.randint(2, (17,))})


def weights(model):
    return {name: parameter.detach().cpu().clone() for name, parameter in model.named_parameters()}


def logged(trainer, *names):
    return [float(entry[name]) for entry in trainer.state.log_history for name in names if name in entry]


def assert_same_run(ours, stock, start, tolerance=1e-5):
    """Every weight, and every logged figure but the timings."""
    trained = weights(stock.model)
    assert max((trained[name] - start[name]).abs().max() for name in start) > 10 * tolerance
    torch.testing.assert_close(weights(ours.model), trained, rtol=0, atol=tolerance)

    def figures(trainer):
        entries = enumerate(trainer.state.log_history)
        found = {(index, name): value for index, entry in entries for name, value in entry.items()}
        return {key: float(x) for key, x in found.items() if "time" not in key[1] and "second" not in key[1]}

    assert figures(ours) == pytest.approx(figures(stock), rel=20 * tolerance, abs=10 * tolerance)
