"""One page of HTML that needs no other file."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup, escape

from jitnet.runs.safe_text import printable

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


def escaped(value: Any) -> Markup:
    if isinstance(value, float):
        value = f"{value:.4g}" if abs(value) < 1e4 else f"{value:,.0f}"
    return value if isinstance(value, Markup) else escape(printable(str(value)))


def tag(name: str, *contents: Any, attributes: str = "") -> Markup:
    """The contents are escaped unless they are `Markup`. The attributes must never hold users' text."""
    return Markup(f"<{f'{name} {attributes}'.strip()}>{''.join(map(escaped, contents))}</{name}>")


def table(header: Sequence[Any], rows: Iterable[Sequence[Any]]) -> Markup:
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", tag("tr", *(tag("th", cell) for cell in header)), *body)


def metrics_table(rows: Mapping[str, Mapping[str, Any]]) -> Markup:
    names = list(dict.fromkeys(name for row in rows.values() for name, value in row.items() if np.ndim(value) == 0))
    return table(["", *names], ([label, *(row.get(name, "") for name in names)] for label, row in rows.items()))


def page(title: str, sections: Mapping[str, Sequence[Any]], notes: Sequence[str], summary: str, config: str) -> str:
    """Sections without contents are left out."""
    last = {"Data": [tag("ul", *(tag("li", note) for note in notes))], "Model": [tag("pre", summary)]}
    every = {**sections, **last, "Config": [tag("pre", config)]}
    head = Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">')
    body = [tag("section", tag("h2", name), *contents) for name, contents in every.items() if contents]
    halves = tag("head", head, tag("title", title), tag("style", Markup(_STYLE))), tag("body", tag("h1", title), *body)
    return Markup("<!DOCTYPE html>\n") + tag("html", *halves, attributes='lang="en"')
