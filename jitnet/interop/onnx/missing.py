"""Missing values in an exported model's input."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jitnet.interop.onnx.graph import OnnxGraph


def without_stand_ins(g: OnnxGraph, x: str, stand_ins: Sequence[Sequence[float]], real: Any) -> str:
    """With NaN for them. Each place along the last axis has its own, and `real` is the type of x."""
    for values in itertools.zip_longest(*stand_ins, fillvalue=np.nan):
        x = g("Where", g("Equal", x, g.constant(np.array(values, float), real)), g.constant(np.nan, real), x)
    return x


def filled(g: OnnxGraph, x: str, size: int, series: Sequence[np.ndarray]) -> str:
    """Each NaN becomes the last value before it, or else the first. The reach doubles in each round.

    Axis 1 has this size, and each of the series is the positions of its steps along that axis.
    """
    distances = [1 << power for power in range((max(map(len, series)) - 1).bit_length())]
    for distance in [*distances, *(-each for each in distances)]:
        sources = np.arange(size)
        for positions in series:
            sources[positions] = positions.take(np.arange(len(positions)) - distance, mode="clip")
        x = g("Where", g("IsNaN", x), g("Gather", x, sources, axis=1), x)
    return x
