"""A small U-Net that finds discs among squares in noisy images, trained with Dice and cross-entropy."""

import numpy as np

import jitnet as jn
from jitnet import ops

rng = np.random.default_rng(0)
offsets = np.mgrid[:32, :32] - rng.uniform(6, 26, (2, 600, 2, 1, 1))
radii = rng.uniform(3, 6, (2, 600, 1, 1))
discs, squares = np.hypot(*offsets[0].swapaxes(0, 1)) < radii[0], np.abs(offsets[1]).max(1) < radii[1]
images, masks = ((discs | squares) + rng.normal(0, 0.3, discs.shape))[..., None], discs[..., None]


def block(x, channels):
    for _ in range(2):
        x = ops.relu(jn.GroupNorm(4)(jn.Conv2D(channels, 3, padding=1, bias=False)(x)))
    return x


def unet(x, channels, depth):
    x = block(x, channels)
    if not depth:
        return x
    below = unet(jn.MaxPool2D(2)(x), 2 * channels, depth - 1)
    return block(ops.concatenate([x, jn.Upsample(2, mode="bilinear")(below)], axis=-1), channels)


def loss(logits, mask):
    return jn.Dice()(logits, mask) + jn.BinaryCrossEntropy()(logits, mask)


x = jn.Input((32, 32, 1))
net = jn.Graph(x, jn.Dense(1)(unet(x, 8, 2)), seed=0)
trainer = jn.Trainer(net, loss, jn.Adam(jn.OneCycle(0.01)), metrics=["iou"])
history = trainer.fit(images, masks, epochs=10, batch_size=16, validation=0.2)
print(f"Validation IoU: {history['val_iou'][-1]:.3f}")
