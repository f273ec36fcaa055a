"""Declares the tables of the current format. A change here needs a migration, and a test compares the two.

In the column `shard`, 0 means a single daemon or a cluster's evaluator. A cluster's shards count from 1.

In SQLite, each start looks for damage. Each blob has a checksum. Most other columns are in an index, which
SQLite's integrity check compares with the table.
"""

from sqlalchemy import BigInteger, Column, Index, Integer, LargeBinary, MetaData, Table, Text

from monitor.store.columns import Checksummed, Name

metadata = MetaData()


def _serial() -> Column[int]:
    return Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True)


journal = Table(
    "journal",
    metadata,
    _serial(),
    Column("shard", Integer, nullable=False),
    Column("model", Name, nullable=False),
    Column("kind", Name, nullable=False),
    Column("size", Integer, nullable=False),  # in records
    Column("expires", BigInteger, nullable=False),  # when the block's last record expires
    Column("block", Checksummed, nullable=False),
    Index("journal_by_expiry", "shard", "model", "kind", "expires"),
)
"""The records that the join remembers, in compressed blocks."""

index_runs = Table(
    "index_runs",
    metadata,
    Column("shard", Integer, primary_key=True),
    Column("model", Name, primary_key=True),
    Column("kind", Name, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("body", Checksummed, nullable=False),
    info={"since_format": 2},
)
"""The files of the join's index, each with the journal's blocks that it holds."""

changes = Table(
    "changes",
    metadata,
    _serial(),
    Column("shard", Integer, nullable=False),
    Column("model", Name, nullable=False),
    Column("block", Checksummed, nullable=False),
    Index("changes_by_model", "shard", "model"),
)
"""Cell deltas that are committed, and not yet added to `buckets`."""

buckets = Table(
    "buckets",
    metadata,
    _serial(),
    Column("shard", Integer, nullable=False),
    Column("model", Name, nullable=False),
    Column("width", BigInteger, nullable=False),  # the resolution, or 0 for the totals since the start
    Column("start", BigInteger, nullable=False),
    Column("overall", Checksummed, nullable=False),
    Column("segments", Checksummed, nullable=False),
    Index("buckets_by_time", "shard", "model", "width", "start"),
)
"""The aggregates by time. A bucket is the sum of its rows.

`overall` holds the cells of all traffic, and `segments` those of the segment values.
"""

row_blocks = Table(
    "row_blocks",
    metadata,
    Column("shard", Integer, primary_key=True),
    Column("model", Name, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("part", Integer, primary_key=True),
    Column("body", Checksummed, nullable=False),
    info={"since_format": 2},
)
"""The joined rows that are kept, in compressed blocks of columns."""

row_days = Table(
    "row_days",
    metadata,
    Column("shard", Integer, primary_key=True),
    Column("model", Name, primary_key=True),
    Column("day", BigInteger, primary_key=True),
    Column("body", Checksummed, nullable=False),
    info={"since_format": 2},
)
"""How each day's rows are sampled."""

fits = Table(
    "fits",
    metadata,
    Column("shard", Integer, primary_key=True),
    Column("model", Name, primary_key=True),
    Column("name", Name, primary_key=True),
    Column("header", LargeBinary, nullable=False),
    Column("body", LargeBinary, nullable=False),
    info={"since_format": 2},
)
"""What the checks have fitted to the buckets. Any row may be deleted, so `store/fits.py` has its own checksum."""

documents = Table(
    "documents",
    metadata,
    Column("shard", Integer, primary_key=True),
    Column("model", Name, primary_key=True),
    Column("name", Name, primary_key=True),
    Column("body", Checksummed, nullable=False),
)
"""Small pieces of state as JSON. `model` is empty for those of the daemon itself."""

inbox = Table(
    "inbox",
    metadata,
    _serial(),
    Column("model", Name, nullable=False),
    Column("joined_until", BigInteger, nullable=False),  # the events that arrived before this have been counted
    Column("body", Checksummed, nullable=False),
    Column("details", Checksummed, nullable=False),  # what only the row store needs
    Index("inbox_by_model", "model", "joined_until"),
    info={"since_format": 2},
)
"""The batches of events that a single daemon has taken, and not yet counted because their model was busy."""

halves = Table(
    "halves",
    metadata,
    Column("model", Name, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("body", Checksummed, nullable=False),
    info={"since_format": 2},
)
"""The requests and responses that wait for the other half of their call, in compressed blocks."""

offsets = Table(
    "offsets",
    metadata,
    Column("topic", Name, primary_key=True),
    Column("partition", Integer, primary_key=True),
    Column("position", BigInteger, nullable=False),
    Index("offsets_by_position", "position"),
)
"""The next Kafka record to read in each partition."""

unclaimed = Table(
    "unclaimed",
    metadata,
    Column("topic", Name, primary_key=True),  # its name and id
    Column("partition", Integer, primary_key=True),
    Column("block", BigInteger, primary_key=True),
    Column("written", BigInteger, nullable=False),  # by the wall clock
    Column("body", Checksummed, nullable=False),
    Index("unclaimed_by_time", "written"),
    info={"since_format": 2},
)
"""Which Kafka records no model took, and why. It holds nothing of their content."""

rejects = Table("rejects", metadata, _serial(), Column("body", Checksummed, nullable=False))

ended_alerts = Table("ended_alerts", metadata, _serial(), Column("body", Checksummed, nullable=False))

notification_history = Table(
    "notification_history", metadata, _serial(), Column("body", Checksummed, nullable=False), info={"since_format": 2}
)
"""The notifications that the report lists. A state of an earlier format lacks this table, and is not damaged."""

outbox = Table(
    "outbox",
    metadata,
    _serial(),
    Column("receiver", Name, nullable=False),
    Column("body", Checksummed, nullable=False),
    Index("outbox_by_receiver", "receiver"),
    sqlite_autoincrement=True,
)
"""The notifications that are still to be delivered. An id is never used twice."""

# The remaining tables belong to a cluster, so they are always empty in SQLite. `store/cluster.py` uses them.
cluster_metadata = Table(
    "charter",
    metadata,
    Column("id", Text, primary_key=True),
    Column("shards", Integer, nullable=False),
    Column("names", Text, nullable=False),
    Column("wanted", Text, nullable=False),
    Column("prepared", Text, nullable=False),
    Column("revision", BigInteger, nullable=False),
    Column("evaluator", Text, nullable=False),
)
"""The single row of `ClusterMetadata`."""

shards = Table(
    "shards",
    metadata,
    Column("shard", Integer, primary_key=True, autoincrement=False),
    Column("owner", Text, nullable=False),
    Column("until", BigInteger, nullable=False),  # the shard's watermark
)

shard_outputs = Table(
    "digests",
    metadata,
    _serial(),
    Column("first", BigInteger, nullable=False),  # the earliest arrival among its events
    Column("reach", BigInteger, nullable=False),  # the shard's watermark after it
    Column("body", Checksummed, nullable=False),
)
"""What the shards have committed and the evaluator has not merged yet."""
