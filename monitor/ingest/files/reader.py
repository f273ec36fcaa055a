"""Reads files of events into `Records` for the decoder. This is where a replay's input enters the pipeline.

`Files` picks the reader for each file's format (JSON lines, CSV, Parquet or Excel), and batches its rows. It also
rewrites dates such as 03/04/2026, because only the rest of the file can show whether the day or the month comes first.
DuckDB's detection of dates is no substitute: where the file is ambiguous, it silently picks an order.
"""

import io
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from re import Match
from typing import IO

import numpy as np
import pyarrow as pa

from monitor.core.errors import UserError
from monitor.ingest.batch import Document, Kind, Records, Row
from monitor.ingest.files.delimited import CHARACTERS_PER_VALUE, NOT_UTF8_MESSAGE, read_delimited
from monitor.ingest.files.expansion import MAX_ROW_BYTES, decompress
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.parquet import read_parquet
from monitor.ingest.files.workbook import read_workbook
from monitor.ingest.json import as_document, read_json
from monitor.ingest.parse import NULL_WORDS
from monitor.ingest.timestamps import DAY_OR_MONTH_FIRST

ROW_BATCH_SIZE = 20_000
VALUE_BATCH_SIZE = 1_000_000
"""A batch ends at ROW_BATCH_SIZE rows or at about this many values, whichever comes first."""
MAX_LINE_LENGTH = MAX_ROW_BYTES
_VALUES_PER_ARRAY_ENTRY = 10
"""The assumed number of values in an event in a JSON array, which has no line to measure."""
_LINE_BITS = 40
"""A record's position has the line number in this many low bits, and the file's index above them."""
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".zip", ".xz", ".avro", ".orc", ".feather")
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_MONTHS = 12
_FIRST_SERIAL_DATE, _LAST_SERIAL_DATE = 32_874, 54_789
"""1990-01-01 and 2050-01-01 as a spreadsheet numbers its days."""


class Files:
    """Reads a list of files, each of which holds predictions or outcomes.

    A bad row becomes an `Unreadable` record. A file that cannot be read raises UserError, which names the file.
    """

    def __init__(self, files: Sequence[tuple[Path, Kind]], headers: Headers) -> None:
        self._files = files
        self._headers = headers
        for path, _ in files:
            if not path.is_file():
                raise UserError(f"Cannot read {path}: {'it is not a plain file' if path.exists() else 'no such file'}.")

    def origin(self, position: int) -> str:
        """Describe a record's position for a message, as in `scores.csv, line 7`."""
        path, _ = self._files[position >> _LINE_BITS]
        return f"{path}, {'row' if _is_parquet(path) else 'line'} {position & (1 << _LINE_BITS) - 1}"

    def read(self, progress: Callable[[float], None] = lambda share: None) -> Iterator[Records]:
        """Yield batches of records in file order. After each, call `progress` with the share of all bytes read."""
        sizes = [path.stat().st_size for path, _ in self._files]
        for index, (path, kind) in enumerate(self._files):
            try:
                with path.open("rb") as file:
                    times, reread = self._headers.times, partial(self._reread, path)
                    rows = _with_iso_dates(_without_serial_dates(self._rows(path, file), times, reread), times, reread)
                    for batch in _batches(rows):
                        positions = np.array([line for line, _, _ in batch]) | index << _LINE_BITS
                        yield Records(kind, [content for _, content, _ in batch], positions, self.origin)
                        progress((sum(sizes[:index]) + (sizes[index] if file.closed else file.tell())) / sum(sizes))
            except UnicodeDecodeError:
                raise UserError(f"Cannot read {path}: it is not UTF-8 text. Save it with the UTF-8 encoding.") from None
            except (OSError, ValueError, pa.ArrowException) as error:
                raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None

    def first_row(self, index: int) -> Document:
        """Return a file's first row, or nothing if that cannot be read. Only `read` reports a file's problems."""
        with suppress(OSError, ValueError, pa.ArrowException), closing(self._reread(self._files[index][0])) as rows:
            for _, content, _ in islice(rows, 1):
                return content if isinstance(content, dict) else {}
        return {}

    def is_spreadsheet(self, index: int) -> bool:
        """Return whether a file is delimited text or a workbook, as opposed to JSON or Parquet."""
        path, _ = self._files[index]
        if path.suffix.lower() == ".xlsx" or _is_parquet(path):
            return not _is_parquet(path)
        with path.open("rb") as file:
            return not _is_json(path, _text_stream(path, file))

    @staticmethod
    def index_of(records: Records) -> int:
        """Return the index of the file that a batch was read from."""
        return int(records.positions[0]) >> _LINE_BITS

    def _reread(self, path: Path) -> Generator[Row, None, None]:
        with path.open("rb") as file:
            yield from self._rows(path, file)

    def _rows(self, path: Path, file: IO[bytes]) -> Iterator[Row]:
        """Pick the reader for the file's format, from its suffix and its first bytes."""
        suffix = path.suffix.lower()
        if suffix in _UNSUPPORTED_SUFFIXES:
            raise ValueError(f"{path.suffix} files are not read; save it as CSV, .xlsx, JSON lines or Parquet")
        if suffix == ".xlsx":
            return read_workbook(file, path.stat().st_size, self._headers)
        if _is_parquet(path):
            return read_parquet(file, path.stat().st_size, self._headers)
        if _is_json(path, stream := _text_stream(path, file)):
            return _read_json_lines(stream)
        return read_delimited(_read_lines(io.TextIOWrapper(stream, "utf-8-sig", newline="")), self._headers)


