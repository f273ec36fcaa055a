"""Limits how far a compressed file may expand, for the readers of all file formats.

A few kilobytes of gzip, Parquet or Excel can expand to more than the machine's memory. Each format has a maximum ratio
of expanded size to stored size, and a file past that ratio is refused.
"""

import io
import os
from typing import IO, Any

import pyarrow as pa

ALWAYS_ALLOWED_BYTES = 64 << 20
"""A file that expands to this size or less is read whatever its ratio."""
MAX_ROW_BYTES = 16 << 20
MAX_TEXT_RATIO = 500
_BLOCK_BYTES = 1 << 20


def check_expansion(expanded_bytes: int, stored_bytes: int, max_ratio: int, remedy: str) -> None:
    """Raise ValueError if a file expands too far. The message ends with `remedy`.

    With a `max_ratio` of 500, a file of 1 MiB may expand to 500 MiB, and a file of 1 KiB to 64 MiB.
    """
    if expanded_bytes > max(ALWAYS_ALLOWED_BYTES, max_ratio * stored_bytes):
        raise ValueError(
            f"it expands to over {ALWAYS_ALLOWED_BYTES >> 20} MiB and over {max_ratio:,} times its size; {remedy}"
        )


def decompress(file: IO[bytes], codec: str) -> io.BufferedReader:
    """Return a stream of the file's decompressed bytes, which raises ValueError when it expands too far.

    The first 64 MiB are decompressed and discarded beforehand. A file that is past the limit from its start is thus
    refused quickly, before any row is parsed.
    """
    trial, block = _LimitedStream(file, codec), bytearray(_BLOCK_BYTES)
    while trial.expanded_bytes <= ALWAYS_ALLOWED_BYTES and trial.readinto(block):
        pass
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    return io.BufferedReader(_LimitedStream(file, codec))


class _LimitedStream(io.RawIOBase):
    """Decompresses a file, and checks the ratio of expanded to stored bytes after each read."""

    def __init__(self, file: IO[bytes], codec: str) -> None:
        self._file = file
        # Arrow closes what it reads from, so it gets a handle of its own, which shares the file's position.
        self._stream = pa.input_stream(io.FileIO(file.fileno(), closefd=False), codec)
        self.expanded_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._stream.readinto(buffer)
        self.expanded_bytes += size
        check_expansion(
            self.expanded_bytes, self._file.tell(), MAX_TEXT_RATIO, "if you trust the file, decompress it first"
        )
        return size
