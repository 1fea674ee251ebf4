"""Checked targets and their weights."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.core.checks import Shape
from jitnet.core.errors import DataError, ShapeError
from jitnet.data import arrays, sequences
from jitnet.data.sequences import Spans


@dataclass(frozen=True)
class Targets:
    """Checked matrices with a row for each sample. `weights` has one column, or one for each position.

    With `spans` they have a row for each step, and there are always weights.
    """

    values: np.ndarray
    weights: np.ndarray | None
    spans: Spans | None = None

    @property
    def kind(self) -> Hashable:
        """What a plan depends on."""
        return self.values.dtype, self.values.shape[1], None if self.weights is None else self.weights.shape[1]

    def rows_of(self, samples: np.ndarray) -> np.ndarray:
        return self.spans.steps_of(samples) if self.spans else samples

    def weight_counts(self, samples: np.ndarray) -> np.ndarray:
        """How many weights each of these samples has."""
        assert self.weights is not None
        return self.weights.shape[1] * (self.spans.lengths[samples] if self.spans else np.ones(len(samples)))

    def weight_totals(self, samples: np.ndarray) -> tuple[float, float]:
        """The sum of their weights and the number. Without weights, each sample has one of 1."""
        if self.sample_weights is None:
            return len(samples), len(samples)
        return self.sample_weights[samples].sum(), self.weight_counts(samples).sum()

    @functools.cached_property
    def sample_weights(self) -> np.ndarray | None:
        """The sum of each sample's weights."""
        if self.weights is None:
            return None
        sums = self.weights.sum(1, dtype=np.float64)
        return np.add.reduceat(sums, self.spans.starts) if self.spans else sums


def check_weights(given: Any, target_name: str, count: int, shape: Shape, dtype: np.dtype) -> np.ndarray:
    weights = arrays.as_numbers("sample_weight", given)
    allowed = list(dict.fromkeys([(count,), (count, *shape[:-1])]))
    if weights.shape not in allowed:
        wanted = " or ".join(map(str, allowed))
        raise ShapeError(f"sample_weight must have shape {wanted} to go with {target_name}, got {weights.shape}.")
    arrays.require_range("sample_weight", weights, 0, float(np.finfo(dtype).max), "finite numbers of at least 0")
    if not weights.any():
        raise DataError("sample_weight must have a value above 0, but all are 0.")
    return np.array(weights, dtype, order="C")


def check_step_weights(given: Any, target_name: str, spans: Spans, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """A row for each step, whose output has `shape`."""
    if given is None:
        return np.ones(spans.lengths.sum(), dtype)
    if not sequences.is_list_of_sequences(given) and np.ndim(given) < 2:
        return np.repeat(check_weights(given, target_name, len(spans.lengths), (1,), dtype), spans.lengths)
    weights = sequences.as_matching_steps("sample_weight", given, spans)
    if weights.shape[1:] not in ((), shape[:-1]):
        raise ShapeError(f"sample_weight must have one number for each step, got {weights.shape[1:]} for each.")
    spans.checked(
        "sample_weight",
        lambda label, part: arrays.require_range(label, weights[part], 0, np.inf, "numbers of at least 0"),
    )
    return check_weights(weights, target_name, len(weights), shape, dtype)
