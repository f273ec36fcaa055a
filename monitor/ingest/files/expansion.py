"""How far a compressed file may expand. A few kilobytes can stand for more than the machine's memory."""

import io
import os
from typing import IO, Any

import pyarrow as pa

ALWAYS_READ = 64 << 20
"""Bytes. A file that expands to no more is read, however small it is."""
LONGEST_ROW = 16 << 20
TEXT_RATIO = 500
_BLOCK = 1 << 20


def require_ratio(expanded: int, stored: int, ratio: int, remedy: str) -> None:
    """Raises ValueError if `stored` bytes of a file expand to more than they may."""
    if expanded > max(ALWAYS_READ, ratio * stored):
        raise ValueError(f"it expands to over {ALWAYS_READ >> 20} MiB and over {ratio:,} times its size; {remedy}")


def decompressed(file: IO[bytes], codec: str) -> io.BufferedReader:
    """Returns a stream that raises ValueError past the limit. The start is tried first, so that a refusal is quick."""
    trial, block = _Limited(file, codec), bytearray(_BLOCK)
    while trial.expanded <= ALWAYS_READ and trial.readinto(block):
        pass
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    return io.BufferedReader(_Limited(file, codec))


class _Limited(io.RawIOBase):
    def __init__(self, file: IO[bytes], codec: str) -> None:
        self._file = file
        # Arrow closes what it reads from, so it gets a handle of its own on the same position.
        self._stream = pa.input_stream(io.FileIO(file.fileno(), closefd=False), codec)
        self.expanded = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._stream.readinto(buffer)
        self.expanded += size
        require_ratio(self.expanded, self._file.tell(), TEXT_RATIO, "decompress it first if that is right")
        return size
