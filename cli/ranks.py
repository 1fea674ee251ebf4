"""Commands under mpiexec."""

import contextlib
from collections.abc import Iterator

from jitnet.core.errors import JitnetError
from jitnet.core.ranks import Ranks, launched_ranks


@contextlib.contextmanager
def on_launched_ranks() -> Iterator[Ranks]:
    """A mistake that all the ranks meet is reported by the first alone."""
    ranks = launched_ranks()
    try:
        with ranks.ending_together():
            yield ranks
    except JitnetError:
        if ranks.rank:
            raise SystemExit(1) from None
        raise
