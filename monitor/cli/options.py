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
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
Html = Annotated[
    Path | None, typer.Option("--html", metavar="PATH", help="Also write the report as one self-contained HTML page.")
]
Url = Annotated[str, typer.Option("--url", envvar="MONITOR_URL", metavar="URL", help="The daemon's address.")]
Token = Annotated[
    str | None, typer.Option("--token", envvar="MONITOR_TOKEN", help="The `token` in the daemon's configuration.")
]
Full = Annotated[bool, typer.Option("--full", help="Print every metric, segment and alert, instead of one screen.")]
Brief = Annotated[
    bool, typer.Option("--brief", help="With --full, leave out classes, thresholds, calibration and histograms.")
]
OnlyModel = Annotated[str | None, typer.Option("--model", metavar="NAME", help="Print only this model.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="The model's name.")]
Repeatable = list[str] | None
"""Collects every value of an option. With a plain `str`, a second value would silently replace the first."""
TIME_FORMATS = "in ISO 8601 or as a Unix timestamp"
