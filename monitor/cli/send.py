"""Implements `send`, which reads files and posts their rows to a running daemon as history."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from monitor.api.client import DaemonClient
from monitor.cli.options import DEFAULT_URL, Outcomes, Token, Url
from monitor.cli.printing import ProgressDisplay, say, warn
from monitor.core.errors import UserError
from monitor.engine.counts import STATUSES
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
    paths = [(path, kind) for kind, of_kind in kinds.items() for path in of_kind]
    if not paths:
        raise UserError("Name a file of predictions, or one of outcomes after --outcomes.")
    client, counts = DaemonClient(url, token), Counter[str]()
    source = Files(paths, msgspec.convert(client.get("/-/columns"), Headers))
    with ProgressDisplay() as display:
        # A file that cannot be read to its end is refused before any of it is sent.
        for _ in source.read(lambda share: display.progress("Reading", share)):
            pass
        for records in source.read(lambda share: display.progress("Sending", share)):
            counts.update(_send(records, client, display))
    say("Sent: " + ", ".join(f"{counts[status]:,} {status}" for status in STATUSES) + ".")
    if late := counts["late predictions"]:
        warn(
            f"{late:,} predictions were left out as late: the daemon has predictions of the same version and time, "
            "and has forgotten their ids, so these may be repeats."
        )
    if not counts["accepted"] + counts["duplicate"] + counts["late"]:
        raise UserError("The daemon took no event from these files.")


def _send(records: Records, client: DaemonClient, display: ProgressDisplay) -> Counter[str]:
    """Posts the rows in requests of about `MAX_BATCH_BYTES`, and returns how many rows got each status."""
    kind, counts = records.kind or "prediction", Counter[str]()
    lines, positions, size = list[bytes](), list[int](), 0

    def post() -> None:
        answer = client.post_lines(f"/v1/{kind}s?history=true", b"\n".join(lines))
        counts.update({status: answer[status] for status in STATUSES})
        counts[f"late {kind}s"] += answer["late"]
        for reject in answer["rejects"]:
            # The daemon's origin ends in the line's number within the request. The user needs the line in the file.
            line_number = int(reject["origin"].rpartition(" ")[2])
            display.rejected(Reject(**reject | {"origin": records.origin(positions[line_number - 1])}))
        listed = Counter(reject["reason"] for reject in answer["rejects"])
        display.reasons += Counter(answer["rejected_by_reason"]) - listed

    for position, row in zip(records.positions.tolist(), records.payloads, strict=True):
        if isinstance(row, Unreadable):
            counts["rejected"] += 1
            display.rejected(Reject(kind, records.origin(position), row.reason, row.detail, None, row.text))
            continue
        lines.append(msgspec.json.encode(_bytes_as_text(row)))
        positions.append(position)
        size += len(lines[-1])
        if size >= MAX_BATCH_BYTES:
            post()
            lines, positions, size = [], [], 0
    if lines:
        post()
    return counts


def _bytes_as_text(row: Any) -> Any:
    """Decodes a row's bytes values. Parquet may hold text as bytes, which JSON would carry as Base64."""
    return {
        key: value.decode(errors="backslashreplace") if type(value) is bytes else value for key, value in row.items()
    }
