"""An actor and a critic that learn to balance a pole on a cart, by deterministic policy gradients.

The actor's loss calls the critic, and the critic's calls slow copies of both. Those weights are fixed there.
"""

import numpy as np

import jitnet as jn
from jitnet import ops

CARTS, STEPS, ROUNDS, DISCOUNT = 64, 200, 3000, 0.97
LIMITS = np.array([2.4, 3, 0.21, 3])  # a state is (position, speed, angle, spin), as shares of these
rng = np.random.default_rng(0)


def pushed(state, action):
    """The next state, and whether the pole is still up. An action is between -1 and 1."""
    _, speed, angle, spin = (state * LIMITS).T
    push = (10 * action[:, 0] + 0.05 * spin**2 * np.sin(angle)) / 1.1
    turn = (9.8 * np.sin(angle) - np.cos(angle) * push) / (2 / 3 - np.cos(angle) ** 2 / 22)
    state = state + 0.02 * np.c_[speed, push - turn * np.cos(angle) / 22, spin, turn] / LIMITS
    return state, (np.abs(state[:, [0, 2]]) < 1).all(1)


def first_states(spread=0.05):
    return rng.uniform(-spread, spread, (CARTS, 4)) / LIMITS


def steps_balanced():
    state, is_up, total = first_states(), np.ones(CARTS, bool), 0
    for _ in range(STEPS):
        state, stays_up = pushed(state, actor.predict(state))
        is_up &= stays_up
        state, total = state * is_up[:, None], total + is_up.mean()
    return total


actor = jn.Sequential([jn.Dense(32, activation="tanh"), jn.Dense(1, activation="tanh")], 4, seed=1)
critic = jn.Sequential([jn.Dense(64, activation="silu"), jn.Dense(64, activation="silu"), jn.Dense(1)], 5, seed=1)
slow_actor, slow_critic = actor.copy(), critic.copy()


def critic_loss(value, targets):
    following, is_up = targets
    future = slow_critic(ops.concatenate([following, slow_actor(following)], 1))[:, 0]
    reward = 1 - ops.mean(following**2, axis=1)
    return (value[:, 0] - is_up * ((1 - DISCOUNT) * reward + DISCOUNT * future)) ** 2


critic_trainer = jn.Trainer(critic, critic_loss, jn.Adam(2e-3))
actor_trainer = jn.Trainer(actor, lambda action, state: 0.01 * action**2 - critic(ops.concatenate([state, action], 1)))

print(f"Steps balanced before: {steps_balanced():.0f}")
state, memory = first_states(), np.zeros((ROUNDS * CARTS, 10))
for turn in range(ROUNDS):
    action = np.clip(actor.predict(state) + rng.normal(0, 0.5, (CARTS, 1)), -1, 1)
    following, is_up = pushed(state, action)
    memory[turn * CARTS :][:CARTS] = np.c_[state, action, following, is_up]
    state = np.where(is_up[:, None], following, first_states(0.15))

    batch = memory[rng.integers((turn + 1) * CARTS, size=128)]
    critic_trainer.step(batch[:, :5], (batch[:, 5:9], batch[:, 9]))
    actor_trainer.step(batch[:, :4], batch[:, :4])
    slow_actor.blend(actor, 0.05)
    slow_critic.blend(critic, 0.05)
print(f"Steps balanced after: {steps_balanced():.0f}")
