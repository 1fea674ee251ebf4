"""Tables from files, a piece at a time. CSV and Parquet go through DuckDB.

Columns are known to SQL only by their positions, and all else that comes from the user is a parameter.
"""

import codecs
import contextlib
import functools
import glob
import gzip
import io
import itertools
import re
import tempfile
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from jitnet.core.errors import ArgumentError, FileFormatError, UnknownNameError
from jitnet.core.threads import get_threads
from jitnet.data.tables import workbooks
from jitnet.data.tables.cells import LARGEST_EXACT, TextStyle
from jitnet.data.tables.layout import Layout, find_layout, has_more_cells, records, with_tabs
from jitnet.data.tables.odd_rows import refuse_swallowed_rows, without_other_rows
from jitnet.data.tables.table import Column, Table, position_of
from jitnet.data.tables.wide import parse_wide
from jitnet.storage.files import PathLike, explained

_PIECE_CHARACTERS = 12 << 20
_SAMPLE_CHARACTERS = 1 << 20
_PIECE_CELLS = 1 << 21
_MOST_READERS = 3
_MOST_COLUMNS = 256  # in one query
_NUMERIC_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\)")


def _connect() -> Any:
    import duckdb

    settings = {"threads": 1, "autoinstall_known_extensions": False, "autoload_known_extensions": False}
    return duckdb.connect(config=settings)  # type: ignore[arg-type]


def _number_in(text: str, decimal: str) -> str:
    """SQL for `cells.plain_number`. Beside decimal commas a point may group thousands, which is left to Python."""
    if decimal == ",":
        text = f"if(contains({text}, '.'), NULL, replace({text}, ',', '.'))"
    return f"if(contains({text}, '_'), NULL, TRY_CAST({text} AS DOUBLE))"


def _is_whole_code(index: int) -> str:
    """SQL for `cells.is_whole_code`. The pattern is slow, so it gets only the cells that may match."""
    number, text = f"n{index}", f"c{index}::VARCHAR"
    may_match = f"abs({number}) >= {LARGEST_EXACT} OR ({number} = floor({number}) AND {text} < '1' AND {text} != '0')"
    return rf"if({may_match}, regexp_full_match({text}, ' *(0\d+|-?\d{{16,}}) *'), false)"


def _is_spelled(index: int, kind: str, is_asked: bool) -> str:
    """SQL for whether a number of a column of this type keeps its text too."""
    if kind in ("FLOAT", "DOUBLE"):
        return "false"
    if _NUMERIC_TYPE.fullmatch(kind):
        return f"abs(n{index}) >= {LARGEST_EXACT}"
    return "true" if is_asked else _is_whole_code(index)


def _fetch(
    connection: Any,
    source: str,
    parameters: dict[str, Any],
    numbers: list[str],
    spelled: list[str],
    names: list[str],
    more: str = "",
) -> tuple[list[Column], dict[str, Any]]:
    """`source` has the columns c0, c1 and so on, and the lists have SQL for each one's number and `_is_spelled`."""
    inner = ", ".join(f"{number} AS n{i}" for i, number in enumerate(numbers))
    outer = ", ".join(
        f"if(isfinite(n{i}), n{i}, 'nan'::DOUBLE) AS n{i}, "
        f"CASE WHEN NOT coalesce(isfinite(n{i}), false) THEN nullif(trim(c{i}::VARCHAR), '') "
        f"WHEN {spelled[i]} "
        f"THEN replace(trim(c{i}::VARCHAR), ',', '.') END AS t{i}"
        for i in range(len(numbers))
    )
    connection.execute("SET enable_progress_bar = false")
    result = connection.execute(f"SELECT {outer}{more} FROM (SELECT *, {inner} FROM {source})", parameters).fetchnumpy()
    columns = []
    for i, name in enumerate(names):
        texts = result.pop(f"t{i}")
        rows = np.flatnonzero(~np.ma.getmaskarray(texts))
        columns.append(Column.of(name, result.pop(f"n{i}"), rows, np.ma.getdata(texts)[rows]))
    return columns, result


@contextlib.contextmanager
def opened_as_text(path: PathLike, encoding: str, is_packed: bool) -> Iterator[IO[str]]:
    opener = gzip.open if is_packed else open
    try:
        codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    except LookupError:
        raise ArgumentError(f"There is no encoding {encoding!r}. Common ones are utf-8, cp1252 and utf-16.") from None
    try:
        with explained("read", path), opener(path, "rt", encoding=codec) as file:
            yield file
    except UnicodeError as error:
        raise FileFormatError(
            f"{path} is not {encoding.upper()} text ({getattr(error, 'reason', error)}). Name its encoding "
            "with --encoding, such as --encoding cp1252 for Western European Windows or --encoding utf-16."
        ) from None
    except (EOFError, zlib.error) as error:
        raise FileFormatError(f"{path} is a damaged or incomplete gzip file ({error}).") from None


