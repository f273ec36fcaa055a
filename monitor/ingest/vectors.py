"""Decodes the values of an `embedding` feature into one Arrow column, and reads that column as matrices.

A cell of the column holds a vector's numbers as the bytes of 32-bit floats, so vectors of any length can lie side by
side. A missing vector is null. A value that is no list of numbers becomes a single NaN, and a list that is over the
limit becomes an empty one. No value rejects its prediction.
"""

import json
import struct
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from monitor.config.model import MAX_EMBEDDING_LENGTH
from monitor.core.arrays import Array, Bools, Ints
from monitor.ingest.parse import NULL_WORDS, is_missing

NUMBER = np.dtype("<f4")
_UNREADABLE = struct.pack("<f", np.nan)


def read_vectors(values: list[Any]) -> pa.Array:
    """Returns the column for some events' values, each a list, a numpy array or the JSON text of a list."""
    with np.errstate(over="ignore"):
        return pa.array(map(_packed, values), pa.binary())


def _packed(value: Any) -> bytes | None:
    try:
        if isinstance(value, str):
            value = _parsed(value)
        if isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind in "fiu":
            return value.astype(NUMBER, copy=False).tobytes() if len(value) <= MAX_EMBEDDING_LENGTH else b""
        if isinstance(value, list | np.ndarray):
            return struct.pack(f"<{len(value)}f", *value) if len(value) <= MAX_EMBEDDING_LENGTH else b""
    except (ValueError, TypeError, OverflowError, RecursionError, struct.error):
        return _UNREADABLE
    return None if is_missing(value) else _UNREADABLE


def _parsed(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except ValueError:
        # Only the standard library reads a list that holds NaN.
        return None if text.strip().lower() in NULL_WORDS else json.loads(text)


@dataclass(frozen=True)
class Vectors:
    """A decoded column. Each array but `numbers` has an entry for each row."""

    numbers: Array  # of all rows, one after another
    starts: Ints
    lengths: Ints  # how many numbers a row has; 0 if it is missing, empty or over the limit
    is_missing: Bools

    @classmethod
    def of(cls, column: pa.Array) -> "Vectors":
        _, offsets, content = column.buffers()
        edges = np.frombuffer(offsets, np.int32, len(column) + 1, 4 * column.offset).astype(np.int64) // NUMBER.itemsize
        numbers = np.frombuffer(content or b"", NUMBER, edges[-1])
        return cls(numbers, edges[:-1], np.diff(edges), column.is_null().to_numpy(zero_copy_only=False))

    def matrix(self, rows: Ints) -> Array:
        """Returns the vectors of at least one row. All must have the same length."""
        windows = np.lib.stride_tricks.sliding_window_view(self.numbers, int(self.lengths[rows[0]]))
        return windows[self.starts[rows]]

    def largest(self) -> Array:
        """Returns the largest absolute number of each row, or 0 if it has none. A NaN among them gives NaN."""
        largest, filled = np.zeros(len(self.starts), NUMBER), self.lengths > 0
        if filled.any():
            first = self.starts[0]
            largest[filled] = np.maximum.reduceat(np.abs(self.numbers[first:]), self.starts[filled] - first)
        return largest
