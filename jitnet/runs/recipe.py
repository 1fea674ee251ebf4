"""What a model file holds besides the network: how raw data becomes its input, and its output an answer."""

from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from jitnet.data.tables import cells
from jitnet.data.tables.features import TableInputs
from jitnet.data.tables.stored import Stored

GROWTH = 0.3  # a forecast's constant input, in the units of the logarithms


class ArrayInputs(Stored):
    """Arrays as they are; the network scales them itself. For "images", files are fitted to its input shape."""

    kind: Literal["arrays", "images"]
    target_column: int | None = None  # in a matrix that holds the targets too
    levels: tuple[float, float] | None = None  # black and white, in image files of more than 8 bits


class SeriesInputs(Stored):
    """For a forecast of `steps` steps. The first of the table's numbers is the target, and the `known` ones come last.

    The network takes the target's last `window` values, `GROWTH` for logarithms or else 0, each other column's `recent`
    values, each known column's next `steps`, and the sine and cosine of each cycle at the first step. A known category
    is a column for each of its values. With `lags`, the row ends with where zero lies in the window's units, and with
    how many of the window's values are no padding.
    """

    kind: Literal["series"] = "series"
    table: TableInputs
    known: list[str]
    steps: int = pydantic.Field(ge=1)
    window: int = pydantic.Field(default=2, ge=2)
    season: int = pydantic.Field(default=1, ge=1)
    recent: int = pydantic.Field(default=1, ge=1)
    cycles: list[Literal["year", "week", "day"]] = []
    is_regular: bool = True  # if so, the times say where steps are missing; otherwise each row is a step
    logarithmic: bool = False  # whether the network sees and gives the logarithms of a series that is all positive
    usual_change: float = pydantic.Field(default=0, ge=0)  # of a series from step to step, as a share of its size
    never_negative: bool = False  # the target in training; nor then is a forecast, unless its series is
    lags: int | None = pydantic.Field(default=None, ge=2)  # if smoothing takes the whole window, what all else takes
    adds_up: bool = False  # whether each row goes to the step that it lies in
    repeats: Literal["mean", "sum", "refuse"] = "mean"
    absent: Literal["gap", "zero"] = "gap"
    empty_is_zero: bool = False  # for a cell of the target, up to the last time that has a value
    is_wide: bool = False  # whether the training file had a column for each time

    @property
    def learned_window(self) -> int:
        return self.lags or self.window

    def without_smoothing(self) -> "SeriesInputs":
        """The row that the ridge regression and the layers take."""
        return self.model_copy(update={"window": self.learned_window, "lags": None})

    @property
    def covariates(self) -> int:
        return len(self.table.numbers) - 1 + sum(len(each.values) for each in self.table.categories)

    @property
    def known_count(self) -> int:
        return self.covariates - sum(each.column not in self.known for each in self.table.numbers[1:])

    @property
    def width(self) -> int:
        others = self.covariates * self.recent + self.known_count * self.steps + 2 * len(self.cycles)
        return self.window + 1 + others + (2 if self.lags else 0)


class Logarithm(Stored):
    """For z = center + scale × output, the answer is smearing × exp(z), held within the bounds, minus the offset."""

    offset: float
    bounds: tuple[pydantic.PositiveFloat, pydantic.PositiveFloat]
    smearing: float = pydantic.Field(default=1, gt=0)  # turns the geometric mean that exp gives into the mean


