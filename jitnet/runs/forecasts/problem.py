"""From a table to series that are ready to train a forecast on."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.core.errors import ConfigError, DataError
from jitnet.data.tables.clock import Clock, differences, sorted_differences
from jitnet.data.tables.features import PERIODS, Number, TableInputs
from jitnet.data.tables.roles import Role
from jitnet.data.tables.table import Table
from jitnet.ir.nodes import Input
from jitnet.networks.graph import Graph
from jitnet.networks.network import Network
from jitnet.runs.config.schema import Config
from jitnet.runs.forecasts import choices
from jitnet.runs.forecasts.forecaster import MOST_BACKTESTS, notes_on_ends, notes_on_times
from jitnet.runs.forecasts.scaling import relative_columns
from jitnet.runs.forecasts.series import MANY_ABSENT, Series, groups_of, read_series
from jitnet.runs.forecasts.smoothing import smoothed
from jitnet.runs.forecasts.wide_files import unpivoted
from jitnet.runs.forecasts.windows import Windows, thinned
from jitnet.runs.predict.data_notes import DataNotes
from jitnet.runs.recipe import Recipe, SeriesInputs, Target
from jitnet.runs.tables import notes as table_notes
from jitnet.runs.tables.columns import (
    checked_table,
    clock_of,
    group_names,
    listed,
    read_target,
    roles_of,
    target_column,
)

VALIDATION = 0.2
_MOST_VALUES = 1 << 25  # in the inputs of one fit
_MOST_KNOWN_VALUES = 20  # of a category
_MOST_RECENT_VALUES = 1024  # of all the covariates together
_FEWEST_WINDOWS = 5
_LONGEST_FORECAST = 1000  # from a shorter table


@dataclass(frozen=True)
class Forecasting:
    """A first model learns from the `early` origins and is tested on the `late` ones. The last gets `every` one.

    Slow movers are only smoothed, so they have no origins to learn from.
    """

    windows: Windows
    lengths: list[int]  # of the linear path's windows
    recipe: Recipe
    early: np.ndarray
    late: np.ndarray
    every: np.ndarray
    smoothing: Network | None  # which gives the forecast, and whether it is that of a slow mover
    is_slow: np.ndarray  # for each series
    notes: list[str]


def _roles(table: Table, config: Config, groups: np.ndarray) -> tuple[dict[str, Role], list[str], Clock | None]:
    """With the target first and the known columns last; their names; and the clock."""
    read_target(table, config := config.model_copy(update={"task": "regression"}))
    roles, target = roles_of(table, config, False), target_column(table, config).name
    known = list(dict.fromkeys(table[each].name for each in listed(config.known, table)))
    clock = clock_of(table, config, roles, groups)
    if not clock and (config.every or config.absent == "zero"):
        raise DataError(f"--every and --absent need a column of times, and {table.source} has none.")
    for name, role in roles.items():
        if name in known and (name == target or role.kind not in ("number", "category")):
            reason = "the target" if name == target else role.remark or "a date"
            raise ConfigError(f"--known needs a column of numbers or categories, but {name!r} is {reason}.")
        if name not in known and (role.kind == "date" or (clock and name in clock.columns)):
            roles[name] = Role("left out", "the time" if clock and name in clock.columns else "a date")
        elif role.kind == "category" and name not in known:
            roles[name] = Role("left out", "categories count only if they are --known ahead")
    return (
        {name: roles[name] for name in (target, *(each for each in roles if each not in known), *known)},
        known,
        clock,
    )


def _is_regular(clock: Clock, times: np.ndarray, groups: np.ndarray) -> bool:
    """Whether rows lie whole steps apart, and few steps are missing outside the gaps."""
    steps = sorted_differences(clock.in_steps(times), groups)
    steps = steps[steps <= clock.longest]
    return len(steps) == 0 or bool(np.mean(np.abs(steps - np.rint(steps)) < 0.2) > 0.9 and steps.mean() < 2)


def _ask_about_absent_steps(table: Table, clock: Clock, times: np.ndarray, groups: np.ndarray, y: np.ndarray) -> None:
    """Where no row has a zero, though the values come near it, the export may have left out those that would."""
    steps = sorted_differences(clock.in_steps(times), groups)
    steps, y = steps[steps > 0], y[~np.isnan(y)]
    if not (len(steps) and len(y) and np.allclose(steps, np.rint(steps), atol=0.01)) or np.sum(steps > 1.5) < 3:
        return
    share, is_near_zero = 1 - len(steps) / np.minimum(steps, 30).sum(), 0 < np.abs(y).min() <= np.median(y) / 2
    if share >= MANY_ABSENT and (is_near_zero or np.abs(y).min() == 1) and np.mean(y < 0) < 0.1:
        raise DataError(
            f"In {table.source}, {1 - len(steps) / steps.sum():.0%} of the steps of {clock.column!r} have no row, "
            "and no row has a zero. If nothing was sold or counted then, add --absent zero. If those values are "
            "unknown, add --absent gap."
        )


def _ask_about_transactions(table: Table, clock: Clock, times: np.ndarray, groups: np.ndarray, y: np.ndarray) -> None:
    """Receipts come at random moments, and one says little about the next. Readings of a quantity follow each other."""
    order = np.lexsort((times, groups))
    steps, y, groups = differences(times[order], groups[order]), y[order], groups[order]
    if not clock.is_dated or len(steps := steps[steps > 0]) < 20 or not (times % 1).any():
        return
    low, high = np.quantile(steps, (0.25, 0.75))
    shuffled = y[np.lexsort((np.random.default_rng(0).random(len(y)), groups))]
    change, by_chance = (np.nanmean(np.abs(differences(each, groups))) for each in (y, shuffled))
    if high > 2 * low and change >= 0.8 * by_chance:
        raise DataError(
            f"The rows of {table.source} look like transactions, since they come at uneven times. To add them up, use "
            "--every day, week or month. To average them, add --repeats mean to that. To take each row as one step, "
            "use --absent gap."
        )


def _cycles(clock: Clock | None, series: list[Series]) -> list[Any]:
    """Those that are longer than a step, and that the data goes through twice."""
    if not clock or not clock.is_dated:
        return []
    step = clock.step * (30 if clock.unit.startswith("month") else 1)
    if clock.calendar:
        step = float(np.diff(clock.calendar.times_of(np.arange(len(clock.calendar.slots) + 1))).min())
    span = max(each.times[each.end - 1] for each in series) - min(each.times[0] for each in series)
    return [name for name, days in PERIODS.items() if 1.5 * step < days <= span / 2]


def _marked(number: Number, role: Role) -> list[Number]:
    mark = Number(column=number.column, part="stand_in", center=0, scale=1, stand_ins=list(role.stand_ins))
    return [number, mark] if role.stand_ins else [number]


def _reader(
    table: Table, config: Config, roles: dict[str, Role], clock: Clock | None, groups: np.ndarray
) -> TableInputs:
    style, group = config.text_style(), group_names(table, config)
    reader = TableInputs.fit(table, roles, np.arange(len(table)), style, group=group, clock=clock)
    order = np.argsort(groups, kind="stable")
    relative = relative_columns(table.take(order), roles, groups[order], style) if len(reader.numbers) > 1 else {}
    for number in reader.numbers:
        number.bounds, number.flagged, number.relative = None, False, number.column in relative
        number.flagged_stand_ins = []
    # A stand-in is filled in like any gap, so one more covariate marks the steps where it stood.
    reader.numbers[1:] = [each for number in reader.numbers[1:] for each in _marked(number, roles[number.column])]
    for category in reader.categories:
        category.values = category.values[:_MOST_KNOWN_VALUES]
    return reader


def season_for(series: list[Series], inputs: SeriesInputs, config: Config) -> int:
    season = config.season or choices.season_of(series, inputs.table.clock)
    if config.window and config.window <= (config.season or 1):
        raise ConfigError(f"--window must be longer than the season of {config.season or 1}, got {config.window}.")
    return 1 if config.window and config.window <= season else season


def _chosen_lags(series: list[Series], inputs: SeriesInputs, cuts: np.ndarray, given: int | None) -> list[int]:
    """The lengths that suit the linear path before the cuts. It also sets the window and the logarithms."""

    def trial(**changes: Any) -> Windows:
        return Windows(series, inputs.model_copy(update=changes))

    lengths = choices.window_lengths(series, inputs.season, inputs.steps)
    windows = trial(window=max(lengths[-1], given or 0))
    lengths = [*(each for each in lengths if each < given), given] if given else lengths
    is_positive = inputs.never_negative and 2 * sum(np.nanmin(each.values[:, 0]) > 0 for each in series) > len(series)
    # Through logarithms a forecast comes out at the median, and totals that were added up should go on adding up.
    inputs.logarithmic = is_positive = bool(is_positive) and not inputs.adds_up
    if len(early := windows.origins(stop=cuts)) >= _FEWEST_WINDOWS:
        if is_positive:
            logged = trial(window=windows.inputs.window)
            windows = logged if choices.suits_logarithms(windows, logged, early) else windows
        inputs.logarithmic, lengths = windows.inputs.logarithmic, choices.best_lengths(windows, early, lengths)
    inputs.window = given or lengths[-1]
    inputs.recent = min(inputs.window, max(inputs.steps, 8), max(1, _MOST_RECENT_VALUES // max(1, inputs.covariates)))
    return lengths


def _inputs(table: Table, config: Config, earlier: TableInputs | None) -> tuple[SeriesInputs, dict[str, Role]]:
    """As far as reading the series depends on them."""
    assert config.forecast
    style, (groups, _) = config.text_style(), groups_of(table, config.groups)
    roles, known, clock = _roles(table, config, groups)
    reader = earlier or _reader(table, config, roles, clock, groups)
    repeats = config.repeats or ("sum" if config.every else "refuse")
    absent = config.absent or ("zero" if config.every and repeats == "sum" else "gap")
    inputs = SeriesInputs(table=reader, known=known, steps=config.forecast, repeats=repeats, absent=absent)
    inputs.adds_up = bool(config.every)
    if reader.clock and not config.every and absent != "zero":
        times = reader.times(table, style)
        is_repeated = len(np.unique([times, groups], axis=1).T) < 0.9 * len(table)  # which has a message of its own
        inputs.is_regular = _is_regular(reader.clock, times, groups)
        if not config.absent and not (is_repeated and repeats == "refuse"):
            y = next(reader.values(table, style))
            if not inputs.is_regular:
                _ask_about_transactions(table, reader.clock, times, groups, y)
            _ask_about_absent_steps(table, reader.clock, times, groups, y)
    return inputs, roles


def read_for_forecast(
    table: Table, config: Config, earlier: TableInputs | None
) -> tuple[list[Series], SeriesInputs, list[str]]:
    """The series, how to read later files alike, and notes. A resumed run passes its `earlier` inputs."""
    assert config.forecast
    if config.forecast > max(len(table), _LONGEST_FORECAST):
        raise DataError(f"{table.source} has {len(table):,} rows, too few for a forecast of {config.forecast:,} steps.")
    if wide := unpivoted(table, config):
        table, config = wide
    table, style, remarks = checked_table(table, config, earlier), config.text_style(), DataNotes()
    inputs, roles = _inputs(table, config, earlier)
    inputs.is_wide, inputs.empty_is_zero = bool(wide), config.absent == "zero" and bool(wide or inputs.repeats == "sum")
    series = read_series(table, inputs, style, remarks.odd, remarks.notes)
    hint = "Short ones are filled with the last value." if inputs.is_regular else "Each row is taken as one step."
    remarks.odd = Counter({key: count for key, count in remarks.odd.items() if key[0] != "missing"})
    notes = [
        f"Rows: {len(table):,}, in {len(series):,} series{table_notes.describe_reading(table, table.skipped)}",
        *notes_on_times(table, inputs, style, hint),
        *table_notes.describe_columns(table, roles, inputs.table),
        *([f"Known ahead: {', '.join(inputs.known)}"] if inputs.known else []),
        *remarks.lines(),
    ]
    return series, inputs, notes


def problem_of(series: list[Series], inputs: SeriesInputs, config: Config, notes: list[str]) -> Forecasting:
    """It completes the `inputs`."""
    inputs.never_negative = not any((each.values[:, 0] < 0).any() for each in series)
    inputs.usual_change = choices.usual_change(series)
    inputs.season, inputs.cycles = season_for(series, inputs, config), _cycles(inputs.table.clock, series)

    share = VALIDATION if config.validation is None else config.validation
    ends = np.array([each.end for each in series])
    cuts = ends - np.maximum(inputs.steps, np.rint(share * ends)) * (share > 0)
    cuts = np.where(cuts > inputs.steps + inputs.season, cuts, ends)  # a short series is only trained on
    lengths, smoothing, is_slow = _chosen_lags(series, inputs, cuts, config.window), None, np.zeros(len(series), bool)
    if config.smoothing is not False:
        inputs.lags, inputs.window = inputs.window, max(inputs.window, choices.smoothing_window(series, inputs.season))
    windows = Windows(series, inputs)
    if inputs.lags:
        smoothing = Graph(x := Input((inputs.width,)), smoothed(x, inputs), seed=0, dtype=config.dtype)
        is_slow = smoothing.predict(windows.x(windows.ends, smoothing.dtype))[1][:, 0] > 0
    most = max(1000, _MOST_VALUES // (inputs.without_smoothing().width + 2 * inputs.steps))
    early, every = (thinned(windows.origins(stop=np.where(is_slow, 0, stop)), most) for stop in (cuts, np.inf))
    late = thinned(windows.origins(cuts), MOST_BACKTESTS)
    if not smoothing and (len(early) < _FEWEST_WINDOWS or (share and not len(late))):
        raise DataError(
            f"The longest series has {ends.max()} steps, too few to learn and test a forecast of "
            f"{inputs.steps} without smoothing. Ask for fewer steps."
        )
    name = inputs.table.numbers[0].column
    target = f"Target: {name}, {inputs.steps} step(s) ahead, from a window of {inputs.window}; "
    target += f"the season is {inputs.season} steps" if inputs.season > 1 else "no season"
    notes = [*notes, target + ("; on a logarithmic scale" if inputs.logarithmic else ""), *notes_on_ends(windows)]
    if is_slow.any():
        notes.append(
            f"{is_slow.sum():,} series are often zero, so each gets its expected value and a band of counts. Judge by "
            "rmsse: mase, smape and mae would reward a forecast of zero."
        )
    recipe = Recipe(inputs=inputs, target=Target(task="regression", name=name, center=[0], scale=[1]))
    return Forecasting(windows, lengths, recipe, early, late, every, smoothing, is_slow, notes)
