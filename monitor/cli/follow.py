"""Implements `send --follow`, which goes on sending new files and new lines until it is stopped.

The record of progress is saved after each answer of the daemon, and never before. So nothing is lost, and a kill
between an answer and its record repeats that one request, whose events the daemon counts as duplicates.
"""

import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from monitor.api.client import DaemonClient
from monitor.cli.posting import Poster, describe_counts, describe_late
from monitor.cli.printing import ProgressDisplay, say, warn
from monitor.core.errors import Unreachable, UserError
from monitor.core.times import HOUR, MINUTE, iso, now
from monitor.ingest.batch import Kind, text_hash
from monitor.ingest.files.fetching import local_copies
from monitor.ingest.files.formats import READ_ERRORS, describe_error
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.listing import Found, locate, more_precise
from monitor.ingest.files.location import DataFile, Location
from monitor.ingest.files.names import before_rotation
from monitor.ingest.files.progress import Progress
from monitor.ingest.files.tail import Mark, seems_finished, unsent_rows
from monitor.ingest.files.watch import Watch

T = TypeVar("T")
BEING_WRITTEN = MINUTE
"""A local file that changed this recently may be half written, so that it cannot be read is no news yet."""
_STOP_CHECK_SECONDS = 0.1


class Stopped(Exception):
    """SIGTERM or SIGINT has come."""


class Link:
    """Calls the daemon, and waits for as long as it is down. A signal takes effect only between requests."""

    def __init__(self, client: DaemonClient, interval_seconds: float) -> None:
        self._client = client
        self._interval = interval_seconds
        self.is_stopping = False

    def stop(self, *_: object) -> None:
        self.is_stopping = True

    def headers(self) -> Headers:
        return msgspec.convert(self.patiently(partial(self._client.get, "/-/columns")), Headers)

    def post(self, route: str, lines: bytes) -> Any:
        return self.patiently(partial(self._client.post_lines, route, lines))

    def patiently(self, call: Callable[[], T]) -> T:
        """Repeats a call until its server answers, with one warning."""
        has_warned = False
        while True:
            try:
                return call()
            except Unreachable as error:
                if not has_warned:
                    warn(f"{error} Trying again every {self._interval:g} s.")
                has_warned = True
            self.pause()

    def pause(self) -> None:
        """Waits for one interval, or raises Stopped."""
        end = time.monotonic() + self._interval
        while not self.is_stopping and (left := end - time.monotonic()) > 0:
            time.sleep(min(left, _STOP_CHECK_SECONDS))
        if self.is_stopping:
            raise Stopped


