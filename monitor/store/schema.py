"""The tables as they are today. A change here needs a migration; a test compares the two.

So that damage shows, a column is either sealed or in an index, whose copy of it is compared at each start.
"""

from sqlalchemy import BigInteger, Column, Index, Integer, MetaData, Table, Text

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
    Column("size", Integer, nullable=False),
    Column("expires", BigInteger, nullable=False),
    Column("block", Checksummed, nullable=False),
    Index("journal_by_expiry", "shard", "model", "kind", "expires"),
)

changes = Table(
    "changes",
    metadata,
    _serial(),
    Column("shard", Integer, nullable=False),
    Column("model", Name, nullable=False),
    Column("block", Checksummed, nullable=False),
    Index("changes_by_model", "shard", "model"),
)

# A bucket is the sum of its rows. Width 0 holds the totals.
buckets = Table(
    "buckets",
    metadata,
    _serial(),
    Column("shard", Integer, nullable=False),
    Column("model", Name, nullable=False),
    Column("width", BigInteger, nullable=False),
    Column("start", BigInteger, nullable=False),
    Column("overall", Checksummed, nullable=False),
    Column("segments", Checksummed, nullable=False),
    Index("buckets_by_time", "shard", "model", "width", "start"),
)

documents = Table(
    "documents",
    metadata,
    Column("shard", Integer, primary_key=True),
    Column("model", Name, primary_key=True),
    Column("name", Name, primary_key=True),
    Column("body", Checksummed, nullable=False),
)

offsets = Table(
    "offsets",
    metadata,
    Column("topic", Name, primary_key=True),
    Column("partition", Integer, primary_key=True),
    Column("position", BigInteger, nullable=False),
    Index("offsets_by_position", "position"),
)

rejects = Table("rejects", metadata, _serial(), Column("body", Checksummed, nullable=False))

ended_alerts = Table("ended_alerts", metadata, _serial(), Column("body", Checksummed, nullable=False))

outbox = Table(
    "outbox",
    metadata,
    _serial(),
    Column("receiver", Name, nullable=False),
    Column("body", Checksummed, nullable=False),
    Index("outbox_by_receiver", "receiver"),
    sqlite_autoincrement=True,
)

# The rest is a cluster's, and so only ever filled in PostgreSQL.
charter = Table(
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

shards = Table(
    "shards",
    metadata,
    Column("shard", Integer, primary_key=True, autoincrement=False),
    Column("owner", Text, nullable=False),
    Column("until", BigInteger, nullable=False),
)

digests = Table(
    "digests",
    metadata,
    _serial(),
    Column("first", BigInteger, nullable=False),
    Column("reach", BigInteger, nullable=False),
    Column("body", Checksummed, nullable=False),
)
