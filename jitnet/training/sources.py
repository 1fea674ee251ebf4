"""Where an epoch's samples come from: arrays, or the user's own iterable of batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jitnet.core.errors import ArgumentError, ArgumentTypeError, DataError
from jitnet.engine.pool import capacity_for
from jitnet.training.samples import Samples


@dataclass(frozen=True)
class Part:
    """Samples to go through in order, `batch` at a time, on a plan of `capacity`."""

    samples: Samples
    batch: int
    capacity: int
    is_last: bool

    def after(self, done: int) -> "Part":
        return replace(self, samples=replace(self.samples, rows=self.samples.rows[done:]))


class Arrays:
    def __init__(self, samples: Samples, batch_size: int) -> None:
        if any(each.weights is not None and not each.weights[samples.rows].any() for each in samples.targets):
            raise DataError("The sample or class weights are all 0 in the training or the validation part.")
        self.samples, self.batch = samples, min(batch_size, len(samples.rows))
        self.sample_count: int | None = len(samples.rows)
        self.batch_count: int | None = -(-len(samples.rows) // self.batch)

    def parts(self, rng: np.random.Generator | None = None) -> Iterator[Part]:
        """With `rng`, in a random order."""
        rows = self.samples.rows if rng is None else rng.permutation(self.samples.rows)
        yield Part(replace(self.samples, rows=rows), self.batch, self.batch, is_last=True)


class Batches:
    """Each batch is checked as it comes, by `check(x, y, sample_weight, prefix)`."""

    def __init__(self, name: str, batches: Iterable[Any], passes: int, check: Callable[..., Samples]) -> None:
        if passes > 1 and isinstance(batches, Iterator):
            raise ArgumentError(
                f"{name} is a generator or iterator, which is used up after one epoch, but epochs is {passes}. Pass "
                "a list, or an object whose __iter__ starts afresh."
            )
        self._name, self._batches, self._check = name, batches, check
        self.sample_count: int | None = None
        self.batch_count = len(batches) or None if isinstance(batches, Sized) else None

    def parts(self, rng: np.random.Generator | None = None) -> Iterator[Part]:
        number = 0
        for number, batch in enumerate(self._batches, 1):
            if not (isinstance(batch, list | tuple) and len(batch) in (2, 3)):
                raise ArgumentTypeError(
                    f"{self._name} is taken as an iterable of batches (x, y) or (x, y, sample_weight), since no "
                    f"targets were given, but its item {number} is of type {type(batch).__name__}."
                )
            samples = self._check(*(*batch, None)[:3], f"In batch {number} of {self._name}, ")
            count = len(samples.rows)
            yield Part(samples, count, capacity_for(count), is_last=number == self.batch_count)
        if number == 0:
            raise DataError(f"{self._name} is empty: expected at least one batch.")


Source = Arrays | Batches


def is_iterable_of_batches(given: Any) -> bool:
    return isinstance(given, Iterable) and not (hasattr(given, "__array__") or isinstance(given, str | Mapping))


def is_one_data_set(given: Any) -> bool:
    """Whether `given` is (x, y) or (x, y, sample_weight), and not a list of such batches."""
    is_list_of_batches = isinstance(given, list) and all(isinstance(each, tuple) for each in given)
    return isinstance(given, list | tuple) and len(given) in (2, 3) and not is_list_of_batches
