"""Carrying a single daemon's whole state into an empty database, for one daemon or for a cluster."""

from pathlib import Path
from typing import Any

import sqlalchemy as sql

from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.join import forgotten
from monitor.join.joiner import JoinState
from monitor.runtime.cluster.messages import by_partition
from monitor.store import schema, sqlite
from monitor.store.blocks import pack_records, unpack_records
from monitor.store.cluster import create_cluster, is_cluster
from monitor.store.database import STORE_ERRORS, Database, explain
from monitor.store.journal import BLOCK_BATCH_SIZE
from monitor.store.state import StateStore, stored_models

_JOINED = ("predictions", "facts")


def move(old: Settings, new: Settings) -> str:
    """In one transaction, and the old state stays as it is. Returns the name of the new place."""
    if isinstance(old.state, Path) and not sqlite.has_state(old.state):
        raise UserError(f"There is no state in {old.state} to move.")
    if old.state == new.state:
        raise UserError("Both configurations have the same `state`. Name an empty database or folder in the new one.")
    shards = new.cluster.shards if new.cluster else 0
    with Database(old.state) as source, Database(new.state) as target:
        try:
            if is_cluster(source):
                raise UserError(f"The state in {source.name} is a cluster's. Only a single daemon's can be moved.")
            if not _is_used(source):
                raise UserError(f"There is no state in {source.name} to move.")
            if is_cluster(target) or _is_used(target):
                raise UserError(f"There is state in {target.name} already. Name an empty database or folder.")
            for table in schema.metadata.sorted_tables:
                _copy(table, source, target, shards)
            if shards:
                _share_out(target, shards)
            target.commit()
        except STORE_ERRORS as error:
            raise UserError(f"Cannot move the state to {target.name}: {explain(error)}. Nothing was stored.") from None
        return target.name


def _is_used(database: Database) -> bool:
    return database.connection.scalar(sql.select(schema.documents.c.name).limit(1)) is not None


def _copy(table: sql.Table, source: Database, target: Database, shards: int) -> None:
    """Serial numbers are given anew, in the same order."""
    query = sql.select(*(column for column in table.c if column is not table.autoincrement_column))
    found = source.connection.execute(query.order_by(*table.primary_key).execution_options(yield_per=BLOCK_BATCH_SIZE))
    for some in found.mappings().partitions():
        rows = [dict(row) for row in some]
        if shards and table is schema.journal:
            rows = [part for row in rows for part in _split(row, shards)]
        target.connection.execute(table.insert(), rows)


def _split(row: dict[str, Any], shards: int) -> list[dict[str, Any]]:
    if row["kind"] == forgotten.JOURNAL_KIND:
        return [row | {"shard": number} for number in range(1, shards + 1)]
    if row["kind"] not in _JOINED:
        return [row]
    parts = enumerate(by_partition(unpack_records(row["block"]), shards), 1)
    return [row | {"shard": n, "size": len(part), "block": pack_records(part)} for n, part in parts if len(part)]


def _share_out(database: Database, shards: int) -> None:
    """The join's counts are only ever added up over the shards, so the first takes them all."""
    create_cluster(database, shards)
    for model in stored_models(database):
        whole = StateStore(database, model).read("join", JoinState())
        for number in range(1, shards + 1):
            documents = StateStore(database.of_shard(number), model)
            documents.open("join", whole if number == 1 else JoinState(whole.facts_read))
            documents.save()