class Follower:
    """Sends what is new in one location, each time that `send_new` is called."""

    def __init__(self, location: Location, kind: Kind, others: Sequence[Location], record: Path, link: Link) -> None:
        """The files in `others` belong to other followers."""
        self._location, self._kind, self._others, self._link = location, kind, others, link
        self._watch = Watch(location.with_rotated())
        self.progress = Progress(record, location.with_rotated())
        self._has_listed = False
        self._left_out_at = 0
        self._said: dict[str, str] = {}  # the last warning about each subject
        self._given_up: dict[str, object] = {}  # the files that are not read again until their `_condition` changes

    def send_new(self) -> None:
        """Raises UserError if the daemon refuses, or if the location's first listing shows it to be wrong."""
        try:
            found, is_full = self._watch.look(now())
        except UserError as error:
            if not self._has_listed and not isinstance(error, Unreachable):
                raise
            self._wait_out(error)
            return
        self._describe(found, is_full)
        files = [file for file in found.files if not any(other.has(file) for other in self._others)]
        if self._location.file:
            files = [replace(file, is_named=True) for file in files]
        unsent = (file for file in files if not self.progress.is_sent(file))
        new = [file for file in unsent if self._given_up.get(file.path) != _condition(file)]
        if new and not self._send(new):
            return
        self._said.pop("", None)
        if is_full and not found.unreadable:
            self.progress.tidy(files, now())
        self.progress.save()

    def _describe(self, found: Found, is_full: bool) -> None:
        if not self._has_listed and not found.files:
            if found.unreadable:
                raise UserError(found.unreadable[0])
            warn(f"{self._location} has no file of events yet.")
        self._has_listed = True
        for problem in found.unreadable:
            self._warn_once(problem, problem)
        if is_full and found.left_out and now() - self._left_out_at > HOUR:
            self._left_out_at = now()
            self._warn_once("\0left out", f"Left out of {self._location}: {found.describe_left_out()}.")

    def _send(self, files: Sequence[DataFile]) -> bool:
        """Sends the files, and returns False if their bucket went down."""
        headers, is_done = self._link.headers(), True
        with ProgressDisplay() as display, closing(local_copies(files)) as copies:
            poster = Poster(self._kind, self._link.post, display)
            try:
                for file, fetch in zip(files, copies, strict=True):
                    if self._link.is_stopping:
                        break
                    self._send_file(file, fetch, headers, poster)
            except Unreachable as error:
                self._wait_out(error)
                is_done = False
            self._commit(poster)
        self._report(poster.counts)
        return is_done

    def _send_file(self, file: DataFile, fetch: Callable[[], Path], headers: Headers, poster: Poster) -> None:
        mark: Mark | None = None
        condition = _condition(file)
        origin = partial("{}, line {}".format, file)
        try:
            with closing(unsent_rows(file, fetch(), headers, partial(self.progress.marks_with, file))) as steps:
                for row, mark in steps:
                    if row:
                        poster.add(row[1], origin, row[0])
                    if poster.is_full:
                        self.progress.advance(file, mark)
                        self._commit(poster)
                        if self._link.is_stopping:
                            return
            mark = mark and msgspec.structs.replace(mark, finished=(file.size, file.modified))
            self._said.pop(file.path, None)
        except READ_ERRORS as error:
            if file.bucket or not 0 <= now() - file.modified < BEING_WRITTEN:
                self._warn_once(file.path, describe_error(file, error))
                # A denied read may be allowed later, with no change to the file.
                if not isinstance(error, OSError):
                    self._given_up[file.path] = condition
        if mark:
            self.progress.advance(file, mark)

    def _commit(self, poster: Poster) -> None:
        poster.flush()
        self.progress.save()

    def _report(self, counts: Counter[str]) -> None:
        if counts.total():
            say(f"{iso(now())} {self._location}: {describe_counts(counts)}")
            warn(*describe_late(counts))

    def _wait_out(self, error: UserError) -> None:
        self._watch.start_over()
        if "" not in self._said:
            self._warn_once("", f"{error} Trying again at each look.")

    def _warn_once(self, subject: str, warning: str) -> None:
        if self._said.get(subject) != warning:
            self._said[subject] = warning
            warn(warning)


def follow(
    predictions: Sequence[str], outcomes: Sequence[str], client: DaemonClient, folder: Path | None, interval: float
) -> None:
    """Follows the locations until SIGTERM or SIGINT, with their records in `folder`. `interval` is in seconds."""
    link, followers = Link(client, interval), dict[Path, Follower]()
    folder = folder or Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "model-monitor").expanduser()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, link.stop)
    with suppress(Stopped), ExitStack() as opened:
        locations = link.patiently(partial(locate, _without_rotated(predictions), _without_rotated(outcomes)))
        # A wrong URL or token shows at once, and not only with the first new file.
        link.headers()
        for location, kind in locations:
            subject = "\n".join([client.address, kind, location.address, *location.pattern])
            if (record := folder / f"send-{text_hash(subject):016x}.db") not in followers:
                others = [other.with_rotated() for other in more_precise(location, locations)]
                followers[record] = Follower(location, kind, others, record, link)
                opened.callback(followers[record].progress.close)
                say(f"Following {location}. The record of what was sent is {record}.", stderr=True)
        while True:
            for follower in followers.values():
                follower.send_new()
            link.pause()


def _condition(file: DataFile) -> object:
    return file, seems_finished(file.modified)


def _without_rotated(names: Sequence[str]) -> list[str]:
    """Drops `app.log.1` beside `app.log`, as a shell's `*` gives them. The log's own follower has its rotated files."""
    given = set(names)
    return [name for name in names if "://" in name or (log := before_rotation(name)) == name or log not in given]
