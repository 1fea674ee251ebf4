"""A convolutional Wasserstein GAN with a gradient penalty, which learns to draw a spot of light anywhere in an image.

Each network's loss calls the other, whose weights are fixed there, so both train as compiled steps.
"""

import numpy as np

import jitnet as jn
from jitnet import ops

BATCH, NOISE, SIDE, STEPS = 32, 4, 8, 1500
rng = np.random.default_rng(0)
ROWS, COLUMNS = np.mgrid[:SIDE, :SIDE]


def spots(count):
    row, column = rng.uniform(1, SIDE - 2, (2, count, 1, 1))
    return np.exp(-((ROWS - row) ** 2 + (COLUMNS - column) ** 2) / 2)[..., None]


leaky = jn.LeakyReLU(0.2)
generator = jn.Sequential(
    [
        jn.Dense(4 * 4 * 16, activation="relu"),
        jn.Reshape((4, 4, 16)),
        jn.ConvTranspose2D(16, 4, stride=2, padding=1, activation="relu"),
        jn.Conv2D(1, 3, padding=1),
    ],
    NOISE,
    seed=0,
)
convolutions = [jn.Conv2D(filters, 4, stride=2, padding=1, activation=leaky) for filters in (16, 32)]
critic = jn.Sequential([*convolutions, jn.Flatten(), jn.Dense(1)], (SIDE, SIDE, 1), seed=1)


def critic_loss(real_score, targets):
    real, noise = targets
    fake = generator(noise)
    between = real + ops.random_uniform_like(real[:, :1, :1]) * (fake - real)
    slope = ops.norm(ops.grad(critic(between), between), axis=(1, 2, 3))
    return (critic(fake) - real_score)[:, 0] + 10 * (slope - 1) ** 2


critic_trainer = jn.Trainer(critic, critic_loss, jn.Adam(2e-3, betas=(0.5, 0.9)))
generator_trainer = jn.Trainer(
    generator, lambda fake: -critic(fake), jn.Adam(jn.CosineDecay(2e-3, STEPS), betas=(0.5, 0.9))
)
for _ in range(STEPS):
    for real in spots(2 * BATCH).reshape(2, BATCH, SIDE, SIDE, 1):
        critic_trainer.step(real, (real, rng.normal(size=(BATCH, NOISE))))
    generator_trainer.step(rng.normal(size=(BATCH, NOISE)))

images = np.abs(generator.predict(rng.normal(size=(1000, NOISE)))[..., 0])
row, column = np.divmod(images.reshape(1000, -1).argmax(1), SIDE)
is_near = np.hypot(ROWS - row[:, None, None], COLUMNS - column[:, None, None]) < 2.5
quarters = np.bincount(2 * (row >= SIDE // 2) + (column >= SIDE // 2), minlength=4)
print(f"Share of the light near the brightest pixel: {(images * is_near).sum() / images.sum():.3f}")
print(f"Quarters with spots: {np.count_nonzero(quarters > 100)}")
