"""Calendars whose steps are uneven: the opening hours of a week, and certain days of each month.

Each has the same number of *slots* in every period. Times are in days since 1970.
"""

import itertools
from typing import Literal

import numpy as np
import pydantic

from jitnet.data.tables.stored import Stored
from jitnet.data.tables.time_forms import moments_of

MONDAY = 4  # the first one in 1970
_WORKING_DAYS = "1111100"
_MOST_DAYS_OF_A_MONTH, _MOST_SLOTS = 4, 5000
_ENOUGH = 0.8  # of the dates that a rule must give; the others may have moved for a holiday


def months_of(times: np.ndarray) -> np.ndarray:
    return moments_of(times).astype("M8[M]").astype(np.int64)


class Calendar(Stored):
    """With the rule "week", `slots` are days since Monday began. Otherwise they are whole numbers within a month.

    A slot is a day of the month, or its last if it is shorter. That moves to one of the `weekdays` by the rule
    "preceding" or "following". With "nth", it counts the `weekdays` from 1, or from −1 at the month's end.
    """

    rule: Literal["week", "preceding", "following", "nth"]
    slots: list[float] = pydantic.Field(min_length=1)
    weekdays: str = pydantic.Field(default="1111111", pattern="^0*1[01]*$", min_length=7, max_length=7)

    def times_of(self, steps: np.ndarray) -> np.ndarray:
        periods, slots = steps // len(self.slots), np.array(self.slots)[steps % len(self.slots)]
        if self.rule == "week":
            return MONDAY + 7.0 * periods + slots
        first, following = ((periods + each).astype("M8[M]").astype("M8[D]") for each in (0, 1))
        days = slots.astype(np.int64)
        if self.rule == "nth":
            dates = np.busday_offset(np.where(days > 0, first, following), days - (days > 0), "forward", self.weekdays)
        else:
            dates = np.busday_offset(np.minimum(first + days, following) - 1, 0, self.rule, self.weekdays)
        return dates.astype(np.int64).astype(float)

    def steps_of(self, times: np.ndarray) -> np.ndarray:
        """Between the slots of a week, they have a fraction. A date goes to the month's nearest slot."""
        periods = (times - MONDAY) // 7 if self.rule == "week" else months_of(times)
        near = np.unique(np.add.outer(np.unique(periods), (-1, 0, 1))).astype(np.int64)
        steps = np.add.outer(near * len(self.slots), np.arange(len(self.slots))).reshape(-1)
        if self.rule == "week":
            return np.round(np.interp(times, self.times_of(steps), steps), 3)
        return np.rint(np.interp(times // 1, self.times_of(steps), steps))

    @property
    def seasons(self) -> list[int]:
        """In steps: a day if all that are open are alike, and a week; or a year."""
        if self.rule != "week":
            return [12 * len(self.slots)]
        days = np.unique(np.floor(self.slots), return_counts=True)[1]
        return [*([int(days[0])] if np.ptp(days) == 0 else []), len(self.slots)]

    def describe(self, step: int) -> str:
        if self.rule == "week":
            return f"at the {len(self.slots)} usual times of each week"
        return f"on {len(self.slots)} set day(s) of each month" if step == 1 else f"on a set day every {step} months"


def weekly_calendar(times: np.ndarray, step: float) -> Calendar | None:
    """For distinct times with a step of less than a day, if some hours of the week are nearly always left out."""
    seconds = np.rint((times - MONDAY) * 86_400).astype(np.int64)
    if np.ptp(times) < 2 or step * 86_400 < 59.9:
        return None
    if np.ptp(times) >= 14:
        slots, counts = np.unique(seconds % 604_800, return_counts=True)
        slots = slots[counts > np.quantile(counts, 0.9) / 2]
    else:  # too short to show each day's own hours
        days, hours = np.unique(seconds // 86_400 % 7), np.unique(seconds % 86_400, return_counts=True)
        days = days if np.ptp(times) > 7 else np.arange(7)
        slots = np.add.outer(days * 86_400, hours[0][hours[1] > hours[1].max() / 2]).reshape(-1)
    is_partial = len(slots) <= min(_MOST_SLOTS, 0.95 * 7 / step)
    fills = len(times) > 0.7 * len(slots) * np.ptp(times) / 7 and np.isin(seconds % 604_800, slots).mean() > 0.9
    return Calendar(rule="week", slots=(slots / 86_400).tolist()) if is_partial and fills else None


def monthly_calendar(times: np.ndarray) -> Calendar | None:
    """For distinct times: the simplest rule that gives most of them, unless that is just one day of each month."""
    days, months = np.unique(times // 1), np.unique(months_of(times))
    count = round(len(days) / len(months))
    if not (len(months) >= 4 and count <= _MOST_DAYS_OF_A_MONTH and np.ptp(np.diff(days)) > 0):
        return None
    weekday = int(np.bincount((days.astype(np.int64) - MONDAY) % 7).argmax())
    rules = [
        ("preceding", "1111111"),
        ("nth", _WORKING_DAYS),
        ("nth", "".join("01"[day == weekday] for day in range(7))),
    ]
    rules += [*itertools.product(("preceding", "following"), (_WORKING_DAYS,))]
    best, best_share = None, _ENOUGH
    for rule, weekdays in rules:
        most = 4 * weekdays.count("1")
        tried = [*range(1, most + 1), *range(-1, -most - 1, -1)] if rule == "nth" else [*range(31, 0, -1)]
        trial = Calendar.model_validate({"rule": rule, "slots": tried, "weekdays": weekdays})
        dates = trial.times_of(np.add.outer(months * len(tried), np.arange(len(tried))))
        left, chosen = days, []
        for _ in range(count):
            chosen.append(int(np.isin(dates, left).sum(0).argmax()))
            left = np.setdiff1d(left, dates[:, chosen[-1]])
        if (share := 1 - len(left) / len(days)) > best_share and len(set(chosen)) == count:
            slots = [float(tried[each]) for each in sorted(chosen, key=lambda each: dates[:, each].mean())]
            best, best_share = trial.model_copy(update={"slots": slots}), share
    is_weekly = not (np.diff(days) % 7).any() and count > 1 and np.ptp(np.diff(days)) > 7 * (count == 2)
    return None if not best or is_weekly or (count, best.weekdays) == (1, "1111111") else best
