"""Makes events of the rows of one *call*: a message that holds several predictions or outcomes.

Every adapter that splits a message ends in `call_events`, so that the rows of all formats get their ids by one rule.
A call with one row has the call's id, and row i of several has `ID:i`, counted from 0.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from monitor.ingest.batch import Document, Unreadable
from monitor.ingest.envelopes import with_reserved_keys
from monitor.ingest.json import excerpt

MESSAGE, ELEMENT, ROW, PROBLEM = "$message", "$element", "$row", "$problem"
"""The reserved keys of a row: its whole message, its element of the list under `each`, its number if the call has
several rows, and the `Unreadable` that it is to be rejected for."""
OUTPUT = "$output"
"""The reserved key of a row's answer as the model server gave it. `outputs.py` decides which field that is."""
MAX_ROWS = 20_000
"""The most events in one message. An adapter tests its count with `too_many_rows` before it builds any row."""

Unpacked = list[Document | Unreadable]
"""What a message holds. An empty list is counted as one skipped event."""


def call_events(
    rows: Sequence[Document | Unreadable], message: Document, envelope: Document, defaults: Document
) -> Unpacked:
    """Return a call's rows as events. A bad row keeps its place, so that the rows after it keep their ids.

    `envelope` is what paths reach as `$envelope`. `defaults` has the call's values for fields that a row
    lacks, such as {"id": "order-17", "ts": ..., "version": ...}. The decoder numbers that id with `row_id`.

    To reject a whole call, pass one `Unreadable` as its only row. A filter on `$envelope` then still applies to it.
    """
    shared = with_reserved_keys({MESSAGE: message}, message, envelope, defaults)
    if problem := too_many_rows(len(rows)):
        rows = [problem]
    contexts = [shared | {ROW: number} for number in (range(len(rows)) if len(rows) > 1 else [None] * len(rows))]
    return [
        replace(row, context=context) if isinstance(row, Unreadable) else row | context
        for row, context in zip(rows, contexts, strict=True)
    ]


def too_many_rows(count: int) -> Unreadable | None:
    """Return the reject for a call with this many rows, or None if the count is within the limit."""
    if count <= MAX_ROWS:
        return None
    return Unreadable("too_large", f"the message holds {count:,} events, and the limit is {MAX_ROWS:,}", "")


def row_id(call_id: str | None, row: int | None) -> str | None:
    """Return the id of a call's row. `row` is the value of its key ROW.

    >>> row_id("order-17", None), row_id("order-17", 0), row_id(None, 0)
    ('order-17', 'order-17:0', None)
    """
    return call_id if call_id is None or row is None else f"{call_id}:{row}"


def named_inputs(row: Any, columns: Sequence[str]) -> Document | Unreadable:
    """Name a row's positional values by the setting `columns`. An object has its own names, and a scalar is one value.

    Without `columns`, positional values get no names.

    >>> named_inputs([12.5, 3], ["amount", "age"]), named_inputs(0.9, ["score"]), named_inputs([12.5, 3], [])
    ({'amount': 12.5, 'age': 3}, {'score': 0.9}, {})
    """
    if isinstance(row, dict):
        return row
    values = row if isinstance(row, list) else [row]
    if columns and len(values) != len(columns):
        found = "1 value" if len(values) == 1 else f"{len(values):,} values"
        return Unreadable("bad_row", f"it has {found}, and `columns` names {len(columns):,}", excerpt(row))
    return dict(zip(columns, values, strict=False))


def row_excerpt(event: Document) -> str:
    """Return the start of a row's own text. The start of a long message would not show the row."""
    if isinstance(problem := event.get(PROBLEM), Unreadable):
        return excerpt(problem)
    if ELEMENT in event:
        return excerpt(event[ELEMENT])
    return excerpt({key: value for key, value in event.items() if not str(key).startswith("$")})
