"""From logits to probabilities, outside a plan."""

import numpy as np


def apply_link(link: str | None, logits: np.ndarray) -> np.ndarray:
    """`link` is "softmax", over the last axis, "sigmoid", or None to leave the values as they are."""
    if link == "softmax":
        exponentials = np.exp(logits - logits.max(-1, keepdims=True))
        return exponentials / exponentials.sum(-1, keepdims=True)
    return np.exp(-np.logaddexp(0, -logits)) if link == "sigmoid" else logits
