"""Backs up a SQLite state while a daemon may be using it."""

import os
import tempfile
from pathlib import Path

from monitor.core.errors import UserError
from monitor.store import sqlite
from monitor.store.database import STORE_ERRORS, explain_store_error
from monitor.store.verification import verify


def back_up(state: Path, destination: Path) -> int:
    """Copies a SQLite state as of one commit, while a daemon may be using it. Returns the size of the copy.

    `destination` is a new folder that can serve as `state`. It appears only once the copy is complete and verified.
    """
    if not sqlite.has_state(state):
        raise UserError(f"There is no state in {state} to back up.")
    if os.path.lexists(destination):
        raise UserError(f"{destination} exists already, and a backup overwrites nothing. Name a new folder.")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=f".{destination.name}.partial-", dir=destination.parent) as scratch:
            (copy := Path(scratch, "state")).mkdir()
            sqlite.copy(state, copy)
            with sqlite.writing(copy, durable=True) as connection:
                verify(connection, state)
            copy.rename(destination)
        _fsync_folder(destination.parent)
    except STORE_ERRORS as error:
        raise UserError(
            f"Cannot back up the state in {state}: {explain_store_error(error)}. {destination} was not made."
        ) from None
    return sqlite.bytes_used(destination)


def _fsync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
