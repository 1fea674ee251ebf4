"""A neural ODE that learns a damped pendulum from pairs of states, through a solver that adapts each sample's steps."""

import numpy as np

import jitnet as jn
from jitnet import ops

TOLERANCE = 1e-3
field = jn.Sequential([jn.Dense(32, activation="tanh"), jn.Dense(32, activation="tanh"), jn.Dense(2)], 2, seed=0)
start, duration = jn.Input(2), jn.Input(1)


def try_a_step(state):
    """The Bogacki-Shampine method. A step whose error is too large is tried again with a shorter one."""
    y, left, dt, count = state
    dt = ops.minimum(dt, left)
    k1 = field(y)
    k2 = field(y + dt / 2 * k1)
    k3 = field(y + 3 * dt / 4 * k2)
    new = y + dt * (2 * k1 + 3 * k2 + 4 * k3) / 9
    error = dt * ops.norm(-5 * k1 + 6 * k2 + 8 * k3 - 9 * field(new), axis=1, keepdims=True) / 72
    is_good = error < TOLERANCE
    growth = ops.stop_gradient(ops.clip(0.9 * (TOLERANCE / (error + 1e-12)) ** (1 / 3), 0.2, 4))
    return ops.where(is_good, new, y), left - is_good * dt, dt * growth, count + 1


first = (start, duration, duration / 2, 0.0)
end, _, _, steps = ops.while_loop(lambda state: state[1] > 0, try_a_step, first, max_steps=200)
net = jn.Graph([start, duration], end)


def swings(count, rng):
    starts, durations = rng.uniform(-2, 2, (count, 2)), rng.uniform(0.1, 2, (count, 1))
    y = starts.copy()
    for _ in range(2000):
        y += durations / 2000 * np.c_[y[:, 1], -np.sin(y[:, 0]) - 0.3 * y[:, 1]]
    return [starts, durations], y


rng = np.random.default_rng(0)
jn.Trainer(net, "mse", jn.Adam(jn.OneCycle(0.01))).fit(*swings(2048, rng), epochs=150, batch_size=64)

inputs, ends = swings(200, rng)
counts = jn.Graph([start, duration], steps).predict(inputs)
print(f"Mean error: {np.abs(net.predict(inputs) - ends).mean():.4f}")
print(f"Mean distance moved: {np.abs(inputs[0] - ends).mean():.4f}")
print(f"Fewest steps: {counts.min():.0f}\nMost steps: {counts.max():.0f}")
