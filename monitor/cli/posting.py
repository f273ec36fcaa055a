"""Posts the rows of files to a daemon as history, in requests of a bounded size, and counts their statuses."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import msgspec

from monitor.api.client import TooMuchAtOnce
from monitor.cli.printing import ProgressDisplay
from monitor.engine.counts import STATUSES
from monitor.ingest.batch import Document, Kind, Reject, Unreadable

MAX_BATCH_BYTES = 4 << 20
MAX_BATCH_ROWS = 20_000


class Poster:
    """Collects rows of one kind with `add`, until the caller sends them with `flush`."""

    def __init__(self, kind: Kind, post: Callable[[str, bytes], Any], display: ProgressDisplay) -> None:
        """`post` takes a route and JSON lines, and returns the daemon's answer."""
        self._kind = kind
        self._post = post
        self._display = display
        self._lines: list[bytes] = []
        self._places: list[tuple[Callable[[int], str], int]] = []
        self._size = 0
        self.counts = Counter[str]()
        """The number of events with each status. Late events also count under `late predictions` or `late outcomes`."""

    @property
    def is_full(self) -> bool:
        return self._size >= MAX_BATCH_BYTES or len(self._lines) >= MAX_BATCH_ROWS

    def add(self, row: Document | Unreadable, origin: Callable[[int], str], position: int) -> None:
        if isinstance(row, Unreadable):
            self.counts["rejected"] += 1
            self._display.rejected(Reject(self._kind, origin(position), row.reason, row.detail, None, row.text))
            return
        self._lines.append(msgspec.json.encode(_bytes_as_text(row)))
        self._places.append((origin, position))
        self._size += len(self._lines[-1])

    def flush(self) -> None:
        """Posts the collected rows, and returns once the daemon has stored them.

        A row may hold many events, which only the daemon can count. A request that it refuses for that is halved.
        A row that is too large alone is rejected, so that it does not hold up the rest for good.
        """
        count = len(self._lines)
        while self._lines:
            try:
                self._post_first(count)
            except TooMuchAtOnce:
                if (count := min(count, len(self._lines))) == 1:
                    self.add(Unreadable("too_large", "it is too large for one request", ""), *self._places[0])
                    self._drop_first(1)
                count = (count + 1) // 2 if count > 1 else len(self._lines)

    def _post_first(self, count: int) -> None:
        answer = self._post(f"/v1/{self._kind}s?history=true", b"\n".join(self._lines[:count]))
        self.counts.update({status: answer[status] for status in STATUSES})
        self.counts[f"late {self._kind}s"] += answer["late"]
        for reject in answer["rejects"]:
            # The daemon's origin ends in the line's number within the request. The user needs the line in the file.
            origin, position = self._places[int(reject["origin"].rpartition(" ")[2]) - 1]
            self._display.rejected(Reject(**reject | {"origin": origin(position)}))
        listed = Counter(reject["reason"] for reject in answer["rejects"])
        self._display.reasons += Counter(answer["rejected_by_reason"]) - listed
        self._drop_first(count)

    def _drop_first(self, count: int) -> None:
        self._lines, self._places = self._lines[count:], self._places[count:]
        self._size = sum(map(len, self._lines))


def describe_counts(counts: Counter[str]) -> str:
    return "Sent: " + ", ".join(f"{counts[status]:,} {status}" for status in STATUSES) + "."


def describe_late(counts: Counter[str]) -> list[str]:
    """Returns a warning if any prediction was late."""
    if not (late := counts["late predictions"]):
        return []
    return [
        f"{late:,} predictions were left out as late: the daemon has predictions of the same version and time, "
        "and has forgotten their ids, so these may be repeats."
    ]


def _bytes_as_text(row: Document) -> Document:
    """Decodes a row's bytes values. Parquet may hold text as bytes, which JSON would carry as Base64."""
    return {
        key: value.decode(errors="backslashreplace") if type(value) is bytes else value for key, value in row.items()
    }
