"""The entry point of `model-monitor`: it lists the commands, sets up the process, and turns errors into exit statuses.

A command's docstring is its `--help`. Settings of the whole process, such as logging and garbage collection, are made
here, and not when the package is imported.
"""

import gc
import json
import logging
import os
import resource
import sys
import time
import traceback
from collections.abc import Container
from importlib import import_module
from typing import Annotated

import typer

from monitor.config.secrets import KNOWN_SECRETS
from monitor.core.errors import UserError
from monitor.core.version import VERSION
from monitor.export.format import literal

OBJECTS_BETWEEN_COLLECTIONS = 500_000
OPEN_FILES = 65_536
"""The limit on open files to ask for.

Each large sorted run of the join's index keeps two files open, and shells often allow only 1,024.
"""

COMMANDS = {
    "demo": ("run", "Run the daemon on simulated traffic."),
    "init": ("init", "Draft a configuration from sample events."),
    "check": ("check", "Validate a configuration, and try it on samples."),
    "replay": ("replay", "Evaluate files, and list the incidents in them."),
    "run": ("run", "Run the daemon."),
    "send": ("send", "Send files to a running daemon."),
    "report": ("report", "Print a running daemon's incidents and metrics."),
    "slice": ("rows", "Compute metrics on the stored rows that match a filter."),
    "rows": ("rows", "Export the stored rows."),
    "notify": ("alerts", "Send a test notification to the receivers."),
    "silence": ("alerts", "Mute notifications for a while."),
    "baseline": ("alerts", "Reset the period that counts as normal for a model."),
    "forget": ("forget", "Delete the data of a period, a version, a model or ids."),
    "plan": ("plan", "Calculate an experiment's sample size and duration."),
    "effect": ("effect", "Estimate a causal effect without an A/B test."),
    "grafana": ("grafana", "Install the dashboards in an existing Grafana."),
    "backup": ("state", "Back up the daemon's state."),
    "move": ("state", "Migrate a daemon's state to PostgreSQL or a cluster."),
    "schema": ("app", "Print the configuration's JSON Schema."),
    "simulate": ("simulate", "Send the demo's traffic to Kafka, a daemon or files."),
}
"""Each command's module and summary. The module has a function, or a group of subcommands, under the command's name."""


def tune_process() -> None:
    """Makes garbage collection rare, and raises the limit on open files.

    A batch is many objects without cycles, which the collector would search several times for nothing.
    """
    gc.freeze()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


def create_app(wanted: Container[str] = COMMANDS) -> typer.Typer:
    """Returns the application. A command that is not in `wanted` is listed in the help but not imported.

    Importing every command takes seconds.
    """
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_about)
    for name, (module, summary) in COMMANDS.items():
        if name not in wanted:
            app.command(name, short_help=summary)(lambda: None)
        elif isinstance(command := getattr(import_module(f"monitor.cli.{module}"), name), typer.Typer):
            app.add_typer(command, name=name, help=summary, no_args_is_help=True)
        else:
            app.command(name, short_help=summary)(command)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"model-monitor {VERSION}")
        raise typer.Exit


def _about(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Joins a model's predictions with their late labels, measures it, and alerts when it gets worse."""


def schema() -> None:
    """Print the configuration's JSON Schema. Editors use it to complete and check the file."""
    from monitor.config.schema import json_schema

    print(json.dumps(json_schema(), indent=2))


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return KNOWN_SECRETS.hide(super().format(record))


def _start_logging() -> None:
    logging.Formatter.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(_RedactingFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("monitor").setLevel(logging.INFO)
    # kafka-python logs every attempt to connect. Our own reader logs each problem once.
    logging.getLogger("kafka").propagate = False
    # urllib3's warnings quote the URL, and a receiver's URL is a secret.
    logging.getLogger("urllib3").propagate = False
    logging.getLogger("apscheduler.scheduler").setLevel(logging.ERROR)


def _print_error(message: str) -> None:
    """Prints without secrets, and with control characters escaped, since a message may quote a user's file."""
    for line in KNOWN_SECRETS.hide(message).split("\n"):
        print(literal(line).plain, file=sys.stderr)


def main() -> None:
    """Runs the command in `sys.argv`. A UserError exits with 2, and any other error with 70."""
    _start_logging()
    try:
        gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)  # The imports, too, make many objects and little garbage.
        app = create_app(sys.argv[1:])
        tune_process()
        app(prog_name="model-monitor")
    except UserError as error:
        _print_error(str(error))
        sys.exit(2)
    except Exception:
        _print_error(traceback.format_exc().rstrip("\n"))
        # The status must not be 1, which `replay --fail-on-alert` uses for an alert.
        sys.exit(os.EX_SOFTWARE)
