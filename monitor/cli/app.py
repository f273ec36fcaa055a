"""The commands, and how they end."""

import logging
import sys
import time
import traceback
from typing import Annotated

import typer

from monitor.cli import (
    backup,
    baseline,
    check,
    daemon,
    effect,
    grafana,
    init,
    move,
    notify,
    plan,
    replay,
    report,
    send,
    silence,
    simulate,
)
from monitor.config.secrets import SEEN
from monitor.daemon.health import VERSION
from monitor.engine.runtime import suit_batches
from monitor.errors import UserError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    daemon.demo,
    daemon.run,
    backup.backup,
    replay.replay,
    report.report,
    check.check,
    init.init,
    move.move,
    plan.plan,
    send.send,
    simulate.simulate,
):
    app.command()(command)
app.add_typer(baseline.app, name="baseline")
app.add_typer(effect.app, name="effect")
app.add_typer(silence.app, name="silence")
app.add_typer(notify.app, name="notify")
app.add_typer(grafana.app, name="grafana")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"model-monitor {VERSION}")
        raise typer.Exit


@app.callback()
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


def main() -> None:
    _start_logging()
    suit_batches()
    try:
        app(prog_name="model-monitor")
    except UserError as error:
        print(SEEN.hide(str(error)), file=sys.stderr)
        sys.exit(2)
    except Exception:
        print(SEEN.hide(traceback.format_exc()), end="", file=sys.stderr)
        sys.exit(1)
