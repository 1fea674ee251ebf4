"""Users' text on its way out, where it must stay text."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

from jitnet.core import messages
from jitnet.data.tables.cells import plain_number


def printable(text: str) -> str:
    """With the characters that would steer a terminal spelled out."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda found: ascii(found[0])[1:-1], text)


def inert(text: str) -> str:
    """With an apostrophe before what a spreadsheet would take for a formula."""
    is_formula = len(text) > 1 and text.lstrip()[:1] in tuple("=+-@＝＋－＠") and math.isnan(plain_number(text))  # noqa: RUF001
    return f"'{text}" if is_formula else text


def csv_text(rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def say(text: str) -> None:
    messages.say(printable(text))
