"""An Excel workbook, as the lines that its first sheet with a header would have as text."""

import csv
import io
import re
from collections.abc import Iterable, Iterator
from datetime import date
from functools import partial
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

from monitor.ingest.batch import Row
from monitor.ingest.files.delimited import HEADER_WITHIN, read_delimited
from monitor.ingest.files.expansion import LONGEST_ROW, require_ratio
from monitor.ingest.files.headers import Headers

EXACT_DIGITS = 15
MAX_ROWS = 1 << 20
"""As in Excel."""
RATIO = 100
_REMEDY = "save it as CSV"
_BLOCK = 1 << 20
_PARSED_PART = re.compile(r"worksheets/[^/]*$|sharedStrings|styles", re.IGNORECASE)
_END_OF_ENTRY = re.compile(rb"[/:](?:row|si)>")


def read_workbook(file: IO[bytes], size: int, headers: Headers) -> Iterator[Row]:
    """`size` is the file's, in bytes."""
    try:
        yield from _read(file, size, headers)
    except (ValueError, OSError, MemoryError):
        raise
    except Exception as error:  # openpyxl raises whatever damaged XML leads it into
        raise ValueError(f"the workbook is damaged ({error!r}); save it again") from None


def _read(file: IO[bytes], size: int, headers: Headers) -> Iterator[Row]:
    from openpyxl import load_workbook

    try:
        _measure(ZipFile(file), size)
        sheets = load_workbook(file, read_only=True, data_only=True, keep_links=False).worksheets
    except (BadZipFile, KeyError):
        raise ValueError("it is no .xlsx workbook, or has a password") from None
    for sheet in sheets:
        # Some writers state a wrong size, which would cut the sheet short.
        sheet.reset_dimensions()
        top = list(sheet.iter_rows(max_row=HEADER_WITHIN, values_only=True))
        if any(headers.knows(cell) for row in top for cell in row if isinstance(cell, str)):
            return read_delimited(_lines(sheet.iter_rows(values_only=True), max(map(len, top)), size), headers)
    raise ValueError(headers.if_none)


def _measure(archive: ZipFile, size: int) -> None:
    """The XML parser holds each row, each shared text and all the styles whole."""
    require_ratio(sum(part.file_size for part in archive.infolist()), size, RATIO, _REMEDY)
    for part in archive.infolist():
        if part.file_size > LONGEST_ROW and _PARSED_PART.search(part.filename):
            with archive.open(part) as xml:
                length = 0
                for block in iter(partial(xml.read, _BLOCK), b""):
                    length = 0 if _END_OF_ENTRY.search(block) else length + len(block)
                    if length >= LONGEST_ROW:
                        raise ValueError(f"{part.filename} has an entry of over {LONGEST_ROW >> 20} MiB; {_REMEDY}")


def _lines(rows: Iterable[tuple[Any, ...]], width: int, size: int) -> Iterator[str]:
    """A text is stored once however many cells have it, so the lines are measured too."""
    expanded = 0
    for number, row in enumerate(rows, 1):
        if number > MAX_ROWS:
            raise ValueError(f"a sheet has over {MAX_ROWS:,} rows; {_REMEDY}")
        if not row:
            yield "\n"
            continue
        length = len(row) + sum(len(cell) for cell in row if isinstance(cell, str))
        if length > LONGEST_ROW:
            raise ValueError(f"row {number} is longer than {LONGEST_ROW >> 20} MiB")
        require_ratio(expanded := expanded + length, size, RATIO, _REMEDY)
        yield _line(row, width, number)


def _line(row: tuple[Any, ...], width: int, number: int) -> str:
    cells = [cell.isoformat() if isinstance(cell, date) else cell for cell in row]
    for cell in cells:
        if isinstance(cell, int | float) and abs(cell) >= 10**EXACT_DIGITS:
            raise ValueError(
                f"row {number}: Excel has kept only {EXACT_DIGITS} digits of {cell}; store such ids as text"
            )
    line = io.StringIO()
    csv.writer(line, delimiter="\t").writerow([*cells, *[None] * (width - len(cells))])
    return line.getvalue()
