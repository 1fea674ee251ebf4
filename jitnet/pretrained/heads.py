"""What follows a text encoder's last block: pooling over the tokens, and then a few layers on each text's vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from jitnet import ops
from jitnet.ir.nodes import Node
from jitnet.layers.linear import Dense
from jitnet.layers.module import Module

POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens")  # by sentence-transformers' names, and in its order


def pool(mode: str, x: Node, is_pooled: Node) -> Node:
    """From (batch, tokens, width) and (batch, tokens, 1) to (batch, width)."""
    if mode == "cls":  # the first token that counts
        return ops.sum(x * (is_pooled * ops.equal(ops.cumsum(is_pooled, 1), 1)), 1)
    if mode == "max":
        return ops.max(ops.where(is_pooled, x, -np.inf), 1)
    count = ops.sum(is_pooled, 1)
    return ops.sum(x * is_pooled, 1) / (count if mode == "mean" else ops.sqrt(count))


def pool_one(mode: str, x: np.ndarray) -> np.ndarray:
    """The same for the (tokens, width) of one text that count."""
    if mode == "cls":
        return x[0]
    return x.max(0) if mode == "max" else x.sum(0) / (len(x) if mode == "mean" else len(x) ** 0.5)


@dataclass(frozen=True)
class Step:
    """A dense layer of `size` units, dropout at this `rate`, scaling to a length of 1, or the first `size` values."""

    kind: Literal["dense", "dropout", "normalize", "truncate"]
    size: int = 0
    activation: str | None = None
    bias: bool = True
    rate: float = 0.0


class Head(Module):
    def __init__(self, steps: Sequence[Step]) -> None:
        self.name, self.steps = "head", steps
        self.dense = {
            index: Dense(step.size, bias=step.bias, activation=step.activation, init="zeros")
            for index, step in enumerate(steps)
            if step.kind == "dense"
        }

    def forward(self, x: Node) -> Node:
        for index, step in enumerate(self.steps):
            match step.kind:
                case "dense":
                    x = self.dense[index](x)
                case "dropout":
                    x = ops.dropout(x, step.rate)
                case "normalize":
                    x = x / ops.maximum(ops.sqrt(ops.sum(x * x, 1, keepdims=True)), 1e-12)
                case "truncate":
                    x = x[:, : step.size]
        return x
