"""From logits to probabilities, outside a plan."""

import numpy as np

from jitnet.core.checks import Shape
from jitnet.ir.nodes import Node


def probability_link(final: Node, trained_with: str | None, shape: Shape) -> str | None:
    """What makes probabilities of an output, given the node that computes it and the link of its training loss."""
    if final.op and final.op.link:
        return None
    return "sigmoid" if trained_with == "sigmoid" or shape[-1:] in ((), (1,)) else "softmax"


def apply_link(link: str | None, logits: np.ndarray) -> np.ndarray:
    """`link` is "softmax", over the last axis, "sigmoid", or None to leave the values as they are."""
    if link == "softmax":
        exponentials = np.exp(logits - logits.max(-1, keepdims=True))
        return exponentials / exponentials.sum(-1, keepdims=True)
    return np.exp(-np.logaddexp(0, -logits)) if link == "sigmoid" else logits
