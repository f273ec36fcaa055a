"""Tests that the join's records keep the field names of format 1 in stored blocks."""

import io
import shutil

import numpy as np
import sqlalchemy as sql
import zstandard

from monitor.join.records import OUTCOME_FIELD
from monitor.store import schema
from monitor.store.blocks import pack_records, unpack_records
from monitor.store.database import Database
from tests.scenario.faults.fixture import STATES

COMMON = ["id_hi", "id_lo", "expires"]
FIELDS = {
    "predictions": [*COMMON, "version_hash", "settings_version"],
    "facts": [*COMMON, "field_id", "inline", "matched"],
}


def stored_dtype(block):
    return np.load(io.BytesIO(zstandard.ZstdDecompressor().decompress(block))).dtype


def test_the_blocks_of_format_1_are_read_under_the_names_of_the_code_and_written_back_unchanged(tmp_path):
    with Database(shutil.copytree(STATES / "format_1", tmp_path / "state")) as database:
        rows = database.connection.execute(sql.select(schema.journal.c.kind, schema.journal.c.block)).all()
    assert {kind for kind, _ in rows} >= FIELDS.keys()
    for kind, block in rows:
        records = unpack_records(block)
        assert "hi" in stored_dtype(block).names
        assert set(FIELDS.get(kind, ["id_hi"])) <= set(records.dtype.names)
        assert records["id_hi"].all()
        again = pack_records(records)
        assert (stored_dtype(again), unpack_records(again).tobytes()) == (stored_dtype(block), records.tobytes())


def test_the_stored_names_of_an_outcome_field_are_pinned():
    assert stored_dtype(pack_records(np.zeros(1, OUTCOME_FIELD))).names == (
        *("hi", "lo", "ts", "arrival", "expires", "seq", "identity"),
        *("slot", "value", "first", "carried", "held", "lag"),
    )


def test_an_array_without_fields_is_stored_as_it_is():
    assert unpack_records(pack_records(np.arange(3))).tolist() == [0, 1, 2]
