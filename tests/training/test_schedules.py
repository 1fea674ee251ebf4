import numpy as np
import pytest

import jitnet as jn
from tests.support import needs_torch


def rates_in_fit(schedule, epochs, fits=1, **options):
    """Read off the steps of a weight whose gradient is always one. An epoch has two steps."""
    net, weights = jn.Sequential([jn.Dense(1, bias=False, init="zeros")], (1,), dtype="float64"), [0.0]

    class Record(jn.Callback):
        def on_step_end(self, run):
            weights.append(net.state_dict()["0.weight"].item())

    trainer = jn.Trainer(net, "mae", jn.SGD(schedule), **options)
    for _ in range(fits):
        trainer.fit([[1], [1]], [1e6, 1e6], epochs=epochs, batch_size=1, callbacks=[Record()], progress=False)
    return np.diff(weights)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (jn.Constant(2), [2] * 6),
        (jn.StepDecay(8, 4, 0.5), [8, 8, 8, 8, 4, 4]),
        (jn.StepDecay(8, 1, 0.5, unit="epochs"), [8, 8, 4, 4, 2, 2]),
        (jn.MultiStepDecay(8, [4, 1], 0.5), [8, 4, 4, 4, 2, 2]),
        (jn.ExponentialDecay(32, 0.5), [32, 16, 8, 4, 2, 1]),
        (jn.TimeBasedDecay(6, 1, unit="epochs"), [6, 6, 3, 3, 2, 2]),
        (jn.PolynomialDecay(17, 4, power=2, final_lr=1), [17, 10, 5, 2, 1, 1]),
        (jn.PolynomialDecay(6), [6, 5, 4, 3, 2, 1]),
        (jn.CosineDecay(4, warmup=3), [4 / 3, 8 / 3, 4, 4, 3, 1]),
        (jn.CosineDecay(4, 2, warmup=1, unit="epochs"), [2, 4, 4, 2, 0, 0]),
        (jn.OneCycle(9, pct_start=0.5, div_factor=3, final_div_factor=3), [3, 6, 9, 7, 3, 1]),
        (jn.ReduceOnPlateau(8, factor=0.5, patience=0, threshold=0.1), [8, 8, 8, 8, 4, 4]),
        (lambda step: step + 1, [1, 2, 3, 4, 5, 6]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_rates(schedule, expected):
    np.testing.assert_allclose(rates_in_fit(schedule, 3), expected, atol=1e-12)


def test_a_second_fit_restarts_only_a_schedule_that_spans_the_run():
    np.testing.assert_allclose(rates_in_fit(jn.PolynomialDecay(2), 1, fits=2), [2, 1, 2, 1])
    np.testing.assert_allclose(rates_in_fit(jn.ExponentialDecay(2, 0.5, unit="epochs"), 1, fits=2), [2, 2, 1, 1])


def test_a_spanning_schedule_outside_fit_asks_for_its_length():
    trainer = jn.Trainer(jn.Sequential([jn.Dense(1)], (1,)), "mse", jn.SGD(jn.OneCycle(0.1)))
    for _ in ("before a fit", "after one"):
        with pytest.raises(jn.StateError, match="length="):
            trainer.step([[1]], [1])
        trainer.fit([[1]], [1], epochs=3, progress=False)


@needs_torch
def test_one_cycle_matches_pytorch():
    import torch

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=47)
    for step in range(47):
        assert jn.OneCycle(0.1, 47)(step) == pytest.approx(theirs.get_last_lr()[0], rel=1e-12)
        optimizer.step()
        theirs.step()
