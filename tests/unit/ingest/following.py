"""A stand-in for the daemon that `send --follow` posts to, which keeps every id that it gets, repeats too."""

import json

from monitor.cli.follow import Follower
from monitor.config.model import ModelSettings
from monitor.engine.counts import STATUSES
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.location import Location


class Killed(BaseException):
    pass


class Receiver:
    is_stopping = False

    def __init__(self, location, record):
        self._location, self.record = str(location), record
        self.ids, self.requests_left, self.follower = [], -1, None

    def headers(self):
        return Headers.for_models([ModelSettings(task="binary")])

    def post(self, route, lines):
        if not self.requests_left:
            raise Killed
        self.requests_left -= 1
        self.ids += (ids := [int(json.loads(line)["id"]) for line in lines.split(b"\n")])
        return {**dict.fromkeys(STATUSES, 0), "accepted": len(ids), "rejects": [], "rejected_by_reason": {}}

    def look(self):
        """Lets the follower look once, and returns the ids that it sent."""
        self.follower = self.follower or Follower(Location.of(self._location), "prediction", [], self.record, self)
        before = len(self.ids)
        self.follower.send_new()
        return self.ids[before:]

    def kill(self):
        """Drops all that the follower has not saved."""
        if self.follower:
            self.follower.progress.close()
        self.follower = None


def lines(*ids):
    return b"".join(b'{"id": %d, "score": 0.5}\n' % each for each in ids)
