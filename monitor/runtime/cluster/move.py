"""Copies a single daemon's whole state into an empty database, for one daemon or for a cluster.

For a cluster, the join's records and the rows are split among the shards by id or by unit. The evaluator gets
everything else.
"""

from pathlib import Path
from typing import Any

import sqlalchemy as sql

from monitor.config.settings import Settings
from monitor.core.errors import UserError
from monitor.join import forgotten
from monitor.join.joiner import JoinState
from monitor.rows.splitting import split_rows
from monitor.runtime.cluster.messages import split_by_shard
from monitor.store import schema, sqlite
from monitor.store.blocks import pack_records, unpack_records
from monitor.store.cluster import create_cluster, is_cluster
from monitor.store.database import STORE_ERRORS, Database, explain_store_error
from monitor.store.halves import models_with_halves
from monitor.store.inbox import models_with_inbox
from monitor.store.journal import BLOCK_BATCH_SIZE
from monitor.store.rows import RowTables
from monitor.store.state import StateStore, stored_models

_JOIN_JOURNALS = ("predictions", "facts")
"""The kinds of journal block whose records belong to a shard by their id."""


def move(old: Settings, new: Settings) -> str:
    """Copies the state in one transaction, and returns the name of the target. The old state is left as it is."""
    if isinstance(old.state, Path) and not sqlite.has_state(old.state):
        raise UserError(f"There is no state in {old.state} to move.")
    if old.state == new.state:
        raise UserError("Both configurations have the same `state`. Name an empty database or folder in the new one.")
    shards = new.cluster.shards if new.cluster else 0  # 0 means that the target is a single daemon
    with Database(old.state) as source, Database(new.state) as target:
        try:
            if is_cluster(source):
                raise UserError(
                    f"The state in {source.name} belongs to a cluster. Only a single daemon's state can be moved."
                )
            if not _is_used(source):
                raise UserError(f"There is no state in {source.name} to move.")
            if is_cluster(target) or _is_used(target):
                raise UserError(f"There is state in {target.name} already. Name an empty database or folder.")
            if shards and (busy := [name for name in models_with_inbox(source) if name in new.models]):
                raise UserError(
                    f"Some events of {', '.join(busy)} in {source.name} are not counted yet, since the daemon was "
                    "killed. Start it once more, and stop it with SIGTERM."
                )
            if shards and (waiting := [name for name in models_with_halves(source) if name in new.models]):
                raise UserError(
                    f"Some KServe requests or responses of {', '.join(waiting)} wait in {source.name}, and a cluster "
                    "cannot pair them. Start the daemon once without `format: kserve`, and stop it with SIGTERM."
                )
            for table in schema.metadata.sorted_tables:
                # The index's files name the journal's blocks by ids that the target assigns anew.
                if table is not schema.index_runs and not (shards and table in (schema.row_blocks, schema.row_days)):
                    _copy(table, source, target, shards)
            if shards:
                _create_shards(target, shards)
                for name, model in new.daemon_models.items():
                    targets = [RowTables(target.connection, number, name) for number in range(1, shards + 1)]
                    split_rows(RowTables(source.connection, 0, name), targets, model.labels.join_on == "unit")
            target.commit()
        except STORE_ERRORS as error:
            raise UserError(
                f"Cannot move the state to {target.name}: {explain_store_error(error)}. Nothing was stored."
            ) from None
        return target.name


def _is_used(database: Database) -> bool:
    return database.connection.scalar(sql.select(schema.documents.c.name).limit(1)) is not None


def _copy(table: sql.Table, source: Database, target: Database, shards: int) -> None:
    """Copies one table. The target assigns new serial numbers, in the same order."""
    query = sql.select(*(column for column in table.c if column is not table.autoincrement_column))
    result = source.connection.execute(query.order_by(*table.primary_key).execution_options(yield_per=BLOCK_BATCH_SIZE))
    for chunk in result.mappings().partitions():
        rows = [dict(row) for row in chunk]
        if shards and table is schema.journal:
            rows = [part for row in rows for part in _split(row, shards)]
        target.connection.execute(table.insert(), rows)


def _split(row: dict[str, Any], shards: int) -> list[dict[str, Any]]:
    """Returns the rows that one journal row becomes in a cluster.

    A block of predictions or outcome fields is split by id. A block that lists the periods whose ids the join has
    forgotten is copied to every shard. Any other block stays with the evaluator.
    """
    if row["kind"] == forgotten.JOURNAL_KIND:
        return [row | {"shard": number} for number in range(1, shards + 1)]
    if row["kind"] not in _JOIN_JOURNALS:
        return [row]
    parts = enumerate(split_by_shard(unpack_records(row["block"]), shards), 1)
    return [row | {"shard": n, "size": len(part), "block": pack_records(part)} for n, part in parts if len(part)]


def _create_shards(database: Database, shards: int) -> None:
    """Creates the cluster. The join's counts are only ever summed over the shards, so shard 1 takes them all."""
    create_cluster(database, shards)
    for model in stored_models(database):
        state = StateStore(database, model).load("join", JoinState())
        for number in range(1, shards + 1):
            own_state = state if number == 1 else JoinState(state.fields_read)
            StateStore(database.for_shard(number), model).save({"join": own_state})