@dataclass(frozen=True)
class TableFile:
    """`as_text` are columns whose numbers are to keep their spelling too. For the next two, see `find_layout`."""

    path: PathLike
    style: TextStyle
    as_text: Sequence[str | int] = ()
    known_names: Sequence[str] = ()
    usual_decimal: str | None = None
    unnamed_as_text: Sequence[int] = ()  # where those columns may lie if the file has no header

    @property
    def _source(self) -> str:
        return str(self.path)

    def pieces(self) -> Iterator[Table]:
        """At least one, and each of bounded size unless it is a workbook's sheet."""
        import duckdb

        with explained("read", self.path), open(self.path, "rb") as file:
            magic = file.read(4)
        if magic in workbooks.MAGIC:
            yield workbooks.read_sheet(self.path, self.style, self.known_names, self.usual_decimal)
            return
        if self.style.sheet is not None:
            raise ArgumentError(f"--sheet is for workbooks, and {self.path} is not one.")
        try:
            yield from self._parquet_pieces() if magic == b"PAR1" else self._text_pieces(magic[:2] == b"\x1f\x8b")
        except duckdb.Error as error:
            raise FileFormatError(f"{self._source} cannot be read as a table: {str(error).splitlines()[0]}") from None

    def _text_positions(self, names: list[str]) -> list[int]:
        found = []
        for wanted in self.as_text:
            with contextlib.suppress(UnknownNameError):  # for whoever needs the column to say
                found.append(position_of(wanted, names, self._source))
        return found

    def _parquet_pieces(self) -> Iterator[Table]:
        path = {"path": glob.escape(str(Path(self.path).resolve()))}
        whole = "read_parquet($path, hive_partitioning = false)"
        decimal = self.style.decimal or self.usual_decimal or "."  # of the numbers that are stored as text
        with _connect() as connection:
            connection.execute("SET TimeZone = 'UTC'")  # and not this machine's, for the times that have a zone
            described = connection.execute(f"DESCRIBE SELECT * FROM {whole}", path).fetchall()
            ((count,),) = connection.execute(f"SELECT count(*) FROM {whole}", path).fetchall()
            if not count:
                raise FileFormatError(f"{self.path} has no rows of data.")
            names = [" ".join(name.split()) for name, *_ in described]
            kinds, as_text = [kind for _, kind, *_ in described], self._text_positions(names)

            def fetch(block: range, parameters: dict[str, Any]) -> list[Column]:
                picked = ", ".join(f"#{position + 1} AS c{i}" for i, position in enumerate(block))
                source = f"(SELECT {picked} FROM {whole} LIMIT $rows OFFSET $start)"
                numbers = [
                    f"c{i}::DOUBLE" if _NUMERIC_TYPE.fullmatch(kinds[p]) else _number_in(f"c{i}::VARCHAR", decimal)
                    for i, p in enumerate(block)
                ]
                spelled = [_is_spelled(i, kinds[p], p in as_text) for i, p in enumerate(block)]
                return _fetch(connection, source, parameters, numbers, spelled, names[block.start : block.stop])[0]

            blocks = [range(len(names))[first : first + _MOST_COLUMNS] for first in range(0, len(names), _MOST_COLUMNS)]
            for start in range(0, count, rows := max(1, _PIECE_CELLS // len(names))):
                columns = [column for block in blocks for column in fetch(block, path | {"rows": rows, "start": start})]
                rows_read = start + np.arange(len(columns[0].numbers))
                table = Table(self._source, columns, rows_read, lambda row: f"row {row + 1}", decimal=decimal)
                yield replace(table, shows_decimal=bool(self.style.decimal))

    def _text_pieces(self, is_packed: bool) -> Iterator[Table]:
        with opened_as_text(self.path, self.style.encoding, is_packed) as file:
            layout = find_layout(
                self._source,
                _whole_records(file, _SAMPLE_CHARACTERS),
                self.style,
                self.known_names,
                self.usual_decimal,
            )

        @functools.cache
        def all_lines() -> np.ndarray:
            with opened_as_text(self.path, self.style.encoding, is_packed) as file:
                found = records(itertools.islice(file, layout.first_line, None), layout.separator)
                return np.fromiter((line for line, row in found if row or len(layout.names) == 1), np.int64)

        def place(record: int) -> str:
            """Until a record spans lines or an empty line is passed over, there is no need to read the file again."""
            line = record if record < one_to_a_line or record >= len(all_lines()) else all_lines()[record]
            return f"line {layout.first_line + 1 + line}"

        done = one_to_a_line = 0
        for columns, flags, lines in self._parsed(layout, is_packed):
            count = len(flags["is_long"])
            one_to_a_line += count * (one_to_a_line == done and lines == count)
            table = Table(self._source, columns, done + np.arange(count), place, layout.has_header, layout.decimal)
            table = replace(table, shows_decimal=layout.shows_decimal)
            if lines > count:
                refuse_swallowed_rows(table, layout.separator)
            yield without_other_rows(
                table, layout, flags["is_short"], flags["is_long"], layout.rows_above * (done == 0)
            )
            done += count

    def _parsed(self, layout: Layout, is_packed: bool) -> Iterator[tuple[list[Column], dict[str, Any], int]]:
        """DuckDB gets plain UTF-8 with plain line ends, in files of its own. Several are read at once.

        Yields the columns of each, which of its rows are short or long, and its count of lines.
        """
        width = len(layout.names)
        as_text = [*self._text_positions(layout.names), *(() if layout.has_header else self.unnamed_as_text)]
        readers = min(get_threads(), _MOST_READERS)
        numbers = [_number_in(f"c{i}", layout.decimal) for i in range(width)]
        spelled = [_is_spelled(i, "VARCHAR", i in as_text) for i in range(width)]
        source = (
            "read_csv($path, auto_detect = false, header = false, delim = $separator, quote = '\"', escape = '\"', "
            "new_line = '\\n', nullstr = chr(1), null_padding = true, strict_mode = false, parallel = false, "
            f"buffer_size = {4 * _PIECE_CHARACTERS}, columns = { ({f'c{i}': 'VARCHAR' for i in range(width + 1)}) })"
        )
        flags = f", c{width - 1} IS NULL AS is_short, coalesce(trim(c{width}) != '', false) AS is_long"
        flags += f", c{width} IS NOT NULL AS has_more"

        def parse(path: Path, piece: str) -> tuple[list[Column], dict[str, Any], int]:
            piece = with_tabs(piece) if layout.is_spaced else piece
            if width == 1:  # an empty line is then an empty cell, which DuckDB would pass over without a count
                piece = re.sub(r'(?m)^(?:(?:"[^"]*")+|(?=\n))', lambda found: found[0] or '""', piece)
            lines = piece.count("\n") + (not piece.endswith("\n"))
            if width > _MOST_COLUMNS:
                return *parse_wide(piece, layout, as_text), lines
            with explained("write", path):
                path.write_bytes(piece.encode())
            with connection.cursor() as cursor:
                parameters = {"path": glob.escape(str(path)), "separator": layout.separator}
                columns, found = _fetch(cursor, source, parameters, numbers, spelled, layout.names, flags)
            path.unlink()
            if (found["has_more"] & ~found["is_long"]).any():  # DuckDB has seen only one cell more, which is empty
                rows = (row for _, row in records(io.StringIO(piece), layout.separator) if row or width == 1)
                is_long = [has_more_cells(row, width) for row in rows]
                found["is_long"] = np.array(is_long) if len(is_long) == len(found["is_long"]) else found["is_long"]
            return columns, found, lines

        with (
            opened_as_text(self.path, self.style.encoding, is_packed) as file,
            tempfile.TemporaryDirectory() as folder,
            _connect() as connection,
            ThreadPoolExecutor(readers) as pool,
        ):
            deque(itertools.islice(file, layout.first_line), 0)
            waiting: deque[Future[Any]] = deque()
            for number, piece in enumerate(iter(lambda: _whole_records(file, _PIECE_CHARACTERS), "")):
                waiting.append(pool.submit(parse, Path(folder, f"{number}.csv"), piece))
                if len(waiting) > readers:
                    yield waiting.popleft().result()
            yield from (each.result() for each in waiting)


def _whole_records(file: IO[str], size: int) -> str:
    """About this many characters, up to the end of a line that is not inside quotes."""
    parts = [file.read(size), file.readline()]
    quotes = sum(part.count('"') for part in parts)
    while quotes % 2 and parts[-1] and len(parts) < 1000:  # a lone quote, as in 5", is never closed
        parts.append(file.readline())
        quotes += parts[-1].count('"')
    return "".join(parts)
