"""A copy of the state, made while a daemon may be using it."""

import os
import tempfile
from pathlib import Path

from monitor.errors import UserError
from monitor.store import sqlite
from monitor.store.database import STORE_ERRORS, explain, verify


def back_up(state: Path, destination: Path) -> int:
    """Makes a new folder that can serve as `state`, and returns its size. It appears only once it is whole."""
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
        _sync(destination.parent)
    except STORE_ERRORS as error:
        raise UserError(f"Cannot back up the state in {state}: {explain(error)}. {destination} was not made.") from None
    return sqlite.bytes_used(destination)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
