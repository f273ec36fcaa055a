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
from monitor.store.backup import back_up


def backup(
    config: Config, destination: Annotated[Path, typer.Argument(metavar="DEST", help="The folder to create.")]
) -> None:
    """Make a consistent copy of the daemon's state, even while it runs. To restore, point `state` at the copy."""
    state = own_settings(read_configuration(config)).state
    if not isinstance(state, Path):
        raise UserError("This state is in PostgreSQL. Back it up with pg_dump, which also makes a consistent copy.")
    say(f"Backed up {state} to {destination}, and verified the copy ({decimal(back_up(state, destination))}).")


def move(
    old: Annotated[Path, typer.Argument(metavar="OLD_CONFIG", help="The old daemon's configuration. Stop it first.")],
    new: Annotated[
        Path,
        typer.Argument(
            metavar="NEW_CONFIG", help="The new daemon's or cluster's configuration. Its `state` must be empty."
        ),
    ],
) -> None:
    """Copy a single daemon's whole state to PostgreSQL, for another daemon or for a cluster."""
    say(f"The state is now also in {move_state(load(old), load(new))}. Start {new}; it goes on where {old} stopped.")
