"""Implements `backup` and `move`, which copy a daemon's stored state."""

from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from monitor.cli.options import Config
from monitor.cli.printing import say
from monitor.config.load import load, own_settings, read_configuration
from monitor.core.errors import UserError
from monitor.runtime.cluster.move import move as move_state
from monitor.store.database import back_up


def backup(
    config: Config, destination: Annotated[Path, typer.Argument(metavar="DEST", help="A folder to make.")]
) -> None:
    """Copy the daemon's state as of one commit, while it runs or not. The copy can serve as `state`."""
    state = own_settings(read_configuration(config)).state
    if not isinstance(state, Path):
        raise UserError("This state is in PostgreSQL. Back it up with pg_dump, which also gives it as of one commit.")
    say(f"Backed up {state} to {destination}, and verified the copy ({decimal(back_up(state, destination))}).")


def move(
    old: Annotated[Path, typer.Argument(metavar="OLD_CONFIG", help="Of a single daemon, which must be stopped.")],
    new: Annotated[
        Path, typer.Argument(metavar="NEW_CONFIG", help="Its `state` must be empty. It may be a cluster's.")
    ],
) -> None:
    """Carry a daemon's whole state over to PostgreSQL, or to a cluster."""
    say(f"The state is now also in {move_state(load(old), load(new))}. Start {new}; it goes on where {old} stopped.")