class Target(Stored):
    """For regression, the answer is center + scale × output, for each output, unless that is a `logarithm`.

    In a time series it is a change: `last` is the index of the target among the inputs' numbers, whose value in the
    window's last row is added.
    """

    task: Literal["classification", "regression"]
    name: str
    classes: list[str] = []
    center: list[float] = []
    scale: list[float] = []
    last: int | None = pydantic.Field(default=None, ge=0)
    rare: int | None = pydantic.Field(default=None, ge=0)  # the rarest class, if it is rare
    logarithm: Logarithm | None = None

    @property
    def classifies(self) -> bool:
        return self.task == "classification"

    @property
    def usual_metrics(self) -> list[str]:
        if not self.classifies:
            return ["rmse", "mae", "r2"]
        return ["accuracy"] if self.rare is None else ["accuracy", "roc_auc", "average_precision"]

    def values_for(self, outputs: np.ndarray) -> np.ndarray:
        values = outputs.astype(np.float64) * self.scale + self.center
        if not (logarithm := self.logarithm):
            return values
        return np.exp((values + np.log(logarithm.smearing)).clip(*np.log(logarithm.bounds))) - logarithm.offset

    def outputs_for(self, values: Any, *, is_smeared: bool = True) -> np.ndarray:
        """The inverse of `values_for`. A network learns targets that are not smeared."""
        if logarithm := self.logarithm:
            positive = np.maximum(values + logarithm.offset, logarithm.bounds[0])
            values = np.log(positive / (logarithm.smearing if is_smeared else 1))
        return (values - np.array(self.center)) / self.scale

    @property
    def labels(self) -> np.ndarray:
        """The classes as Python gets them: numbers if all are written plainly as numbers."""
        numbers = np.array([cells.plain_number(name) for name in self.classes])
        is_plain = [
            name in (cells.number_text(value), repr(float(value)))
            for name, value in zip(self.classes, numbers, strict=True)
        ]
        if not all(is_plain) or np.isnan(numbers).any():
            return np.array(self.classes)
        return numbers.astype(np.int64) if (numbers == np.rint(numbers)).all() else numbers


def smearing_factor(target: Target, errors: np.ndarray) -> float:
    """Duan's estimate from the errors of encoded logarithms. The extreme ones are clipped, or one could decide it."""
    return float(np.exp(target.scale[0] * errors.clip(*np.quantile(errors, (0.01, 0.99)))).mean())


class Recipe(Stored):
    inputs: Annotated[TableInputs | ArrayInputs | SeriesInputs, pydantic.Field(discriminator="kind")]
    target: Target
    preprocesses: bool = True  # False if the bare network takes the raw data and its outputs are numbered as the labels
    loss: Any = None
    metrics: list[str] = []

    def misfit(self, input_shape: Any, outputs: int) -> str | None:
        """Why it cannot belong to a network with these sizes, if it cannot."""
        target, inputs = self.target, self.inputs
        if isinstance(inputs, SeriesInputs):
            is_sound = (
                inputs.table.numbers
                and inputs.season < inputs.learned_window >= inputs.recent
                and not target.classifies
            )
            is_sound = is_sound and inputs.learned_window <= inputs.window
            return None if is_sound and (input_shape, outputs) == ((inputs.width,), 3) else "it is not this forecast's"
        if target.classifies:
            if not 2 <= len(target.classes) <= max(outputs, 2) or (target.rare or 0) >= len(target.classes):
                return f"it has {len(target.classes)} classes for {outputs} outputs"
        elif not len(target.center) == len(target.scale) == outputs:
            return f"it does not scale {outputs} outputs"
        if isinstance(inputs, TableInputs):
            if any(each.part != "number" and each.column not in inputs.date_orders for each in inputs.numbers):
                return "it does not say how a column of dates is written"
            if input_shape != (shape := (inputs.window, inputs.width) if inputs.window else (inputs.width,)):
                return f"it makes inputs of {shape} for a network that takes {input_shape}"
            if target.last is not None and not (inputs.window and target.last < len(inputs.numbers)):
                return "it forecasts a column that it does not have"
        return None

    def last_values(self, x: np.ndarray) -> Any:
        """What a forecast adds its change to, as (n, 1); otherwise zero."""
        if self.target.last is None or not isinstance(self.inputs, TableInputs):
            return 0.0
        number = self.inputs.numbers[self.target.last]
        return number.center + number.scale * x[:, -1, self.target.last, None].astype(np.float64)

    def encode(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Class indices, or values (n, outputs), as the network is to learn them."""
        return y if self.target.classifies else self.target.outputs_for(y - self.last_values(x), is_smeared=False)

    def decode(self, outputs: np.ndarray, x: np.ndarray) -> np.ndarray:
        return self.target.values_for(outputs) + self.last_values(x)
