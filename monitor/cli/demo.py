"""`demo`."""

import logging
import tempfile
from importlib.resources import as_file
from pathlib import Path
from typing import Annotated

import typer

from monitor.cli.run import serve
from monitor.config.base import DEFAULT_ADDRESS, Address
from monitor.config.load import load
from monitor.core.errors import UserError
from monitor.core.times import now
from monitor.simulate.traffic import CONFIGURATION, DEFAULT_RATE, HISTORY, Traffic

log = logging.getLogger(__name__)

STORY = """
Open http://{address}, or run `model-monitor report --url {address}`. Ctrl-C stops the demo.
Four models are serving, and their labels come up to 10 seconds late. What to watch for:
  in about 20 s   payments from Brazil lose the feature `amount`, and the fraud model's drift shows it
  in about 40 s   the labels confirm a drop, and the alert names where to look
  in about 70 s   v2 of the recommender `picks` wins its A/B test
  in about 4 min  the feature is back, and the alerts have ended. It breaks again every 9 minutes
"""


def demo(
    listen: Annotated[str, typer.Option(metavar="ADDR", help="Where to serve.")] = str(DEFAULT_ADDRESS),
    state: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the state there, for a restart.")] = None,
) -> None:
    """Run the daemon on simulated traffic, with no other service."""
    try:
        address = Address.parse(listen)
    except ValueError as error:
        raise UserError(f"--listen: {error}.") from None
    with tempfile.TemporaryDirectory(prefix="model-monitor-") as scratch, as_file(CONFIGURATION) as path:
        settings = load(path).model_copy(update={"listen": address, "state": state or Path(scratch)})
        log.info("Replaying the simulated history")
        serve(lambda: settings, Traffic(now() - HISTORY, DEFAULT_RATE).records, STORY)
