"""A stream on which RTRL learns and BPTT, truncated below the delay, does not.

A cue of −1 or 1 arrives, followed by 50 steps of noise of the same kind on the same channel. Then a
signal asks for the cue. The stream never stops, and the state is never reset. Accuracy is that of the last 300 answers.
"""

import numpy as np

import jitnet as jn

DELAY, TRIALS = 50, 1000
rng = np.random.default_rng(0)
xs = np.zeros((TRIALS, DELAY + 1, 3))
ys = np.full((TRIALS, DELAY + 1), np.nan)
xs[..., 0] = rng.choice([-1, 1], xs.shape[:2])
xs[:, 0, 1] = xs[:, -1, 2] = 1  # "this is the cue" and "what was it?"
ys[:, -1] = xs[:, 0, 0] > 0

for name, options in {"RTRL": {}, "BPTT truncated at 10": {"algorithm": "bptt", "truncate": 10}}.items():
    net = jn.Sequential([jn.LSTM(8, timescale=DELAY), jn.Dense(1)], (None, 3), seed=0)
    learner = jn.OnlineLearner(net, "binary_cross_entropy", jn.Adam(0.01, clip_norm=1), **options)
    answers = learner.run(xs.reshape(-1, 3), ys.ravel())[DELAY :: DELAY + 1, 0] > 0
    print(f"Accuracy of {name}: {np.mean(answers[-300:] == ys[-300:, -1]):.3f}")
