"""`grafana push`."""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from monitor.alerting.receivers.grafana_api import Grafana
from monitor.cli.printing import say
from monitor.config.base import period
from monitor.config.receivers import GrafanaSettings
from monitor.core.errors import UserError
from monitor.core.times import SECOND
from monitor.core.version import VERSION
from monitor.export.grafana import DEFAULT_FOLDER, Push

app = typer.Typer()

_FOLDER = f"A title or uid; made if absent. Default: that of the last push, or {DEFAULT_FOLDER}."
_SOURCE = "The name or uid of the Prometheus that scrapes the daemon. Default: that of the last push, or Grafana's."


@app.command()
def push(
    url: Annotated[str, typer.Option("--url", metavar="URL", help="Grafana's root. May hold USER:PASSWORD@.")],
    token: Annotated[
        str | None, typer.Option("--token", envvar="GRAFANA_TOKEN", metavar="TOKEN", help="An Editor's token.")
    ] = None,
    folder: Annotated[str | None, typer.Option(metavar="NAME", help=_FOLDER)] = None,
    datasource: Annotated[str | None, typer.Option(metavar="NAME", help=_SOURCE)] = None,
    ca_file: Annotated[Path | None, typer.Option(metavar="FILE", help="A private CA's certificate, in PEM.")] = None,
    timeout: Annotated[str, typer.Option(metavar="LENGTH", help="How long to wait for each answer.")] = "30s",
) -> None:
    """Install the dashboards, or bring them up to date. Changes made to them in Grafana are replaced."""
    settings = _settings(url=url, token=token, ca_file=ca_file)
    try:
        seconds = period(timeout) / SECOND
    except ValueError as error:
        raise UserError(f"--timeout: {error}.") from None
    with closing(Grafana(settings, seconds)) as grafana:
        pushing = Push(grafana, settings.address, datasource, folder)
        say(f"Folder: {pushing.folder.title}")
        if pushing.data_source:
            say(f"Data source: {pushing.data_source.name}")
        for done, dashboard in pushing.install(f"model-monitor {VERSION}"):
            say(f"{done:9}  {dashboard['title']}  {settings.address}/d/{dashboard['uid']}")


def _settings(**flags: object) -> GrafanaSettings:
    try:
        return GrafanaSettings.model_validate(flags)
    except ValidationError as error:
        # The error's own text quotes the values.
        lines = [
            f"--{each['loc'][0] if each['loc'] else 'token or GRAFANA_TOKEN'}: {each['ctx']['error']}."
            for each in error.errors()
        ]
        raise UserError("\n".join(lines)) from None
