"""Reading a table as a run does, without training on it."""

import numpy as np

from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.features import TableInputs
from jitnet.data.tables.frames import from_python
from jitnet.data.tables.table import joined
from jitnet.runs.config.schema import Config
from jitnet.runs.tables.columns import read_table, roles_of


def saved(path, **columns):
    lines = [columns, *zip(*columns.values(), strict=True)]
    path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines), "utf-8")
    return path


def fitted(path, **options):
    """The table and its stored inputs. The target is the last column."""
    table = read_table(config := Config(data=str(path), target=-1, **options))
    inputs = TableInputs.fit(table, roles_of(table, config, False), np.arange(len(table)), config.text_style())
    return table, TableInputs.model_validate_json(inputs.model_dump_json())


def as_read(inputs, data, **style):
    """A file or Python's columns as prediction reads them: the unscaled numbers, and the network's inputs."""
    style, target = TextStyle(**style), inputs.columns[-1]
    table = from_python(data) if isinstance(data, dict) else joined(inputs.file(data, style, target, ()).pieces())
    table = inputs.matched(table, target)
    return [*map(list, inputs.values(table, style))], inputs.matrix(table, style, "float64")


def categories(inputs, data):
    """The value that each cell of the last category is taken for."""
    return [[*inputs.categories[-1].values, "unseen"][int(code)] for code in as_read(inputs, data)[1][:, -1]]