def _text_stream(path: Path, file: IO[bytes]) -> io.BufferedReader:
    codec = _CODECS.get(path.suffix.lower())
    return decompress(file, codec) if codec else io.BufferedReader(pa.input_stream(file))


def _is_json(path: Path, stream: io.BufferedReader) -> bool:
    first_byte = stream.peek().lstrip(_BYTE_ORDER_MARK + b" \t\r\n")[:1]
    return first_byte in (b"{", b"[", b"") or bool({".jsonl", ".ndjson"} & set(path.suffixes))


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _read_lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, MAX_LINE_LENGTH), ""), 1):
        if len(line) >= MAX_LINE_LENGTH:
            raise _line_too_long(number)
        yield line


def _line_too_long(number: int) -> ValueError:
    return ValueError(f"line {number} is longer than {MAX_LINE_LENGTH >> 20} MiB; put one event on each line")


def _read_json_lines(stream: IO[bytes]) -> Iterator[Row]:
    """Yield the event on each line. A file within MAX_LINE_LENGTH may instead be one array or one indented object."""
    block = stream.read(MAX_LINE_LENGTH).removeprefix(_BYTE_ORDER_MARK)
    # A file in UTF-16 or UTF-32 is refused once, where parsing would reject every line as invalid JSON.
    if b"\0" in block[:4]:
        raise ValueError(NOT_UTF8_MESSAGE)
    may_be_one_value = block.strip()[:1] == b"[" or block.strip().split(b"\n", 1)[0].strip() == b"{"
    if may_be_one_value and isinstance(value := read_json(block), list | dict):
        for number, event in enumerate(value if isinstance(value, list) else [value], 1):
            yield number, as_document(event), _VALUES_PER_ARRAY_ENTRY
        return
    number = 0
    while block:
        rest_of_line = stream.readline(MAX_LINE_LENGTH)
        for line in (block + rest_of_line).splitlines():
            number += 1
            if len(line) >= MAX_LINE_LENGTH:
                raise _line_too_long(number)
            if line.strip():
                document = as_document(read_json(line.removeprefix(_BYTE_ORDER_MARK)))
                yield number, document, len(line) // CHARACTERS_PER_VALUE
        block = stream.read(MAX_LINE_LENGTH)


def _batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    batch, values = [], 0
    for row in rows:
        batch.append(row)
        # A row's third item estimates its number of values.
        values += row[2]
        if len(batch) >= ROW_BATCH_SIZE or values >= VALUE_BATCH_SIZE:
            yield batch
            batch, values = [], 0
    if batch:
        yield batch


