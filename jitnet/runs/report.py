"""report.html: one page that needs no other file."""

import base64
import html
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jitnet.runs import charts
from jitnet.runs.output import printable
from jitnet.runs.problem import Problem
from jitnet.runs.scoring import Scores

_MISTAKES = 10
_MOST_CLASSES = 25
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2330; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2rem; font-size: 1.2rem; }
section { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .3rem .7rem; border-bottom: 1px solid #dde1e8; text-align: left; vertical-align: top; }
.counts td, .counts th { text-align: right; }
svg { max-width: 100%; height: auto; }
img { width: 64px; image-rendering: pixelated; }
pre { background: #f4f6f9; padding: .8rem; overflow-x: auto; font-size: 13px; }
"""


class Markup(str):
    """What is HTML already. All other text is escaped."""


def _text(value: Any) -> str:
    if isinstance(value, Markup):
        return value
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e4 else f"{value:,.0f}"
    return html.escape(printable(str(value)))


def _tag(name: str, *contents: Any, attributes: str = "") -> Markup:
    return Markup(f"<{f'{name} {attributes}'.strip()}>{''.join(map(_text, contents))}</{name}>")


def _table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> Markup:
    body = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)
    return _tag("table", _tag("tr", *(_tag("th", cell) for cell in header)), *body)


def baseline(data: Problem, rows: np.ndarray) -> tuple[str, dict[str, Any]]:
    """The name and the figures, on these rows, of a model that has learned nothing from the inputs."""
    target, known = data.recipe.target, data.y[data.split[0]]
    if target.classifies:
        name = "always the commonest class"
        answers = np.bincount(known, minlength=len(target.classes)) / len(known)
    elif target.last is None:
        name, answers = "always the mean", known.mean(0)
    else:
        name, answers = "the last known value", data.recipe.last_values(data.x)[rows]
    scores = Scores(target, data.recipe.metrics)
    scores.add(np.broadcast_to(answers, (len(rows), answers.shape[-1])), data.y[rows])
    return name, scores.figures()


@dataclass(frozen=True)
class Report:
    """`answers` are the model's for `rows`: those held out, or else the training rows."""

    title: str
    data: Problem
    rows: np.ndarray
    answers: np.ndarray

    def html(
        self,
        history: Mapping[str, list[Any]],
        metrics: Mapping[str, Any],
        baseline_name: str,
        summary: str,
        config: str,
    ) -> str:
        part = "validation" if len(self.data.split[1]) else "training"
        classifies = self.data.recipe.target.classifies
        drawn = [name for name in history if not name.startswith("val_") and np.ndim(history[name][0]) == 0]
        comparison = "Confusion matrix" if classifies else "Predicted against true"
        sections = {
            "Results": [self._results(metrics, f"Baseline on the {part} rows: {baseline_name}")],
            "Training": [Markup(charts.curves(history, name)) for name in drawn[:4]],
            f"{comparison}, on the {part} rows": [self._confusions()] if classifies else self._scatter(),
            "Worst mistakes": [self._mistakes()],
            "Data": [_tag("ul", *(_tag("li", note) for note in self.data.notes))],
            "Model": [_tag("pre", summary)],
            "Config": [_tag("pre", config)],
        }
        head = Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">')
        title = f"{self.title}: {self.data.recipe.target.task} of {self.data.recipe.target.name}"
        body = [_tag("section", _tag("h2", name), *contents) for name, contents in sections.items()]
        page = (
            _tag("head", head, _tag("title", title), _tag("style", Markup(_STYLE))),
            _tag("body", _tag("h1", title), *body),
        )
        return "<!DOCTYPE html>\n" + _tag("html", *page, attributes='lang="en"')

    def _results(self, metrics: Mapping[str, Any], baseline_name: str) -> Markup:
        parts = {
            label: metrics[key]
            for key, label in (("validation", "Validation"), ("test", "Test"), ("baseline", baseline_name))
            if key in metrics
        }
        names = list(
            dict.fromkeys(name for part in parts.values() for name, value in part.items() if np.ndim(value) == 0)
        )
        return _table(["", *names], ([label, *(part.get(name, "") for name in names)] for label, part in parts.items()))

    def _confusions(self) -> Markup:
        classes = self.data.recipe.target.classes
        true = self.data.y[self.rows]
        predicted = self.answers.argmax(1)
        wrong = np.bincount(np.r_[true[true != predicted], predicted[true != predicted]], minlength=len(classes))
        shown = np.sort(np.argsort(-wrong, kind="stable")[:_MOST_CLASSES])
        rows = [_tag("tr", _tag("th", "true ↓ predicted →"), *(_tag("th", classes[index]) for index in shown))]
        for index in shown:
            counts, cells = np.bincount(predicted[true == index], minlength=len(classes)), []
            for other in shown:
                strength = 0.6 * (counts[other] / max(1, counts.sum())) ** 0.5
                colour = f"{'46,125,50' if other == index else '198,40,40'},{strength:.2f}"
                cells.append(_tag("td", counts[other], attributes=f'style="background:rgba({colour})"'))
            rows.append(_tag("tr", _tag("th", classes[index]), *cells))
        note = (
            _tag("p", f"These are the {len(shown)} most confused of {len(classes)} classes.")
            if len(shown) < len(classes)
            else ""
        )
        return _tag("div", note, _tag("table", *rows, attributes='class="counts"'))

    def _scatter(self) -> list[Markup]:
        given = (self.data.y[self.rows, 0], self.answers[:, 0], printable(self.data.recipe.target.name))
        drawn = [charts.predicted_against_true, *[charts.forecast] * (self.data.recipe.target.last is not None)]
        return [Markup(draw(*given)) for draw in drawn]

    def _mistakes(self) -> Markup:
        classes, true = self.data.recipe.target.classes, self.data.y[self.rows]
        if classes:
            predicted = self.answers.argmax(1)
            badness = (predicted != true) * (1 - self.answers[np.arange(len(true)), true])
        else:
            badness = np.abs(self.answers - true).max(1)
        rows = []
        for index in (index for index in np.argsort(-badness, kind="stable")[:_MISTAKES] if badness[index] > 0):
            place, contents = self.data.describe(int(self.rows[index]))
            if classes:
                pair = classes[true[index]], f"{classes[predicted[index]]} ({self.answers[index].max():.0%})"
            else:
                column = np.abs(self.answers[index] - true[index]).argmax()
                pair = true[index, column], self.answers[index, column]
            rows.append(
                [
                    Markup(_text(place).replace(" ", "&nbsp;", 1)),
                    *pair,
                    contents or _thumbnail(self.data.x[self.rows[index]]),
                ]
            )
        return _table(["Where", "True", "Predicted", "Input"], rows) if rows else _tag("p", "There are none.")


def _thumbnail(sample: np.ndarray) -> str:
    from PIL import Image

    if sample.ndim != 3 or sample.shape[2] not in (1, 3):
        return ""
    pixels = (sample - float(sample.min())) * (255 / (float(sample.max()) - float(sample.min()) or 1))
    image = Image.fromarray(np.broadcast_to(pixels, (*sample.shape[:2], 3)).astype(np.uint8))
    file = io.BytesIO()
    image.thumbnail((96, 96))
    image.save(file, "PNG")
    return Markup(f'<img alt="the image" src="data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}">')
