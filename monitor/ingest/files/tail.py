"""Reads what `send --follow` has not yet sent of one file, and says after each row how far that is.

A file is recognised by its content, and not by its name or inode. So a log is continued after it has been renamed,
copied or compressed, and a file that has been written anew is read from its start.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path, PurePath
from typing import IO

import msgspec
import xxhash
from msgspec.structs import replace

from monitor.core.times import HOUR, now
from monitor.ingest.batch import Row
from monitor.ingest.files import formats
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.location import DataFile
from monitor.ingest.json import read_json

BLOCK_BYTES = 4 << 20
DIGEST_BYTES = 1 << 20
"""A digest covers this much at each end of what was read, so that a long log need not be read again."""
_HEAD_BYTES = 8192
FINISHED_AFTER = HOUR
"""A CSV file that is unchanged for this long is taken as finished, so its last line needs no line end."""
_ONE_VALUE = re.compile(rb'\s*(\[\s*([{\]"]|\Z)|\{[ \t\r]*(\n|\Z))')
"""Matches the start of a JSON array of events, or of an indented object."""


class Mark(msgspec.Struct, frozen=True, array_like=True):
    """How far a file has been sent. Offsets count bytes after decompression. The order of the fields is stored."""

    checked: int = 0
    """The length of the file's start that `digest` stands for."""
    digest: int = 0
    head: int = 0
    """A hash of the first two lines, by which the mark is found under another file's name."""
    start: int = 0
    """In JSON lines, the offset at which reading goes on."""
    lines_before: int = 0
    """The number of line ends before `start`."""
    line: int = 0
    """The rows after `start` have been sent up to this line."""
    finished: tuple[int, int] | None = None
    """The size and modification time at which the file had nothing more to send."""
    missing_since: int = 0


Step = tuple[Row | None, Mark]
"""A row or none, and the file's mark once all rows up to here are sent."""


