"""Running the commands, and small tables to run them on."""

import csv
import io
import json
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from jitnet.cli.main import main

NAMES = ["order id", "day", "shop", "size", "weight", "country", "price", "grade"]


def jitnet(*arguments, config=None, code=0):
    if config is not None:
        Path("config.yaml").write_bytes(config if isinstance(config, bytes) else config.encode())
        arguments = (*arguments, "config.yaml")
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def predictions(*arguments):
    return list(csv.DictReader(io.StringIO(jitnet("predict", *arguments).stdout)))


def sales(count=200, seed=0):
    """Rows of text. The price follows from the shop and the size, and the grade from the weight."""
    rng, rows = np.random.default_rng(seed), []
    for index in range(count):
        shop, size, weight = rng.integers(3), round(rng.uniform(1, 9), 2), round(rng.normal(), 3)
        day = str(np.datetime64("2024-01-01") + np.timedelta64(3 * index, "D"))
        cells = [1000 + index, day, ["north", "süd", "east, upper"][shop], size, weight if index % 17 else "NA", "NZ"]
        rows.append([*map(str, cells), f"{5000 + 1000 * shop + 100 * size:.1f}", "high" if weight > 0 else "low"])
    return rows


def as_text(rows, delimiter=",", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return text.getvalue()


def write(path, rows, **options):
    Path(path).write_text(as_text(rows, **options), "utf-8")
    return path
