"""A recurrent cell of one's own that learns online, with exact RTRL, to forecast a signal whose rhythm drifts."""

import numpy as np

import jitnet as jn
from jitnet import ops

AHEAD = 6


class MinimalGru(jn.Module):
    def __init__(self, units):
        self.inputs, self.gate, self.update = jn.Dense(2 * units), jn.Dense(units), jn.Dense(units)

    def forward(self, x):
        def step(h, projected):
            for_gate, for_update = ops.split(projected, 2, axis=-1)
            f = ops.sigmoid(for_gate + self.gate(h))
            h = (1 - f) * h + f * ops.tanh(for_update + self.update(f * h))
            return h, h

        return ops.scan(step, np.zeros(self.gate.units), self.inputs(x))[1]


x = jn.Input((None, 1))
learner = jn.OnlineLearner(jn.Graph(x, jn.Dense(1)(MinimalGru(16)(x)), seed=0), "mse", jn.Adam(0.002), delay=AHEAD)

phase = np.cumsum(np.linspace(0.25, 0.35, 10_000))
signal = np.sin(phase) + 0.5 * np.sin(2 * phase + 1)
forecasts = np.array([learner.step(value, value)[0] for value in signal])
recent, truth = slice(-500 - AHEAD, -AHEAD), signal[-500:]
print(f"Error of the last 500 forecasts: {np.abs(forecasts[recent] - truth).mean():.3f}")
print(f"Error of repeating the last value: {np.abs(signal[recent] - truth).mean():.3f}")
