"""The adding problem at length 100, as Hochreiter and Schmidhuber set it in 1997.

Each step brings a value from −1 to 1 and a marker. Two values are marked, one among the first ten and one in the first
half, and at the end the network must give 0.5 + their sum / 4. It has succeeded when 2,000 new sequences in a row are
right to 0.04, with a mean error below 0.01.
"""

import numpy as np

import jitnet as jn

LENGTH, BATCH = 100, 16


def draw(rng, count):
    lengths = rng.integers(LENGTH, LENGTH * 11 // 10 + 1, count)
    rows = np.arange(count)
    x = np.zeros((count, lengths.max(), 2))
    x[..., 0] = rng.uniform(-1, 1, x.shape[:2])
    first = rng.integers(10, size=count)
    second = rng.integers(LENGTH // 2 - 1, size=count)
    second += second >= first
    x[:, 0, 1] = x[rows, lengths - 1, 1] = -1
    x[rows, first, 1] = x[rows, second, 1] = 1
    x[x[:, 0, 1] == 1, 0, 0] = 0
    return x, 0.5 + (x[rows, first, 0] + x[rows, second, 0]) / 4, lengths


def sequences_needed(seed):
    rng = np.random.default_rng(seed)
    net = jn.Sequential([jn.LSTM(32, timescale=LENGTH), jn.Dense(1)], (None, 2), seed=seed)
    trainer = jn.Trainer(net, "mse", jn.Adam(0.03))
    for seen in range(2000, 200_001, 2000):
        x, y, lengths = draw(rng, 2000)
        errors = np.abs(net.predict(x, lengths=lengths)[:, 0] - y)
        if errors.max() < 0.04 and errors.mean() < 0.01:
            return seen
        trainer.fit(x, y, lengths=lengths, batch_size=BATCH, progress=False)
    raise SystemExit(f"Seed {seed} did not learn to add.")


needed = [sequences_needed(seed) for seed in range(5)]
print(f"Sequences until success: {needed}")
print(f"Mean: {np.mean(needed):.0f}")
