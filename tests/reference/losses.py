"""Losses in float64: each gives the terms of the mean and their derivatives by the output."""

import numpy as np

from tests.reference.activations import sigmoid


def _on_softmax(z, t, label_smoothing=0.0, less_entropy=False):
    t = t if t.shape == z.shape else np.eye(z.shape[-1])[t.astype(int)]
    t = (1 - label_smoothing) * t + label_smoothing / z.shape[-1]
    log_p = z - np.logaddexp.reduce(z, -1, keepdims=True)
    entropy = -(t * np.log(np.where(t > 0, t, 1))).sum(-1, keepdims=True)
    return -(t * log_p).sum(-1, keepdims=True) - less_entropy * entropy, np.exp(log_p) * t.sum(-1, keepdims=True) - t


def _huber(z, t, delta=1.0):
    error = np.abs(z - t)
    return np.where(error <= delta, error**2 / 2, delta * error - delta**2 / 2), np.clip(z - t, -delta, delta)


def _hinge(z, t):
    side = np.where(t > 0, 1, -1)
    return np.maximum(0, 1 - side * z), -side * (side * z < 1)


LOSSES = {
    "cross_entropy": _on_softmax,
    "kl": lambda z, t: _on_softmax(z, t, less_entropy=True),
    "binary_cross_entropy": lambda z, t: (t * np.logaddexp(0, -z) + (1 - t) * np.logaddexp(0, z), sigmoid(z) - t),
    "mse": lambda z, t: ((z - t) ** 2, 2 * (z - t)),
    "mae": lambda z, t: (np.abs(z - t), np.sign(z - t)),
    "poisson": lambda z, t: (np.exp(z) - t * z, np.exp(z) - t),
    "huber": _huber,
    "hinge": _hinge,
}


def value_and_grad(name, z, t, weights=None, **options):
    terms, slopes = LOSSES[name](z, t, **options)
    weights = np.ones(len(z)) if weights is None else weights
    weights = weights.reshape(weights.shape + (1,) * (z.ndim - weights.ndim))
    total = np.broadcast_to(weights, terms.shape).sum()
    return (weights * terms).sum() / total, weights * slopes / total
