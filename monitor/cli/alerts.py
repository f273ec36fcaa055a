"""Implements the commands for whoever is on call: `silence`, `baseline` and `notify test`.

`silence` and `baseline` call a running daemon. `notify test` reads a configuration, and calls its receivers
directly. Heavy modules are imported within the commands that need them, so that `silence` starts at once.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any
from urllib.parse import quote

import typer

from monitor.api.client import DaemonClient
from monitor.cli.options import DEFAULT_URL, TIME_FORMATS, Config, Json, Model, Repeatable, Token, Url
from monitor.cli.printing import print_json, say
from monitor.core.errors import UserError

SILENCES_ROUTE = "/v1/silences"

silence, baseline, notify = typer.Typer(), typer.Typer(), typer.Typer()


@silence.command()
def add(
    length: Annotated[str, typer.Option("--for", metavar="LENGTH", help="How long the silence lasts, such as 2h.")],
    model: Annotated[Repeatable, typer.Option(metavar="NAME", help="Only this model's alerts.")] = None,
    alert: Annotated[Repeatable, typer.Option(metavar="NAME", help="Only this alert, such as FeatureDrift.")] = None,
    version: Annotated[Repeatable, typer.Option(metavar="NAME", help="Only this version's alerts.")] = None,
    metric: Annotated[Repeatable, typer.Option(metavar="NAME", help="Only alerts on this metric.")] = None,
    feature: Annotated[Repeatable, typer.Option(metavar="NAME", help="Only alerts on this feature.")] = None,
    segment: Annotated[Repeatable, typer.Option(metavar="FIELD[=VALUE]", help="Only alerts on this segment.")] = None,
    incident: Annotated[Repeatable, typer.Option(metavar="ID", help="Only this incident's alerts.")] = None,
    tag: Annotated[Repeatable, typer.Option(metavar="NAME=VALUE", help="Only models with this tag.")] = None,
    comment: Annotated[str, typer.Option(metavar="TEXT", help="The reason, for whoever is on call next.")] = "",
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Silence the alerts that match all the given options, and print the silence's id."""
    labels = {"model": model, "alert": alert, "version": version, "metric": metric, "feature": feature}
    labels |= {"segment": segment, "incident": incident}
    match = {name: _single_value(name, values) for name, values in labels.items()}
    tags = {"tags": _parse_tags(tag)} if tag else {}
    added = DaemonClient(url, token).post(SILENCES_ROUTE, {"for": length, **match, **tags, "comment": comment})
    print(added["id"])
    say(f"Silenced {_describe_silence(added)}", stderr=True)


@silence.command("list")
def list_silences(
    url: Url = DEFAULT_URL,
    as_json: Json = False,
    token: Token = None,
) -> None:
    """Print the active silences."""
    client = DaemonClient(url, token)
    answer = client.get(SILENCES_ROUTE)
    if not isinstance(answer, dict) or "silences" not in answer:
        raise UserError(f"{client.address} did not answer with silences. Is --url right?")
    if as_json:
        print_json(answer)
        return
    for active in answer["silences"]:
        say(f"{active['id']}  {_describe_silence(active)}")
    if not answer["silences"]:
        say("Nothing is silenced.", stderr=True)


@silence.command()
def remove(
    identity: Annotated[str, typer.Argument(metavar="ID", help="The id that `silence list` prints.")],
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """End a silence now."""
    removed = DaemonClient(url, token).delete(f"{SILENCES_ROUTE}/{quote(identity, safe='')}")
    say(f"Removed the silence {removed['id']}.", stderr=True)


def _single_value(option: str, values: Repeatable) -> str | None:
    if values and len(values) > 1:
        raise UserError(f"--{option} is given more than once. A silence takes one value; add a silence for each.")
    return values[0] if values else None


def _parse_tags(texts: list[str]) -> dict[str, str]:
    tags: dict[str, str] = {}
    for name, _, value in (text.partition("=") for text in texts):
        if not (name and value):
            raise UserError("--tag: write NAME=VALUE, as in team=risk.")
        if name in tags:
            raise UserError(f"--tag: {name} is given more than once. A silence takes one value; add one for each.")
        tags[name] = value
    return tags


def _describe_silence(entry: dict[str, Any]) -> str:
    what = " ".join(f"{label}={text}" for label, text in entry["match"].items()) or "every alert"
    comment = f" {entry['comment']}" if entry["comment"] else ""
    return f"{what} until {entry['ends']} ({entry['firing']} firing now).{comment}"


@baseline.command()
def reset(
    model: Model,
    start: Annotated[
        str | None, typer.Option("--from", metavar="TIME", help=f"The period's start, {TIME_FORMATS}.")
    ] = None,
    end: Annotated[
        str | None, typer.Option("--to", metavar="TIME", help="The period's end. Default: the start plus `baseline`.")
    ] = None,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Make a period the model's new baseline, by default the latest period. This ends its drop and drift alerts."""
    answer = DaemonClient(url, token).post("/v1/baseline/reset", {"model": model, "from": start, "to": end})
    say(*_describe_baselines(answer), f"Alerts ended: {answer['ended']}.")


@baseline.command()
def undo(model: Model, url: Url = DEFAULT_URL, token: Token = None) -> None:
    """Undo the latest reset, within 7 days of it. Alerts fire again if their cause is still there."""
    say(*_describe_baselines(DaemonClient(url, token).post("/v1/baseline/undo", {"model": model})))


def _describe_baselines(answer: dict[str, Any]) -> list[str]:
    from monitor.export.sentences import BASELINE_USES

    lines = []
    for name, period in answer["baseline"].items():
        source = "is the reference file" if period["source"] == "reference" else "is not placed yet"
        if period["start"] and period["source"] != "reference":
            source = f"runs from {period['start']} to {period['end']}, and is {period['progress']:.0%} learned"
        lines.append(f"The baseline for {BASELINE_USES[name]} {source}.")
    return lines


@notify.command("test")
def try_receivers(
    config: Config,
    only: Annotated[
        str | None, typer.Option("--receiver", metavar="NAME", help="Test only this receiver. Default: all.")
    ] = None,
) -> None:
    """Send a test notification to each receiver, whatever its `match`. No daemon is needed."""
    from monitor.alerting.links import Links
    from monitor.alerting.receivers.test_notification import send_test_notification
    from monitor.config.load import own_settings, read_configuration

    settings = own_settings(read_configuration(config))
    receivers, links = settings.receivers, Links.of(settings)
    if not receivers:
        raise UserError(f"{config} has no receivers. Add one under `notify`.")
    if only is not None and only not in receivers:
        raise UserError(f"--receiver: {config} has no receiver of that name; they are {', '.join(receivers)}.")
    positions = {name: position for position, name in enumerate(receivers) if only in (None, name)}
    with ThreadPoolExecutor(len(positions)) as threads:
        causes = list(threads.map(lambda name: send_test_notification(name, receivers[name], links), positions))
    for (name, position), cause in zip(positions.items(), causes, strict=True):
        print(f"{name} (notify[{position}]): {f'not delivered: {cause}' if cause else 'delivered'}")
    if failed := sum(map(bool, causes)):
        raise UserError(f"{failed} of {len(causes)} test notifications failed.")
