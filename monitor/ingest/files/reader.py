"""Reads files of events into `Records` for the decoder. This is where a replay's input enters the pipeline.

A batch may have the rows of many files, so that thousands of tiny files are decoded as fast as one large file.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from pathlib import Path, PurePath

import numpy as np

from monitor.core.arrays import Ints
from monitor.core.errors import UserError
from monitor.ingest.batch import Document, Kind, Records, Row, Unreadable
from monitor.ingest.files import formats
from monitor.ingest.files.fetching import local_copies
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.location import DataFile

ROW_BATCH_SIZE = 20_000
VALUE_BATCH_SIZE = 1_000_000
"""A batch ends at ROW_BATCH_SIZE rows or at about this many values, whichever comes first."""
_LINE_BITS = 40
"""A record's position has the line number in this many low bits, and the file's index above them."""
_MAX_FILES = 1 << 63 - _LINE_BITS


class Files:
    """Reads a list of files, each of which holds predictions or outcomes. `listing.list_files` makes such a list.

    A bad row becomes an `Unreadable` record. A named file that cannot be read raises UserError, which names the file.
    A file that was found in a folder is noted in `unreadable` instead, and the other files are read.
    With `max_rows`, only that many rows of each file are read.
    """

    def __init__(
        self, files: Sequence[tuple[Path | DataFile, Kind]], headers: Headers, max_rows: int | None = None
    ) -> None:
        if len(files) > _MAX_FILES:
            raise UserError(f"These are {len(files):,} files, and the limit is {_MAX_FILES:,}.")
        self._files = [DataFile.at(file) if isinstance(file, Path) else file for file, _ in files]
        self._kinds = [kind for _, kind in files]
        self._headers = headers
        self._max_rows = max_rows
        self._parquet_files: set[int] = set()
        self._tell: Callable[[], int] = int  # gives the position in the file that is being read
        self.unreadable: dict[int, str] = {}
        """A sentence for each file that could not be read to its end, by the file's index."""

    def origin(self, position: int) -> str:
        """Describe a record's position for a message, as in `scores.csv, line 7`."""
        index, number = divmod(position, 1 << _LINE_BITS)
        return f"{self._files[index]}, {'row' if index in self._parquet_files else 'line'} {number}"

    def read(self, progress: Callable[[float], None] = lambda share: None) -> Iterator[Records]:
        """Yield batches of records in file order. After each, call `progress` with the share of all bytes read."""
        total, done = max(sum(file.size for file in self._files), 1), 0
        rows: list[Document | Unreadable] = []
        positions: list[int] = []
        values = 0
        with closing(local_copies(self._files)) as copies:
            for index, (kind, fetch) in enumerate(zip(self._kinds, copies, strict=True)):
                for line, row, size in self._rows(index, fetch):
                    rows.append(row)
                    positions.append(index << _LINE_BITS | line)
                    values += size
                    if len(rows) >= ROW_BATCH_SIZE or values >= VALUE_BATCH_SIZE:
                        yield Records(kind, rows, np.array(positions), self.origin)
                        rows, positions, values = [], [], 0
                        progress((done + self._tell()) / total)
                done += self._files[index].size
                if rows and self._ends_batch(index):
                    yield Records(kind, rows, np.array(positions), self.origin)
                    rows, positions, values = [], [], 0
                    progress(done / total)

    def first_row(self, index: int) -> tuple[Document, bool]:
        """Return a file's first row, and whether the file is delimited text or a workbook.

        The row is empty if it cannot be read. Only `read` reports a file's problems.
        """
        name = PurePath(self._files[index].path)
        with suppress(*formats.READ_ERRORS), closing(local_copies([self._files[index]])) as copies:
            path = next(copies)()
            with closing(formats.reread_rows(name, path, self._headers)) as rows, path.open("rb") as stream:
                for _, row, _ in islice(rows, 1):
                    is_spreadsheet = name.suffix.lower() == ".xlsx" or not (
                        formats.is_parquet(stream) or formats.is_json(name, formats.text_stream(name, stream).peek())
                    )
                    return row if isinstance(row, dict) else {}, is_spreadsheet
        return {}, False

    @staticmethod
    def indexes_of(records: Records) -> Ints:
        """Return the index of the file that each record was read from."""
        return records.positions >> _LINE_BITS

    def _ends_batch(self, index: int) -> bool:
        """Return whether a batch ends with a file. A batch has one kind of event, and a named file shares none."""
        if index + 1 == len(self._files) or self._kinds[index] != self._kinds[index + 1]:
            return True
        return self._files[index].is_named or self._files[index + 1].is_named

    def _rows(self, index: int, fetch: Callable[[], Path]) -> Iterator[Row]:
        file, name, line = self._files[index], PurePath(self._files[index].path), 0
        try:
            with (path := fetch()).open("rb") as stream:
                self._tell = partial(os.lseek, stream.fileno(), 0, os.SEEK_CUR)
                if formats.is_parquet(stream):
                    self._parquet_files.add(index)
                rows = formats.read_rows(name, stream, self._headers)
                reread = partial(formats.reread_rows, name, path, self._headers)
                for row in islice(formats.as_events(rows, file, self._headers, reread), self._max_rows):
                    line = row[0]
                    yield row
        except formats.READ_ERRORS as error:
            problem = formats.describe_error(file, error)
            if file.is_named:
                raise UserError(problem) from None
            self.unreadable[index] = f"{problem} It was read up to line {line:,}." if line else problem
