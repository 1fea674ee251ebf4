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


def _by_complex_step(terms):
    """For a formula of (z, t, weights) in which a term may depend on all of its sample's outputs."""

    def with_slopes(z, t, weights, **options):
        slopes = np.zeros(z.shape)
        for cell in np.ndindex(*z.shape[1:]):
            nudged = z.astype(complex)
            nudged[(slice(None), *cell)] += 1e-30j
            slopes[(slice(None), *cell)] = (
                (weights * terms(nudged, t, weights, **options)).imag.reshape(len(z), -1).sum(1)
            )
        return terms(z, t, weights, **options), slopes * 1e30

    return with_slopes


def _probabilities(z, t, multilabel):
    if multilabel or z.shape[-1] == 1:
        return 1 / (1 + np.exp(-z)), t, False
    return np.exp(z) / np.exp(z).sum(-1, keepdims=True), t if t.shape == z.shape else np.eye(z.shape[-1])[t], True


def _focal(z, t, weights, gamma=2.0, alpha=None, multilabel=False):
    p, t, are_rivals = _probabilities(z, t, multilabel)
    if are_rivals:
        return -(t * (1 - p) ** gamma * np.log(p)).sum(-1, keepdims=True)
    balance = 1 if alpha is None else alpha * t + (1 - alpha) * (1 - t)
    return (
        balance
        * (1 - p * t - (1 - p) * (1 - t)) ** gamma
        * (t * np.log(1 + np.exp(-z)) + (1 - t) * np.log(1 + np.exp(z)))
    )


def _dice(z, t, weights, smooth=1.0, multilabel=False):
    (p, t, _), axes = _probabilities(z, t, multilabel), tuple(range(1, z.ndim - 1))
    shares = weights / np.maximum(weights.max(axes, keepdims=True), 1e-9)
    overlap, size = ((shares * each).sum(axes, keepdims=True) for each in (p * t, p + t))
    return np.broadcast_to(1 - ((2 * overlap + smooth) / (size + smooth)).mean(-1, keepdims=True), (*z.shape[:-1], 1))


WITH_WEIGHTS = {"focal": _by_complex_step(_focal), "dice": _by_complex_step(_dice)}
LOSSES = {
    "pinball": lambda z, t, quantile=0.5: (
        np.maximum(quantile * (t - z), (quantile - 1) * (t - z)),
        (z > t) - quantile,
    ),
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
    weights = np.ones(len(z)) if weights is None else weights
    weights = weights.reshape(weights.shape + (1,) * (z.ndim - weights.ndim))
    terms, slopes = (
        WITH_WEIGHTS[name](z, t, weights, **options) if name in WITH_WEIGHTS else LOSSES[name](z, t, **options)
    )
    total = np.broadcast_to(weights, terms.shape).sum()
    return (weights * terms).sum() / total, slopes * (1 if name in WITH_WEIGHTS else weights) / total
