"""Where an epoch's samples come from: arrays, or the user's own iterable of batches."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.core.errors import ArgumentError, ArgumentTypeError, DataError
from jitnet.core.ranks import Ranks
from jitnet.core.registry import suggest
from jitnet.engine.plan_cache import capacity_for
from jitnet.training.samples import Samples

MEMBERS = ("x", "y", "sample_weight", "lengths")


@dataclass(frozen=True)
class Part:
    """Samples to go through in order, `batch` at a time, on a plan of `capacity`."""

    samples: Samples
    batch: int
    capacity: int
    is_last: bool
    longest: int = sys.maxsize  # no sequence is padded beyond this

    def after(self, done: int) -> "Part":
        return Part(self.samples.at(self.samples.rows[done:]), self.batch, self.capacity, self.is_last, self.longest)


class Arrays:
    def __init__(self, samples: Samples, batch_size: int) -> None:
        if any(
            each.sample_weights is not None and not each.sample_weights[samples.rows].any() for each in samples.targets
        ):
            raise DataError("The sample or class weights are all 0 in the training or the validation part.")
        self.samples, self.batch = samples, min(batch_size, len(samples.rows))
        self.sample_count: int | None = len(samples.rows)
        self.batch_count: int | None = -(-len(samples.rows) // self.batch)

    def parts(self, rng: np.random.Generator | None = None) -> Iterator[Part]:
        """With `rng`, in a random order."""
        rows = self.samples.rows if rng is None else rng.permutation(self.samples.rows)
        longest = sys.maxsize if self.samples.lengths is None else int(self.samples.lengths.max())
        yield Part(self.samples.at(rows), self.batch, self.batch, is_last=True, longest=longest)


class Batches:
    """Each batch is checked as it comes, by `check(x, y, sample_weight, lengths, prefix)`."""

    def __init__(
        self,
        name: str,
        batches: Iterable[Any],
        passes: int,
        check: Callable[..., Samples],
        ranks: Ranks,
        needs_targets: bool,
    ) -> None:
        if passes > 1 and isinstance(batches, Iterator):
            raise ArgumentError(
                f"{name} is a generator or iterator, which is used up after one epoch, but epochs is {passes}. Pass "
                "a list, or an object whose __iter__ starts afresh."
            )
        self._name, self._batches, self._check, self._ranks = name, batches, check, ranks
        self._needs_targets = needs_targets
        self.sample_count: int | None = None
        self.batch_count = len(batches) or None if isinstance(batches, Sized) else None

    def parts(self, rng: np.random.Generator | None = None) -> Iterator[Part]:
        number = 0
        for number, batch in enumerate(self._batches, 1):
            self._ranks.require_same({f"having more batches in {self._name}": True})
            if not (self._needs_targets or isinstance(batch, Mapping)):
                batch = dict(zip(MEMBERS, batch if isinstance(batch, list | tuple) else [batch], strict=False))
            if not (isinstance(batch, Mapping) or (isinstance(batch, list | tuple) and len(batch) in (2, 3, 4))):
                raise ArgumentTypeError(
                    f"{self._name} is taken as an iterable of batches (x, y[, sample_weight[, lengths]]), since no "
                    f"targets were given, but its item {number} is of type {type(batch).__name__}."
                )
            samples = self._check(*members_of(batch), f"In batch {number} of {self._name}, ")
            count = len(samples.rows)
            yield Part(samples, count, capacity_for(count), is_last=number == self.batch_count)
        self._ranks.require_same({f"having more batches in {self._name}": False})
        if number == 0:
            raise DataError(f"{self._name} is empty: expected at least one batch.")


Source = Arrays | Batches


class PaddingCheck:
    """Checks the data of one `fit`. If training needs lengths, an array without them is probably padded too."""

    def __init__(self, check: Callable[..., Samples]) -> None:
        self._check = check
        self._training_has_lengths = self._validation_lacks_lengths = False

    def training(self, x: Any, y: Any, sample_weight: Any, lengths: Any, prefix: str) -> Samples:
        self._training_has_lengths |= lengths is not None
        self._require_alike()
        return self._check(x, y, sample_weight, lengths, prefix)

    def validation(self, x: Any, y: Any, sample_weight: Any, lengths: Any, prefix: str) -> Samples:
        samples = self._check(x, y, sample_weight, lengths, prefix)
        inputs = x if len(samples.inputs) > 1 else [x]
        timeline = samples.graph.timeline
        sequences = [given for node, given in zip(timeline.inputs, inputs, strict=False) if node in timeline.sequences]
        self._validation_lacks_lengths |= lengths is None and not all(isinstance(x, list | tuple) for x in sequences)
        self._require_alike()
        return samples

    def _require_alike(self) -> None:
        if self._training_has_lengths and self._validation_lacks_lengths:
            raise ArgumentError(
                "The training data have lengths and the validation data have none, so any padding there would count "
                'as data. Pass them as {"x": x, "y": y, "lengths": lengths}, even if no sequence is padded.'
            )


def is_iterable_of_batches(given: Any) -> bool:
    return isinstance(given, Iterable) and not (hasattr(given, "__array__") or isinstance(given, str | Mapping))


def is_one_data_set(given: Any) -> bool:
    """Whether `members_of` can take `given`, as opposed to its being a list of batches."""
    is_list_of_batches = isinstance(given, list) and all(isinstance(each, tuple | Mapping) for each in given)
    return isinstance(given, Mapping) or (
        isinstance(given, list | tuple) and len(given) in (2, 3, 4) and not is_list_of_batches
    )


def members_of(given: Any) -> tuple[Any, ...]:
    """x, y, sample_weight and lengths, from a tuple in that order or a mapping with those keys."""
    if not isinstance(given, Mapping):
        return (*given, None, None)[:4]
    for key in given:
        if key not in MEMBERS:
            raise ArgumentError(f"A data set has no member {key!r}. {suggest(key, MEMBERS)}")
    return tuple(map(given.get, MEMBERS))
