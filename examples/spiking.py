"""Leaky integrate-and-fire neurons, trained by a surrogate gradient. They see each row of a digit for three steps."""

import numpy as np

import jitnet as jn
from jitnet import ops


def spike(voltage):
    """A step function, whose gradient is that of a sigmoid."""
    smooth = ops.sigmoid(4 * (voltage - 1))
    return smooth + ops.stop_gradient((voltage > 1) - smooth)


class Neurons(jn.Module):
    def __init__(self, count):
        self.inputs, self.recurrent = jn.Dense(count), jn.Dense(count, bias=False)
        self.memory = jn.Parameter(count, lambda rng, shape: rng.uniform(0, 3, shape), is_weight=False)

    def forward(self, x):
        def step(state, current):
            voltage, spikes = state
            voltage = ops.sigmoid(self.memory) * voltage + current + self.recurrent(spikes) - spikes
            spikes = spike(voltage)
            return (voltage, spikes), spikes

        rest = np.zeros(self.inputs.units)
        return ops.scan(step, (rest, rest), self.inputs(x))[1]


images, labels = jn.load_digits()
rows = np.repeat(images.reshape(-1, 8, 8) / images.max(), 3, axis=1)
x = jn.Input(rows.shape[1:])
net = jn.Graph(x, jn.Dense(10)(4 * ops.mean(Neurons(96)(x), axis=1)), seed=0)
history = jn.Trainer(net, optimizer=jn.Adam(jn.OneCycle(0.01), clip_norm=1.0)).fit(
    rows, labels, epochs=25, validation=0.2
)
print(f"Validation accuracy: {history['val_accuracy'][-1]:.3f}")
