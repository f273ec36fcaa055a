"""Opens the payloads in SageMaker's data capture and ground truth, and splits them into rows.

A payload is text inside a field: CSV, JSON or JSON Lines, or one of these in Base64. It is whatever the caller sent or
the container answered, so one line of values may be one row or several. A `Payload` keeps that question open, and
`adapter.py` decides from the other half of the call. A bad payload raises ValueError.
"""

import base64
import csv
import io
import re
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from monitor.ingest import parse
from monitor.ingest.batch import Unreadable
from monitor.ingest.calls import MAX_ROWS
from monitor.ingest.json import read_json

MAX_VALUES = 2_000_000
"""The maximum number of commas and line breaks in a payload. SageMaker's 6 MB hold 1.5 million values such as 0.5."""
_MAX_LIST_CELLS = 4 * MAX_ROWS
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,39})(\.[0-9]*)?([eE][-+]?[0-9]+)?")
_ROW_KEYS = ("instances", "predictions")
"""The keys of a JSON object whose list has an entry for each row, by the convention of SageMaker's containers."""


class TooLargeError(ValueError):
    """A payload is past a limit."""


class NotTabularError(ValueError):
    """A payload is valid, but is neither CSV nor JSON. An image is an example."""


class Payload(NamedTuple):
    rows: list[Any]
    is_flat: bool = False
    """Whether the only row is a list of plain values, each of which may instead be a row of its own."""
    whole: Any = None
    """The one JSON value that the rows were found in."""
    is_csv: bool = False

    @property
    def by_value(self) -> "Payload":
        """This payload with a row for each value, if it is flat."""
        return Payload(self.rows[0], whole=self.whole) if self.is_flat else self


def open_payload(part: Any, text_is_csv: bool = True) -> Payload:
    """Return the rows of an object that has `data`, `encoding` and perhaps `observedContentType`.

    `text_is_csv` says whether Base64 of plain text is read as CSV. Otherwise it is not tabular.

    >>> open_payload({"encoding": "CSV", "data": "12.5,3\\n80,41\\n"}).rows
    [['12.5', '3'], ['80', '41']]
    """
    if not isinstance(part, dict) or not isinstance(text := part.get("data"), str):
        raise ValueError("it has no text under data")
    encoding, content_type = str(part.get("encoding")).upper(), str(part.get("observedContentType") or "").lower()
    if encoding == "BASE64":
        text, encoding = _from_base64(text, content_type, text_is_csv)
    elif encoding not in ("CSV", "JSON"):
        raise ValueError(f"its encoding is {parse.short_repr(part.get('encoding'))}, and not CSV, JSON or BASE64")
    if text.count(",") + text.count("\n") + text.count("\r") > MAX_VALUES:
        raise TooLargeError(f"it has over {MAX_VALUES:,} values")
    text = text.removeprefix("\ufeff").rstrip("\r\n")
    if encoding == "JSON":
        return _json_payload(text)
    if text.startswith(("[", "{")):
        # Containers write lists under the content type of CSV too, as XGBoost does for the classes' probabilities.
        for candidate in (text, f"[{text}]"):
            with suppress(ValueError):
                return _json_payload(candidate)
    return _csv_payload(text)


def _from_base64(data: str, content_type: str, text_is_csv: bool) -> tuple[str, str]:
    """Return the text in Base64 data, and whether that is CSV or JSON."""
    try:
        content = base64.b64decode(data, validate=True)
    except ValueError:
        raise ValueError("its data is not Base64") from None
    is_text = not content_type or content_type.startswith(("text/plain", "text/html"))
    if not ("json" in content_type or "csv" in content_type or (is_text and text_is_csv)):
        raise NotTabularError(f"its content type is {parse.short_repr(content_type)}, and only CSV and JSON are read")
    try:
        return content.decode(), "JSON" if "json" in content_type else "CSV"
    except UnicodeDecodeError:
        raise NotTabularError("its data is not text in UTF-8") from None


def _csv_payload(text: str) -> Payload:
    """A blank line before the last row stays a row, so that the rows after it keep their numbers."""
    try:
        lines = csv.reader(io.StringIO(text, newline=""), skipinitialspace=True, strict=True)
        rows: list[list[Any]] = [cells or [""] for cells in islice(lines, MAX_ROWS + 1)] or [[""]]
    except csv.Error as error:
        raise ValueError(f"it is not CSV: {error}") from None
    if 0 < text.count('"[') <= _MAX_LIST_CELLS:
        rows = [[_list_in_cell(cell) for cell in cells] for cells in rows]
    return Payload(rows, is_flat=len(rows) == 1 and _are_plain(rows[0]), is_csv=True)


