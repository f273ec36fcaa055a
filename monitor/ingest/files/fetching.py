"""Gives each file of a list as a local file. A bucket's objects are downloaded ahead of their turn, several at once."""

import tempfile
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from monitor.ingest.files.location import DataFile

THREADS = 16
MAX_FILES_AHEAD = 64
MAX_BYTES_AHEAD = 256 << 20
"""The temporary folder holds at most this much, and one more object."""


def local_copies(files: Sequence[DataFile]) -> Generator[Callable[[], Path], None, None]:
    """Yield a function for each file, which returns its local path or raises what its download raised.

    A copy is deleted when the next file is asked for.
    """
    if not any(file.bucket for file in files):
        yield from (partial(Path, file.path) for file in files)
        return
    with tempfile.TemporaryDirectory(prefix="model-monitor-") as folder:
        pool, ahead = ThreadPoolExecutor(THREADS, "fetch"), deque[Future[Path]]()
        started = size = 0
        try:
            for index, file in enumerate(files):
                while started < len(files) and len(ahead) < MAX_FILES_AHEAD and size < MAX_BYTES_AHEAD:
                    ahead.append(pool.submit(_fetch, files[started], Path(folder, str(started))))
                    size += files[started].size
                    started += 1
                yield ahead.popleft().result
                size -= file.size
                Path(folder, str(index)).unlink(missing_ok=True)
        finally:
            pool.shutdown(cancel_futures=True)


def _fetch(file: DataFile, target: Path) -> Path:
    if not file.bucket:
        return Path(file.path)
    file.bucket.download(file.path, target)
    return target
