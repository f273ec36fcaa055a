"""Migrates a state from format 1 to format 2, which has one spelling for each segment value and category.

Format 1 stored `2` and `2.0` as two values. The migration gives the first of them the canonical spelling, and moves the
counts of the other spellings to its code. That touches everything that holds a code: documents, buckets, the change
log, waiting predictions, and the shard outputs that a cluster's evaluator has not merged yet.

Format 1 also recorded in three places what had been sent to the receivers. The migration moves those records into one
document, and gives each alert the id of its incident.

The tables `notification_history`, `row_blocks`, `row_days`, `index_runs`, `inbox`, `fits`, `unclaimed` and `halves` are
new, and start empty. Records and documents have more fields, which are read as their defaults where they are absent.
This file works on the stored names, and not on the classes that read them.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import sqlalchemy as sql
from alembic import op

from monitor.aggregates.cells import collect
from monitor.aggregates.deltas import CellDeltas, combine
from monitor.config.spelling import MISSING, OTHER, canonical_text
from monitor.core.arrays import Ints
from monitor.store import blocks
from monitor.store.columns import Checksummed, Name

revision = "2"
down_revision = "1"

# The layout of a cell's key in format 1.
_SEGMENT_SHIFT, _STAT_SHIFT, _FEATURE_SHIFT, _BIN_SHIFT = 47, 24, 16, 8
_STATS_BY_BIN = 15, 17
"""The codes of Stat.FEATURE and Stat.FEATURE_LOSS, whose keys hold a feature's bin."""
_MISSING_BIN, _FIRST_BIN = 1, 3


def _table(name: str, *blobs: str) -> sql.TableClause:
    names = (sql.column(column, Name) for column in ("model", "name", "kind"))
    return sql.table(
        name, sql.column("id"), sql.column("shard"), *names, *(sql.column(blob, Checksummed) for blob in blobs)
    )


_DOCUMENTS = _table("documents", "body")


@dataclass(frozen=True)
class _Recoding:
    """Rewrites one model's stored blocks with the new segment codes and bins."""

    segments: Ints  # the new code, by old code
    bins: Ints  # the new bin, by feature and old bin

    @property
    def is_identity(self) -> bool:
        return bool((self.segments == np.arange(len(self.segments))).all() and (self.bins == np.arange(256)).all())

    def cells(self, block: bytes) -> bytes:
        cells = blocks.unpack_cells(block)
        return blocks.pack_cells(collect(self._keys(cells.keys), cells.sums))

    def deltas(self, block: bytes) -> bytes:
        deltas = blocks.unpack_deltas(block)
        return blocks.pack_deltas(combine([CellDeltas(deltas.starts, self._keys(deltas.keys), deltas.sums)]))

    def predictions(self, block: bytes) -> bytes:
        records = blocks.unpack_records(block).copy()
        records["segments"] = self.segments[records["segments"]]
        records["bins"] = self.bins[np.arange(records["bins"].shape[1]), records["bins"]]
        return blocks.pack_records(records)

    def shard_output(self, body: bytes, model: str) -> bytes:
        output = msgspec.msgpack.decode(body)
        if model in output.get("sampled", {}):
            output["sampled"][model] = self.deltas(output["sampled"][model])
        if share := output.get("shares", {}).get(model):
            share["changes"] = self.deltas(share["changes"])
            for call in share["calls"]:
                # A call has three pairs of key indexes and records. Predictions come before outcome fields.
                for pair in call["entries"][: 2 if call["are_predictions"] else 1]:
                    pair[1] = self.predictions(pair[1])
        return msgspec.msgpack.encode(output)

    def _keys(self, keys: Ints) -> Ints:
        segment, feature, old_bin = keys >> _SEGMENT_SHIFT, keys >> _FEATURE_SHIFT & 0xFF, keys >> _BIN_SHIFT & 0xFF
        has_bin = np.isin(keys >> _STAT_SHIFT & 0x3F, _STATS_BY_BIN)
        new_bin = np.where(has_bin, self.bins[feature, old_bin], old_bin)
        new: Ints = keys + (self.segments[segment] - segment << _SEGMENT_SHIFT) + (new_bin - old_bin << _BIN_SHIFT)
        return new