def _list_in_cell(cell: str) -> Any:
    return value if cell.startswith("[") and isinstance(value := read_json(cell.encode()), list) else cell


def _json_payload(text: str) -> Payload:
    whole = read_json(text.encode())
    if not isinstance(whole, Unreadable):
        return _rows_of_json(whole)
    rows: list[Any] = []
    for line in islice(filter(str.strip, text.split("\n")), MAX_ROWS + 1):
        if isinstance(row := read_json(line.encode()), Unreadable):
            raise ValueError(row.detail if rows else whole.detail)
        rows.append(row)
    if not rows:
        raise ValueError("it is empty")
    return Payload(rows)


def _rows_of_json(whole: Any) -> Payload:
    if isinstance(whole, dict):
        lists = [whole[key] for key in _ROW_KEYS if isinstance(whole.get(key), list)]
        return Payload(lists[0] if lists else [whole], whole=whole)
    if not isinstance(whole, list):
        return Payload([whole], whole=whole)
    return Payload([whole], True, whole) if _are_plain(whole) else Payload(whole, whole=whole)


def _are_plain(values: list[Any]) -> bool:
    return not {list, dict} & set(map(type, values))


def with_numbers(payload: Payload) -> Payload:
    """Give the cells of CSV the types that JSON would, since `1` may be a class where `1.0` is a score."""
    return payload._replace(rows=[[*map(_typed, cells)] for cells in payload.rows]) if payload.is_csv else payload


def _typed(cell: Any) -> Any:
    if not isinstance(cell, str) or not (number := _NUMBER.fullmatch(cell.strip())):
        return cell
    return float(cell) if number.lastindex else int(cell)


def require_few_rows(rows: list[Any]) -> list[Any]:
    if len(rows) > MAX_ROWS:
        raise TooLargeError(f"the call has over {MAX_ROWS:,} rows")
    return rows


def input_rows(payload: Payload) -> Payload:
    """Find the rows of an input that is one object: under `inputs`, under its only key, or in a list for each column.

    A line of CSV is always one row.
    """
    whole = payload.whole
    if not isinstance(whole, dict) or len(payload.rows) != 1 or payload.rows[0] is not whole:
        return payload if not payload.is_csv else Payload(payload.rows)
    inner = whole.get("inputs", next(iter(whole.values())) if len(whole) == 1 else None)
    if isinstance(inner, list) and ("inputs" in whole or not _are_plain(inner)):
        return _rows_of_json(inner)._replace(whole=whole)
    lengths = {len(column) if isinstance(column, list) else 0 for column in whole.values()}
    if len(whole) > 1 and len(lengths) == 1 and (count := lengths.pop()):
        return Payload(by_column(whole, count) or [], whole=whole)
    return payload


def input_values(row: Any, width: int) -> Any:
    """Take a row's values out of the wrappers of the built-in algorithms. `width` is that of a sparse row.

    >>> input_values({"features": [12.5, 3]}, 2), input_values({"data": {"features": {"keys": [1], "values": [3]}}}, 2)
    ([12.5, 3], [0, 3])
    """
    for key in ("data", "features"):
        if isinstance(row, dict) and isinstance(row.get(key), list | dict):
            row = row[key]
    if not isinstance(row, dict) or not isinstance(values := row.get("values"), list):
        return row
    keys = row.get("keys")
    if not keys:
        return values
    if isinstance(keys, list) and len(keys) == len(values) and all(type(at) is int and 0 <= at < width for at in keys):
        by_position = dict(zip(keys, values, strict=True))
        return [by_position.get(at, 0) for at in range(width)]
    return []


def by_column(row: Any, count: int) -> list[Any] | None:
    """Split an object that has a list for each column into `count` rows. Return None if it has no list of that length.

    >>> by_column({"p": [0.1, 0.9], "model": "v2"}, 2)
    [{'p': 0.1, 'model': 'v2'}, {'p': 0.9, 'model': 'v2'}]
    """
    if not isinstance(row, dict):
        return None
    lists = {key: value for key, value in row.items() if isinstance(value, list) and len(value) == count}
    if count == 1:
        lists.pop("items", None)  # a ranking of one item
    if lists and (count > MAX_ROWS or count * len(row) > MAX_VALUES):
        raise TooLargeError(f"the call has over {MAX_ROWS:,} rows or {MAX_VALUES:,} values")
    return [row | {key: value[at] for key, value in lists.items()} for at in range(count)] if lists else None
