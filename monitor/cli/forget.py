"""Implements `forget`, which asks a running daemon what it would remove, shows that, and asks before it removes it."""

import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from monitor.api.client import DaemonClient
from monitor.cli.options import DEFAULT_URL, TIME_FORMATS, Json, Model, Repeatable, Token, Url
from monitor.cli.printing import print_json, say
from monitor.core.errors import UserError
from monitor.export.format import plural

ROUTE = "/v1/forget"
TIMEOUT_SECONDS = 1800
"""The daemon rewrites the model's journal, which can take minutes."""


def forget(
    model: Model,
    start: Annotated[
        Repeatable, typer.Option("--from", metavar="TIME", help=f"The period's start, {TIME_FORMATS}.")
    ] = None,
    end: Annotated[Repeatable, typer.Option("--to", metavar="TIME", help="The period's end, exclusive.")] = None,
    version: Annotated[Repeatable, typer.Option(metavar="NAME", help="Remove only this version's data.")] = None,
    ids: Annotated[
        Repeatable, typer.Option("--id", metavar="ID", help="Remove this id's stored rows. May be repeated.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove all of the model's data.")] = False,
    with_outcomes: Annotated[
        bool, typer.Option("--with-outcomes", help="Also remove the predictions' outcomes.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    as_json: Json = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Remove a period, a version or a whole model, so that it can be sent again; or remove the rows of single ids.

    The command says what it will remove, and asks first. A removal cannot be undone.
    """
    body: dict[str, object] = {"model": model, "ids": ids or None, "all": everything, "with_outcomes": with_outcomes}
    for name, values in {"from": start, "to": end, "version": version}.items():
        if values and len(values) > 1:
            raise UserError(f"--{name} is given more than once. Run the command once for each.")
        body[name] = values[0] if values else None
    client = DaemonClient(url, token, TIMEOUT_SECONDS)
    answer = client.post(ROUTE, body)
    # A model that has had only outcomes has no predictions, and an id with no row may still be an alert's example.
    has_work = answer["predictions"] or everything or ids
    if has_work:
        say(*_describe(answer, everything, with_outcomes), stderr=as_json)
    else:
        say(f"{model} has no prediction there, so there is nothing to remove.", stderr=as_json)
    if has_work and not dry_run:
        if not yes and not _user_agrees():
            raise UserError("Nothing was removed. Answer y, or give --yes.")
        answer = client.post(ROUTE, body | {"confirm": True})
        say(
            f"Removed {plural(answer['predictions'], 'prediction')} and {plural(answer['rows'], 'row')}.",
            stderr=as_json,
        )
    if as_json:
        print_json(answer)


def _user_agrees() -> bool:
    print("This cannot be undone. Remove it? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _describe(answer: dict[str, Any], everything: bool, with_outcomes: bool) -> Iterator[str]:
    period = f", from {answer['from']} to {answer['to']}" if answer["from"] else ""
    yield f"To remove from {answer['model']}{period}:"
    predictions, remembered = answer["predictions"], answer["remembered"]
    if predictions:
        versions = ", ".join(f"{count:,} of {version}" for version, count in answer["versions"].items())
        yield f"  {plural(predictions, 'prediction')}, from the metrics, the history and the totals ({versions})"
    yield f"  {plural(answer['rows'], 'stored row')}"
    if answer["baselines"]:
        yield f"  Their part of the baseline of {' and of '.join(answer['baselines'])}"
    for name in answer["experiments"]:
        yield f"  Their part of the experiment {name}, which is then tested afresh"
    if answer["alerts"]:
        yield f"These alerts will end: {', '.join(alert['name'] for alert in answer['alerts'])}."
    if everything:
        yield "Its outcomes, and all that it has learned, are removed too."
    elif not predictions:
        yield "The ids are also taken out of the alerts' examples. The metrics stay as they are."
    elif remembered:
        fate = "are removed too" if with_outcomes else "will wait for them to be sent again"
        which = "these" if remembered == predictions else f"{remembered:,} of the"
        yield f"The outcomes of {which} predictions {fate}."
    if remembered < predictions and not everything:
        yield f"The join no longer remembers {predictions - remembered:,} of them. Send their outcomes again too."
