"""Reads the rows of CSV and other delimited text, for `formats.read_rows`.

The standard library's `csv` splits the cells. Every cell stays text, so the id `007` keeps its zeros and a long id
keeps its digits. This module adds what depends on the model's settings: it finds the header by the column names that
the model reads, and it infers each numeric column's decimal mark.

DuckDB's sniffer cannot find the header, because it judges by the number of cells alone. It mistakes a title for the
header if a spreadsheet has padded the title with commas, and one row with an extra cell can make it skip all rows
above. Arrow's reader drops the rows after an unclosed quotation mark without an error.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from monitor.ingest.batch import Row, Unreadable
from monitor.ingest.files.expansion import MAX_ROW_BYTES
from monitor.ingest.files.headers import Headers
from monitor.ingest.parse import number_readings

NOT_UTF8_MESSAGE = "it is not UTF-8 text; save it with the UTF-8 encoding"
HEADER_SEARCH_LINES = 20
SAMPLE_LINES = 2000
SAMPLE_CHARACTERS = 8 << 20
"""Decimal marks are inferred from the start of a file, up to SAMPLE_LINES lines or this many characters."""
MAX_CELL_LENGTH = 1 << 20
MAX_COLUMNS = 20_000
CHARACTERS_PER_VALUE = 16
"""Converts a row's length to an estimate of its number of values, by which batches are sized."""

_DELIMITERS = ",;\t|"
_TOTALS_LABEL = re.compile(r"((grand )?totals?|sum|summe|gesamt|average):?", re.IGNORECASE)
_AMBIGUOUS_NUMBER = re.compile(r"[-+\N{MINUS SIGN}]?[1-9]\d{0,2}[.,]\d{3}")
"""Matches 1,234 and 1.234, whose separator may be a decimal mark or a thousands separator."""

_DecimalMarks = dict[str, str | None]
"""For one column, maps the separator in an ambiguous number to the decimal mark to read it with, or None if unknown."""


def read_delimited(lines: Iterator[str], headers: Headers) -> Iterator[Row]:
    """Yield each data row, numbered by the line that it starts on.

    Lines above the header, blank rows and repeats of the header are skipped. A malformed row is yielded as
    `Unreadable`. Raises ValueError if the rest of the file cannot be read.
    """
    rows = _read_rows(lines, headers)
    if last := next(rows, None):
        for row in rows:
            yield last
            last = row
        yield _reject_if_totals(last)


def _reject_if_totals(row: Row) -> Row:
    """Mark a spreadsheet's last row as unreadable if it holds totals, which would pass for one huge event."""
    line, content, size = row
    cells = [cell for cell in content.values() if cell] if isinstance(content, dict) else []
    if not cells or not _TOTALS_LABEL.fullmatch(cells[0]):
        return row
    detail = f"the last row starts with {cells[0]}, so it is taken for totals and not for an event"
    return line, Unreadable("bad_row", detail, ",".join(cells)), size


