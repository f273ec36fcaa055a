"""Reads the rows of an Excel workbook, for `formats.read_rows`.

The first sheet that has a header is turned into tab-separated lines and handed to `read_delimited`. A workbook
therefore gives the same events as its CSV export.
"""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from datetime import date
from functools import partial
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

from monitor.ingest.batch import Row
from monitor.ingest.files.delimited import HEADER_SEARCH_LINES, read_delimited
from monitor.ingest.files.expansion import MAX_ROW_BYTES, check_expansion
from monitor.ingest.files.headers import Headers

EXACT_DIGITS = 15
"""Excel rounds a number to this many digits, which would silently change a longer id."""
MAX_ROWS = 1 << 20
"""Excel's own limit on the rows of a sheet."""
MAX_RATIO = 100
"""The maximum ratio of a workbook's expanded size to its stored size."""
_REMEDY = "save it as CSV"
_BLOCK_BYTES = 1 << 20
_PARSED_PART = re.compile(r"worksheets/[^/]*$|sharedStrings|styles", re.IGNORECASE)
"""Matches the names of the archive's members that openpyxl parses as XML."""
_END_OF_ENTRY = re.compile(rb"[/:](?:row|si)>")
"""Matches the closing tag of a row or of a shared string."""


def read_workbook(file: IO[bytes], file_bytes: int, headers: Headers) -> Iterator[Row]:
    """Yield each data row, numbered as Excel numbers it. Raises ValueError for a damaged or oversized workbook."""
    try:
        yield from _read_first_sheet(file, file_bytes, headers)
    except (ValueError, OSError, MemoryError):
        raise
    except Exception as error:  # openpyxl can raise any type of exception on damaged XML
        raise ValueError(f"the workbook is damaged ({error!r}); save it again") from None


def _read_first_sheet(file: IO[bytes], file_bytes: int, headers: Headers) -> Iterator[Row]:
    from openpyxl import load_workbook

    try:
        _check_sizes(ZipFile(file), file_bytes)
        sheets = load_workbook(file, read_only=True, data_only=True, keep_links=False).worksheets
    except (BadZipFile, KeyError):
        raise ValueError("it is not an .xlsx workbook, or has a password") from None
    for sheet in sheets:
        # Some writers state a wrong size, which would cut the sheet short.
        sheet.reset_dimensions()
        top_rows = list(sheet.iter_rows(max_row=HEADER_SEARCH_LINES, values_only=True))
        if any(headers.knows(cell) for row in top_rows for cell in row if isinstance(cell, str)):
            lines = _as_lines(sheet.iter_rows(values_only=True), max(map(len, top_rows)), file_bytes)
            return read_delimited(lines, headers)
    raise ValueError(headers.if_none)


def _check_sizes(archive: ZipFile, file_bytes: int) -> None:
    """Raise ValueError if the archive expands too far, or has an XML entry that is too large to parse.

    The XML parser holds each row, each shared string and the whole list of styles in memory.
    """
    check_expansion(sum(part.file_size for part in archive.infolist()), file_bytes, MAX_RATIO, _REMEDY)
    for part in archive.infolist():
        if part.file_size > MAX_ROW_BYTES and _PARSED_PART.search(part.filename):
            with archive.open(part) as xml:
                entry_bytes = 0
                for block in iter(partial(xml.read, _BLOCK_BYTES), b""):
                    entry_bytes = 0 if _END_OF_ENTRY.search(block) else entry_bytes + len(block)
                    if entry_bytes >= MAX_ROW_BYTES:
                        raise ValueError(f"{part.filename} has an entry of over {MAX_ROW_BYTES >> 20} MiB; {_REMEDY}")


def _as_lines(rows: Iterable[tuple[Any, ...]], width: int, file_bytes: int) -> Iterator[str]:
    """Yield each row as a line of at least `width` cells.

    A workbook stores a string once however many cells have it, so the expansion limits are checked again on the lines.
    """
    expanded_bytes = 0
    for number, row in enumerate(rows, 1):
        if number > MAX_ROWS:
            raise ValueError(f"a sheet has over {MAX_ROWS:,} rows; {_REMEDY}")
        if not row:
            yield "\n"
            continue
        length = len(row) + sum(len(cell) for cell in row if isinstance(cell, str))
        if length > MAX_ROW_BYTES:
            raise ValueError(f"row {number} is longer than {MAX_ROW_BYTES >> 20} MiB")
        expanded_bytes += length
        check_expansion(expanded_bytes, file_bytes, MAX_RATIO, _REMEDY)
        yield _as_line(row, width, number)


def _as_line(row: tuple[Any, ...], width: int, number: int) -> str:
    cells = [cell.isoformat() if isinstance(cell, date) else cell for cell in row]
    for cell in cells:
        if isinstance(cell, int | float) and abs(cell) >= 10**EXACT_DIGITS:
            raise ValueError(
                f"row {number}: Excel has kept only {EXACT_DIGITS} digits of {cell}; store such ids as text"
            )
    line = io.StringIO()
    csv.writer(line, delimiter="\t").writerow([*cells, *[None] * (width - len(cells))])
    return line.getvalue()
