"""Implements `rows` and `slice`, which ask a running daemon about its stored rows."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

import typer

from monitor.api.client import DaemonClient
from monitor.cli import printing
from monitor.cli.options import DEFAULT_URL, Token, Url
from monitor.core.errors import UserError
from monitor.export.terminal.slices import render_slice

Model = Annotated[str, typer.Argument(metavar="MODEL")]
Start = Annotated[str | None, typer.Option("--from", metavar="TIME", help="ISO 8601, or an epoch.")]
End = Annotated[str | None, typer.Option("--to", metavar="TIME", help="The period ends just before this.")]
Version = Annotated[str | None, typer.Option("--version", metavar="NAME", help="By default, all versions.")]
Where = Annotated[
    list[str] | None,
    typer.Option("--where", metavar="CONDITION", help="Such as country=BR or 'amount>=100'. May be repeated."),
]
FORMATS = ("csv", "json", "parquet")


def rows(
    model: Model,
    start: Start = None,
    end: End = None,
    version: Version = None,
    where: Where = None,
    order: Annotated[str, typer.Option(metavar="ts|loss", help="The oldest first, or the worst first.")] = "ts",
    limit: Annotated[int | None, typer.Option(metavar="N", help="By default all rows, or 1,000 as JSON.")] = None,
    file_format: Annotated[
        str | None, typer.Option("--format", metavar="csv|json|parquet", help="By default as --out ends, or csv.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="By default, standard output.")] = None,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Export a model's joined rows. `replay` reads the CSV or Parquet as it is."""
    suffix = out.suffix.lower().removeprefix(".") if out else ""
    file_format = file_format or (suffix if suffix in FORMATS else "csv")
    if file_format == "parquet" and not out and sys.stdout.isatty():
        raise UserError("Parquet is not text. Give --out a file to write it to.")
    parameters = {"model": model, "from": start, "to": end, "version": version, "where": where, "order": order}
    client = DaemonClient(url, token)
    reply = client.download(_route("/v1/rows", parameters | {"limit": limit, "format": file_format}))
    try:
        about = json.loads(reply.content if file_format == "json" else reply.headers["X-Model-Monitor-Rows"])
        summary = f"{about['returned']:,} of {printing.plural(about['matched'], 'matching row')}"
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
    by: Annotated[list[str] | None, typer.Option(metavar="FIELD", help="A field to group by, up to twice.")] = None,
    against_from: Annotated[str | None, typer.Option(metavar="TIME", help="Compare with the period from this.")] = None,
    against_to: Annotated[str | None, typer.Option(metavar="TIME", help="Compare with the period up to this.")] = None,
    against_version: Annotated[str | None, typer.Option(metavar="NAME", help="Compare with this version.")] = None,
    metric: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A metric to show. May be repeated.")] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="The most groups. By default 100.")] = None,
    step: Annotated[str | None, typer.Option(metavar="LENGTH", help="The groups' length under --by ts.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every metric.")] = False,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Measure the rows that match some conditions, by group, and against another period or version."""
    parameters = {"model": model, "from": start, "to": end, "version": version, "where": where, "by": by}
    against = {"against_from": against_from, "against_to": against_to, "against_version": against_version}
    client = DaemonClient(url, token)
    answer: Any = client.get(_route("/v1/slice", parameters | against | {"limit": limit, "step": step}))
    if not isinstance(answer, dict) or "groups" not in answer:
        raise UserError(f"{client.address} did not answer with a slice. Is --url right?")
    if as_json:
        print(json.dumps(answer, indent=2))
        return
    known = [*answer["groups"][0]["summary"]["metrics"]] if answer["groups"] else metric or []
    if unknown := [name for name in metric or () if name not in known]:
        raise UserError(f"--metric: {model} has no metric {unknown[0]!r}; it has {', '.join(known) or 'none'}.")
    printing.terminal().print(render_slice(answer, metric or ()))  # type: ignore[arg-type]


def _route(path: str, parameters: dict[str, Any]) -> str:
    given = {name: value for name, value in parameters.items() if value is not None}
    return f"{path}?{urlencode(given, doseq=True, errors='replace')}"
