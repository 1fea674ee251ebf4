"""The report's charts, as SVG."""

import io
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# Text stays text: the browser draws it, and a dollar sign does not start a formula.
_STYLE: Any = {"svg.fonttype": "none", "text.parse_math": False, "svg.hashsalt": "jitnet", "font.size": 10}
_STYLE["date.converter"] = "concise"
_MOST_POINTS = 2000


def as_svg(draw: Callable[[Any], None], width: float = 4.8) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # of glyphs that only the browser has
        figure, text = Figure((width, 3.4), layout="constrained"), io.StringIO()
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes)
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def curves(history: Mapping[str, list[Any]], name: str) -> str:
    def draw(axes: Any) -> None:
        for label, key in (("training", name), ("validation", f"val_{name}")):
            if key in history:
                axes.plot(
                    range(1, len(history[key]) + 1), history[key], ".-" if len(history[key]) < 25 else "-", label=label
                )
        axes.set(xlabel="epoch", ylabel=name)
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.legend(frameon=False)

    return as_svg(draw)


def predicted_against_true(true: np.ndarray, predicted: np.ndarray, name: str) -> str:
    def draw(axes: Any) -> None:
        every = -(-len(true) // _MOST_POINTS)
        axes.plot(true[::every], predicted[::every], ".", markersize=4, alpha=0.5)
        axes.axline((true[0], true[0]), slope=1, color="grey", linewidth=1)
        axes.set(xlabel=f"true {name}", ylabel="predicted")

    return as_svg(draw)


def forecast(true: np.ndarray, predicted: np.ndarray, name: str) -> str:
    def draw(axes: Any) -> None:
        axes.plot(true[-300:], label="true")
        axes.plot(predicted[-300:], label="forecast")
        axes.set(xlabel="the last rows", ylabel=name)
        axes.legend(frameon=False)

    return as_svg(draw)


def calibration(true: np.ndarray, probabilities: np.ndarray, rare: int | None) -> str:
    """Of two classes, it is about the rare one or the second; of more, about each row's likeliest."""
    chosen = np.full(len(true), rare != 0, int) if probabilities.shape[1] == 2 else probabilities.argmax(1)
    said = probabilities[np.arange(len(true)), chosen]
    bins = np.array_split(np.argsort(said), max(1, min(15, len(true) // 20)))

    def draw(axes: Any) -> None:
        axes.axline((0, 0), slope=1, color="grey", linewidth=1)
        axes.plot([said[rows].mean() for rows in bins], [(chosen == true)[rows].mean() for rows in bins], "o-")
        axes.set(xlabel="predicted probability", ylabel="share that came true")

    return as_svg(draw)


def forecasts(times: np.ndarray, values: np.ndarray, made: Mapping[int, np.ndarray], title: str, unit: str) -> str:
    """`made` has, for the index of each forecast's first step, its (steps, 3): the prediction, p10 and p90."""

    def draw(axes: Any) -> None:
        first = max(0, min(made) - 3 * len(next(iter(made.values()))) - 24)
        axes.plot(times[first : len(values)], values[first:], color="black", linewidth=1, label="what happened")
        for start, each in made.items():
            own, label = (
                times[start : start + len(each)],
                "forecast, 10th to 90th percentile" if start == min(made) else None,
            )
            axes.plot(own, each[:, 0], ".-" if len(each) < 25 else "-", color="C1", label=label)
            if len(each) == 1:
                axes.vlines(own, each[:, 1], each[:, 2], color="C1", alpha=0.25, linewidth=4)
            axes.fill_between(own, each[:, 1], each[:, 2], color="C1", alpha=0.25)
        axes.set(xlabel=unit, title=title)
        axes.legend(frameon=False)

    return as_svg(draw, 9.6)
