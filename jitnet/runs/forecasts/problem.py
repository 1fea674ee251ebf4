"""From a table to series that are ready to train a forecast on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.core.errors import ConfigError, DataError
from jitnet.data.tables.clock import Clock, describe_times, differences
from jitnet.data.tables.features import PERIODS, Number, TableInputs
from jitnet.data.tables.roles import Role
from jitnet.data.tables.table import Table
from jitnet.runs.config.schema import Config
from jitnet.runs.forecasts import choices
from jitnet.runs.forecasts.forecaster import MOST_BACKTESTS, note_on_short_series
from jitnet.runs.forecasts.series import Series, groups_of, read_series
from jitnet.runs.forecasts.windows import Windows, thinned
from jitnet.runs.recipe import Recipe, SeriesInputs, Target
from jitnet.runs.tables import notes as table_notes
from jitnet.runs.tables.columns import clock_of, listed, read_target, roles_of, target_column
from jitnet.runs.tables.scaled_windows import relative_columns

VALIDATION = 0.2
_MOST_VALUES = 1 << 25  # in the inputs of one fit
_MOST_KNOWN_VALUES = 20  # of a category
_MOST_RECENT_VALUES = 1024  # of all the covariates together
_FEWEST_WINDOWS = 5


@dataclass(frozen=True)
class Forecasting:
    """A first model learns from the `early` origins and is tested on the `late` ones. The last gets `every` one."""

    windows: Windows
    lengths: list[int]  # of the linear path's windows
    recipe: Recipe
    early: np.ndarray
    late: np.ndarray
    every: np.ndarray
    notes: list[str]


def _roles(table: Table, config: Config, groups: np.ndarray) -> tuple[dict[str, Role], list[str], Clock | None]:
    """With the target first and the known columns last; their names; and the clock."""
    read_target(table, config := config.model_copy(update={"task": "regression"}))
    roles, target = roles_of(table, config, False), target_column(table, config).name
    known = list(dict.fromkeys(table[each].name for each in listed(config.known, table)))
    clock = clock_of(table, config, roles, groups)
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
    steps = differences(clock.in_steps(times), groups)
    steps = steps[steps <= clock.longest]
    return len(steps) == 0 or bool(np.mean(np.abs(steps - np.rint(steps)) < 0.2) > 0.9 and steps.mean() < 2)


def _cycles(clock: Clock | None, series: list[Series]) -> list[Any]:
    """Those that are longer than a step, and that the data goes through twice."""
    if not clock or not clock.is_dated:
        return []
    step = clock.step * (30 if clock.unit.startswith("month") else 1)
    span = max(each.times[each.end - 1] for each in series) - min(each.times[0] for each in series)
    return [name for name, days in PERIODS.items() if 1.5 * step < days <= span / 2]


def _marked(number: Number, role: Role) -> list[Number]:
    mark = Number(column=number.column, part="stand_in", center=0, scale=1, stand_ins=list(role.stand_ins))
    return [number, mark] if role.stand_ins else [number]


def _reader(
    table: Table, config: Config, roles: dict[str, Role], clock: Clock | None, groups: np.ndarray
) -> TableInputs:
    style, group = config.text_style(), None if config.group is None else table[config.group].name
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


def _season(series: list[Series], clock: Clock | None, config: Config) -> int:
    season = config.season or choices.season_of(series, clock)
    if config.window and config.window <= (config.season or 1):
        raise ConfigError(f"--window must be longer than the season of {config.season or 1}, got {config.window}.")
    return 1 if config.window and config.window <= season else season


def _chosen_windows(
    series: list[Series], inputs: SeriesInputs, cuts: np.ndarray, given: int | None
) -> tuple[Windows, list[int]]:
    """With or without logarithms, as suits the linear path before the cuts; and the lengths that it is to use."""

    def trial(**changes: Any) -> Windows:
        return Windows(series, inputs.model_copy(update=changes))

    lengths = choices.window_lengths(series, inputs.season, inputs.steps)
    windows = trial(window=max(lengths[-1], given or 0))
    lengths = [*(each for each in lengths if each < given), given] if given else lengths
    if len(early := windows.origins(stop=cuts)) >= _FEWEST_WINDOWS:
        if inputs.never_negative and 2 * sum(np.nanmin(each.values[:, 0]) > 0 for each in series) > len(series):
            logged = trial(window=windows.inputs.window, logarithmic=True)
            windows = logged if choices.suits_logarithms(windows, logged, early) else windows
        lengths = choices.best_lengths(windows, early, lengths)
    window = given or lengths[-1]
    recent = min(window, max(inputs.steps, 8), max(1, _MOST_RECENT_VALUES // max(1, inputs.covariates)))
    return trial(window=window, logarithmic=windows.inputs.logarithmic, recent=recent), lengths


def forecast_problem(table: Table, config: Config, earlier: TableInputs | None = None) -> Forecasting:
    """A resumed run passes its `earlier` inputs, which are not fitted again."""
    assert config.forecast
    if config.forecast >= len(table):
        raise DataError(f"{table.source} has {len(table)} rows, too few for a forecast of {config.forecast} steps.")
    style, (groups, _) = config.text_style(), groups_of(table, config.group)
    roles, known, clock = _roles(table, config, groups)
    reader, name = earlier or _reader(table, config, roles, clock, groups), next(iter(roles))
    is_regular = not clock or _is_regular(clock, reader.times(table, style), groups)
    inputs = SeriesInputs(table=reader, known=known, steps=config.forecast, is_regular=is_regular)
    series = read_series(table, inputs, style)
    inputs.never_negative = not any((each.values[:, 0] < 0).any() for each in series)
    inputs.usual_change = choices.usual_change(series)
    inputs.season, inputs.cycles = _season(series, clock, config), _cycles(clock, series)

    share = VALIDATION if config.validation is None else config.validation
    ends = np.array([each.end for each in series])
    cuts = ends - np.maximum(inputs.steps, np.rint(share * ends)) * (share > 0)
    cuts = np.where(cuts > inputs.steps + inputs.season, cuts, ends)  # a short series is only trained on
    windows, lengths = _chosen_windows(series, inputs, cuts, config.window)
    inputs, early, late = windows.inputs, windows.origins(stop=cuts), thinned(windows.origins(cuts), MOST_BACKTESTS)
    if len(early) < _FEWEST_WINDOWS or (share and not len(late)):
        raise DataError(
            f"The longest series in {table.source} has {ends.max()} steps, too few to learn and test a forecast of "
            f"{inputs.steps}. Ask for fewer steps{', or skip the test with --validation 0' if share else ''}."
        )
    most = max(1000, _MOST_VALUES // (inputs.width + 2 * inputs.steps))
    hint = "Short ones are filled with the last value." if inputs.is_regular else "Each row is taken as one step."
    notes = [
        f"Rows: {len(table):,}, in {len(series):,} series{table_notes.describe_reading(table, table.skipped)}",
        f"Target: {name}, {inputs.steps} step(s) ahead, from a window of {inputs.window}; "
        + (f"the season is {inputs.season} steps" if inputs.season > 1 else "no season")
        + ("; on a logarithmic scale" if inputs.logarithmic else ""),
        *describe_times(clock, table, style, groups, hint),
        *table_notes.describe_columns(table, roles, reader),
        *([f"Known ahead: {', '.join(known)}"] if known else []),
        *note_on_short_series(windows),
    ]
    recipe = Recipe(inputs=inputs, target=Target(task="regression", name=name, center=[0], scale=[1]))
    return Forecasting(windows, lengths, recipe, thinned(early, most), late, thinned(windows.origins(), most), notes)
