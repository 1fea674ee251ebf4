"""What a run says of how it has read a table."""

from collections.abc import Mapping

import numpy as np

from jitnet.data import splits
from jitnet.data.tables.cells import number_text
from jitnet.data.tables.features import MOST_CATEGORIES, TableInputs
from jitnet.data.tables.roles import Role
from jitnet.data.tables.table import Table

NAMES_SHOWN = 30


def describe_rows(table: Table, split: splits.Split, folds: int, how: str, skipped: dict[str, int]) -> str:
    uses = [f"of which {len(split[1]):,} are held out for validation"] if len(split[1]) or not folds else []
    if folds:
        uses.append(f"{'the rest ' if uses else ''}in {folds} folds, each held out from one model")
    text = f"Rows: {sum(map(len, split)):,} used, {', '.join(uses)} ({how})"
    return text + describe_reading(table, skipped)


def describe_reading(table: Table, skipped: Mapping[str, int]) -> str:
    reasons = ", ".join(f"{count:,} ({kind})" for kind, count in skipped.items() if count)
    notes = [
        f"skipped {reasons}" if reasons else "",
        "" if table.has_header else "no header",
        "decimal commas" if table.decimal == "," else "",
        table.remark,
    ]
    return "".join(f"; {note}" for note in notes if note)


def describe_columns(table: Table, roles: dict[str, Role], inputs: TableInputs) -> list[str]:
    remarks = {name: [role.remark] for name, role in roles.items()}
    for number in inputs.numbers:
        remarks[number.column].append("some missing" if number.flagged else "")
    for category in inputs.categories:
        count = len(category.values)
        is_cut = count >= MOST_CATEGORIES and len(table[category.column].categories(inputs.missing)[1]) > count
        remarks[category.column].insert(0, f"the commonest {count}" if is_cut else str(count))
    lines = []
    titles = {"number": "Numbers", "category": "Categories", "date": "Dates", "text": "Text", "left out": "Left out"}
    for kind, title in titles.items():
        own = {name: ", ".join(filter(None, remarks[name])) for name, role in roles.items() if role.kind == kind}
        names = [f"{name} ({remark})" if remark else name for name, remark in own.items()]
        more = len(names) - NAMES_SHOWN if kind == "number" else 0
        if names:
            lines.append(
                f"{title}: {', '.join(names[:NAMES_SHOWN]) + f' and {more} more' if more > 0 else ', '.join(names)}"
            )
    return lines + _describe_stand_ins(table, roles, inputs)


def _describe_stand_ins(table: Table, roles: Mapping[str, Role], inputs: TableInputs) -> list[str]:
    targets = {name: [each.value for each in found if each.cells] for name, found in table.stand_ins.items()}
    # A resumed run goes by its stored inputs, which may have fewer than the roles.
    stored = {each.column: [v for v in roles[each.column].stand_ins if v in each.stand_ins] for each in inputs.numbers}
    columns: dict[str, list[str]] = {}
    for name, values in (stored | targets).items():
        for value in values:
            text = str(np.datetime64(int(value // 1), "D")) if name in inputs.date_orders else number_text(value)
            columns.setdefault(text, []).append(f"the target {name}" if name in targets else name)
    found = [
        f"{text} in {', '.join(names[:5])}" + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")
        for text, names in columns.items()
    ]
    if not found:
        return []
    return [f'Taken as missing values: {"; ".join(found)}. To keep them as they are, add --missing=""']
