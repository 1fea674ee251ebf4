"""The embedded Reber grammar: predict which symbols may come next.

The symbol before last repeats the second one, and nothing in between gives it away. A string counts as right when, at
every step, the outputs of all the legal next symbols are above those of all the others.
"""

import numpy as np

import jitnet as jn

SYMBOLS = "BTPSXVE"
# From each state, the symbols that may follow and the states that they lead to
GRAMMAR = [
    {"B": 1},
    {"T": 2, "P": 3},
    {"S": 2, "X": 4},
    {"T": 3, "V": 5},
    {"X": 3, "S": 6},
    {"P": 4, "V": 6},
    {"E": None},
]


def draw(rng):
    """A string, and for each of its symbols the ones that were legal there."""
    fork = rng.choice(["T", "P"])
    string, legal, state = "B" + fork, ["B", "TP"], 0
    while state is not None:
        legal.append("".join(GRAMMAR[state]))
        string += rng.choice(list(GRAMMAR[state]))
        state = GRAMMAR[state][string[-1]]
    return string + fork + "E", [*legal, fork, "E"]


def encode(strings):
    x = [np.array([[each == symbol for each in SYMBOLS] for symbol in string[:-1]]) for string, _ in strings]
    following = [np.array([SYMBOLS.index(symbol) for symbol in string[1:]]) for string, _ in strings]
    legal = [np.array([[each in allowed for each in SYMBOLS] for allowed in options[1:]]) for _, options in strings]
    return x, following, legal


def count_right(net, x, legal):
    return sum(
        (np.where(allowed, out, np.inf).min(1) > np.where(allowed, -np.inf, out).max(1)).all()
        for out, allowed in zip(net.predict(x), legal, strict=True)
    )


def strings_needed(seed):
    rng = np.random.default_rng(seed)
    training, test = [draw(rng) for _ in range(256)], []
    while len(test) < 256:
        test += [string] if (string := draw(rng)) not in training else []
    (x, y, legal), (test_x, _, test_legal) = encode(training), encode(test)
    net = jn.Sequential([jn.LSTM(48, return_sequences=True), jn.Dense(7)], (None, 7), seed=seed)
    trainer = jn.Trainer(net, "cross_entropy", jn.Adam(0.02, clip_norm=1))
    for epoch in range(1, 401):
        trainer.fit(x, y, batch_size=4, progress=False)  # it sees the symbol that came, never the legal ones
        if count_right(net, x + test_x, legal + test_legal) == 512:
            return 256 * epoch
    raise SystemExit(f"Seed {seed} did not learn the grammar.")


needed = [strings_needed(seed) for seed in range(10)]
print(f"Strings until all 512 were right: {needed}")
print(f"Mean: {np.mean(needed):.0f}")
