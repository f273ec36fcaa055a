"""Reads the rows of one file, with the reader for its format: JSON lines, CSV, Parquet or Excel."""

import io
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from pathlib import Path, PurePath
from typing import IO

import pyarrow as pa

from monitor.ingest.batch import Row
from monitor.ingest.envelopes import LINE, PATH
from monitor.ingest.files.dates import with_clear_dates
from monitor.ingest.files.delimited import CHARACTERS_PER_VALUE, NOT_UTF8_MESSAGE, read_delimited
from monitor.ingest.files.expansion import MAX_ROW_BYTES, decompress
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.location import DataFile
from monitor.ingest.files.names import partitions
from monitor.ingest.files.parquet import read_parquet
from monitor.ingest.files.workbook import read_workbook
from monitor.ingest.json import as_document, read_json

MAX_LINE_LENGTH = MAX_ROW_BYTES
READ_ERRORS = (OSError, ValueError, pa.ArrowException)
"""What the readers raise for a file that cannot be read."""
BYTE_ORDER_MARK = b"\xef\xbb\xbf"
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_VALUES_PER_ARRAY_ENTRY = 10
"""The assumed number of values in an event in a JSON array, which has no line to measure."""
_UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".zip", ".xz", ".avro", ".orc", ".feather")


def describe_error(file: DataFile, error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return f"Cannot read {file}: it is not UTF-8 text. Save it with the UTF-8 encoding."
    cause = str(getattr(error, "strerror", None) or error)
    return f"Cannot read {file}: {cause}{'' if cause.endswith(('.', '?')) else '.'}"


def read_rows(name: PurePath, stream: IO[bytes], headers: Headers) -> Iterator[Row]:
    """Pick the reader for a file's format, from the suffix of its name and its first bytes."""
    suffix, size = name.suffix.lower(), os.fstat(stream.fileno()).st_size
    if suffix in _UNSUPPORTED_SUFFIXES:
        raise ValueError(f"{name.suffix} files are not read; save it as CSV, .xlsx, JSON lines or Parquet")
    if suffix == ".xlsx":
        return read_workbook(stream, size, headers)
    if is_parquet(stream):
        return read_parquet(stream, size, headers)
    text = text_stream(name, stream)
    if is_json(name, text.peek()):
        return _read_json(text)
    return read_delimited(_read_lines(io.TextIOWrapper(text, "utf-8-sig", newline="")), headers)


def reread_rows(name: PurePath, path: Path, headers: Headers) -> Generator[Row, None, None]:
    with path.open("rb") as stream:
        yield from read_rows(name, stream, headers)


def as_events(
    rows: Iterable[Row], file: DataFile, headers: Headers, reread: Callable[[], Iterable[Row]]
) -> Iterator[Row]:
    """Yield a file's rows with clear dates, with the columns of its partition, and with `$path` if that is read.

    A file that the user named is in no partition, whatever its folders are called.
    """
    folders = partitions(file.path) if not file.is_named else {}
    columns = dict(zip(headers.rename([*folders]), folders.values(), strict=True))
    path = {PATH: file.address} if headers.reads_path else {}
    rows = with_clear_dates(rows, headers.times, reread)
    if LINE in headers.wanted:
        rows = ((line, row | {LINE: line} if isinstance(row, dict) else row, size) for line, row, size in rows)
    if not columns and not path:
        return rows
    return ((line, columns | row | path if isinstance(row, dict) else row, size) for line, row, size in rows)


def text_stream(name: PurePath, stream: IO[bytes]) -> io.BufferedReader:
    codec = CODECS.get(name.suffix.lower())
    return decompress(stream, codec) if codec else io.BufferedReader(io.FileIO(stream.fileno(), closefd=False))


def is_json(name: PurePath, start: bytes) -> bool:
    """Return whether text with this start is JSON. A log may have other lines above its first event."""
    if start.lstrip(BYTE_ORDER_MARK + b" \t\r\n")[:1] in (b"{", b"[", b""):
        return True
    return bool({".jsonl", ".ndjson"} & set(name.suffixes)) or (".log" in name.suffixes and b'\n{"' in start)


def is_parquet(stream: IO[bytes]) -> bool:
    return os.pread(stream.fileno(), 4, 0) == b"PAR1"


def may_be_one_value(start: bytes) -> bool:
    """Return whether JSON with this start may be one array or one indented object, as opposed to JSON lines."""
    start = start.removeprefix(BYTE_ORDER_MARK).lstrip()
    return start[:1] == b"[" or start.split(b"\n", 1)[0].strip() == b"{"


def parse_lines(lines: Iterable[bytes], first_number: int) -> Iterator[Row]:
    """Yield the event on each line of JSON that is not blank."""
    for number, line in enumerate(lines, first_number):
        if len(line) >= MAX_LINE_LENGTH:
            raise _line_too_long(number)
        if line.strip():
            yield number, as_document(read_json(line.removeprefix(BYTE_ORDER_MARK))), len(line) // CHARACTERS_PER_VALUE


def _read_lines(text: IO[str]) -> Iterator[str]:
    for number, line in enumerate(iter(partial(text.readline, MAX_LINE_LENGTH), ""), 1):
        if len(line) >= MAX_LINE_LENGTH:
            raise _line_too_long(number)
        yield line


def _line_too_long(number: int) -> ValueError:
    return ValueError(f"line {number} is longer than {MAX_LINE_LENGTH >> 20} MiB; put one event on each line")


def _read_json(stream: IO[bytes]) -> Iterator[Row]:
    """Yield the event on each line. A file within MAX_LINE_LENGTH may instead be one array or one indented object."""
    block = stream.read(MAX_LINE_LENGTH).removeprefix(BYTE_ORDER_MARK)
    # A file in UTF-16 or UTF-32 is refused once, where parsing would reject every line as invalid JSON.
    if b"\0" in block[:4]:
        raise ValueError(NOT_UTF8_MESSAGE)
    if may_be_one_value(block) and isinstance(value := read_json(block), list | dict):
        for number, event in enumerate(value if isinstance(value, list) else [value], 1):
            yield number, as_document(event), _VALUES_PER_ARRAY_ENTRY
        return
    number = 1
    while block:
        lines = (block + stream.readline(MAX_LINE_LENGTH)).splitlines()
        yield from parse_lines(lines, number)
        number += len(lines)
        block = stream.read(MAX_LINE_LENGTH)
