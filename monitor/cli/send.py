"""`send`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from monitor.api.client import Client
from monitor.cli.options import DEFAULT_URL, Outcomes, Token, Url
from monitor.cli.printing import Watching, say, warn
from monitor.core.errors import UserError
from monitor.engine.engine import STATUSES
from monitor.ingest.batch import Kind, Records, Reject, Unreadable
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.reader import Files

MAX_BATCH_BYTES = 4 << 20


def send(
    files: Annotated[list[Path] | None, typer.Argument(metavar="FILE...", help="Predictions, each with an id.")] = None,
    outcomes: Outcomes = None,
    url: Url = DEFAULT_URL,
    token: Token = None,
) -> None:
    """Send files to a running daemon. Sending them again counts nothing twice."""
    kinds: dict[Kind, list[Path]] = {"prediction": files or [], "outcome": outcomes or []}
    paths = [(path, kind) for kind, some in kinds.items() for path in some]
    if not paths:
        raise UserError("Name a file of predictions, or one of outcomes after --outcomes.")
    client, counts = Client(url, token), Counter[str]()
    source = Files(paths, msgspec.convert(client.get("/-/columns"), Headers))
    with Watching() as watching:
        # A file that cannot be read to its end is refused before any of it is sent.
        for _ in source.read(lambda share: watching.progress("Reading", share)):
            pass
        for records in source.read(lambda share: watching.progress("Sending", share)):
            _send(records, client, counts, watching)
    say("Sent: " + ", ".join(f"{counts[status]:,} {status}" for status in STATUSES) + ".")
    if late := counts["late predictions"]:
        warn(
            f"{late:,} predictions were left out as late: the daemon has predictions of the same version and time, "
            "and has forgotten their ids, so these may be repeats."
        )
    if not counts["accepted"] + counts["duplicate"] + counts["late"]:
        raise UserError("The daemon took no event from these files.")


def _send(records: Records, client: Client, counts: Counter[str], watching: Watching) -> None:
    kind, lines, places, size = records.kind or "prediction", list[bytes](), list[int](), 0

    def post() -> None:
        answer = client.post_lines(f"/v1/{kind}s?history=true", b"\n".join(lines))
        counts.update({status: answer[status] for status in STATUSES})
        counts[f"late {kind}s"] += answer["late"]
        for each in answer["rejects"]:
            origin = records.origin(places[int(each["origin"].rpartition(" ")[2]) - 1])
            watching.rejected(Reject(**each | {"origin": origin}))
        watching.reasons += Counter(answer["rejected_by_reason"]) - Counter(
            each["reason"] for each in answer["rejects"]
        )

    for place, row in zip(records.positions.tolist(), records.payloads, strict=True):
        if isinstance(row, Unreadable):
            counts["rejected"] += 1
            watching.rejected(Reject(kind, records.origin(place), row.reason, row.detail, None, row.text))
            continue
        lines.append(msgspec.json.encode(_plain(row)))
        places.append(place)
        size += len(lines[-1])
        if size >= MAX_BATCH_BYTES:
            post()
            lines, places, size = [], [], 0
    if lines:
        post()


def _plain(row: Any) -> Any:
    """Parquet may hold text as bytes, which JSON would carry as Base64."""
    return {
        key: value.decode(errors="backslashreplace") if type(value) is bytes else value for key, value in row.items()
    }
