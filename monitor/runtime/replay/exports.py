"""Lets a replay read what `rows` exported, with the model's own configuration.

An export has already been through the model's `fields`, `where`, `time` and envelope, so it is decoded without them. A
file is an export if its first row has the columns that every export has.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from itertools import groupby

import numpy as np
import pyarrow as pa

from monitor.config.model import ModelSettings
from monitor.config.source import OutcomeSource, Source, Time
from monitor.config.spelling import MISSING
from monitor.core.errors import UserError
from monitor.ingest import parse
from monitor.ingest.batch import WEIGHT, Batch, Document, Events, Kind, Records, value_field_id
from monitor.ingest.decoder import Decoder
from monitor.ingest.files.exported import (
    PREDICTION_WEIGHT,
    ROW_WEIGHT,
    UNLABELLABLE,
    is_export,
    unescape,
    value_weight_column,
)
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.location import DataFile
from monitor.ingest.files.reader import Files
from monitor.ingest.kserve.pairing import decode_pieces
from monitor.ingest.kserve.sorted_pairing import SortedPairing
from monitor.ingest.task_fields import MAX_WEIGHT


class FileDecoder:
    """Decodes a replay's files, of which any may be exports. `models` has the settings to replay them under."""

    def __init__(self, paths: Sequence[tuple[DataFile, Kind]], models: Mapping[str, ModelSettings]) -> None:
        exported = {name: _as_exported(model) for name, model in models.items()}
        headers = Headers.for_models([*models.values(), *exported.values()]).with_vectors(models.values())
        weights = {ROW_WEIGHT, *(value_weight_column(name) for model in models.values() for name in model.values)}
        self.files = Files(paths, replace(headers, wanted=headers.wanted | weights, numeric=headers.numeric | weights))
        named, found = (
            [at for at, (file, kind) in enumerate(paths) if kind == "prediction" and file.is_named == is_named]
            for is_named in (True, False)
        )
        # A look at each file would double the requests to a bucket, so the first file of the folders speaks for all.
        looked_at = named + (found if self._exports_among(found[:1]) else [])
        self._is_csv = self._exports_among(looked_at)
        self._unseen = set(found).difference(looked_at)
        if self._is_csv:
            models = {
                name: each.model_copy(update={"weight": each.weight or ROW_WEIGHT}) for name, each in models.items()
            }
        else:
            self.files = Files(paths, Headers.for_models(models.values()).with_vectors(models.values()))
        self.models = models
        self.pairing, self._exported = SortedPairing(models, Decoder(models)), Decoder(exported)

    def decode_all(self, parts: Iterable[Records]) -> Iterator[Batch]:
        """Decodes all that the files hold. KServe's calls come last, since a call's halves may be in any two files."""
        with closing(self.pairing):
            yield from map(self.decode, parts)
            for pieces, statuses in self.pairing.finish():
                yield statuses
                yield decode_pieces(pieces)

    def decode(self, records: Records) -> Batch:
        indexes, starts = np.unique(self.files.indexes_of(records), return_index=True)
        for index, start in zip(indexes.tolist(), starts.tolist(), strict=True):
            if index in self._unseen and isinstance(row := records.payloads[start], dict) and is_export(row):
                origin = records.origin(int(records.positions[start]))
                raise UserError(f"{origin}: this folder mixes exports of `rows` with other files. Name each export.")
            self._unseen.discard(index)
        if not self._is_csv:
            return decode_pieces(self.pairing.split(records))
        batch, ways = Batch(), [self._is_csv.get(index) for index in self.files.indexes_of(records).tolist()]
        for is_csv, rows in groupby(range(len(ways)), ways.__getitem__):
            batch.extend(self._decode(records.take(np.fromiter(rows, np.int64)), is_csv))
        return batch

    def _exports_among(self, indexes: Sequence[int]) -> dict[int, bool]:
        """Returns the indexes of the exports, each with whether it is a spreadsheet."""
        firsts = zip(indexes, map(self.files.first_row, indexes), strict=True)
        return {index: is_spreadsheet for index, (row, is_spreadsheet) in firsts if is_export(row)}

    def _decode(self, records: Records, is_csv: bool | None) -> Batch:
        """Decodes the rows of exports, or of other files if `is_csv` is None."""
        if is_csv is None:
            return decode_pieces(self.pairing.split(records))
        rows = [_plain(row, is_csv) if isinstance(row, dict) else row for row in records.payloads]
        batch = self._exported.decode(replace(records, payloads=rows))
        by_position = {at: row for at, row in zip(records.positions.tolist(), rows, strict=True) if type(row) is dict}
        batch.events = [
            (name, _with_outcome_weights(events, by_position, self.models[name].values))
            for name, events in batch.events
        ]
        return batch


def _as_exported(model: ModelSettings) -> ModelSettings:
    """Returns the settings under which the decoder reads the model's exports."""
    possible = {UNLABELLABLE: ("false", MISSING)} if model.labels.possible_where else {}
    plain = {"fields": {}, "time": Time(), "predictions": Source(), "outcomes": OutcomeSource()}
    labels = model.labels.model_copy(update={"possible_where": possible})
    return model.model_copy(update=plain | {"labels": labels, "weight": PREDICTION_WEIGHT})


def _plain(row: Document, is_csv: bool) -> Document:
    if is_csv:
        row = {unescape(name): cell and unescape(cell) for name, cell in row.items()}
    return row | {PREDICTION_WEIGHT: row.get(ROW_WEIGHT)} if row.get(PREDICTION_WEIGHT) is None else row


def _with_outcome_weights(events: Events, rows: Mapping[int, Document], values: Collection[str]) -> Events:
    """Gives the label and each business value its own weight, if any differs from that of its prediction.

    A weight applies to the fields of its own outcome, so the label and each value become separate outcomes.
    """
    columns = {value_field_id(name): value_weight_column(name) for name in values}
    if not (fields := events.outcome_fields) or not any(
        row[PREDICTION_WEIGHT] != row.get(ROW_WEIGHT) or any(row.get(name) is not None for name in columns.values())
        for row in rows.values()
    ):
        return events
    position, field_id = fields["position"].to_numpy(), fields["field_id"].to_numpy()
    is_value, first = np.isin(field_id, np.array([*columns], np.uint64)), fields["first"].to_numpy()
    first = first | is_value | np.roll(is_value, 1)
    starts = np.flatnonzero(first)
    weights = [
        _weight(rows[at], columns.get(field, ROW_WEIGHT))
        for at, field in zip(position[starts].tolist(), field_id[starts].tolist(), strict=True)
    ]
    own = {"field_id": np.full(len(starts), WEIGHT, np.uint64), "value": weights, "first": np.zeros(len(starts), bool)}
    fields = fields.set_column(fields.column_names.index("first"), "first", [first])
    added = pa.table({name: own.get(name, fields[name].take(starts)) for name in fields.column_names})
    order = np.argsort(np.append(np.arange(len(fields)), starts), kind="stable")
    return replace(events, outcome_fields=pa.concat_tables([fields, added]).take(order))


def _weight(row: Document, column: str) -> float:
    """Reads an outcome's weight. Raises UserError for a bad one, which only an edit of the export can have made."""
    given = row.get(ROW_WEIGHT) if row.get(column) is None else row[column]
    with suppress(ValueError):
        if 0 <= (weight := 1.0 if given is None else parse.number(given) or 0.0) <= MAX_WEIGHT:
            return weight
    raise UserError(f"The exported row {parse.short_repr(row.get('id'))} has the bad weight {parse.short_repr(given)}.")
