"""Choosing whether a regression learns its target's values or their logarithms."""

import math
from dataclasses import replace

import numpy as np

from jitnet.core.errors import ConfigError
from jitnet.runs.config.schema import Config
from jitnet.runs.problem import Problem, value_target
from jitnet.runs.recipe import Logarithm
from jitnet.runs.tables.baselines import fit_linear

_LEAST_SKEWNESS = 1.0
_LEAST_GAIN = 0.5  # in log-likelihood for each row; short of it, a network does as well on the values themselves
_FEWEST_ROWS = 30
_HEADROOM = 3  # an answer is at most this many times the largest target, since exp blows up a stray output


def with_chosen_scale(data: Problem, config: Config) -> Problem:
    """The problem as it is, or with a target that is encoded as logarithms."""
    if config.target_scale == "log" and data.recipe.target.classifies:
        raise ConfigError("target_scale: log is for regression. Remove it, or add --task regression.")
    if config.target_scale == "linear" or data.recipe.target.classifies:
        return data
    if config.target_scale == "log":
        return _in_logarithms(data)
    if config.has_usual_loss and _is_skewed(data.y[data.split[0], 0]):
        logarithmic = _in_logarithms(data)
        if _log_likelihood(logarithmic) > _log_likelihood(data) + _LEAST_GAIN:
            return logarithmic
    return data


def _is_skewed(y: np.ndarray) -> bool:
    """Whether it has a long right tail. A pile of rows at the minimum, such as zeros, would fool the likelihood."""
    if len(y) < _FEWEST_ROWS or np.mean(y == y.min()) > 0.25:
        return False
    deviations = (y - y.mean()) / np.ptp(y)
    return bool(np.mean(deviations**3) > _LEAST_SKEWNESS * np.mean(deviations**2) ** 1.5)


def _in_logarithms(data: Problem) -> Problem:
    """Values that are not all positive are shifted, so that the lowest lies a little above zero."""
    lowest, highest, offset = float(data.y.min()), float(data.y.max()), 0.0
    if lowest <= 0:
        above = data.y[data.y > lowest] - lowest
        offset = (float(np.quantile(above, 0.1)) if len(above) else 1.0) - lowest
    target = value_target(data.recipe.target.name, np.log(data.y[data.split[0]] + offset))
    target.logarithm = Logarithm(offset=offset, bounds=((lowest + offset) / _HEADROOM, (highest + offset) * _HEADROOM))
    note = (
        f"Scale: the model learns the logarithm of {target.name}{f' + {offset:g}' if offset else ''}, as it is skewed"
    )
    return replace(data, recipe=data.recipe.model_copy(update={"target": target}), notes=[*data.notes, note])


def _log_likelihood(data: Problem) -> float:
    """Box and Cox's criterion, up to a constant: that of normal errors of a linear model, on rows it has not seen."""
    training, target = data.split[0], data.recipe.target
    half = np.concatenate(data.folds[::2]) if data.folds else training[::2]
    halves, errors = (half, np.setdiff1d(training, half)), []
    for known, rows in (halves, halves[::-1]):
        own = data.recipe.encode(data.y[rows], data.x) - fit_linear(data, known)[0].outputs(data.x, rows)
        errors.append(own.var())
    jacobian = np.log(data.y[training] + target.logarithm.offset).mean() if target.logarithm else 0.0
    return -math.log(target.scale[0] * math.sqrt(np.mean(errors) + 1e-12)) - float(jacobian)
