"""Loads chosen columns of one file into memory, for the `effect` commands.

These commands analyse a table that belongs to no model. They read the table with the same file readers and value
parsers as events, but stop at the first bad row instead of rejecting it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from monitor.config.spelling import MISSING, canonical_text
from monitor.core.errors import UserError
from monitor.ingest import parse
from monitor.ingest.batch import Unreadable
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.reader import Files

MAX_CELLS = 50_000_000
MAX_COLUMNS_LISTED = 30

Parser = Callable[[Any], Any]
"""Parses one cell. Returns None for a missing value, and raises ValueError for a wrong one."""


def flag(value: Any) -> bool | None:
    """Parse a truth value. Unlike `parse.flag`, this keeps a missing value apart from false."""
    with suppress(ValueError):
        return None if parse.number(value) is None else parse.flag(value)
    raise ValueError(f"{parse.short_repr(value)} is not 0, 1, true or false")


def unit_name(value: Any) -> str | None:
    """Parse the name of a unit, such as a shop. Unlike a category, a long or odd name is never pooled with others."""
    text = parse.name(value)
    return canonical_text(text) if text and len(text) <= parse.MAX_ID_LENGTH else text


def category(value: Any) -> str | None:
    text = parse.category(value)
    return None if text == MISSING else text


class Table:
    """The unparsed values of some columns of a file.

    The columns in `numbers` and `others` must exist, and those in `optional` may be absent. `times` names the columns
    that hold timestamps. An unreadable row or an absent column raises UserError, which names it.
    """

    def __init__(
        self,
        path: Path,
        numbers: Sequence[str],
        others: Sequence[str],
        optional: Sequence[str] = (),
        times: Sequence[str] = (),
    ) -> None:
        required = [*numbers, *others]
        no_header_message = f"no header has any of the columns {', '.join(required)}"
        headers = Headers(frozenset({*required, *optional}), frozenset(numbers), frozenset(times), no_header_message)
        self._files = Files([(path, "prediction")], headers)
        self._cells: dict[str, list[Any]] = {name: [] for name in [*required, *optional]}
        self._positions: list[int] = []
        names_in_file: dict[str, None] = {}
        for records in self._files.read():
            for position, row in zip(records.positions.tolist(), records.payloads, strict=True):
                if isinstance(row, Unreadable):
                    raise UserError(f"{self._files.origin(position)}: {row.detail}.")
                assert isinstance(row, dict)
                names_in_file |= dict.fromkeys(row)
                for name, cells in self._cells.items():
                    cells.append(row.get(name))
            self._positions += records.positions.tolist()
            if len(self._positions) * len(self._cells) > MAX_CELLS:
                raise UserError(f"{path} has over {MAX_CELLS:,} cells in these columns. Take a sample of its rows.")
        if not self._positions:
            raise UserError(f"{path} has no rows.")
        if absent := [name for name in required if name not in names_in_file]:
            raise UserError(f"{path} has no column {', '.join(absent)}; it has {_list_names(names_in_file)}.")

    def is_numeric(self, name: str) -> bool:
        """Return whether at least half of a column's values are numbers.

        A stray text among the numbers is then treated as a mistake, and does not make the column categorical.
        """
        numbers = others = 0
        for value in self._cells[name]:
            try:
                numbers += value is not None and parse.number(value) is not None
            except ValueError:
                others += 1
        return numbers >= others

    def is_complete(self, name: str, parser: Parser) -> bool:
        """Return whether every row has a valid value in a column."""
        with suppress(UserError):
            return None not in self._parse_column(name, parser)
        return False

    def complete_rows(self, parsers: Sequence[tuple[str, Parser]]) -> tuple[list[list[Any]], dict[str, int]]:
        """Parse the named columns, and drop the rows that lack a value in any of them.

        Returns the columns, and the number of dropped rows by column. A row counts under its first empty column.
        """
        columns = [self._parse_column(name, parser) for name, parser in parsers]
        first_gaps = [row.index(None) if None in row else None for row in zip(*columns, strict=True)]
        dropped = Counter(parsers[gap][0] for gap in first_gaps if gap is not None)
        if dropped.total() == len(first_gaps):
            raise UserError(f"Every row lacks a value, most often of {dropped.most_common(1)[0][0]}.")
        kept = [[value for value, gap in zip(column, first_gaps, strict=True) if gap is None] for column in columns]
        return kept, dict(dropped)

    def _parse_column(self, name: str, parser: Parser) -> list[Any]:
        values = []
        for position, value in zip(self._positions, self._cells[name], strict=True):
            try:
                values.append(None if value is None else parser(value))
            except ValueError as error:
                raise UserError(f"{self._files.origin(position)}: {name}: {error}.") from None
        return values


def _list_names(names: Iterable[str]) -> str:
    listed = list(names)
    if len(listed) > MAX_COLUMNS_LISTED:
        listed = [*listed[:MAX_COLUMNS_LISTED], "..."]
    return ", ".join(listed)
