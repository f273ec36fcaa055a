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

from monitor.arrays import Ints
from monitor.config.spelling import MISSING, OTHER, canonical_text
from monitor.metrics.cells import collect
from monitor.metrics.changes import Changes, combine
from monitor.store import blocks
from monitor.store.names import Name
from monitor.store.seals import Sealed

revision = "2"
down_revision = "1"

# The layout of a cell's key in format 1.
_SEGMENT_SHIFT, _STAT_SHIFT, _FEATURE_SHIFT, _BIN_SHIFT = 47, 24, 16, 8
_STATS_BY_BIN = 15, 17
_FIRST_BIN = 3


def _table(name: str, *blobs: str) -> sql.TableClause:
    names = (sql.column(each, Name) for each in ("model", "name", "kind"))
    return sql.table(name, sql.column("id"), sql.column("shard"), *names, *(sql.column(each, Sealed) for each in blobs))


_DOCUMENTS = _table("documents", "body")


def upgrade() -> None:
    shapes = sql.select(_DOCUMENTS.c.model).filter_by(shard=0, name="shape")
    for model in op.get_bind().scalars(shapes).all():
        _upgrade_model(model)


def _upgrade_model(model: str) -> None:
    connection, names = op.get_bind(), ("shape", "segments", "baselines")
    query = sql.select(_DOCUMENTS.c.name, _DOCUMENTS.c.body).filter_by(shard=0, model=model)
    stored = {name: json.loads(body) for name, body in connection.execute(query) if name in names}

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
        feature["categories"] = [text if targets[at] == at else OTHER for at, text in enumerate(texts)]
        bins[code, _FIRST_BIN : _FIRST_BIN + len(targets)] = np.add(targets, _FIRST_BIN)
    for period in stored["baselines"]["periods"].values():
        for exclusion in period["excluded"]:
            exclusion["segment"] = int(segments[exclusion["segment"]])

    for name, document in stored.items():
        update = _DOCUMENTS.update().filter_by(shard=0, model=model, name=name)
        connection.execute(update.values(body=json.dumps(document).encode()))
    if (segments != np.arange(len(segments))).any() or (bins != np.arange(256)).any():
        _merge_counts(model, segments, bins)


def _respelt(texts: Sequence[str]) -> tuple[list[str], list[int]]:
    """Returns the new texts, and for each the position of the first spelling of its value. The texts stay distinct."""
    canonical = [text if (found := canonical_text(text)) in (MISSING, OTHER) else found for text in texts]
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
        changes = blocks.unpack_changes(block)
        return blocks.pack_changes(combine([Changes(changes.starts, moved(changes.keys), changes.sums)]))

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
