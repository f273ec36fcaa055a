"""Lists a location again and again for `send --follow`, at a cost that does not grow with its old files.

Most looks list only the *active* folders: those with a recent file, the last of each series of dated folders such as
`2026/03/04/14`, the folders above those, and any new folder in them. A file may appear anywhere else too, so a full
listing is made as often as the budget allows. With up to FILES_PER_LOOK files, every look is a full one.
"""

import re
from collections.abc import Iterator

from monitor.core.times import HOUR
from monitor.ingest.files.listing import Found, walk
from monitor.ingest.files.location import Location

FILES_PER_LOOK = 1000
"""Full listings cost this many files for each look, on average. A bucket lists 1,000 in one request."""
ACTIVE_FILES_PER_LOOK = 10_000
"""The same for the listings of the active folders, which matters if one folder has all the files."""
FILES_PER_FOLDER = 100
"""An active folder takes a request of its own, and costs as much as this many files."""
RECENT = 3 * HOUR
_DATED = re.compile(r"(?:^|/)(?:\w+=)?\d[\d_T:-]*(?:/|$)")


class Watch:
    def __init__(self, location: Location) -> None:
        self._location = location
        self._folders: set[str] = set()
        self._recent: dict[str, int] = {}  # the time of a folder's newest file
        self._last_of_series: dict[str, str] = {}
        self._full_debt = self._active_debt = 0

    def look(self, time: int) -> tuple[Found, bool]:
        """Return the files of the folders whose turn it is, and whether those are all. `time` is the wall clock's."""
        self._full_debt -= FILES_PER_LOOK
        self._active_debt -= ACTIVE_FILES_PER_LOOK
        if is_full := self._full_debt <= 0:
            found = walk(self._location)
            self._folders, self._last_of_series, self._full_debt = set(), {}, len(found.files)
        elif self._active_debt <= 0:
            active = {self._location.root}.union(*map(_and_above, [*self._recent, *self._last_of_series.values()]))
            found = walk(self._location, self._folders - active, active)
            self._active_debt = len(found.files) + FILES_PER_FOLDER * len(found.folders)
        else:
            return Found(), False
        self._note(found, time)
        return found, is_full

    def start_over(self) -> None:
        """Make the next look a full one, because the files of the last could not all be sent."""
        self._full_debt = 0

    def _note(self, found: Found, time: int) -> None:
        self._folders |= found.folders
        newest: dict[str, int] = {}
        for file in found.files:
            folder = file.path.rpartition("/")[0]
            newest[folder] = max(newest.get(folder, 0), file.modified)
        root = "" if self._location.root == "." else self._location.root
        for folder in newest:
            # The files are in reading order, so the last folder of a series is the one that stays.
            if dated := _DATED.search(below := folder.removeprefix(root)):
                self._last_of_series[below[: dated.start()]] = folder
        self._recent = {folder: at for folder, at in (self._recent | newest).items() if at > time - RECENT}


def _and_above(folder: str) -> Iterator[str]:
    while folder:
        yield folder
        folder = folder.rpartition("/")[0]
