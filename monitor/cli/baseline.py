"""`baseline reset`."""

from typing import Annotated

import typer

from monitor.api.client import Client
from monitor.cli.options import DEFAULT_URL, Token, Url
from monitor.cli.printing import say
from monitor.export.terminal.checks import CHECKS

app = typer.Typer()


@app.command()
def reset(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    start: Annotated[str | None, typer.Option("--from", metavar="TIME", help="ISO 8601, or an epoch.")] = None,
    end: Annotated[str | None, typer.Option("--to", metavar="TIME", help="By default, `baseline` later.")] = None,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Accept a period, by default the latest, as the new normal. Drop and drift alerts end."""
    answer = Client(url, token).post("/v1/baseline/reset", {"model": model, "from": start, "to": end})
    lines = [
        f"The baseline for {CHECKS[name]} runs from {found['start']} to {found['end']}, "
        f"and is {found['progress']:.0%} learned."
        for name, found in answer["baseline"].items()
    ]
    say(*lines, f"Alerts ended: {answer['ended']}.")
