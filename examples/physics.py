"""A physics-informed network for the heat equation u_t = k u_xx, with u(0, x) = sin πx and u = 0 at both ends."""

import numpy as np

import jitnet as jn
from jitnet import ops

K = 0.2
points = jn.Input(2)  # (t, x)
t, x = points[:, 0], points[:, 1]
field = jn.Sequential([jn.Dense(32, activation="tanh"), jn.Dense(32, activation="tanh"), jn.Dense(1)], 2, seed=0)
net = jn.Graph(points, ops.sin(np.pi * x) + t * x * (1 - x) * field(points)[:, 0])  # which meets both conditions


def residual(u):
    slopes = ops.grad(u, points)
    return (slopes[:, 0] - K * ops.grad(slopes[:, 1], points)[:, 1]) ** 2


rng = np.random.default_rng(0)
jn.Trainer(net, residual, jn.Adam(jn.OneCycle(0.01))).fit(rng.random((8192, 2)), epochs=60, batch_size=128)

trial = rng.random((2000, 2))
exact = np.exp(-K * np.pi**2 * trial[:, 0]) * np.sin(np.pi * trial[:, 1])
print(f"Largest error: {np.abs(net.predict(trial) - exact).max():.5f}")
