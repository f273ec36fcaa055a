"""Files of events: JSON lines, CSV, Parquet and Excel workbooks.

Dates such as 03/04/2026, whose order of day and month the rest of their file may settle.
"""

import io
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from re import Match
from typing import IO

import numpy as np
import pyarrow as pa

from monitor.core.errors import UserError
from monitor.ingest.batch import Kind, Records, Row
from monitor.ingest.files.delimited import read_delimited
from monitor.ingest.files.expansion import LONGEST_ROW, decompressed
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.parquet import read_parquet
from monitor.ingest.files.workbook import read_workbook
from monitor.ingest.json import as_document, read_json
from monitor.ingest.timestamps import DAY_OR_MONTH_FIRST

MONTHS = 12

ROW_BATCH_SIZE = 20_000
CELL_BATCH_SIZE = 1_000_000
LONGEST_LINE = LONGEST_ROW
_LINE_BITS = 40
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_UNREAD = (".xls", ".ods", ".zip", ".xz", ".avro", ".orc", ".feather")


def year_first(rows: Iterable[Row], columns: Collection[str], read_again: Callable[[], Iterable[Row]]) -> Iterator[Row]:
    """Rewrites them in those columns. Raises ValueError if no date of the file tells the order."""
    is_day_first = cache(partial(_is_day_first, read_again, columns))
    for row in rows:
        for name, found in _dates(row, columns):
            first, _, second, year = found.groups()
            day, month = (first, second) if is_day_first() else (second, first)
            assert isinstance(row[1], dict)
            row[1][name] = f"{'20' * (len(year) == 2)}{year}-{month:0>2}-{day:0>2}{found.string[found.end() :]}"
        yield row


def _dates(row: Row, columns: Collection[str]) -> list[tuple[str, Match[str]]]:
    document = row[1] if isinstance(row[1], dict) else {}
    texts = [(name, text) for name in columns if isinstance(text := document.get(name), str)]
    return [(name, found) for name, text in texts if (found := DAY_OR_MONTH_FIRST.match(text))]


def _is_day_first(read: Callable[[], Iterable[Row]], columns: Collection[str]) -> bool:
    example, dates = "", set[tuple[int, ...]]()
    for row in read():
        for name, found in _dates(row, columns):
            dates.add(tuple(map(int, found.group(1, 3, 4))))
            example = example or f"line {row[0]}: {name} is {found.string}"
    firsts, seconds, years = map(set, zip(*dates, strict=True))
    # In 26/03/01 and 26/03/02, the year comes first.
    year_may_be_first = max(years) < 100 and len(years) > len(firsts)
    if (max(firsts) > MONTHS) == (max(seconds) > MONTHS) or year_may_be_first:
        raise ValueError(
            f"{example}, and the file's dates do not tell in which order the day, the month and the year come. "
            'Write them like 2026-03-04, or say it in the model, as in `time: {format: "%d/%m/%Y %H:%M"}`'
        )
    return bool(max(firsts) > MONTHS)


class Files:
    """A record's place is its file's position here, and its line."""

    def __init__(self, files: Sequence[tuple[Path, Kind]], headers: Headers) -> None:
        self._files = files
        self._headers = headers
        for path, _ in files:
            if not path.is_file():
                raise UserError(f"Cannot read {path}: {'it is not a plain file' if path.exists() else 'no such file'}.")

    def origin(self, place: int) -> str:
        path, _ = self._files[place >> _LINE_BITS]
        return f"{path}, {'row' if _is_parquet(path) else 'line'} {place & (1 << _LINE_BITS) - 1}"

    def read(self, progress: Callable[[float], None] = lambda share: None) -> Iterator[Records]:
        sizes = [path.stat().st_size for path, _ in self._files]
        for at, (path, kind) in enumerate(self._files):
            try:
                with path.open("rb") as file:
                    read = year_first(self._rows(path, file), self._headers.times, partial(self._read_again, path))
                    for rows in _chunks(read):
                        places = np.array([line for line, _, _ in rows]) | at << _LINE_BITS
                        yield Records(kind, [content for _, content, _ in rows], places, self.origin)
                        progress((sum(sizes[:at]) + (sizes[at] if file.closed else file.tell())) / sum(sizes))
            except UnicodeDecodeError:
                raise UserError(f"Cannot read {path}: it is not UTF-8 text. Save it with the UTF-8 encoding.") from None
            except (OSError, ValueError, pa.ArrowException) as error:
                raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None

    def _read_again(self, path: Path) -> Iterator[Row]:
        with path.open("rb") as file:
            yield from self._rows(path, file)

    def _rows(self, path: Path, file: IO[bytes]) -> Iterator[Row]:
        if path.suffix.lower() in _UNREAD:
            raise ValueError(f"{path.suffix} files are not read; save it as CSV, .xlsx, JSON lines or Parquet")
        if path.suffix.lower() == ".xlsx":
            return read_workbook(file, path.stat().st_size, self._headers)
        if _is_parquet(path):
            return read_parquet(file, path.stat().st_size, self._headers)
        codec = _COMPRESSIONS.get(path.suffix.lower())
        stream = decompressed(file, codec) if codec else io.BufferedReader(pa.input_stream(file))
        if stream.peek().lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in b"{[" or {".jsonl", ".ndjson"} & set(path.suffixes):
            return _json_lines(stream)
        return read_delimited(_lines(io.TextIOWrapper(stream, "utf-8-sig", newline="")), self._headers)


def _is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1"


def _lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, LONGEST_LINE), ""), 1):
        if len(line) >= LONGEST_LINE:
            raise _too_long(number)
        yield line


def _too_long(number: int) -> ValueError:
    return ValueError(f"line {number} is longer than {LONGEST_LINE >> 20} MiB; put one event on each line")


def _json_lines(stream: IO[bytes]) -> Iterator[Row]:
    """Also one JSON array or one indented object, if the file is no larger than a line may be."""
    head = stream.read(LONGEST_LINE).removeprefix(b"\xef\xbb\xbf")
    if b"\0" in head[:4]:
        raise ValueError("it is not UTF-8 text; save it with the UTF-8 encoding")
    whole = read_json(head) if head.strip()[:1] == b"[" or head.strip().split(b"\n", 1)[0].strip() == b"{" else None
    if isinstance(whole, list | dict):
        yield from ((at, as_document(v), 10) for at, v in enumerate(whole if isinstance(whole, list) else [whole], 1))
        return
    number = 0
    while head:
        rest = stream.readline(LONGEST_LINE)
        for line in (head + rest).splitlines():
            number += 1
            if len(line) >= LONGEST_LINE:
                raise _too_long(number)
            if line.strip():
                yield number, as_document(read_json(line.removeprefix(b"\xef\xbb\xbf"))), len(line) // 16
        head = stream.read(LONGEST_LINE)


def _chunks(rows: Iterator[Row]) -> Iterator[list[Row]]:
    chunk, cells = [], 0
    for row in rows:
        chunk.append(row)
        cells += row[2]
        if len(chunk) >= ROW_BATCH_SIZE or cells >= CELL_BATCH_SIZE:
            yield chunk
            chunk, cells = [], 0
    if chunk:
        yield chunk
