"""Sharing the rows of a matrix among teams of neighbouring threads, which read neighbouring cells.

A kernel goes through `range(first_item(), places(rows, team), all_threads())`. That keeps a block's threads in step, as
their barriers need, and `own_cells` tells each what to do at its place.
"""

from numpy import ndarray

from jitnet.cuda.runtime import THREADS, across_team, helper


@helper
def team_for(length: int) -> int:
    """A power of two: as many threads as a row has cells, up to a whole block."""
    team = 1
    while team < length and team < THREADS:
        team *= 2
    return team


@helper
def places(rows: int, team: int) -> int:
    return (rows * team + THREADS - 1) // THREADS * THREADS


@helper
def own_cells(place: int, rows: int, length: int, team: int) -> tuple[int, int, int]:
    """A row, and the start and stop of this thread's cells in it, which are `team` apart. A spare team gets none."""
    row = min(place // team, rows - 1)
    return row, row * length + place % team, (row + 1) * length if place // team < rows else 0


@helper
def leads(place: int, rows: int, team: int) -> bool:
    """Whether this is the one thread that writes a result of the whole row."""
    return place % team == 0 and place // team < rows


@helper
def team_sum(value: float, like: ndarray, team: int) -> float:
    return across_team(value, like, team, False)


@helper
def team_maximum(value: float, like: ndarray, team: int) -> float:
    return across_team(value, like, team, True)
