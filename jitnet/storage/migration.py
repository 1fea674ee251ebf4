"""Bringing what an earlier release stored up to date, as a file is opened. No other module knows of releases."""

import math
from collections.abc import Mapping
from typing import Any


def migrate_archive(contents: dict[str, Any]) -> None:
    """Add the keys that an older checkpoint or learner lacks. Damage is left for the code that reads the keys."""
    optimizer, identity, progress = (contents.get(key) for key in ("optimizer", "identity", "progress"))
    if isinstance(optimizer, dict):
        optimizer.setdefault("averaged", 0)
    if isinstance(identity, dict):
        # The checksums of the data were part of the identity, and before that there were none.
        names = [name for name in identity if name.startswith(("the training ", "the validation "))]
        contents.setdefault("checksums", {name: identity.pop(name) for name in names})
    if isinstance(progress, dict) and isinstance(history := progress.get("history"), dict):
        progress.setdefault("weight_totals", 0)
        # A fit that began without the class-weighted validation loss must go on monitoring the plain one.
        progress.setdefault("weighs_validation", not history or "val_weighted_loss" in history)
        if isinstance(losses := history.get("loss"), list):
            history.setdefault("lr", [math.nan] * len(losses))


def migrate_run_config(settings: Mapping[str, Any], *, is_table: bool) -> dict[str, Any]:
    """The config of a run folder, with each setting that is newer than the run at the value that the run had.

    A run writes every setting that applies to it, so one that is absent did not exist yet.
    """
    if settings.get("forecast") and "smoothing" not in settings:
        return {"smoothing": False, "repeats": "mean", "absent": "gap", **settings}
    if settings.get("forecast") or not is_table:
        return {**settings}
    if settings.get("window"):
        return {"scaling": "training", **settings}
    return {"split": "random", "target_scale": "linear", "blend": False, **settings}
