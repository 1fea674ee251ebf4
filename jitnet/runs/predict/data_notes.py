"""What a prediction says about its data: on standard error, or as warnings in Python."""

import inspect
import itertools
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from jitnet.runs.predict.examples import Examples


@dataclass
class DataNotes:
    """On the data that a prediction was made from."""

    skipped: Counter[str] = field(default_factory=Counter)  # lines that are not rows of data, by their kind
    odd: Counter[tuple[str, str]] = field(default_factory=Counter)  # cells, by their kind and their column
    notes: list[str] = field(default_factory=list)

    def noting(self, parts: Iterable[Examples]) -> Iterator[Examples]:
        """Pass the parts on, and add up their counts."""
        for part in parts:
            self.skipped.update(part.skipped)
            self.odd.update(part.odd)
            yield part

    def warn(self) -> None:
        """Warn at the caller's line. Missing cells and empty lines are left out, since the caller can see those."""
        frame, level = inspect.currentframe(), 1
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("jitnet", "contextlib"):
            frame, level = frame.f_back, level + 1
        odd = Counter({key: count for key, count in self.odd.items() if key[0] != "missing"})
        for line in DataNotes(odd=odd, notes=self.notes).lines():
            warnings.warn(line, stacklevel=level)

    def lines(self) -> Iterator[str]:
        if self.skipped:
            yield f"Lines without a prediction: {', '.join(f'{n:,} ({kind})' for kind, n in self.skipped.items())}"
        for kind, own in itertools.groupby(sorted((+self.odd).items()), lambda pair: pair[0][0]):
            counts = [f"{count:,} in {column}" for (_, column), count in sorted(own, key=lambda pair: -pair[1])]
            more = f", and more in {len(counts) - 20:,} other columns" if len(counts) > 20 else ""
            yield f"Cells that are {kind}: {', '.join(counts[:20])}{more}"
        yield from self.notes
