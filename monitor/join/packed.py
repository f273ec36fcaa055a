"""Packs join deltas as bytes, for a cluster's shards and for a model's inbox. The field names are stored."""

from typing import Self

import numpy as np
from msgspec import Struct, field

from monitor.core.arrays import conform
from monitor.join.delta import JoinDelta, OutcomesChanged, PredictionsAdded, RowChange
from monitor.join.outcomes import KeyedRecords
from monitor.join.records import OUTCOME_FIELD
from monitor.store.blocks import pack_deltas, pack_records, unpack_deltas, unpack_records


class PackedRowChange(Struct):
    """A `RowChange` as bytes."""

    adds_predictions: bool = field(name="are_predictions")
    parts: list[tuple[bytes, bytes]] = field(name="entries")  # (key indexes, records) for each of its three parts

    @classmethod
    def pack(cls, change: RowChange) -> Self:
        parts = [(pack_records(part.key_index), pack_records(part.records)) for part in change]
        return cls(isinstance(change, PredictionsAdded), parts)

    def unpack(self, prediction_dtype: np.dtype) -> RowChange:
        dtypes = prediction_dtype, prediction_dtype if self.adds_predictions else OUTCOME_FIELD, OUTCOME_FIELD
        parts = [
            KeyedRecords(unpack_records(key_index), conform(unpack_records(records), dtype))
            for (key_index, records), dtype in zip(self.parts, dtypes, strict=True)
        ]
        return PredictionsAdded(*parts) if self.adds_predictions else OutcomesChanged(*parts)


class WholeDelta(Struct):
    """A `JoinDelta` as bytes. Unlike a shard's, it keeps its whole records, which the row store needs."""

    start: int
    predictions: bytes
    outcomes: bytes
    row_changes: list[PackedRowChange]
    cells: list[bytes]
    sampled_cells: list[bytes]
    statuses: dict[str, int]
    late_outcomes: int
    predictions_read: int
    fields_read: int
    last_arrival: int

    @classmethod
    def pack(cls, delta: JoinDelta) -> Self:
        return cls(
            delta.start,
            pack_records(delta.predictions),
            pack_records(delta.outcomes),
            [PackedRowChange.pack(change) for change in delta.row_changes],
            [pack_deltas(cells) for cells in delta.cells],
            [pack_deltas(cells) for cells in delta.sampled_cells],
            dict(delta.statuses),
            delta.late_outcomes,
            delta.predictions_read,
            delta.fields_read,
            delta.last_arrival,
        )

    def unpack(self, prediction_dtype: np.dtype) -> JoinDelta:
        """Returns the delta. Records that were packed with fewer fields are padded with zeros."""
        return JoinDelta(
            self.start,
            conform(unpack_records(self.predictions), prediction_dtype),
            conform(unpack_records(self.outcomes), OUTCOME_FIELD),
            [change.unpack(prediction_dtype) for change in self.row_changes],
            [unpack_deltas(cells) for cells in self.cells],
            [unpack_deltas(cells) for cells in self.sampled_cells],
            self.statuses,
            self.late_outcomes,
            self.predictions_read,
            self.fields_read,
            self.last_arrival,
        )
