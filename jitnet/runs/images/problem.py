"""From images or arrays to something to train on."""

from pathlib import Path
from typing import Any

import numpy as np

from jitnet.core.errors import DataError
from jitnet.data import arrays, sources
from jitnet.data.dataset import Dataset
from jitnet.data.tables.features import center_and_scale
from jitnet.runs import problem
from jitnet.runs.config.schema import Config
from jitnet.runs.problem import Problem
from jitnet.runs.recipe import ArrayInputs, Recipe

_VALUES_FOR_SCALING = 1 << 23


def array_problem(config: Config) -> Problem:
    kind = sources.kind_of(config.data)
    data = sources.read_dataset(config.data, config.target, config.image_size)
    if not len(data.y):
        raise DataError(
            f"{config.data} has no targets. Name their .npy file or column with --target, or give the folder that "
            "holds inputs and labels."
        )
    x = arrays.as_numbers("x", data.x)
    y, classes = _read_target(data, config, kind)
    for_classes = problem.class_target("label", y, classes) if classes else None
    split = problem.split_rows(config, len(y), y if classes else None)
    target = for_classes or problem.value_target("y", y[split[0]])
    is_numbered = classes == [str(index) for index in range(len(classes))]
    inputs = ArrayInputs(
        kind="images" if data.brightest else "arrays",
        target_column=int(str(config.target)) if str(config.target).lstrip("-").isdecimal() else None,
        levels=data.levels,
    )
    recipe = Recipe(inputs=inputs, target=target, preprocesses=kind == "images" or not (classes and is_numbered))

    test: Any = data.test and (data.test[0], target.labels[data.test[1]] if data.classes else data.test[1])
    if kind == "images" and (folder := sources.image_parts(Path(config.data))[1]):
        test = (folder,)
    notes = [
        f"{len(x):,} {'images' if x.ndim == 4 else 'samples'} of shape {x.shape[1:]}, of which {len(split[1]):,} are "
        "held out for validation" + (f"; {len(data.test[0]):,} more to test on" if data.test else ""),
        *data.notes,
        *problem.describe_target(target, y, config, kind == "numpy" and data.y.dtype.kind in "iu"),
    ]
    # Mirroring would mix up classes such as left and right, so it is chosen only for data that is known to allow it.
    augment = {"flip": kind == "cifar", "shift": min(x.shape[1:3]) // 8} if kind in ("cifar", "images") else None

    def describe(row: int) -> tuple[str, str]:
        return data.files[row] if data.files else f"sample {row}", ""

    return Problem(
        x,
        y,
        recipe,
        split,
        _first_layer(x, split[0], config.scale or (data.brightest and 1 / data.brightest)),
        notes,
        describe,
        test,
        augment,
    )


def _read_target(data: Dataset, config: Config, kind: str) -> tuple[np.ndarray, list[str]]:
    """Class indices and their names, or values (n, outputs) and no names."""
    y = np.asarray(data.y).reshape(len(data.y), -1)
    if data.classes:
        return y[:, 0], data.classes
    if y.dtype.kind in "US":
        names, codes = np.unique(y[:, 0].astype(str), return_inverse=True)
        return codes, names.tolist()
    y = arrays.as_numbers("y", y).astype(np.float64)
    arrays.require_finite("y", y, y.dtype)
    if y.shape[1] > 1:
        if config.task != "regression" and is_one_hot(y):
            return y.argmax(1), [str(index) for index in range(y.shape[1])]
        if config.task == "classification":
            raise DataError(
                f"For classification, y must hold one label for each sample or be one-hot, but is {data.y.shape}."
            )
        return y, []
    if (config.task or ("classification" if kind != "numpy" else problem.task_for_numbers(y[:, 0]))) == "regression":
        return y, []
    values = np.unique(np.r_[y[:, 0], np.ravel(data.test[1]) if data.test else []])
    return np.searchsorted(values, y[:, 0]), [f"{value:.15g}" for value in values]


def is_one_hot(y: np.ndarray) -> bool:
    return bool(np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all())


def _first_layer(x: np.ndarray, training_rows: np.ndarray, scale: float | None) -> dict[str, Any]:
    if scale:
        return {"type": "rescale", "scale": scale}
    some = training_rows[:: max(1, len(training_rows) * x[0].size // _VALUES_FOR_SCALING)]
    values = x[some].reshape(-1, x.shape[-1]).astype(np.float64)
    mean, std = zip(*map(center_and_scale, np.where(np.isfinite(values), values, np.nan).T), strict=True)
    return {"type": "standardize", "mean": list(mean), "std": list(std)}
