"""One run of `jitnet train`, from the config to the run folder."""

import sys
from pathlib import Path
from typing import Any

from jitnet.core.errors import ConfigError
from jitnet.core.threads import set_threads
from jitnet.data.dataset import Dataset
from jitnet.data.digits import load_digits
from jitnet.data.idx import read_idx_folder
from jitnet.runs import building, defaults
from jitnet.runs.config import BUILT_IN_DATA, Config
from jitnet.runs.folder import RunFolder
from jitnet.storage.files import PathLike
from jitnet.training.callbacks import Callback, Run


def read_data(source: str) -> Dataset:
    return Dataset(*load_digits(), brightest=16) if source == BUILT_IN_DATA else read_idx_folder(source)


class _Preparations(Callback):
    """Makes the folder once the data has passed its checks, and before any time is spent."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def on_fit_begin(self, run: Run) -> None:
        self._folder.create()


def train(config: Config, out: PathLike | None, overwrite: bool) -> tuple[Path, dict[str, Any]]:
    """Returns the run folder and what its metrics.json holds."""
    folder = RunFolder(out, Path(config.data).resolve().name, overwrite)
    data = read_data(config.data)
    config = defaults.complete(config, data)
    assert config.threads
    assert config.epochs
    assert config.batch_size
    set_threads(config.threads)
    trainer, shape = building.build_trainer(config, data.x.shape[1:]), data.x.shape[1:]
    (output, *others) = trainer.net.output_shapes
    if others or len(output) > 1 or max(output[0], 2) < data.classes:
        raise ConfigError(
            f"The data has {data.classes} classes, so the model must end in a dense layer of {data.classes} units on "
            f"flattened values, but its output has shape {output}."
        )
    callbacks = [_Preparations(folder), *building.build_callbacks(config)]
    test = f", and {len(data.test[0]):,} to test on" if data.test else ""
    print(f"{len(data.x):,} images of shape {shape} in {data.classes} classes{test}", file=sys.stderr)
    print(trainer.net.summary(), file=sys.stderr)

    history = trainer.fit(
        data.x,
        data.y,
        epochs=config.epochs,
        batch_size=config.batch_size,
        validation=config.validation,
        class_weight=config.class_weight,
        callbacks=callbacks,
    )
    metrics: dict[str, Any] = {"task": "classification", "rows": len(data.x)}
    if config.validation:
        # Measured again, since early stopping may have gone back to an earlier epoch's weights
        rows = trainer.validation_rows
        metrics["validation"] = trainer.evaluate(data.x[rows], data.y[rows])
    if data.test:
        metrics["test"] = trainer.evaluate(*data.test)
    folder.write(config, trainer.net, history, metrics)
    return folder.path, metrics
