"""A random graph of the size of the Cora citation network, for every engine's graph network."""

import functools

import numpy as np

NODES, LINKS, FEATURES = 2708, 5278, 1433


@functools.cache
def edges() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sources and the targets, both ways and with loops, and the weights of Kipf and Welling (2017)."""
    one, other = np.random.default_rng(0).integers(NODES, size=(2, LINKS))
    sources, targets = np.r_[one, other, :NODES], np.r_[other, one, :NODES]
    degrees = np.bincount(targets)
    return sources, targets, ((degrees[sources] * degrees[targets]) ** -0.5).astype(np.float32)[:, None]
