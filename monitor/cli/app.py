"""The commands, and how they end.

Settings of the whole process, for the command and the benchmarks. Importing the package changes none.
"""

import gc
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

from monitor.config.secrets import SEEN
from monitor.core.errors import UserError
from monitor.core.version import VERSION
from monitor.export.format import literal

OBJECTS_BETWEEN_COLLECTIONS = 500_000
OPEN_FILES = 65_536
"""Each large run of an index keeps two open, and a shell's usual limit is 1,024."""

COMMANDS = {
    "demo": "Run the daemon on simulated traffic.",
    "init": "Print a configuration that suits some sample events.",
    "check": "Validate a configuration, and try it on samples.",
    "replay": "Evaluate files, and list the alerts that would fire.",
    "run": "Run the daemon.",
    "send": "Send files to a running daemon.",
    "report": "Print the report of a running daemon.",
    "notify": "Try the receivers of a configuration.",
    "silence": "Keep alerts from notifying for a while.",
    "baseline": "Change what a model is held against.",
    "plan": "Work out how long an experiment needs.",
    "effect": "Estimate an effect where nothing was randomised.",
    "grafana": "Set up an existing Grafana.",
    "backup": "Copy the daemon's state.",
    "move": "Carry a daemon's state over to PostgreSQL or a cluster.",
    "schema": "Print the configuration's JSON Schema.",
    "simulate": "Send or write the demo's traffic.",
}
"""Each is the module of that name here, and in it the function of that name, or else the group `app`."""


def tune_process() -> None:
    """A batch is many objects with no cycles, which the collector would search several times in vain."""
    gc.freeze()
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))


def create_app(wanted: Container[str] = COMMANDS) -> typer.Typer:
    """The commands that are not wanted are only listed: importing them all takes seconds."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_about)
    for name, summary in COMMANDS.items():
        if name not in wanted:
            app.command(name, short_help=summary)(lambda: None)
        elif hasattr(module := import_module(f"monitor.cli.{name}"), "app"):
            app.add_typer(module.app, name=name, help=summary, no_args_is_help=True)
        else:
            app.command(name, short_help=summary)(getattr(module, name))
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"model-monitor {VERSION}")
        raise typer.Exit


def _about(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Joins a model's predictions with their late labels, measures it, and alerts when it gets worse."""


class _Discreet(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return SEEN.hide(super().format(record))


def _start_logging() -> None:
    logging.Formatter.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(_Discreet("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%dT%H:%M:%SZ"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("monitor").setLevel(logging.INFO)
    # The client logs every attempt to connect. The reader says what matters, once.
    logging.getLogger("kafka").propagate = False
    # Its warnings quote the URL, and that of a receiver is a secret.
    logging.getLogger("urllib3").propagate = False
    logging.getLogger("apscheduler.scheduler").setLevel(logging.ERROR)


def _print_error(message: str) -> None:
    """A message may quote a user's file, so its control characters are spelt out."""
    for line in SEEN.hide(message).split("\n"):
        print(literal(line).plain, file=sys.stderr)


def main() -> None:
    _start_logging()
    try:
        app = create_app(sys.argv[1:])
        tune_process()
        app(prog_name="model-monitor")
    except UserError as error:
        _print_error(str(error))
        sys.exit(2)
    except Exception:
        _print_error(traceback.format_exc().rstrip("\n"))
        # Not 1, which a gate would take for an alert.
        sys.exit(os.EX_SOFTWARE)
