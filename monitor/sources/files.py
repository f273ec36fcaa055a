"""Files of events: JSON lines, CSV, Parquet and Excel workbooks."""

import io
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from monitor.errors import UserError
from monitor.events.batch import Kind, Records, Row
from monitor.events.documents import as_document, read_json
from monitor.sources.dates import year_first
from monitor.sources.delimited import read_delimited
from monitor.sources.expansion import LONGEST_ROW, decompressed
from monitor.sources.headers import Headers
from monitor.sources.parquet import read_parquet
from monitor.sources.workbook import read_workbook

ROWS_AT_ONCE = 20_000
CELLS_AT_ONCE = 1_000_000
LONGEST_LINE = LONGEST_ROW
_LINE_BITS = 40
_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_UNREAD = (".xls", ".ods", ".zip", ".xz", ".avro", ".orc", ".feather")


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
        if len(chunk) >= ROWS_AT_ONCE or cells >= CELLS_AT_ONCE:
            yield chunk
            chunk, cells = [], 0
    if chunk:
        yield chunk
