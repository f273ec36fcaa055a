"""Named columns of one file, whole, for an analysis."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from monitor.config.spelling import canonical_text
from monitor.core.errors import UserError
from monitor.ingest import parse
from monitor.ingest.batch import MISSING, Unreadable
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.reader import Files

MAX_CELLS = 50_000_000
COLUMNS_LISTED = 30

Parser = Callable[[Any], Any]
"""Gives None for a value that is missing, and raises ValueError for one that is wrong."""


def flag(value: Any) -> bool | None:
    with suppress(ValueError):
        return None if parse.number(value) is None else parse.flag(value)
    raise ValueError(f"{parse.short_repr(value)} is not 0, 1, true or false")


def unit_name(value: Any) -> str | None:
    """Unlike a category, a long or odd name is never pooled with others."""
    text = parse.name(value)
    return text and canonical_text(text) if len(text or "") <= parse.MAX_ID_LENGTH else text


def category(value: Any) -> str | None:
    text = parse.category(value)
    return None if text == MISSING else text


class Table:
    """Raises UserError, naming the place, for a row that cannot be read or a column that is not there."""

    def __init__(
        self,
        path: Path,
        numbers: Sequence[str],
        others: Sequence[str],
        optional: Sequence[str] = (),
        times: Sequence[str] = (),
    ) -> None:
        wanted = [*numbers, *others]
        hint = f"no header has any of the columns {', '.join(wanted)}"
        self._files = Files(
            [(path, "prediction")], Headers(frozenset({*wanted, *optional}), frozenset(numbers), frozenset(times), hint)
        )
        self._cells: dict[str, list[Any]] = {name: [] for name in [*wanted, *optional]}
        self._places: list[int] = []
        names: dict[str, None] = {}
        for records in self._files.read():
            for place, row in zip(records.positions.tolist(), records.payloads, strict=True):
                if isinstance(row, Unreadable):
                    raise UserError(f"{self._files.origin(place)}: {row.detail}.")
                assert isinstance(row, dict)
                names |= dict.fromkeys(row)
                for name, cells in self._cells.items():
                    cells.append(row.get(name))
            self._places += records.positions.tolist()
            if len(self._places) * len(self._cells) > MAX_CELLS:
                raise UserError(f"{path} has over {MAX_CELLS:,} cells in these columns. Take a sample of its rows.")
        if not self._places:
            raise UserError(f"{path} has no rows.")
        if absent := [name for name in wanted if name not in names]:
            raise UserError(f"{path} has no column {', '.join(absent)}; it has {_listed(names)}.")

    def is_numeric(self, name: str) -> bool:
        """Most of its values are numbers, so that any other is a mistake and no category."""
        kinds: Counter[bool] = Counter()
        for value in self._cells[name]:
            try:
                kinds[True] += value is not None and parse.number(value) is not None
            except ValueError:
                kinds[False] += 1
        return kinds[True] >= kinds[False]

    def is_complete(self, name: str, parser: Parser) -> bool:
        with suppress(UserError):
            return None not in self._parsed(name, parser)
        return False

    def complete_rows(self, parsers: Sequence[tuple[str, Parser]]) -> tuple[list[list[Any]], dict[str, int]]:
        """The columns without the rows that lack any of them, and how many rows each was the first to leave out."""
        columns = [self._parsed(name, parser) for name, parser in parsers]
        lacking = [row.index(None) if None in row else None for row in zip(*columns, strict=True)]
        left_out = Counter(parsers[at][0] for at in lacking if at is not None)
        if left_out.total() == len(lacking):
            raise UserError(f"Every row lacks a value, most often of {left_out.most_common(1)[0][0]}.")
        kept = [[value for value, gap in zip(column, lacking, strict=True) if gap is None] for column in columns]
        return kept, dict(left_out)

    def _parsed(self, name: str, parser: Parser) -> list[Any]:
        values = []
        for place, value in zip(self._places, self._cells[name], strict=True):
            try:
                values.append(None if value is None else parser(value))
            except ValueError as error:
                raise UserError(f"{self._files.origin(place)}: {name}: {error}.") from None
        return values


def _listed(names: Iterable[str]) -> str:
    listed = [*names]
    return ", ".join(listed[:COLUMNS_LISTED]) + ", ..." * (len(listed) > COLUMNS_LISTED)
