"""A message-passing network that learns each node's distance from a marked one, on graphs of many sizes."""

import numpy as np

import jitnet as jn
from jitnet import ops

FARTHEST = 4  # which also stands for any larger distance


def random_graph(rng):
    count = rng.integers(8, 40)
    edges = rng.integers(count, size=(count + count // 4, 2))
    edges = np.r_[edges, edges[:, ::-1]]
    distances = np.where(np.arange(count) == 0, 0, FARTHEST)
    for _ in range(FARTHEST):
        np.minimum.at(distances, edges[:, 1], distances[edges[:, 0]] + 1)
    return (distances == 0)[:, None] * 1.0, edges, distances


def graphs(count, rng):
    marks, edges, distances = map(list, zip(*(random_graph(rng) for _ in range(count)), strict=True))
    return [marks, edges], distances


marks, edges = jn.Input((None, 1)), jn.Input((None, 2), dtype="int64")  # (nodes, 1), and (edges, from and to)
h = jn.Dense(16)(marks)
for _ in range(FARTHEST - 1):
    messages = ops.take_along_axis(jn.Dense(16, activation="relu")(h), edges[..., :1], axis=1)
    received = ops.segment_max(messages, edges[..., 1], h, axis=1)
    h = h + jn.Dense(16, activation="relu")(ops.concatenate([h, received], -1))
net = jn.Graph([marks, edges], jn.Dense(FARTHEST + 1)(h), seed=0)

rng = np.random.default_rng(0)
trainer = jn.Trainer(net, optimizer=jn.Adam(0.01))
trainer.fit(*graphs(512, rng), epochs=10, batch_size=16)
print(f"Share of nodes with the right distance: {trainer.evaluate(*graphs(200, rng))['accuracy']:.3f}")
