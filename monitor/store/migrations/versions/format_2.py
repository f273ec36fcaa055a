"""Format 2 has one spelling for each segment value and category, such as `2` for `2.0`.

Where format 1 stored several spellings of a value, their counts are merged under the first one's code. The tables are
those of format 1. Records and documents have more fields, which are read as their defaults where they are absent.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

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
_MISSING_BIN, _FIRST_BIN = 1, 3


def _table(name: str, *blobs: str) -> sql.TableClause:
    names = (sql.column(each, Name) for each in ("model", "name", "kind"))
    return sql.table(
        name, sql.column("id"), sql.column("shard"), *names, *(sql.column(each, Checksummed) for each in blobs)
    )


_DOCUMENTS = _table("documents", "body")


def upgrade() -> None:
    shapes = sql.select(_DOCUMENTS.c.model).filter_by(shard=0, name="shape")
    for model in op.get_bind().scalars(shapes).all():
        _upgrade_model(model)
    stored = _read("", "silences")
    for silence in stored.get("silences", {}).get("active", ()):
        if "value" in silence["labels"]:
            silence["labels"]["value"] = canonical_text(silence["labels"]["value"])
    _write("", stored)


def _read(model: str, *names: str) -> dict[str, Any]:
    query = sql.select(_DOCUMENTS.c.name, _DOCUMENTS.c.body).filter_by(shard=0, model=model)
    return {name: json.loads(body) for name, body in op.get_bind().execute(query) if name in names}


def _write(model: str, documents: dict[str, Any]) -> None:
    for name, document in documents.items():
        update = _DOCUMENTS.update().filter_by(shard=0, model=model, name=name)
        op.get_bind().execute(update.values(body=json.dumps(document).encode()))


def _upgrade_model(model: str) -> None:
    stored = _read(model, "shape", "segments", "baselines", "alerts")
    segments, words = np.arange(1 << 16), stored["segments"]["entries"]
    for field in {word["field"] for word in words}:
        codes = [code for code, word in enumerate(words, 1) if word["field"] == field]
        texts, targets = _respelt([words[code - 1]["text"] for code in codes])
        for code, text, target in zip(codes, texts, targets, strict=True):
            word, first = words[code - 1], words[codes[target] - 1]
            word["text"], first["day"], segments[code] = text, max(first["day"], word["day"]), codes[target]
            word["status"] = "placed" if word is first else "merged"
    bins = np.tile(np.arange(256), (256, 1))
    # The first feature is the model's output, whose categories are the configured classes.
    for code, feature in list(enumerate(stored["shape"]["features"]))[1:]:
        texts, targets = _respelt(feature["categories"])
        moved = [_MISSING_BIN if texts[target] == MISSING else target + _FIRST_BIN for target in targets]
        feature["categories"] = [text if moved[at] == at + _FIRST_BIN else OTHER for at, text in enumerate(texts)]
        bins[code, _FIRST_BIN : _FIRST_BIN + len(moved)] = moved
    for period in stored["baselines"]["periods"].values():
        for exclusion in period["excluded"]:
            exclusion["segment"] = int(segments[exclusion["segment"]])
    subjects = [alert["subject"] for incident in stored["alerts"]["incidents"] for alert in incident["alerts"]]
    for subject in subjects:
        # If two spellings have the same alert, the second keeps its spelling, and is retired at the next check.
        if subject["value"] and (respelt := subject | {"value": canonical_text(subject["value"])}) not in subjects:
            subject.update(respelt)

    _write(model, stored)
    if (segments != np.arange(len(segments))).any() or (bins != np.arange(256)).any():
        _merge_counts(model, segments, bins)


def _respelt(texts: Sequence[str]) -> tuple[list[str], list[int]]:
    """Returns the new texts, and for each the position of the first spelling of its value. The texts stay distinct."""
    canonical = [canonical_text(text) for text in texts]
    firsts = {text: at for at, text in reversed(list(enumerate(canonical)))}
    positions, respelt = {text: at for at, text in enumerate(texts)}, list(texts)
    for text, first in firsts.items():
        respelt[positions.get(text, first)], respelt[first] = texts[first], text
    return respelt, [firsts[text] for text in canonical]


def _merge_counts(model: str, segments: Ints, bins: Ints) -> None:
    def moved(keys: Ints) -> Ints:
        segment, feature, old = keys >> _SEGMENT_SHIFT, keys >> _FEATURE_SHIFT & 0xFF, keys >> _BIN_SHIFT & 0xFF
        has_bin = np.isin(keys >> _STAT_SHIFT & 0x3F, _STATS_BY_BIN)
        new_bin = np.where(has_bin, bins[feature, old], old)
        new: Ints = keys + (segments[segment] - segment << _SEGMENT_SHIFT) + (new_bin - old << _BIN_SHIFT)
        return new

    def of_cells(block: bytes) -> bytes:
        cells = blocks.unpack_cells(block)
        return blocks.pack_cells(collect(moved(cells.keys), cells.sums))

    def of_changes(block: bytes) -> bytes:
        changes = blocks.unpack_deltas(block)
        return blocks.pack_deltas(combine([CellDeltas(changes.starts, moved(changes.keys), changes.sums)]))

    def of_predictions(block: bytes) -> bytes:
        records = blocks.unpack_records(block).copy()
        records["segments"] = segments[records["segments"]]
        records["bins"] = bins[np.arange(records["bins"].shape[1]), records["bins"]]
        return blocks.pack_records(records)

    _rewrite("buckets", ("overall", "segments"), of_cells, model=model)
    _rewrite("changes", ("block",), of_changes, model=model)
    _rewrite("journal", ("block",), of_predictions, model=model, kind="predictions")


def _rewrite(name: str, columns: Sequence[str], change: Callable[[bytes], bytes], **owner: Any) -> None:
    """One row at a time, since the blocks may not fit in memory together."""
    connection, table = op.get_bind(), _table(name, *columns)
    for row in connection.scalars(sql.select(table.c.id).filter_by(**owner)).all():
        old = connection.execute(sql.select(*(table.c[column] for column in columns)).filter_by(id=row)).one()
        connection.execute(table.update().filter_by(id=row).values(dict(zip(columns, map(change, old), strict=True))))
