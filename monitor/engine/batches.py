"""Defines a batch that waits in a model's inbox, and the form in which it is stored."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
import numpy as np
import pyarrow as pa

from monitor.checks.arrivals import RejectCounts
from monitor.core.arrays import conform, stack
from monitor.core.times import MIN_TIME
from monitor.join.delta import JoinDelta, merge_deltas
from monitor.join.packed import WholeDelta
from monitor.join.records import OUTCOME_FIELD, EncodedEvents
from monitor.store.blocks import pack_deltas, pack_records, unpack_deltas, unpack_records
from monitor.store.inbox import InboxEntry
from monitor.store.rows import pack_table, unpack_table


class StoredBatch(msgspec.Struct):
    """A `WaitingBatch` without its details, which are stored beside it so that they can be deleted with the rows."""

    predictions: bytes
    outcome_fields: bytes
    sampled_cells: list[bytes]
    data_warnings: dict[str, int]
    reject_reasons: dict[str, int]
    rejected_names: dict[str, int]
    size: int
    watermark: int
    join_clock: int
    deltas: list[WholeDelta] | None


@dataclass(eq=False)
class WaitingBatch:
    """Some encoded events of one model, with its rejects of the same batch."""

    events: EncodedEvents
    rejects: RejectCounts
    size: int  # how many events were encoded. An inline outcome is not an event of its own
    watermark: int  # the watermark that came with the batch
    join_clock: int  # how far the joiner's clock may move for these events
    deltas: list[JoinDelta] | None = None  # what a request's events have changed in the join
    request: int | None = None  # that request's number; 0 if it was answered before the model was loaded
    joined_until: int = MIN_TIME  # of a batch without `deltas`: the events that arrived before this have been counted
    ids: list[int] = field(default_factory=list)  # of the stored entries that hold it

    def pack(self) -> tuple[bytes, bytes]:
        """Returns the body and the details to store."""
        events = self.events
        stored = StoredBatch(
            pack_records(events.predictions),
            pack_records(events.outcome_fields),
            [pack_deltas(cells) for cells in events.sampled_cells],
            dict(events.data_warnings),
            dict(self.rejects.reasons),
            dict(self.rejects.names),
            self.size,
            self.watermark,
            self.join_clock,
            None if self.deltas is None else [WholeDelta.pack(delta) for delta in self.deltas],
        )
        return msgspec.msgpack.encode(stored), pack_table(events.details, "lz4") if events.details else b""

    @classmethod
    def unpack(cls, entry: InboxEntry, prediction_dtype: np.dtype) -> "WaitingBatch":
        """Returns what is left of a stored batch. Records that were stored with fewer fields are padded with zeros."""
        stored = msgspec.msgpack.decode(entry.body, type=StoredBatch)
        events = EncodedEvents(
            conform(unpack_records(stored.predictions), prediction_dtype),
            conform(unpack_records(stored.outcome_fields), OUTCOME_FIELD),
            [unpack_deltas(cells) for cells in stored.sampled_cells],
            stored.data_warnings,
            unpack_table(entry.details) if entry.details else None,
        )
        rejects = RejectCounts(Counter(stored.reject_reasons), Counter(stored.rejected_names))
        batch = cls(events, rejects, stored.size, stored.watermark, stored.join_clock, ids=[entry.id])
        if stored.deltas is not None:
            batch.deltas, batch.request = [delta.unpack(prediction_dtype) for delta in stored.deltas], 0
        elif entry.joined_until > MIN_TIME:
            batch.events, batch.joined_until = _left_after(events, entry.joined_until), entry.joined_until
        return batch


def count_events(events: EncodedEvents) -> int:
    fields = events.outcome_fields
    return len(events.predictions) + int(np.count_nonzero(fields["first"] & ~fields["inline"]))


def _left_after(events: EncodedEvents, joined_until: int) -> EncodedEvents:
    """Returns the events that are not joined yet, of a batch whose join has begun.

    The data warnings were counted when the join began, and the sampled cells with the batch's first predictions.
    """
    is_left, fields = events.predictions["arrival"] >= joined_until, events.outcome_fields
    return EncodedEvents(
        events.predictions.compress(is_left),
        fields.compress(fields["arrival"] >= joined_until),
        events.sampled_cells if is_left.all() else (),
        details=events.details.filter(is_left) if events.details else None,
    )


def merge_batches(batches: Iterable[WaitingBatch]) -> Iterator[WaitingBatch]:
    """Merges neighbours, since each batch has a fixed cost. All must have `deltas`, or none.

    A batch stays apart if its join has begun, if it was read under other settings, or if only its neighbour is stored.
    So does a batch with sampled cells: after a restart, only its own predictions can tell whether those were counted.
    """
    group: list[WaitingBatch] = []
    columns: list[str] | None = None  # of the group's details, once it has a prediction
    for batch in batches:
        events = batch.events
        own = (events.details.column_names if events.details else []) if len(events.predictions) else None
        is_apart = any(each.joined_until > MIN_TIME or each.events.sampled_cells for each in (batch, *group[-1:]))
        differs = None not in (own, columns) and own != columns
        if group and (is_apart or differs or bool(batch.ids) != bool(group[-1].ids)):
            yield _merged(group)
            group, columns = [], None
        group.append(batch)
        columns = columns if own is None else own
    if group:
        yield _merged(group)


def _merged(batches: Sequence[WaitingBatch]) -> WaitingBatch:
    first = batches[0]
    if len(batches) == 1:
        return first
    parts, warnings, rejects = [batch.events for batch in batches], Counter[str](), RejectCounts()
    for batch in batches:
        warnings.update(batch.events.data_warnings)
        rejects.reasons.update(batch.rejects.reasons)
        rejects.names.update(batch.rejects.names)
    details = [part.details for part in parts if part.details]
    events = EncodedEvents(
        stack([part.predictions for part in parts]),
        stack([part.outcome_fields for part in parts]),
        (),
        warnings,
        pa.concat_tables(details) if details else None,
    )
    return WaitingBatch(
        events,
        rejects.add([]),
        sum(batch.size for batch in batches),
        max(batch.watermark for batch in batches),
        max(batch.join_clock for batch in batches),
        None if first.deltas is None else [merge_deltas(delta for batch in batches for delta in batch.deltas or ())],
        first.request,
        ids=[entry_id for batch in batches for entry_id in batch.ids],
    )
