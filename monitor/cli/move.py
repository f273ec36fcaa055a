"""`move`."""

from pathlib import Path
from typing import Annotated

import typer

from monitor.cli.printing import say
from monitor.config.load import load
from monitor.runtime.cluster.move import move as move_state


def move(
    old: Annotated[Path, typer.Argument(metavar="OLD_CONFIG", help="Of a single daemon, which must be stopped.")],
    new: Annotated[
        Path, typer.Argument(metavar="NEW_CONFIG", help="Its `state` must be empty. It may be a cluster's.")
    ],
) -> None:
    """Carry a daemon's whole state over to PostgreSQL, or to a cluster."""
    say(f"The state is now also in {move_state(load(old), load(new))}. Start {new}; it goes on where {old} stopped.")
