"""Embeddings without labels: InfoNCE tells the two views of an image from all the others in its batch."""

import numpy as np

import jitnet as jn
from jitnet import ops

images, labels = jn.load_digits()
images = images / 16
layers = [jn.Conv2D(32, 3, padding=1, activation="relu"), jn.Flatten(), jn.Dense(128, activation="relu"), jn.Dense(32)]
encoder = jn.Sequential(layers, (8, 8, 1), seed=0)


def view(x):
    z = encoder(jn.Augment(shift=1)(x) + 0.2 * ops.random_normal_like(x))
    return z / ops.norm(z, axis=1, keepdims=True)


def info_nce(views):
    first, second = views
    return -ops.diagonal(ops.log_softmax(first @ second.T / 0.2))


def nearest_neighbour_accuracy():
    """With ten labelled images of each digit, on images that are moved by a pixel."""
    known = np.concatenate([np.flatnonzero(labels == digit)[:10] for digit in range(10)])
    codes, moved = encoder.predict(images[known]), encoder.predict(np.roll(images, 1, axis=2))
    return np.mean(labels[known][(moved @ (codes.T / np.linalg.norm(codes, axis=1))).argmax(1)] == labels)


x = jn.Input((8, 8, 1))
net = jn.Graph(x, [view(x), view(x)], seed=0)
print(f"Accuracy before: {nearest_neighbour_accuracy():.3f}")
jn.Trainer(net, info_nce, jn.Adam(jn.OneCycle(5e-3))).fit(images, epochs=30, batch_size=128)
print(f"Accuracy after: {nearest_neighbour_accuracy():.3f}")
