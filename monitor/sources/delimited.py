"""CSV and its kin. Every cell is read as text, so that an id keeps its zeros and its digits."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice

from monitor.events.batch import Row, Unreadable
from monitor.sources.headers import Headers

SAMPLE_LINES = 2000
HEADER_WITHIN = 20
LONGEST_CELL = 1 << 20
_DELIMITERS = ",;\t|"
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")
_POINTED_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(\.\d{3})+(,\d+)?")


def read_delimited(text: Iterator[str], headers: Headers) -> Iterator[Row]:
    """Each row with the line that it starts on. Blank rows, and a title above the header, are passed over."""
    csv.field_size_limit(LONGEST_CELL)
    sample = list(islice(text, SAMPLE_LINES))
    if any("\0" in line for line in sample[:1]):
        raise ValueError("it is not UTF-8 text; save it with the UTF-8 encoding")
    line = 1
    try:
        title_lines, delimiter = _find_header(sample, headers)
        # Strict, or a quotation mark that is left open would swallow the rows after it.
        body = csv.reader(chain(sample[title_lines:], text), delimiter=delimiter, skipinitialspace=True, strict=True)
        header = next(body)
        names = headers.rename(header)
        numeric = [at for at, name in enumerate(names) if name in headers.numeric]
        commas = _has_decimal_commas(sample[title_lines:], delimiter, numeric)
        line = title_lines + body.line_num + 1
        for cells in body:
            if len(cells) < len(names) or any(cells[len(names) :]):
                if "".join(cells).strip():
                    detail = f"the row has {len(cells)} cells, and the header has {len(names)}"
                    yield line, Unreadable("bad_row", detail, delimiter.join(cells)), len(cells)
            elif commas and (grouped := [cells[at] for at in numeric if _POINTED_THOUSANDS.fullmatch(cells[at])]):
                detail = f"{grouped[0]} has a point among decimal commas; save the file without thousands separators"
                yield line, Unreadable("bad_row", detail, delimiter.join(cells)), len(cells)
            elif any(cells) and cells != header:
                for at in numeric if commas or delimiter == ";" else ():
                    cells[at] = cells[at].replace(",", ".")
                yield line, {name: cell.strip() or None for name, cell in zip(names, cells, strict=False)}, len(cells)
            line = title_lines + body.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line}: {error}; is a quotation mark left open?") from None


def _find_header(sample: list[str], headers: Headers) -> tuple[int, str]:
    """The early line and the delimiter that give the most names that are looked for."""
    known = {
        (at, delimiter): sum(
            map(headers.knows, next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []))
        )
        for at, line in enumerate(sample[:HEADER_WITHIN])
        for delimiter in _DELIMITERS
    }
    if not any(known.values()):
        raise ValueError(headers.if_none)
    return max(known, key=known.__getitem__)


def _has_decimal_commas(lines: list[str], delimiter: str, numeric: list[int]) -> bool:
    """Between semicolons any comma is one. Elsewhere it takes a number whose comma cannot be marking thousands."""
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    cells = (row[at] for row in rows for at in numeric if at < len(row))
    return any(delimiter == ";" or not _THOUSANDS.fullmatch(cell) for cell in cells if _DECIMAL_COMMA.fullmatch(cell))
