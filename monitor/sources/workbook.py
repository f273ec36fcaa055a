"""An Excel workbook, as the lines that its first sheet with a header would have as text."""

import csv
import io
from collections.abc import Iterator
from datetime import date
from typing import IO, Any
from zipfile import BadZipFile

from monitor.events.batch import Row
from monitor.sources.delimited import HEADER_WITHIN, read_delimited
from monitor.sources.headers import Headers

EXACT_DIGITS = 15


def read_workbook(file: IO[bytes], headers: Headers) -> Iterator[Row]:
    from openpyxl import load_workbook

    try:
        sheets = load_workbook(file, read_only=True, data_only=True).worksheets
    except (BadZipFile, KeyError):
        raise ValueError("it is no .xlsx workbook, or has a password") from None
    for sheet in sheets:
        # Some writers state a wrong size, which would cut the sheet short.
        sheet.reset_dimensions()
        top = list(sheet.iter_rows(max_row=HEADER_WITHIN, values_only=True))
        if any(headers.knows(cell) for row in top for cell in row if isinstance(cell, str)):
            width = max(map(len, top))
            lines = (_line(row, width, at) for at, row in enumerate(sheet.iter_rows(values_only=True), 1))
            return read_delimited(lines, headers)
    raise ValueError(headers.if_none)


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