def _read_rows(lines: Iterator[str], headers: Headers) -> Iterator[Row]:
    csv.field_size_limit(MAX_CELL_LENGTH)
    sample = list(_take_sample(lines))
    # UTF-16 without a byte order mark decodes as UTF-8 without an error, with a NUL beside each letter.
    if sample and "\0" in sample[0]:
        raise ValueError(NOT_UTF8_MESSAGE)
    line, row_length = 1, 0

    def limit_row_length(texts: Iterable[str]) -> Iterator[str]:
        """Yield the lines, and raise ValueError if a row gets too long. Quoted cells let a row span many lines."""
        nonlocal row_length
        for text in texts:
            row_length += len(text)
            if row_length > MAX_ROW_BYTES:
                raise ValueError(f"the row at line {line} is longer than {MAX_ROW_BYTES >> 20} MiB")
            yield text

    try:
        title_lines, delimiter = _find_header(sample, headers)
        sample = sample[title_lines:]
        # Without `strict`, an unclosed quotation mark would swallow the rows after it.
        reader = csv.reader(
            limit_row_length(chain(sample, lines)), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        header = next(reader)
        if len(header) > MAX_COLUMNS:
            raise ValueError(f"it has {len(header):,} columns, and the limit is {MAX_COLUMNS:,}")
        names = headers.rename(header)
        numeric_columns = [column for column, name in enumerate(names) if name in headers.numeric]
        decimal_marks = _infer_decimal_marks(sample, delimiter, numeric_columns)
        line, row_length = title_lines + reader.line_num + 1, 0
        for cells in reader:
            size = max(len(cells), row_length // CHARACTERS_PER_VALUE)
            if len(cells) < len(names) or any(cells[len(names) :]):
                if "".join(cells).strip():
                    detail = f"the row has {len(cells)} cells, and the header has {len(names)}"
                    yield line, Unreadable("bad_row", detail, delimiter.join(cells)), size
            elif any(cells) and cells != header:
                try:
                    for column, marks in decimal_marks.items():
                        cells[column] = _disambiguate_number(cells[column], marks)
                except ValueError as error:
                    yield line, Unreadable("bad_row", str(error), delimiter.join(cells)), size
                else:
                    yield line, {name: cell.strip() or None for name, cell in zip(names, cells, strict=False)}, size
            line, row_length = title_lines + reader.line_num + 1, 0
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; is a quotation mark left open?") from None


def _take_sample(lines: Iterator[str]) -> Iterator[str]:
    length = 0
    for line in islice(lines, SAMPLE_LINES):
        yield line
        length += len(line)
        if length > SAMPLE_CHARACTERS:
            return


def _find_header(sample: list[str], headers: Headers) -> tuple[int, str]:
    """Return the index of the header line and the delimiter: the pair that finds the most wanted columns.

    The earliest line wins a tie.
    """

    def count_wanted(line: str, delimiter: str) -> int:
        cells = next(csv.reader([line[:MAX_CELL_LENGTH]], delimiter=delimiter, skipinitialspace=True), [])
        return sum(map(headers.knows, cells[:MAX_COLUMNS]))

    counts = {
        (index, delimiter): count_wanted(line, delimiter)
        for index, line in enumerate(sample[:HEADER_SEARCH_LINES])
        for delimiter in _DELIMITERS
    }
    if not any(counts.values()):
        raise ValueError(headers.if_none)
    return max(counts, key=counts.__getitem__)


def _infer_decimal_marks(sample: list[str], delimiter: str, numeric_columns: list[int]) -> dict[int, _DecimalMarks]:
    """Decide for each numeric column how to read 1,234 and 1.234, from the file's unambiguous numbers.

    A separator groups thousands only in a column where another number shows that it does, as 1,234.5 and 1.234.567 do.
    Otherwise a comma is a decimal mark if any column has a number such as 0,5, or if the delimiter is a semicolon.
    A column that is left out of the result is read like the numbers of any other event.
    """
    rows = list(csv.reader(sample, delimiter=delimiter, skipinitialspace=True))
    decimal: dict[int, set[str]] = {column: set() for column in numeric_columns}
    grouping: dict[int, set[str]] = {column: set() for column in numeric_columns}
    has_decimal_commas = False
    for column in numeric_columns:
        for cell in {row[column] for row in rows if column < len(row)}:
            readings = number_readings(cell) if "," in cell or "." in cell else {}
            has_decimal_commas |= "," in cell and "," in readings and (delimiter == ";" or len(readings) == 1)
            if len(readings) == 1:
                decimal[column] |= readings.keys()
                grouping[column] |= {*cell} & {",", "."} - readings.keys()
    marks: dict[int, _DecimalMarks] = {}
    for column in numeric_columns:
        if grouping[column] and len(decimal[column]) == 1:
            marks[column] = dict.fromkeys(",.", *decimal[column])
        elif has_decimal_commas or delimiter == ";":
            marks[column] = {",": None if decimal[column] == {"."} else ",", ".": None if has_decimal_commas else "."}
    return marks


def _disambiguate_number(cell: str, marks: _DecimalMarks) -> str:
    """Rewrite a cell such as 1,234 as a plain number. Raises ValueError if it could still mean two numbers."""
    text = cell.strip()
    if not _AMBIGUOUS_NUMBER.fullmatch(text):
        return cell
    # An ambiguous number ends in its separator and three digits.
    readings, separator = number_readings(text), text[-4]
    if decimal_mark := marks[separator]:
        return readings[decimal_mark]
    meanings = " or ".join(sorted(readings.values()))
    raise ValueError(f"{text} may be {meanings}; save the file without thousands separators")
