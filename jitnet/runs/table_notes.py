"""What a run says of how it has read a table."""

from jitnet.data import splits
from jitnet.data.tables.features import MOST_CATEGORIES, TableInputs
from jitnet.data.tables.roles import Role
from jitnet.data.tables.table import Table
from jitnet.runs.config import Config

NAMES_SHOWN = 30


def describe_rows(table: Table, split: splits.Split, skipped: dict[str, int], config: Config) -> str:
    how = "the last in time" if config.window else "whole groups" if config.group is not None else "at random"
    text = f"Rows: {sum(map(len, split)):,} used, of which {len(split[1]):,} are held out for validation ({how})"
    reasons = ", ".join(f"{count:,} ({kind})" for kind, count in skipped.items() if count)
    return (
        text
        + f"; skipped {reasons}" * bool(reasons)
        + "; no header" * (not table.has_header)
        + "; decimal commas" * (table.decimal == ",")
    )


def describe_columns(roles: dict[str, Role], inputs: TableInputs) -> list[str]:
    remarks = {name: [role.remark] for name, role in roles.items()}
    for number in inputs.numbers:
        remarks[number.column].append("some missing" * number.flagged)
    for category in inputs.categories:
        remarks[category.column].insert(
            0, f"{'the commonest ' * (len(category.values) == MOST_CATEGORIES)}{len(category.values)}"
        )
    lines = []
    for title, kind in {"Numbers": "number", "Categories": "category", "Dates": "date", "Left out": "left out"}.items():
        own = {name: ", ".join(filter(None, remarks[name])) for name, role in roles.items() if role.kind == kind}
        names = [f"{name} ({remark})" if remark else name for name, remark in own.items()]
        more = len(names) - NAMES_SHOWN if kind == "number" else 0
        if names:
            lines.append(
                f"{title}: {', '.join(names[:NAMES_SHOWN]) + f' and {more} more' if more > 0 else ', '.join(names)}"
            )
    return lines
