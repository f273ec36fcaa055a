"""`silence add`, `silence list` and `silence remove`."""

import json
from typing import Annotated, Any
from urllib.parse import quote

import typer

from monitor.api.client import Client
from monitor.cli.options import DEFAULT_URL, Token, Url
from monitor.cli.printing import say
from monitor.core.errors import UserError

ROUTE = "/v1/silences"

Given = list[str] | None
"""Every value of an option. With a plain `str`, a second value would silently replace the first."""

app = typer.Typer()


@app.command()
def add(
    length: Annotated[str, typer.Option("--for", metavar="LENGTH", help="Such as 2h.")],
    model: Annotated[Given, typer.Option(metavar="NAME", help="Only this model's alerts.")] = None,
    alert: Annotated[Given, typer.Option(metavar="NAME", help="Only this alert, such as FeatureDrift.")] = None,
    version: Annotated[Given, typer.Option(metavar="NAME", help="Only this version's.")] = None,
    metric: Annotated[Given, typer.Option(metavar="NAME", help="Only those on this metric.")] = None,
    feature: Annotated[Given, typer.Option(metavar="NAME", help="Only those on this feature.")] = None,
    segment: Annotated[Given, typer.Option(metavar="FIELD[=VALUE]", help="Only those on this segment.")] = None,
    comment: Annotated[str, typer.Option(metavar="TEXT", help="Why, for whoever is on call next.")] = "",
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Silence the alerts that fit every option given, and print the silence's id."""
    about = {"model": model, "alert": alert, "version": version, "metric": metric, "feature": feature}
    match = {name: _only(name, values) for name, values in (about | {"segment": segment}).items()}
    added = Client(url, token).post(ROUTE, {"for": length, **match, "comment": comment})
    print(added["id"])
    say(f"Silenced {_described(added)}", stderr=True)


@app.command("list")
def show(
    url: Url = DEFAULT_URL,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    token: Token = None,
) -> None:
    """Print the silences that are in force."""
    client = Client(url, token)
    found = client.get(ROUTE)
    if not isinstance(found, dict) or "silences" not in found:
        raise UserError(f"{client.address} did not answer with silences. Is --url right?")
    if as_json:
        print(json.dumps(found, indent=2))
        return
    for silence in found["silences"]:
        say(f"{silence['id']}  {_described(silence)}")
    if not found["silences"]:
        say("Nothing is silenced.", stderr=True)


@app.command()
def remove(
    identity: Annotated[str, typer.Argument(metavar="ID", help="As `silence list` gives it.")],
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """End a silence now."""
    removed = Client(url, token).delete(f"{ROUTE}/{quote(identity, safe='')}")
    say(f"Removed the silence {removed['id']}.", stderr=True)


def _only(option: str, values: Given) -> str | None:
    if values and len(values) > 1:
        raise UserError(f"--{option} is given more than once. A silence takes one value; add a silence for each.")
    return values[0] if values else None


def _described(silence: dict[str, Any]) -> str:
    what = " ".join(f"{label}={text}" for label, text in silence["match"].items()) or "every alert"
    comment = f" {silence['comment']}" if silence["comment"] else ""
    return f"{what} until {silence['ends']} ({silence['firing']} firing now).{comment}"
