"""Creates the tables of format 1 in an empty database. A released migration never changes what it does."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, Integer, LargeBinary, Text

revision = "1"
down_revision = None


def _required(columns: dict[str, Any]) -> list[Column[Any]]:
    return [Column(key, kind, nullable=False) for key, kind in columns.items()]


def _create_with_serial_id(name: str, columns: dict[str, Any], **options: Any) -> None:
    serial = Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True)
    op.create_table(name, serial, *_required(columns), **options)


def upgrade() -> None:
    owner = {"shard": Integer, "model": Text}
    _create_with_serial_id(
        "journal", {**owner, "kind": Text, "size": Integer, "expires": BigInteger, "block": LargeBinary}
    )
    op.create_index("journal_by_expiry", "journal", ["shard", "model", "kind", "expires"])
    _create_with_serial_id("changes", {**owner, "block": LargeBinary})
    op.create_index("changes_by_model", "changes", ["shard", "model"])
    _create_with_serial_id(
        "buckets", {**owner, "width": BigInteger, "start": BigInteger, "overall": LargeBinary, "segments": LargeBinary}
    )
    op.create_index("buckets_by_time", "buckets", ["shard", "model", "width", "start"])
    _create_with_serial_id("rejects", {"body": LargeBinary})
    _create_with_serial_id("ended_alerts", {"body": LargeBinary})
    _create_with_serial_id("outbox", {"receiver": Text, "body": LargeBinary}, sqlite_autoincrement=True)
    op.create_index("outbox_by_receiver", "outbox", ["receiver"])
    op.create_table(
        "documents",
        Column("shard", Integer, primary_key=True),
        Column("model", Text, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_table(
        "offsets",
        Column("topic", Text, primary_key=True),
        Column("partition", Integer, primary_key=True),
        Column("position", BigInteger, nullable=False),
    )
    op.create_index("offsets_by_position", "offsets", ["position"])
    op.create_table(
        "charter",
        Column("id", Text, primary_key=True),
        *_required({"shards": Integer, "names": Text, "wanted": Text, "prepared": Text}),
        *_required({"revision": BigInteger, "evaluator": Text}),
    )
    number = Column("shard", Integer, primary_key=True, autoincrement=False)
    op.create_table("shards", number, *_required({"owner": Text, "until": BigInteger}))
    _create_with_serial_id("digests", {"first": BigInteger, "reach": BigInteger, "body": LargeBinary})
