"""Implements `rows` and `slice`, which ask a running daemon about its stored rows."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

import typer

from monitor.api.client import DaemonClient
from monitor.cli import printing
from monitor.cli.options import DEFAULT_URL, TIME_FORMATS, Model, Token, Url
from monitor.core.errors import UserError
from monitor.export.format import plural
from monitor.export.terminal.slices import render_slice

Start = Annotated[str | None, typer.Option("--from", metavar="TIME", help=f"The period's start, {TIME_FORMATS}.")]
End = Annotated[str | None, typer.Option("--to", metavar="TIME", help="The period's end, exclusive.")]
Version = Annotated[str | None, typer.Option("--version", metavar="NAME", help="Only this version. Default: all.")]
Where = Annotated[
    list[str] | None,
    typer.Option(
        "--where", metavar="CONDITION", help="A filter, such as country=BR or 'amount>=100'. May be repeated."
    ),
]
FORMATS = ("csv", "json", "parquet")


def rows(
    model: Model,
    start: Start = None,
    end: End = None,
    version: Version = None,
    where: Where = None,
    order: Annotated[str, typer.Option(metavar="ts|loss", help="ts: oldest first. loss: worst first.")] = "ts",
    limit: Annotated[
        int | None, typer.Option(metavar="N", help="The maximum number of rows. Default: all, or 1,000 as JSON.")
    ] = None,
    file_format: Annotated[
        str | None,
        typer.Option("--format", metavar="csv|json|parquet", help="Default: the extension of --out, or csv."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The file to write. Default: standard output.")
    ] = None,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Export a model's stored predictions with their outcomes. `replay` can read the exported CSV or Parquet."""
    suffix = out.suffix.lower().removeprefix(".") if out else ""
    file_format = file_format or (suffix if suffix in FORMATS else "csv")
    if file_format == "parquet" and not out and sys.stdout.isatty():
        raise UserError("Parquet is not text. Give --out a file to write it to.")
    parameters = {"model": model, "from": start, "to": end, "version": version, "where": where, "order": order}
    client = DaemonClient(url, token)
    reply = client.download(_route("/v1/rows", parameters | {"limit": limit, "format": file_format}))
    try:
        about = json.loads(reply.content if file_format == "json" else reply.headers["X-Model-Monitor-Rows"])
        summary = f"{about['returned']:,} of {plural(about['matched'], 'matching row')}"
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{client.address} did not answer with rows. Is --url right?") from None
    if out:
        try:
            out.write_bytes(reply.content)
        except OSError as error:
            raise UserError(f"Cannot write {out}: {error.strerror}. Give --out another path.") from None
    elif sys.stdout.isatty():
        printing.say(*reply.content.decode().removesuffix("\n").split("\n"))
    else:
        sys.stdout.buffer.write(reply.content)
        sys.stdout.flush()
    sampled = " They are a sample of the traffic, so weight them by row_weight." if about["sampled"] else ""
    printing.say(f"Wrote {summary}{f' to {out}' if out else ''}.{sampled}", stderr=True)
    printing.warn(*about["notes"])


def slice(
    model: Model,
    start: Start = None,
    end: End = None,
    version: Version = None,
    where: Where = None,
    by: Annotated[
        list[str] | None, typer.Option(metavar="FIELD", help="A field to group by. May be given twice.")
    ] = None,
    against_from: Annotated[
        str | None, typer.Option(metavar="TIME", help="The start of a period to compare with.")
    ] = None,
    against_to: Annotated[str | None, typer.Option(metavar="TIME", help="The end of that period, exclusive.")] = None,
    against_version: Annotated[str | None, typer.Option(metavar="NAME", help="Compare with this version.")] = None,
    metric: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A metric to show. May be repeated.")] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="The maximum number of groups. Default: 100.")] = None,
    step: Annotated[
        str | None, typer.Option(metavar="LENGTH", help="With --by ts, each group's length, such as 1h.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every metric.")] = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Compute metrics on the stored rows that match a filter. Group them, or compare with another period or version."""
    parameters = {"model": model, "from": start, "to": end, "version": version, "where": where, "by": by}
    against = {"against_from": against_from, "against_to": against_to, "against_version": against_version}
    client = DaemonClient(url, token)
    answer: Any = client.get(_route("/v1/slice", parameters | against | {"limit": limit, "step": step}))
    if not isinstance(answer, dict) or "groups" not in answer:
        raise UserError(f"{client.address} did not answer with a slice. Is --url right?")
    if as_json:
        printing.print_json(answer)
        return
    known = [*answer["groups"][0]["summary"]["metrics"]] if answer["groups"] else metric or []
    if unknown := [name for name in metric or () if name not in known]:
        raise UserError(f"--metric: {model} has no metric {unknown[0]!r}; it has {', '.join(known) or 'none'}.")
    printing.show(render_slice(answer, metric or ()))  # type: ignore[arg-type]


def _route(path: str, parameters: dict[str, Any]) -> str:
    given = {name: value for name, value in parameters.items() if value is not None}
    return f"{path}?{urlencode(given, doseq=True, errors='replace')}"