def _without_serial_dates(
    rows: Iterable[Row], columns: Collection[str], reread: Callable[[], Iterable[Row]]
) -> Iterator[Row]:
    """Yield the rows, or raise ValueError if all of a column's timestamps may be a spreadsheet's day numbers.

    A spreadsheet that loses a column's date format saves 24 March 2026 as 46105. Read as epoch seconds, years of events
    would fall into a few minutes of 1970. The file is read a second time only if a column's first value may be a day
    number.
    """
    unseen = set(columns)
    for row in rows:
        line, content, _ = row
        if unseen and isinstance(content, dict):
            for name in [name for name in unseen if content.get(name) not in (None, "")]:
                unseen.remove(name)
                if _may_be_serial_date(content[name]) and all(map(_may_be_serial_date, _column(reread(), name))):
                    raise ValueError(
                        f"line {line}: {name} is {content[name]}, which may be a spreadsheet's day number or seconds "
                        "since 1970. Format the column as dates and save it again, or set `time: {format: s}`"
                    )
        yield row


def _column(rows: Iterable[Row], name: str) -> Iterator[object]:
    """Yield the values of a column that are not missing."""
    values = (content.get(name) for _, content, _ in rows if isinstance(content, dict))
    return (value for value in values if value is not None and str(value).strip().lower() not in NULL_WORDS)


def _may_be_serial_date(value: object) -> bool:
    try:
        return _FIRST_SERIAL_DATE <= float(str(value).replace(",", ".")) < _LAST_SERIAL_DATE
    except ValueError:
        return False


def _with_iso_dates(
    rows: Iterable[Row], columns: Collection[str], reread: Callable[[], Iterable[Row]]
) -> Iterator[Row]:
    """Yield the rows, with each date such as 25/03/2026 in `columns` rewritten as 2026-03-25.

    At the first such date, `reread` gives the whole file once more to infer the order of day and month.
    """
    is_day_first = cache(partial(_is_day_first, reread, columns))
    for row in rows:
        line, content, size = row
        if isinstance(content, dict) and (dates := _ambiguous_dates(content, columns)):
            yield line, content | {name: _iso_date(date, is_day_first()) for name, date in dates}, size
        else:
            yield row


def _ambiguous_dates(document: Document, columns: Collection[str]) -> list[tuple[str, Match[str]]]:
    texts = [(name, text) for name in columns if isinstance(text := document.get(name), str)]
    return [(name, date) for name, text in texts if (date := DAY_OR_MONTH_FIRST.match(text))]


def _iso_date(date: Match[str], is_day_first: bool) -> str:
    """Put a date's year first, and keep the time of day after it. A two-digit year is in the 2000s."""
    first, _, second, year = date.groups()
    day, month = (first, second) if is_day_first else (second, first)
    if len(year) == 2:
        year = f"20{year}"
    return f"{year}-{month:0>2}-{day:0>2}{date.string[date.end() :]}"


def _is_day_first(read: Callable[[], Iterable[Row]], columns: Collection[str]) -> bool:
    """Infer the order of a file's dates: the day is the part that exceeds 12 in some date.

    Raises ValueError if neither part does, if both do, or if the year may come first.
    """
    example, dates = "", set[tuple[int, ...]]()
    for line, content, _ in read():
        if isinstance(content, dict):
            for name, date in _ambiguous_dates(content, columns):
                dates.add(tuple(map(int, date.group(1, 3, 4))))
                example = example or f"line {line}: {name} is {date.string}"
    firsts, seconds, years = map(set, zip(*dates, strict=True))
    # A year varies less than a day. In 26/03/01 and 26/03/02, the year probably comes first.
    year_may_be_first = max(years) < 100 and len(years) > len(firsts)
    if (max(firsts) > _MONTHS) == (max(seconds) > _MONTHS) or year_may_be_first:
        raise ValueError(
            f"{example}, and the file's dates do not tell in which order the day, the month and the year come. "
            'Write them like 2026-03-04, or say it in the model, as in `time: {format: "%d/%m/%Y %H:%M"}`'
        )
    return bool(max(firsts) > _MONTHS)
