import signal

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import jitnet as jn
from tests.support import assert_same_state, blobs, small_classifier


class Interrupt(jn.Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, run):
        if run.step == self.step:
            signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("as_batches", [False, True])
@pytest.mark.parametrize("step", [1, 9, 31])
def test_a_resumed_fit_ends_as_an_unbroken_one(step, as_batches, tmp_path):
    x, y = blobs()

    def fit(seed, stop_at, **options):
        net = jn.Sequential([jn.Dense(8), jn.BatchNorm(), jn.Dropout(0.3), jn.Dense(3)], 5, seed=seed)
        optimizer = jn.Adam(
            jn.OneCycle(0.1), accumulate=2, per_layer={0: jn.ReduceOnPlateau(0.05, patience=0, monitor="accuracy")}
        )
        callbacks = [jn.EarlyStopping(3), jn.StopOnWeightChange(1e-9), Interrupt(stop_at)]
        data = (
            {"x": list(zip(np.split(x, 9), np.split(y, 9), strict=True)), "validation": (x, y)}
            if as_batches
            else {"x": x, "y": y, "validation": 0.2}
        )
        trainer = jn.Trainer(net, optimizer=optimizer, metrics=["accuracy", "roc_auc", "confusion_matrix"])
        history = trainer.fit(**data, epochs=8, batch_size=8, callbacks=callbacks, progress=False, **options)
        return net.state_dict(), history

    expected, path = fit(0, None), tmp_path / "checkpoint"
    with pytest.raises(SystemExit):
        fit(0, step, checkpoint=path, resume=True)
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert jn.load(path).input_shape == (5,)
    for _ in range(2):  # the second time there is nothing left to do
        weights, history = fit(None, None, checkpoint=path, resume=True)
        assert_same_state(weights, expected[0])
        np.testing.assert_equal(history, expected[1])


def test_overlapping_rows_and_chosen_validation_rows():
    signal_values = np.random.default_rng(0).normal(size=(60, 2))
    windows, y = sliding_window_view(signal_values, 5, axis=0).transpose(0, 2, 1), np.arange(56.0)
    histories = [
        jn.Trainer(jn.Sequential([jn.Flatten(), jn.Dense(1)], (5, 2), seed=0), "mse").fit(
            **data, shuffle=False, progress=False
        )
        for data in (
            {"x": windows, "y": y, "validation": np.arange(40, 56)},
            {"x": windows[:40].copy(), "y": y[:40], "validation": (windows[40:].copy(), y[40:])},
        )
    ]
    assert histories[0] == histories[1]


@pytest.mark.parametrize(
    ("changed", "what"),
    [
        ("x", "training inputs"),
        ("y", "training targets"),
        ("weights", "training weights"),
        ("held", "validation inputs"),
    ],
)
def test_one_changed_value_ends_a_resume(changed, what, tmp_path):
    data = dict(zip("xy", blobs(640), strict=True), weights=np.ones(640), held=blobs(9)[0])

    def fit(epochs):
        options = {"sample_weight": data["weights"], "validation": (data["held"], blobs(9)[1]), "progress": False}
        trainer = jn.Trainer(small_classifier())
        return trainer.fit(data["x"], data["y"], epochs=epochs, checkpoint=tmp_path / "a", resume=True, **options)

    fit(1)
    assert len(fit(2)["loss"]) == 2
    data[changed][3] += 1
    with pytest.raises(jn.ArgumentError, match=f"the {what} have changed"):
        fit(3)
