"""Arrays as stored: Zstandard frames with a checksum, and never a pickle."""

import io
import threading

import numpy as np
import zstandard

from monitor.aggregates.cells import EMPTY, SUM_ROWS, Cells
from monitor.aggregates.deltas import CellDeltas
from monitor.core.arrays import Array


class _Codec(threading.local):
    """Making these costs more than a small block does, and neither may be shared between threads."""

    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


_codec = _Codec()


def pack_records(records: Array) -> bytes:
    """An empty array in numpy's own format names the fields, so that later records may have more.

    Then come the first bytes of all the records, their second bytes, and so on, which compress better and faster.
    """
    header = io.BytesIO()
    np.save(header, records[:0], allow_pickle=False)
    return _codec.compress(header.getvalue() + records.view(np.uint8).reshape(-1, records.itemsize).T.tobytes())


def unpack_records(block: bytes) -> Array:
    content = io.BytesIO(_codec.decompress(block))
    dtype = np.load(content, allow_pickle=False).dtype
    records: Array = np.frombuffer(content.read(), np.uint8).reshape(dtype.itemsize, -1).T.flatten().view(dtype)
    return records


def _pack_rows(*rows: Array) -> bytes:
    return _codec.compress(b"".join(row.astype(row.dtype.newbyteorder("<"), copy=False).tobytes() for row in rows))


def _unpack_rows(block: bytes, count: int) -> Array:
    return np.frombuffer(_codec.decompress(block), "<i8").reshape(count, -1)


def pack_cells(cells: Cells) -> bytes:
    return _pack_rows(cells.keys, cells.sums) if len(cells) else b""


def unpack_cells(block: bytes) -> Cells:
    if not block:
        return EMPTY
    rows = _unpack_rows(block, 1 + SUM_ROWS)
    return Cells(rows[0], rows[1:].view("<f8"))


def pack_deltas(changes: CellDeltas) -> bytes:
    return _pack_rows(changes.starts, changes.keys, changes.sums)


def unpack_deltas(block: bytes) -> CellDeltas:
    rows = _unpack_rows(block, 2 + SUM_ROWS)
    return CellDeltas(rows[0], rows[1], rows[2:].view("<f8"))
