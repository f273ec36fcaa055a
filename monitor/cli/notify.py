"""`notify test`."""

from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import typer

from monitor.alerting.receivers.test_notification import why_undelivered
from monitor.cli.options import Config
from monitor.config.load import load
from monitor.core.errors import UserError

app = typer.Typer()


@app.command("test")
def try_receivers(
    config: Config,
    only: Annotated[str | None, typer.Option("--receiver", metavar="NAME", help="Default: every receiver.")] = None,
) -> None:
    """Send a test notification to each receiver, whatever its `match`. No daemon is needed."""
    receivers = load(config).receivers
    if not receivers:
        raise UserError(f"{config} has no receivers. Add one under `notify`.")
    if only is not None and only not in receivers:
        raise UserError(f"--receiver: {config} has no receiver of that name; they are {', '.join(receivers)}.")
    places = {name: at for at, name in enumerate(receivers) if only in (None, name)}
    with ThreadPoolExecutor(len(places)) as threads:
        causes = list(threads.map(lambda name: why_undelivered(name, receivers[name]), places))
    for (name, at), cause in zip(places.items(), causes, strict=True):
        print(f"{name} (notify[{at}]): {f'not delivered: {cause}' if cause else 'delivered'}")
    if failed := sum(map(bool, causes)):
        raise UserError(f"{failed} of {len(causes)} test notifications failed.")
