"""`jitnet bench trees`: the errors of `jitnet train` with no settings, beside LightGBM's and CatBoost's defaults."""

import importlib
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jitnet.benchmarks.harness.machine import describe_machine, is_installed

from jitnet.data.tables.features import TableInputs
from jitnet.data.tables.reading import as_indices
from jitnet.data.tables.table import Table
from jitnet.runs.config.schema import Config, checked
from jitnet.runs.folder import run_name
from jitnet.runs.problem import Problem
from jitnet.runs.run import train_in_memory
from jitnet.runs.tables.columns import missing_targets, read_table, read_target, roles_of

RIVALS = {"LightGBM": "lightgbm", "CatBoost": "catboost"}
_TEST_SHARE = 0.2


def _with_jitnet(training: Table, test: Table, config: Config) -> tuple[np.ndarray, Problem]:
    trained, data = train_in_memory(training, config, time.monotonic(), is_shown=False)
    assert isinstance(data.recipe.inputs, TableInputs)
    return trained.model.answers(data.recipe.inputs.matrix(test, config.text_style(), config.dtype)), data


def _with_trees(rival: str, training: Table, test: Table, data: Problem, config: Config) -> np.ndarray:
    """They get the columns that jitnet has read, dates' parts included, unscaled and with all their categories."""
    inputs, style, classes = data.recipe.inputs, config.text_style(), data.recipe.target.classes
    assert isinstance(inputs, TableInputs)
    known = {each.column: [None, *training[each.column].categories(style.missing)[1]] for each in inputs.categories}

    def matrix(table: Table) -> np.ndarray:
        codes = [as_indices(table[name], values, style.missing).values + 1 for name, values in known.items()]
        return np.array([*inputs.values(table, style), *codes]).T

    library, kind = importlib.import_module(RIVALS[rival]), "Classifier" if classes else "Regressor"
    (x, new), y, coded = (
        map(matrix, (training, test)),
        data.y.ravel(),
        [len(inputs.numbers) + i for i in range(len(known))],
    )
    if rival == "LightGBM":
        model = getattr(library, f"LGBM{kind}")(random_state=config.seed, n_jobs=config.threads, verbose=-1)
        model.fit(x, y, categorical_feature=coded)
    else:
        quietly = {"verbose": 0, "allow_writing_files": False}
        model = getattr(library, f"CatBoost{kind}")(random_seed=config.seed, thread_count=config.threads, **quietly)
        if coded:
            x, new = (np.c_[each[:, : coded[0]].astype(object), each[:, coded].astype(int)] for each in (x, new))
        model.fit(x, y, cat_features=coded)
    return model.predict_proba(new) if classes else model.predict(new)[:, None]


def _one_split(table: Table, config: Config, rivals: Sequence[str]) -> dict[str, tuple[float, float]]:
    """Each engine's error and seconds. The error is the RMSE, or the root of the Brier score."""
    is_test = np.random.default_rng(config.seed).permutation(len(table)) < _TEST_SHARE * len(table)
    (y, classes, _), training, test = read_target(table, config), table.take(~is_test), table.take(is_test)
    config, results = config.model_copy(update={"task": "classification" if classes else "regression"}), {}
    for engine in ("jitnet", *rivals):
        began = time.perf_counter()
        if engine == "jitnet":
            answers, data = _with_jitnet(training, test, config)
        else:
            answers = _with_trees(engine, training, test, data, config)
        seconds, wanted = time.perf_counter() - began, y[is_test]
        if classes:
            wanted = as_indices(test[data.recipe.target.name], data.recipe.target.classes, ()).values[:, None]
            wanted = wanted == np.arange(answers.shape[1])
        results[engine] = float(np.sqrt(np.square(answers - wanted).sum() / len(test))), seconds
    return results


def run(paths: Sequence[Path], settings: dict[str, Any], splits: int, say: Callable[[str], None]) -> dict[str, Any]:
    """`settings` are keys of a config, for all the tables."""
    rivals, tables = [name for name, module in RIVALS.items() if is_installed(module)], dict[str, Any]()
    for path in paths:
        say(f"Training on {path}")
        config = checked({**settings, "data": str(path)}, {})
        table = read_table(config)
        table = table.take(~missing_targets(table, config))
        # The rivals get no free text, so jitnet must do without it too.
        config.drop += [name for name, role in roles_of(table, config, False).items() if role.kind == "text"]
        found = [_one_split(table, config.model_copy(update={"seed": seed}), rivals) for seed in range(splits)]
        means = {engine: np.mean([each[engine] for each in found], 0).tolist() for engine in found[0]}
        engines = {engine: {"error": error, "seconds": seconds} for engine, (error, seconds) in means.items()}
        tables[str(path)] = {"name": run_name(str(path)), "rows": len(table), "engines": engines}
    ratios = {
        rival: {
            key: statistics.geometric_mean(
                (each["engines"]["jitnet"][key] + 1e-300) / (each["engines"][rival][key] + 1e-300)
                for each in tables.values()
            )
            for key in ("error", "seconds")
        }
        for rival in rivals
    }
    return {"machine": describe_machine(settings["threads"]), "splits": splits, "tables": tables, "ratios": ratios}
