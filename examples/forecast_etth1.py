"""The published long-horizon task on ETTh1: 96 hours ahead, for each of seven series.

    python forecast_etth1.py ETTh1.csv

The file is from Zhou et al.'s ETDataset. Without one, the series are made up.
"""

import gzip
import sys

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import jitnet as jn
from jitnet import ops

WINDOW, STEPS, DAY = 336, 96, 24
TRAINING, VALIDATION, TEST = 8640, 11520, 14400  # where each part ends


class Forecaster(jn.Module):
    """One model for all the series: a linear path, and beside it a small network on the window scaled by itself."""

    def __init__(self):
        self.linear = jn.Dense(STEPS, bias=False, init="zeros")
        self.layers = [jn.Dense(128, activation="gelu"), jn.Dropout(0.5), jn.Dense(STEPS, init="zeros")]

    def forward(self, x):
        level, spread = ops.mean(x, axis=1, keepdims=True), ops.std(x, axis=1, keepdims=True) + 1e-3
        h = (x - level) / spread
        for layer in self.layers:
            h = layer(h)
        return level + self.linear(x - level) + spread * h


def windows(series, start, stop):
    """All whose targets lie in these rows."""
    spans = sliding_window_view(series[max(0, start - WINDOW) : stop], WINDOW + STEPS, axis=0)
    return np.split(spans.reshape(-1, WINDOW + STEPS), [WINDOW], axis=1)


if len(sys.argv) > 1:
    with (gzip.open if sys.argv[1].endswith(".gz") else open)(sys.argv[1], "rt") as file:
        series = np.loadtxt(file, np.float32, delimiter=",", skiprows=1, usecols=range(1, 8))
else:
    hours = np.arange(TEST)[:, None]
    series = np.sin(2 * np.pi * hours / DAY) + np.random.default_rng(0).normal(0, 0.5, hours.shape)
series = (series - series[:TRAINING].mean(0)) / series[:TRAINING].std(0)

x = jn.Input((WINDOW,))
net = jn.Graph(x, Forecaster()(x), seed=0)
jn.Trainer(net, "mae", jn.AdamW(jn.OneCycle(1e-3), weight_decay=0.1)).fit(
    *windows(series, 0, TRAINING),
    epochs=6,
    batch_size=128,
    validation=tuple(windows(series, TRAINING, VALIDATION)),
    callbacks=[jn.EarlyStopping(6)],
)
past, future = windows(series, VALIDATION, TEST)
error, naive = (np.mean((each - future) ** 2) for each in (net.predict(past), np.tile(past[:, -DAY:], STEPS // DAY)))
print(f"Mean squared error on the test part: {error:.4f}\nOf repeating the last day: {naive:.4f}")
