"""A controller that balances a pole on a cart, learnt from its score alone."""

import numpy as np

import jitnet as jn

STEPS = 200


def steps_balanced(net, rng, carts=8):
    """The mean over some carts. A state is (position, speed, angle, spin), and the push is left or right."""
    state, is_up, total = rng.uniform(-0.05, 0.05, (carts, 4)), np.ones(carts, bool), 0
    for _ in range(STEPS):
        _, speed, angle, spin = state.T
        push = (10 * np.sign(net.predict(state)[:, 0]) + 0.05 * spin**2 * np.sin(angle)) / 1.1
        turn = (9.8 * np.sin(angle) - np.cos(angle) * push) / (2 / 3 - np.cos(angle) ** 2 / 22)
        state += 0.02 * is_up[:, None] * np.c_[speed, push - turn * np.cos(angle) / 22, spin, turn]
        is_up &= (np.abs(state[:, 0]) < 2.4) & (np.abs(state[:, 2]) < 0.21)
        total += is_up.mean()
        if not is_up.any():
            break
    return total


rng = np.random.default_rng(0)
net = jn.Sequential([jn.Dense(8, activation="tanh"), jn.Dense(1)], 4, seed=0)
print(f"Steps balanced before: {steps_balanced(net, rng, 100):.0f}")
search = jn.CrossEntropyMethod(net, population=40)
for _ in range(12):
    search.tell([steps_balanced(search.use(weights), rng) for weights in search.ask()])
print(f"Steps balanced after: {steps_balanced(net, rng, 100):.0f}")
