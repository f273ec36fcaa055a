"""Declares the arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from monitor.config.base import DEFAULT_ADDRESS

DEFAULT_URL = f"http://{DEFAULT_ADDRESS}"
LOCATIONS = "a file, a folder, a pattern in quotes or an s3:// URL"

Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="The configuration, in YAML.")]
Outcomes = Annotated[
    list[str] | None, typer.Option("--outcomes", metavar="FILE", help=f"Outcomes: {LOCATIONS}. May be repeated.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Html = Annotated[
    Path | None, typer.Option("--html", metavar="PATH", help="Also write the report as one self-contained page.")
]
Url = Annotated[str, typer.Option("--url", envvar="MONITOR_URL", metavar="URL", help="The daemon's address.")]
Token = Annotated[str | None, typer.Option("--token", envvar="MONITOR_TOKEN", help="The daemon's `token`.")]
Brief = Annotated[bool, typer.Option("--brief", help="Leave out classes, thresholds, calibration and histograms.")]
