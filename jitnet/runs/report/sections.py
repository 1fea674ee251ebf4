"""report.html"""

import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from markupsafe import Markup

from jitnet.runs.problem import Problem
from jitnet.runs.report import charts
from jitnet.runs.report.diagnostics import Diagnostics
from jitnet.runs.report.page import metrics_table, page, table, tag
from jitnet.runs.safe_text import printable

_MISTAKES = 10
_MOST_CLASSES = 25
_COLUMNS_SHOWN = 20


@dataclass(frozen=True)
class Report:
    """`answers` are the model's for `rows`: those held out, or else the training rows."""

    title: str
    data: Problem
    rows: np.ndarray
    answers: np.ndarray
    findings: Diagnostics

    def html(self, history: Mapping[str, list[Any]], metrics: Mapping[str, Any], summary: str, config: str) -> str:
        part = "validation" if len(self.data.split[1]) else "out-of-fold" if self.data.folds else "training"
        part = "later" if self.data.backtest else part
        target, findings = self.data.recipe.target, self.findings
        drawn = [name for name in history if not name.startswith(("val_", "lr")) and np.ndim(history[name][0]) == 0]
        comparison = "Confusion matrix" if target.classifies else "Predicted against true"
        labels = {"validation": "Later rows" if self.data.backtest else part.capitalize(), "test": "Test"}
        labels |= {"baseline": f"Baseline on the {part} rows: {findings.baseline_name}", "linear": "A linear model"}
        labels |= {"shuffled": "Held-out rows from all times"}
        results = metrics_table({label: metrics[key] for key, label in labels.items() if key in metrics})
        true = self.data.y[self.rows]
        sections = {
            "Results": [results, *(tag("p", tag("strong", warning)) for warning in findings.warnings)],
            "Training": [Markup(charts.curves(history, name)) for name in drawn[:4]],
            f"{comparison}, on the {part} rows": [self._confusions()] if target.classifies else self._scatter(),
            "Calibration": [Markup(charts.calibration(true, self.answers, target.rare))] if target.classifies else [],
            "Columns that matter": self._importance() if findings.importance else [],
            "Worst mistakes": [self._mistakes()],
        }
        return page(f"{self.title}: {target.task} of {target.name}", sections, self.data.notes, summary, config)

    def _importance(self) -> list[Markup]:
        shown = list(self.findings.importance.items())[:_COLUMNS_SHOWN]
        note = (
            "How much the error grows when a column is shuffled. Columns that say the same can each seem not to matter."
        )
        return [tag("p", note), table(["Column", "Error"], ([name, f"{ratio - 1:+.1%}"] for name, ratio in shown))]

    def _confusions(self) -> Markup:
        classes = self.data.recipe.target.classes
        true = self.data.y[self.rows]
        predicted = self.answers.argmax(1)
        wrong = np.bincount(np.r_[true[true != predicted], predicted[true != predicted]], minlength=len(classes))
        shown = np.sort(np.argsort(-wrong, kind="stable")[:_MOST_CLASSES])
        rows = [tag("tr", tag("th", "true ↓ predicted →"), *(tag("th", classes[index]) for index in shown))]
        for index in shown:
            counts, cells = np.bincount(predicted[true == index], minlength=len(classes)), []
            for other in shown:
                strength = 0.6 * (counts[other] / max(1, counts.sum())) ** 0.5
                colour = f"{'46,125,50' if other == index else '198,40,40'},{strength:.2f}"
                cells.append(tag("td", counts[other], attributes=f'style="background:rgba({colour})"'))
            rows.append(tag("tr", tag("th", classes[index]), *cells))
        note = (
            tag("p", f"These are the {len(shown)} most confused of {len(classes)} classes.")
            if len(shown) < len(classes)
            else ""
        )
        return tag("div", note, tag("table", *rows, attributes='class="counts"'))

    def _scatter(self) -> list[Markup]:
        given = (self.data.y[self.rows, 0], self.answers[:, 0], printable(self.data.recipe.target.name))
        drawn = [Markup(charts.predicted_against_true(*given))]
        return drawn if self.data.recipe.target.last is None else [*drawn, Markup(charts.forecast(*given))]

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
                    place.replace(" ", "\N{NO-BREAK SPACE}", 1),
                    *pair,
                    contents or _thumbnail(self.data.x[self.rows[index]]),
                ]
            )
        return table(["Where", "True", "Predicted", "Input"], rows) if rows else tag("p", "There are none.")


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
