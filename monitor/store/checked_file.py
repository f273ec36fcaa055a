"""Writes and maps files that never change, with a checksum for each block.

A file is its body, a footer and a trailer. The footer has the blocks' checksums and the caller's description of the
body. The trailer has the sizes of both, and a checksum of the footer and of the file's name, so another file under that
name is refused. Opening a file reads only the footer. A block is verified before its first use.
"""

import mmap
import os
import struct
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest

from monitor.core.arrays import Array, Ints, expand

BLOCK_BYTES = 16 << 10
BLOCKS_PER_READ = 256
_ALIGNMENT = 8
_BACKDATE_NANOSECONDS = 2 * 10**9
_TRAILER = struct.Struct("<QQQ")
_CHECKSUM = np.dtype("<u8")


class DamagedFile(OSError):
    """A file differs from what was written, or cannot be read."""


class FileWriter:
    """Writes a body to an empty file. The caller keeps the descriptor, and closes it."""

    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor, self._name = descriptor, name
        self._size = 0
        self._checksums: list[int] = []
        self._block = xxh3_64()

    def append(self, values: Array) -> None:
        data = values.view(np.uint8).data
        self._write(data)
        while len(data):
            count = min(BLOCK_BYTES - self._size % BLOCK_BYTES, len(data))
            self._block.update(data[:count])
            data, self._size = data[count:], self._size + count
            if not self._size % BLOCK_BYTES:
                self._checksums.append(self._block.intdigest())
                self._block.reset()

    def align(self) -> int:
        """Pads the body, so that an array of 64-bit numbers can follow. Returns the offset of that array."""
        self.append(np.zeros(-self._size % _ALIGNMENT, np.uint8))
        return self._size

    def finish(self, description: bytes) -> "CheckedFile":
        """Completes the file and opens it. It is not synced, since its checksums show what a power cut has lost."""
        if self._size % BLOCK_BYTES:
            self._checksums.append(self._block.intdigest())
        footer = np.array(self._checksums, _CHECKSUM).tobytes() + description
        self._write(memoryview(footer + _TRAILER.pack(self._size, len(footer), _checksum(self._name, footer))))
        # File times are coarse. Setting the time back makes even a write in the next instant change it.
        earlier = os.fstat(self._descriptor).st_mtime_ns - _BACKDATE_NANOSECONDS
        os.utime(self._descriptor, ns=(earlier, earlier))
        return CheckedFile(os.dup(self._descriptor), self._name, is_verified=True)

    def _write(self, data: memoryview) -> None:
        while len(data):
            data = data[os.write(self._descriptor, data) :]


class CheckedFile:
    """An open file, which owns `descriptor`. Raises DamagedFile unless its footer is as it was written.

    To use a part of the body, call `verify` for it and then read its `view`, both inside `reading`.
    """

    def __init__(self, descriptor: int, name: str, is_verified: bool = False) -> None:
        weakref.finalize(self, os.close, descriptor)
        self.name = name
        self.damage: str | None = None
        """What is wrong with the file, once any thread has found that."""
        self._descriptor = descriptor
        self._status = self._current_status()
        before_trailer = self._status[0] - _TRAILER.size
        self._size, footer_size, checksum = _TRAILER.unpack(self._read(max(before_trailer, 0), _TRAILER.size))
        if self._size + footer_size != before_trailer:
            raise self._damaged("it has the wrong size")
        footer = self._read(self._size, footer_size)
        if _checksum(name, footer) != checksum:
            raise self._damaged("its footer does not match its checksum")
        self._checksums = np.frombuffer(footer, _CHECKSUM, -(-self._size // BLOCK_BYTES))
        self.description = footer[self._checksums.nbytes :]
        self._unverified = np.full(len(self._checksums), not is_verified)
        try:
            self._body = mmap.mmap(descriptor, self._size, access=mmap.ACCESS_READ)
        except ValueError:
            raise self._damaged("it is cut short") from None

    @property
    def is_verified(self) -> bool:
        return not self._unverified.any()

    def view(self, offset: int, dtype: np.dtype, count: int) -> Array:
        """Returns an array that maps a part of the body. Nothing is read yet."""
        return np.frombuffer(self._body, dtype, count, offset)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Raises DamagedFile if the file is written to before the end of the `with` block.

        The first check keeps a reader off a file that was cut short, where it would get SIGBUS.
        """
        self._require_unchanged()
        try:
            yield
        finally:
            self._require_unchanged()

    def verify(self, offsets: Ints, size: int) -> None:
        """Verifies the `size` bytes at each of the offsets. Each block is read once, and never through the map."""
        is_wanted = np.zeros(len(self._checksums), bool)
        is_wanted[expand(offsets // BLOCK_BYTES, (offsets + size - 1) // BLOCK_BYTES + 1)[1]] = True
        stretches = np.flatnonzero(np.diff(is_wanted & self._unverified, prepend=False, append=False))
        for first, end in stretches.reshape(-1, 2).tolist():
            for start in range(first, end, BLOCKS_PER_READ):
                self._verify_blocks(start, min(start + BLOCKS_PER_READ, end))

    def verify_all(self) -> None:
        """Verifies the whole body. Any thread may call this."""
        self.verify(np.zeros(1, np.int64), self._size)

    def _verify_blocks(self, first: int, end: int) -> None:
        offset = first * BLOCK_BYTES
        data = memoryview(self._read(offset, min(end * BLOCK_BYTES, self._size) - offset))
        found = [xxh3_64_intdigest(data[at : at + BLOCK_BYTES]) for at in range(0, len(data), BLOCK_BYTES)]
        if found != self._checksums[first:end].tolist():
            raise self._damaged("a block does not match its checksum")
        self._unverified[first:end] = False

    def _read(self, offset: int, size: int) -> bytes:
        try:
            data = os.pread(self._descriptor, size, offset)
        except OSError as error:
            raise self._damaged(str(error.strerror)) from None
        if len(data) < size:
            raise self._damaged("it is cut short")
        return data

    def _require_unchanged(self) -> None:
        if self._current_status() != self._status:
            raise self._damaged("it was changed while in use")

    def _current_status(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _damaged(self, cause: str) -> DamagedFile:
        self.damage = f"{self.name} is damaged ({cause})"
        return DamagedFile(self.damage)


def _checksum(name: str, footer: bytes) -> int:
    return xxh3_64_intdigest(name.encode() + footer)
