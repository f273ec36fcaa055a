"""Packs records and cells into the blocks that are stored: Zstandard frames with a checksum, and never a pickle."""

import io
import threading
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
import zstandard

from monitor.aggregates.cells import EMPTY, SUM_ROWS, WEIGHTED_SUM_ROWS, Cells
from monitor.aggregates.deltas import CellDeltas
from monitor.core.arrays import Array

_STORED_NAMES = {
    "id_hi": "hi",
    "id_lo": "lo",
    "version_hash": "scorer",
    "settings_version": "epoch",
    "field_id": "slot",
    "inline": "carried",
    "matched": "held",
}
"""Maps a record field's name in the code to its name in a block, where they differ.

No field in the code may be given one of these stored names.
"""
_NAMES_IN_CODE = {stored: name for name, stored in _STORED_NAMES.items()}
_HAS_WEIGHTS = b"w"
"""Ends a block of cells that have weights. The rest is numbers of 8 bytes, so only such a block has an odd length."""
_HEADER_TEXT_START = 12
"""From this byte on, a .npy header of any version is text, and ends with its first line."""
_TRANSPOSED_AT_ONCE = 256
"""Records are transposed this many at a time, which keeps them in the processor's cache and is four times faster."""


class _Codec(threading.local):
    """A compressor and a decompressor for each thread. They cost more to create than a small block does to pack."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
        self.compress_quickly = zstandard.ZstdCompressor(level=-3, write_checksum=True).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_codec = _Codec()


def pack_records(records: Array) -> bytes:
    """Packs a structured array as one block.

    The block starts with an empty array in numpy's .npy format. That header names the fields, so a block stays readable
    after fields are added. Then come the first bytes of all the records, their second bytes, and so on, since that
    order compresses better and faster.
    """
    header, by_record = _header(records.dtype), records.view(np.uint8).reshape(-1, records.itemsize)
    content = np.empty(len(header) + by_record.size, np.uint8)
    content[: len(header)] = np.frombuffer(header, np.uint8)
    by_byte = content[len(header) :].reshape(by_record.shape[::-1])
    for at in range(0, len(records), _TRANSPOSED_AT_ONCE):
        by_byte[:, at : at + _TRANSPOSED_AT_ONCE] = by_record[at : at + _TRANSPOSED_AT_ONCE].T
    return _codec.compress(content.data)


def unpack_records(block: bytes) -> Array:
    content = _codec.decompress(block)
    start = content.index(b"\n", _HEADER_TEXT_START) + 1
    dtype = _dtype(content[:start])
    records: Array = np.frombuffer(content, np.uint8, offset=start).reshape(dtype.itemsize, -1).T.flatten().view(dtype)
    return records


@lru_cache(maxsize=1024)
def _header(dtype: np.dtype) -> bytes:
    """Writing or reading a header costs more than the rest of a small block, so both are cached."""
    header = io.BytesIO()
    np.save(header, np.empty(0, _renamed(dtype, _STORED_NAMES)), allow_pickle=False)
    return header.getvalue()


@lru_cache(maxsize=1024)
def _dtype(header: bytes) -> np.dtype:
    return _renamed(np.load(io.BytesIO(header), allow_pickle=False).dtype, _NAMES_IN_CODE)


def pack_bytes(values: Array) -> bytes:
    return _codec.compress(values.tobytes())


def unpack_bytes(block: bytes) -> Array:
    return np.frombuffer(_codec.decompress(block), np.uint8).copy()


def _renamed(dtype: np.dtype, names: Mapping[str, str]) -> np.dtype:
    if dtype.names is None:
        return dtype
    return np.dtype([(names.get(name, name), dtype[name]) for name in dtype.names])


def _table_bytes(columns: list[Array], sums: Array) -> bytes:
    parts = [np.ascontiguousarray(each, each.dtype.newbyteorder("<")).data for each in (*columns, sums)]
    return b"".join(parts if len(sums) == SUM_ROWS else [*parts, _HAS_WEIGHTS])


def _unpack_table(block: bytes, columns: int) -> tuple[Array, Array]:
    """Returns the leading columns of integers, and the sums."""
    content = _codec.decompress(block)
    sum_rows = WEIGHTED_SUM_ROWS if len(content) % 2 else SUM_ROWS
    rows = np.frombuffer(content, "<i8", len(content) // 8).reshape(columns + sum_rows, -1)
    return rows[:columns], rows[columns:].view("<f8")


def pack_cells(cells: Cells) -> bytes:
    return _codec.compress(_table_bytes([cells.keys], cells.sums)) if len(cells) else b""


def unpack_cells(block: bytes) -> Cells:
    if not block:
        return EMPTY
    columns, sums = _unpack_table(block, 1)
    return Cells(columns[0], sums)


def pack_deltas(changes: CellDeltas) -> bytes:
    """Deltas are not kept for long, so speed matters more than size."""
    return _codec.compress_quickly(_table_bytes([changes.starts, changes.keys], changes.sums))


def unpack_deltas(block: bytes) -> CellDeltas:
    columns, sums = _unpack_table(block, 2)
    return CellDeltas(columns[0], columns[1], sums)
