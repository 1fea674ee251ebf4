"""What `jitnet predict` says on standard error."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Remarks:
    """On the data that a prediction was made from."""

    skipped: Counter[str] = field(default_factory=Counter)  # lines that are not rows of data, by their kind
    odd: Counter[tuple[str, str]] = field(default_factory=Counter)  # cells, by their kind and their column
    notes: list[str] = field(default_factory=list)

    def lines(self) -> Iterator[str]:
        if self.skipped:
            yield f"Lines without a prediction: {', '.join(f'{n:,} ({kind})' for kind, n in self.skipped.items())}"
        for kind, own in itertools.groupby(sorted((+self.odd).items()), lambda pair: pair[0][0]):
            counts = [f"{count:,} in {column}" for (_, column), count in sorted(own, key=lambda pair: -pair[1])]
            more = f", and more in {len(counts) - 20:,} other columns" * (len(counts) > 20)
            yield f"Cells that are {kind}: {', '.join(counts[:20])}{more}"
        yield from self.notes