def unsent_rows(
    file: DataFile, path: Path, headers: Headers, marks_with: Callable[[list[int]], Iterable[Mark]]
) -> Generator[Step, None, None]:
    """Yield the rows that none of a file's marks covers. `marks_with` gives the marks that may fit, from some heads.

    Raises one of `formats.READ_ERRORS` for a part that cannot be read, or not yet, such as half a last line.
    """
    name, is_complete = PurePath(file.path), bool(file.bucket)
    with ExitStack() as opened:
        stream: IO[bytes] = opened.enter_context(path.open("rb"))
        if name.suffix.lower() in formats.CODECS:
            stream = opened.enter_context(_copy(formats.text_stream(name, stream)))
            name, path, is_complete = name.with_suffix(""), Path(stream.name), True
        fitting = [mark for mark in marks_with(_heads(stream, _size(stream))) if _fits(mark, stream)]
        mark = max(fitting, key=lambda mark: (mark.checked, mark.start, mark.line), default=Mark())
        start = _read(stream, 0, _HEAD_BYTES).removeprefix(formats.BYTE_ORDER_MARK)
        is_text = not formats.is_parquet(stream) and b"\0" not in start
        is_json = is_text and formats.is_json(name, start)
        if is_json and not _ONE_VALUE.match(start):
            reread = partial(formats.reread_rows, name, path, headers)
            events = partial(formats.as_events, file=file, headers=headers, reread=reread)
            yield from _unsent_lines(stream, mark, is_complete, events)
            return
        # Other formats are read from their start, and from a copy that cannot change meanwhile.
        copy = opened.enter_context(_copy(stream))
        if is_json and not isinstance(read_json(_read(copy, 0, formats.MAX_LINE_LENGTH)), list | dict):
            raise ValueError(f"it is not one whole JSON value of up to {formats.MAX_LINE_LENGTH >> 20} MiB")
        is_csv = is_text and not is_json
        line = _last_line_sent_whole(mark, copy) if is_csv else mark.line
        is_complete = is_complete or seems_finished(os.fstat(stream.fileno()).st_mtime_ns // 1000)
        is_cut = is_csv and not is_complete and _cut_last_line(copy)
        mark = _mark_at(copy, _size(copy), line=line)
        reread = partial(formats.reread_rows, name, Path(copy.name), headers)
        for row in formats.as_events(reread(), file, headers, reread):
            if row[0] > mark.line:
                yield row, (mark := replace(mark, line=row[0]))
        yield None, mark
        if is_cut:
            raise _unfinished(is_csv=True)


def seems_finished(modified: int) -> bool:
    return now() - modified > FINISHED_AFTER


def _last_line_sent_whole(mark: Mark, text: IO[bytes]) -> int:
    """Return the last line of a CSV file that was sent whole. A line that has grown since must be sent again."""
    around = _read(text, mark.checked - 1, 2) if mark.checked else b""
    if len(around) < 2 or b"\n" in around or b"\r" in around:
        return mark.line
    return min(mark.line, _read(text, 0, mark.checked).count(b"\n"))


def _unsent_lines(
    stream: IO[bytes], mark: Mark, is_complete: bool, events: Callable[[Iterable[Row]], Iterator[Row]]
) -> Iterator[Step]:
    """Yield the JSON lines after a mark, up to the file's present end."""
    size, mark = _size(stream), replace(mark, finished=None, missing_since=0)
    yield None, mark
    while mark.start < size:
        block = _read(stream, mark.start, min(BLOCK_BYTES, size - mark.start))
        if b"\n" not in block:
            block = _read(stream, mark.start, min(formats.MAX_LINE_LENGTH, size - mark.start))
        lines, end, rest = block.rpartition(b"\n")
        # A whole object is not the first half of any longer line, so it need not wait for its line end.
        is_last = mark.start + len(block) == size
        is_whole = is_last and (is_complete or not rest.strip() or isinstance(read_json(rest), dict))
        if not is_whole and len(rest) < formats.MAX_LINE_LENGTH:
            block = lines + end
        after = _mark_at(stream, mark.start + len(block))
        if not _fits(mark, stream):
            raise ValueError("it was overwritten while it was read")
        if not block:
            raise _unfinished()
        during = replace(after, start=mark.start, lines_before=mark.lines_before)
        for row in events(formats.parse_lines(block.split(b"\n"), mark.lines_before + 1)):
            if row[0] > mark.line:
                yield row, replace(during, line=row[0])
        mark = replace(after, start=after.checked, lines_before=mark.lines_before + block.count(b"\n"))
        yield None, mark


def _unfinished(is_csv: bool = False) -> ValueError:
    until = "it ends, or the file is unchanged for an hour" if is_csv else "it ends"
    return ValueError(f"its last line has no end. The earlier lines are sent, and that line is sent once {until}")


def _cut_last_line(text: IO[bytes]) -> bool:
    """Truncate a file after its last line end, and return whether that removed anything."""
    size = _size(text)
    start = max(size - formats.MAX_LINE_LENGTH, 0)
    end = start + _read(text, start, size - start).rfind(b"\n") + 1
    if not end:
        raise _unfinished(is_csv=True)
    text.truncate(end)
    return end < size


def _mark_at(stream: IO[bytes], length: int, line: int = 0) -> Mark:
    return Mark(length, _digest(stream, length), _heads(stream, length)[-1], line=line)


def _fits(mark: Mark, stream: IO[bytes]) -> bool:
    """Return whether a file starts with the bytes that a mark was made of."""
    return not mark.checked or (mark.checked <= _size(stream) and _digest(stream, mark.checked) == mark.digest)


def _digest(stream: IO[bytes], length: int) -> int:
    first = min(length, DIGEST_BYTES)
    last = max(length - DIGEST_BYTES, first)
    return xxhash.xxh3_64_intdigest(_read(stream, 0, first) + _read(stream, last, length - last))


def _heads(stream: IO[bytes], length: int) -> list[int]:
    """Return hashes of the first line and of the first two. A mark may date from when the file had one line."""
    lines = _read(stream, 0, min(length, _HEAD_BYTES)).split(b"\n", 2)
    return [xxhash.xxh3_64_intdigest(b"\n".join(lines[:count]).strip()) for count in (1, 2)]


def _copy(stream: IO[bytes]) -> IO[bytes]:
    """Return a temporary file with the rest of a stream."""
    with ExitStack() as opened:
        copy = opened.enter_context(tempfile.NamedTemporaryFile(prefix="model-monitor-"))
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        opened.pop_all()
        return copy


def _read(stream: IO[bytes], offset: int, length: int) -> bytes:
    return os.pread(stream.fileno(), length, offset)


def _size(stream: IO[bytes]) -> int:
    return os.fstat(stream.fileno()).st_size
