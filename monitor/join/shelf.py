"""Arrays in mapped scratch files, which keeps them off the heap."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from monitor.arrays import Array, Ints


def mapped(parts: Iterable[Array], dtype: np.dtype, folder: Path) -> Array:
    # The file has no name, so it goes with its mapping, even if the process is killed.
    with tempfile.TemporaryFile(dir=folder) as file:
        file.writelines(part.view(np.uint8).data for part in parts)
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r"))


def bounds(records: Array) -> Array:
    """Two records, with the least and the most of each byte."""
    octets = records.view(np.uint8).reshape(len(records), -1)
    return np.concatenate([octets.min(axis=0), octets.max(axis=0)]).view(records.dtype)


class Shelf:
    """Records without the bytes that all of them share, such as their version and the high end of their times."""

    def __init__(self, parts: Iterable[Array], extremes: Array, folder: Path) -> None:
        """`extremes` are the `bounds` of all the parts."""
        self.bounds = extremes
        least, most = extremes.view(np.uint8).reshape(2, -1)
        kept = least != most
        kept[0] = True
        stretches = np.flatnonzero(np.diff(kept, prepend=0, append=0)).reshape(-1, 2).tolist()
        names, formats = [f"at{start}" for start, _ in stretches], [f"V{end - start}" for start, end in stretches]
        offsets = [start for start, _ in stretches]
        narrow = np.dtype({"names": names, "formats": formats})
        self._wide = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": extremes.itemsize})
        self._stored = mapped((part.view(self._wide).astype(narrow) for part in parts), narrow, folder)

    def take(self, at: Ints) -> Array:
        records = self.bounds[:1].repeat(len(at))
        records.view(self._wide)[:] = self._stored.take(at)
        return records