def upgrade() -> None:
    models = sql.select(_DOCUMENTS.c.model).filter_by(shard=0, name="shape")
    for model in op.get_bind().scalars(models).all():
        _upgrade_model(model)
    documents = _read_documents("", "silences")
    for silence in documents.get("silences", {}).get("active", ()):
        if "value" in silence["labels"]:
            silence["labels"]["value"] = canonical_text(silence["labels"]["value"])
    _write_documents("", documents)
    _create_notification_log()
    _add_incident_ids()
    serial = sql.Column("id", sql.BigInteger().with_variant(sql.Integer, "sqlite"), primary_key=True)
    op.create_table("notification_history", serial, sql.Column("body", sql.LargeBinary, nullable=False))
    _create_row_table("row_blocks", number=sql.BigInteger(), part=sql.Integer())
    _create_row_table("row_days", day=sql.BigInteger())
    _create_row_table("index_runs", kind=sql.Text(), name=sql.Text())
    _create_inbox()
    op.create_table(
        "fits",
        sql.Column("shard", sql.Integer(), primary_key=True),
        *(sql.Column(name, sql.Text(), primary_key=True) for name in ("model", "name")),
        *(sql.Column(name, sql.LargeBinary, nullable=False) for name in ("header", "body")),
    )
    _create_unclaimed_table()
    op.create_table(
        "halves",
        sql.Column("model", sql.Text, primary_key=True),
        sql.Column("number", sql.BigInteger, primary_key=True),
        sql.Column("body", sql.LargeBinary, nullable=False),
    )


def _create_inbox() -> None:
    op.create_table(
        "inbox",
        sql.Column("id", sql.BigInteger().with_variant(sql.Integer, "sqlite"), primary_key=True),
        sql.Column("model", sql.Text, nullable=False),
        sql.Column("joined_until", sql.BigInteger, nullable=False),
        sql.Column("body", sql.LargeBinary, nullable=False),
        sql.Column("details", sql.LargeBinary, nullable=False),
    )
    op.create_index("inbox_by_model", "inbox", ["model", "joined_until"])


def _create_unclaimed_table() -> None:
    op.create_table(
        "unclaimed",
        sql.Column("topic", sql.Text, primary_key=True),
        sql.Column("partition", sql.Integer, primary_key=True),
        sql.Column("block", sql.BigInteger, primary_key=True),
        sql.Column("written", sql.BigInteger, nullable=False),
        sql.Column("body", sql.LargeBinary, nullable=False),
    )
    op.create_index("unclaimed_by_time", "unclaimed", ["written"])


def _create_row_table(name: str, /, **own_key: sql.Integer | sql.Text) -> None:
    key: dict[str, Any] = {"shard": sql.Integer(), "model": sql.Text(), **own_key}
    columns = (sql.Column(column, kind, primary_key=True) for column, kind in key.items())
    op.create_table(name, *columns, sql.Column("body", sql.LargeBinary, nullable=False))


def _add_incident_ids() -> None:
    """Writes the id of its incident into each alert.

    Format 1 forgot an incident once it was over. The alerts of those incidents are grouped as that release's page
    showed them: the alerts of one model that overlapped or touched in time are one incident.
    """
    connection, incident_of = op.get_bind(), {}
    for owner in connection.scalars(sql.select(_DOCUMENTS.c.model).filter_by(shard=0, name="alerts")).all():
        documents = _read_documents(owner, "alerts")
        for incident in documents["alerts"]["incidents"]:
            for alert in incident["alerts"]:
                alert["incident"] = incident_of[alert["id"]] = incident["id"]
        _write_documents(owner, documents)

    table = _table("ended_alerts", "body")
    ended = {row: json.loads(body) for row, body in connection.execute(sql.select(table.c.id, table.c.body))}
    latest: dict[str, tuple[str, int]] = {}  # by model: the latest incident's id, and its end so far
    for row, alert in sorted(ended.items(), key=lambda entry: (entry[1]["started"], entry[0])):
        if alert["id"] not in incident_of:
            incident, end = latest.get(alert["model"], ("", None))
            if end is None or alert["started"] > end:
                incident, end = alert["id"], alert["ended"]
            latest[alert["model"]] = incident, max(end, alert["ended"])
            incident_of[alert["id"]] = incident
        body = json.dumps(alert | {"incident": incident_of[alert["id"]]}).encode()
        connection.execute(table.update().filter_by(id=row).values(body=body))


def _create_notification_log() -> None:
    """Moves each incident's `told`, and the documents `alertmanagers` and `annotations`, into `notifications`.

    The outbox stays as it is, since its entries have not changed. The report's own receiver, whose name is empty, is
    logged as knowing what any receiver knows. The report then lists no second start of an incident that is firing.

    Format 1 did not record which suspects a receiver was told. Each firing incident is logged as having had its update
    about the cause, so that the upgrade repeats no page.
    """
    connection, incidents = op.get_bind(), {}
    owners = sql.select(_DOCUMENTS.c.model).filter_by(shard=0, name="alerts")
    for owner in connection.scalars(owners).all():
        documents = _read_documents(owner, "alerts")
        for incident in documents["alerts"]["incidents"]:
            if notified := incident.pop("told"):
                highest = "critical" if "critical" in notified.values() else "warning"
                incidents[incident["id"]] = notified | {"": highest}
        _write_documents(owner, documents)
    old = _read_documents("", "alertmanagers", "annotations")
    log = {
        "incidents": incidents,
        "told": {incident: {name: {"has_cause": True} for name in names} for incident, names in incidents.items()},
        "alertmanagers": old.get("alertmanagers", {}).get("told", {}),
        "annotations": old.get("annotations", {}).get("firing", {}),
        "annotated_versions": old.get("annotations", {}).get("versions", {}),
    }
    for name in old:
        connection.execute(_DOCUMENTS.delete().filter_by(shard=0, model="", name=name))
    # A new database passes through this migration too, and must stay empty.
    if any(log.values()):
        connection.execute(
            _DOCUMENTS.insert().values(shard=0, model="", name="notifications", body=json.dumps(log).encode())
        )


