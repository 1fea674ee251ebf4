"""A generative adversarial network that learns a ring of points, in a training loop of its own."""

import numpy as np

import jitnet as jn

BATCH, NOISE, STEPS = 128, 4, 3000
rng = np.random.default_rng(0)


def ring(count):
    angle = rng.uniform(0, 2 * np.pi, count)
    radius = rng.normal(2, 0.1, count)
    return np.c_[radius * np.cos(angle), radius * np.sin(angle)]


def mlp(inputs, outputs, seed):
    hidden = [jn.Dense(64, activation=jn.LeakyReLU(0.2)) for _ in range(2)]
    return jn.Sequential([*hidden, jn.Dense(outputs)], (inputs,), seed=seed)


generator, critic = mlp(NOISE, 2, seed=0), mlp(2, 1, seed=1)
generator_optimizer, critic_optimizer = (jn.Adam(jn.CosineDecay(2e-3, STEPS), betas=(0.5, 0.99)) for _ in range(2))
loss = jn.BinaryCrossEntropy()
real = np.ones(BATCH)
fake = np.zeros(BATCH)

for _ in range(STEPS):
    made = generator.forward(rng.normal(size=(BATCH, NOISE)), training=True)

    critic.backward(loss.value_and_grad(critic.forward(ring(BATCH), training=True), real)[1])
    critic.backward(loss.value_and_grad(critic.forward(made, training=True), fake)[1], accumulate=True)
    critic_optimizer.step(critic)

    # The generator wants to be called real. Its gradient comes back through the critic.
    generator.backward(critic.backward(loss.value_and_grad(critic.forward(made, training=True), real)[1]))
    generator_optimizer.step(generator)

points = generator.predict(rng.normal(size=(5000, NOISE)))
sectors = np.histogram(np.arctan2(*points.T), 8, (-np.pi, np.pi))[0] / len(points)
print(f"Median distance from the ring: {np.median(np.abs(np.hypot(*points.T) - 2)):.3f}")
print(f"Share of the emptiest eighth: {sectors.min():.3f}")
