"""What `jitnet embed` reads and writes, a piece at a time."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jitnet.core.errors import ArgumentError, DataError, FileFormatError
from jitnet.data.tables.cells import TextStyle
from jitnet.data.tables.files import TableFile, opened_as_text
from jitnet.pretrained.encoder import Encoder, Text, progress_bar
from jitnet.runs.safe_text import csv_text, inert
from jitnet.storage.files import atomic_file

_TABLES = {".csv", ".tsv", ".parquet", ".xlsx", ".xls", ".ods"}


def texts_in(
    path: Path, columns: Sequence[str], style: TextStyle, skipped: Counter[str] | None = None
) -> Iterator[Text]:
    """An empty line or cell is an empty text, so that row i of the result is that of line or row i.

    `skipped` counts a table's lines that are no rows, by their kind.
    """
    if not path.is_file():
        raise ArgumentError(f"{path} is not a regular file, and cannot be read twice. Save the texts to a file first.")
    if columns:
        for piece in TableFile(path, style, columns, columns).pieces():
            if skipped is not None:
                skipped.update(piece.skipped)
            cells = [piece[name].text_of_each() for name in columns]
            yield from zip(*cells, strict=True) if len(cells) > 1 else cells[0]
        return
    if _TABLES.intersection(suffix.lower() for suffix in path.suffixes[-2:]):
        raise ArgumentError(f"{path} is a table, so name its column of text with --column.")
    with opened_as_text(path, style.encoding, is_packed=path.suffix == ".gz") as file:
        for line in file:
            if "\0" in line:
                raise FileFormatError(
                    f"{path} holds NUL characters. If it is UTF-16, say so with --encoding utf-16-le."
                )
            yield line.removesuffix("\n")


def write_embeddings(encoder: Encoder, texts: Iterable[Text], count: int, prompt: str, out: Path) -> int:
    """Returns how many of the texts were cut."""
    cut, done, is_csv = 0, 0, out.suffix.lower() == ".csv"
    with atomic_file(out) as file, progress_bar(count) as advance:
        if is_csv:
            names = encoder.labels or [f"embedding_{index}" for index in range(encoder.width)]
            file.write(csv_text([[*map(inert, names)]]).encode())
        else:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<f4", "fortran_order": False, "shape": (count, encoder.width)}
            )
        for rows, cut_here in encoder._in_batches(texts, prompt):
            if is_csv:
                np.savetxt(file, rows, "%.9g", ",")
            else:
                file.write(rows.astype("<f4").tobytes())
            cut, done = cut + cut_here, done + len(rows)
            advance(len(rows))
        if done != count:
            raise DataError(f"The file changed while it was read: it had {count:,} texts, and then {done:,}.")
    return cut