def _upgrade_model(model: str) -> None:
    documents = _read_documents(model, "shape", "segments", "baselines", "alerts")
    documents["segments"]["entries"], segments = _respell_segments(documents["segments"]["entries"])
    documents["shape"]["features"], bins = _respell_categories(documents["shape"]["features"])
    for period in documents["baselines"]["periods"].values():
        for exclusion in period["excluded"]:
            exclusion["segment"] = int(segments[exclusion["segment"]])
    keys = [alert["subject"] for incident in documents["alerts"]["incidents"] for alert in incident["alerts"]]
    for key in keys:
        # If two spellings have the same alert, the second keeps its spelling, and is retired at the next check.
        if key["value"] and (respelt := key | {"value": canonical_text(key["value"])}) not in keys:
            key.update(respelt)
    _write_documents(model, documents)

    recoding = _Recoding(segments, bins)
    if not recoding.is_identity:
        _rewrite("buckets", ("overall", "segments"), recoding.cells, model=model)
        _rewrite("changes", ("block",), recoding.deltas, model=model)
        _rewrite("journal", ("block",), recoding.predictions, model=model, kind="predictions")
        _rewrite("digests", ("body",), lambda body: recoding.shard_output(body, model))


def _respell_segments(stored: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], Ints]:
    """Returns the new entries of the segment dictionary, and the new code for each old one. Codes count from 1."""
    entries, new_codes = [dict(entry) for entry in stored], np.arange(1 << 16)
    for field in {entry["field"] for entry in entries}:
        codes = [code for code, entry in enumerate(entries, 1) if entry["field"] == field]
        texts, targets = _respell([entries[code - 1]["text"] for code in codes])
        for code, text, target in zip(codes, texts, targets, strict=True):
            entry, first = entries[code - 1], entries[codes[target] - 1]
            entry["text"], first["day"], new_codes[code] = text, max(first["day"], entry["day"]), codes[target]
            entry["status"] = "placed" if entry is first else "merged"
    return entries, new_codes


def _respell_categories(stored: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], Ints]:
    """Returns the new features, and the new bin for each feature and old bin."""
    features, new_bins = [dict(feature) for feature in stored], np.tile(np.arange(256), (256, 1))
    # The first feature is the model's output, whose categories are the configured classes.
    for code, feature in enumerate(features[1:], 1):
        texts, targets = _respell(feature["categories"])
        bins = [_MISSING_BIN if texts[target] == MISSING else target + _FIRST_BIN for target in targets]
        feature["categories"] = [text if bins[at] == at + _FIRST_BIN else OTHER for at, text in enumerate(texts)]
        new_bins[code, _FIRST_BIN : _FIRST_BIN + len(bins)] = bins
    return features, new_bins


def _respell(texts: Sequence[str]) -> tuple[list[str], list[int]]:
    """Returns the new texts, and for each the index of the first spelling of its value.

    The texts stay distinct: `["2.0", "3", "2"]` gives `["2", "3", "2.0"]` and `[0, 1, 0]`.
    """
    canonical = [canonical_text(text) for text in texts]
    firsts = {text: at for at, text in reversed(list(enumerate(canonical)))}
    positions, respelt = {text: at for at, text in enumerate(texts)}, list(texts)
    for text, first in firsts.items():
        respelt[positions.get(text, first)], respelt[first] = texts[first], text
    return respelt, [firsts[text] for text in canonical]


def _read_documents(model: str, *names: str) -> dict[str, Any]:
    query = sql.select(_DOCUMENTS.c.name, _DOCUMENTS.c.body).filter_by(shard=0, model=model)
    return {name: json.loads(body) for name, body in op.get_bind().execute(query) if name in names}


def _write_documents(model: str, documents: dict[str, Any]) -> None:
    for name, document in documents.items():
        update = _DOCUMENTS.update().filter_by(shard=0, model=model, name=name)
        op.get_bind().execute(update.values(body=json.dumps(document).encode()))


def _rewrite(name: str, columns: Sequence[str], change: Callable[[bytes], bytes], **filters: Any) -> None:
    """Applies `change` to some blob columns of a table, one row at a time: the blobs may not fit in memory together."""
    connection, table = op.get_bind(), _table(name, *columns)
    for row in connection.scalars(sql.select(table.c.id).filter_by(**filters)).all():
        old = connection.execute(sql.select(*(table.c[column] for column in columns)).filter_by(id=row)).one()
        connection.execute(table.update().filter_by(id=row).values(dict(zip(columns, map(change, old), strict=True))))
