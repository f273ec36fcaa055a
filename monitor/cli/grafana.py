"""Implements `grafana push`, which installs the packaged dashboards in an existing Grafana."""

import re
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from monitor.alerting.receivers.grafana_api import Grafana
from monitor.cli.printing import say
from monitor.config.base import is_http, period
from monitor.config.receivers import GrafanaSettings
from monitor.core.errors import UserError
from monitor.core.times import SECOND
from monitor.core.version import VERSION
from monitor.export.grafana import DEFAULT_FOLDER, DashboardInstaller

grafana = typer.Typer()

_FOLDER_HELP = (
    f"The folder's title or uid. It is created if needed. Default: the last push's folder, or {DEFAULT_FOLDER}."
)
_DATASOURCE_HELP = (
    "The name or uid of the Prometheus that scrapes the daemon. "
    "Default: the last push's data source, or Grafana's default."
)
_DAEMON_URL_HELP = (
    "The daemon's address as seen from Grafana's server. Adds the daemon's history as a data source. "
    "Requires the Admin role."
)
_DAEMON_TOKEN_HELP = "The daemon's token, for Grafana to keep. Needed only under `token_guards: everything`."
_NO_HISTORY = (
    "History: none. Graphs will show each metric when it was scraped, which is late by the delay of its labels. "
    "Give --daemon-url to show it at the time of the prediction."
)


@grafana.command()
def push(
    url: Annotated[str, typer.Option("--url", metavar="URL", help="Grafana's URL. May include USER:PASSWORD@.")],
    token: Annotated[
        str | None,
        typer.Option("--token", envvar="GRAFANA_TOKEN", metavar="TOKEN", help="A Grafana token with the Editor role."),
    ] = None,
    folder: Annotated[str | None, typer.Option(metavar="NAME", help=_FOLDER_HELP)] = None,
    datasource: Annotated[str | None, typer.Option(metavar="NAME", help=_DATASOURCE_HELP)] = None,
    daemon_url: Annotated[str | None, typer.Option(metavar="URL", help=_DAEMON_URL_HELP)] = None,
    daemon_token: Annotated[
        str | None, typer.Option(envvar="GRAFANA_DAEMON_TOKEN", metavar="TOKEN", help=_DAEMON_TOKEN_HELP)
    ] = None,
    ca_file: Annotated[Path | None, typer.Option(metavar="FILE", help="A private CA's certificate, in PEM.")] = None,
    timeout: Annotated[str, typer.Option(metavar="LENGTH", help="How long to wait for each answer.")] = "30s",
) -> None:
    """Install or update the dashboards. Changes made to them in Grafana are replaced."""
    settings = _settings(url=url, token=token, ca_file=ca_file)
    try:
        seconds = period(timeout) / SECOND
    except ValueError as error:
        raise UserError(f"--timeout: {error}.") from None
    if daemon_url is not None and (not is_http(daemon_url) or re.search("[@?#]", daemon_url)):
        raise UserError("--daemon-url: should be like http://model-monitor:8077, with no login, ? or #.")
    if daemon_token and not daemon_url:
        raise UserError("--daemon-token or GRAFANA_DAEMON_TOKEN: give --daemon-url too, to say where it may be sent.")
    with closing(Grafana(settings, seconds)) as api:
        installer = DashboardInstaller(api, settings.address, datasource, folder)
        say(f"Folder: {installer.folder.title}")
        if installer.data_source:
            say(f"Data source: {installer.data_source.name}")
        change = f" ({installer.install_history(daemon_url, daemon_token)})" if daemon_url else ""
        say(f"History: {installer.history.name}{change}" if installer.history else _NO_HISTORY)
        for action, dashboard in installer.install(f"model-monitor {VERSION}"):
            say(f"{action:9}  {dashboard['title']}  {settings.address}/d/{dashboard['uid']}")


def _settings(**flags: object) -> GrafanaSettings:
    """Validates the flags as the `grafana` section of a configuration would be validated."""
    try:
        return GrafanaSettings.model_validate(flags)
    except ValidationError as error:
        # The error's own text would quote the values, which may be secrets.
        lines = [
            f"--{problem['loc'][0] if problem['loc'] else 'token or GRAFANA_TOKEN'}: {problem['ctx']['error']}."
            for problem in error.errors()
        ]
        raise UserError("\n".join(lines)) from None
