"""CSV and its kin. Every cell is read as text, so that an id keeps its zeros and its digits."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from monitor.ingest.batch import Row, Unreadable
from monitor.ingest.files.expansion import LONGEST_ROW
from monitor.ingest.files.headers import Headers
from monitor.ingest.parse import readings

SAMPLE_LINES = 2000
SAMPLE_CHARACTERS = 8 << 20
HEADER_WITHIN = 20
LONGEST_CELL = 1 << 20
MAX_COLUMNS = 20_000
CHARACTERS_PER_VALUE = 16
_DELIMITERS = ",;\t|"
_TOTALS = re.compile(r"((grand )?totals?|sum|summe|gesamt|average):?", re.IGNORECASE)
_AMBIGUOUS = re.compile(r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2}[.,]\d{3}")


def read_delimited(text: Iterator[str], headers: Headers) -> Iterator[Row]:
    """Each row with the line that it starts on. Blank rows, and a title above the header, are passed over."""
    rows = _rows(text, headers)
    if last := next(rows, None):
        for row in rows:
            yield last
            last = row
        yield _unless_totals(last)


def _unless_totals(row: Row) -> Row:
    """A spreadsheet's last row may hold sums, which would pass for one huge event."""
    line, content, size = row
    cells = [cell for cell in content.values() if cell] if isinstance(content, dict) else []
    if cells and _TOTALS.fullmatch(cells[0]):
        return (
            line,
            Unreadable("bad_row", f"the last row starts with {cells[0]}, so it is no event", ",".join(cells)),
            size,
        )
    return row


def _rows(text: Iterator[str], headers: Headers) -> Iterator[Row]:
    csv.field_size_limit(LONGEST_CELL)
    sample = list(_sample(text))
    if any("\0" in line for line in sample[:1]):
        raise ValueError("it is not UTF-8 text; save it with the UTF-8 encoding")
    line, length = 1, 0

    def measured(lines: Iterable[str]) -> Iterator[str]:
        """Quoted cells let one row run over any number of lines."""
        nonlocal length
        for each in lines:
            if (length := length + len(each)) > LONGEST_ROW:
                raise ValueError(f"the row at line {line} is longer than {LONGEST_ROW >> 20} MiB")
            yield each

    try:
        title_lines, delimiter = _find_header(sample, headers)
        # Strict, or a quotation mark that is left open would swallow the rows after it.
        lines = measured(chain(sample[title_lines:], text))
        body = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        header = next(body)
        if len(header) > MAX_COLUMNS:
            raise ValueError(f"it has {len(header):,} columns, and the limit is {MAX_COLUMNS:,}")
        names = headers.rename(header)
        numeric = [at for at, name in enumerate(names) if name in headers.numeric]
        marks = _decimal_marks(sample[title_lines:], delimiter, numeric)
        line, length = title_lines + body.line_num + 1, 0
        for cells in body:
            size = max(len(cells), length // CHARACTERS_PER_VALUE)
            if len(cells) < len(names) or any(cells[len(names) :]):
                if "".join(cells).strip():
                    detail = f"the row has {len(cells)} cells, and the header has {len(names)}"
                    yield line, Unreadable("bad_row", detail, delimiter.join(cells)), size
            elif any(cells) and cells != header:
                if marks and (doubt := _settle_numbers(cells, marks)):
                    yield line, Unreadable("bad_row", doubt, delimiter.join(cells)), size
                else:
                    yield line, {name: cell.strip() or None for name, cell in zip(names, cells, strict=False)}, size
            line, length = title_lines + body.line_num + 1, 0
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; is a quotation mark left open?") from None


def _sample(lines: Iterator[str]) -> Iterator[str]:
    length = 0
    for line in islice(lines, SAMPLE_LINES):
        yield line
        if (length := length + len(line)) > SAMPLE_CHARACTERS:
            return


def _find_header(sample: list[str], headers: Headers) -> tuple[int, str]:
    """The early line and the delimiter that give the most names that are looked for."""

    def count_known(line: str, delimiter: str) -> int:
        cells = next(csv.reader([line[:LONGEST_CELL]], delimiter=delimiter, skipinitialspace=True), [])
        return sum(map(headers.knows, cells[:MAX_COLUMNS]))

    known = {
        (at, delimiter): count_known(line, delimiter)
        for at, line in enumerate(sample[:HEADER_WITHIN])
        for delimiter in _DELIMITERS
    }
    if not any(known.values()):
        raise ValueError(headers.if_none)
    return max(known, key=known.__getitem__)


def _decimal_marks(lines: list[str], delimiter: str, numeric: list[int]) -> dict[int, dict[str, str | None]]:
    """Says by column how to read 1,234 and 1.234: from the mark in the cell to the decimal mark, or None if unknown.

    A mark separates thousands only in a column where another number shows that it does, as 1,234.5 and 1.234.567 do.
    Otherwise a comma is decimal if any column has a number such as 0,5, or if semicolons separate the cells.
    """
    rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    decimal: dict[int, set[str]] = {at: set() for at in numeric}
    grouping: dict[int, set[str]] = {at: set() for at in numeric}
    has_commas = False
    for at in numeric:
        for cell in {row[at] for row in rows if at < len(row)}:
            found = readings(cell) if "," in cell or "." in cell else {}
            has_commas |= "," in cell and "," in found and (delimiter == ";" or len(found) == 1)
            if len(found) == 1:
                decimal[at] |= found.keys()
                grouping[at] |= {*cell} & {",", "."} - found.keys()
    marks: dict[int, dict[str, str | None]] = {}
    for at in numeric:
        if grouping[at] and len(decimal[at]) == 1:
            marks[at] = dict.fromkeys(",.", *decimal[at])
        elif has_commas or delimiter == ";":
            marks[at] = {",": None if decimal[at] == {"."} else ",", ".": None if has_commas else "."}
    return marks


def _settle_numbers(cells: list[str], marks: dict[int, dict[str, str | None]]) -> str | None:
    """Rewrites the cells such as 1,234 as plain numbers. Returns what is wrong, if one could still mean two things."""
    for at, by_mark in marks.items():
        if _AMBIGUOUS.fullmatch(cell := cells[at].strip()):
            if not (mark := by_mark[cell[-4]]):
                meanings = " or ".join(sorted(readings(cell).values()))
                return f"{cell} may be {meanings}; save the file without thousands separators"
            cells[at] = readings(cell)[mark]
    return None
