"""Lists the files of folders, patterns and buckets in a stable order, and counts what it leaves out.

A disk is walked with `os.scandir`, because `pyarrow.fs` gives no inodes, by which a link that loops is recognised.
"""

import os
import stat
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path

from monitor.core.errors import UserError
from monitor.ingest.batch import Kind
from monitor.ingest.files.bucket import Child
from monitor.ingest.files.location import DataFile, Location, Steps
from monitor.ingest.files.names import reading_order, why_left_out

MAX_FILES = 2_000_000
"""The files of one location. A record's position has room for four times as many."""
MAX_PROBLEMS_SHOWN = 10
_Tree = dict[str, list[Child]]


@dataclass
class Found:
    """What a walk of one location found."""

    files: list[DataFile] = field(default_factory=list)
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """The files and folders that hold no events, by reason."""
    unreadable: list[str] = field(default_factory=list)
    """A sentence for each folder that could not be listed."""
    folders: set[str] = field(default_factory=set)
    """The folders that were listed."""

    def describe_left_out(self) -> str:
        """Return text such as `3 hidden, such as logs/_SUCCESS; 1 empty (logs/a.csv)`."""
        return "; ".join(
            f"{len(names):,} {reason}, such as {names[0]}" if names[1:] else f"1 {reason} ({names[0]})"
            for reason, names in self.left_out.items()
        )


@dataclass
class Listing:
    """The files that a command reads: first the predictions, then the outcomes."""

    files: list[tuple[DataFile, Kind]] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    """The locations as they may be shown, which is without credentials."""
    notes: list[str] = field(default_factory=list)
    """A sentence for each location in which something was left out as holding no events."""
    unreadable: list[str] = field(default_factory=list)
    """A sentence for each folder that could not be listed."""


def list_files(predictions: Sequence[str | Path], outcomes: Sequence[str | Path] = ()) -> Listing:
    """List files, folders, patterns and `s3://` URLs. Raises UserError for any that has no file."""
    listing, locations = Listing(), locate(predictions, outcomes)
    for location, kind in locations:
        listing.names.append(str(location))
        if location.file:
            listing.files.append((location.file, kind))
            continue
        found = walk(location)
        if not found.files:
            raise UserError(describe_no_match(location, found))
        others = more_precise(location, locations)
        listing.files += [(file, kind) for file in found.files if not any(each.has(file) for each in others)]
        of_other_kind = more_precise(location, [each for each in locations if each[1] != kind])
        if all(any(each.has(file) for each in of_other_kind) for file in found.files):
            raise UserError(
                f"No file of {location} is left to read as {kind}s: a more specific argument names them all, "
                f"such as {found.files[0]}. Name the predictions and the outcomes so that they do not overlap."
            )
        listing.unreadable += found.unreadable
        if found.left_out:
            listing.notes.append(f"Left out of {location}: {found.describe_left_out()}.")
    return listing


def locate(predictions: Sequence[str | Path], outcomes: Sequence[str | Path]) -> list[tuple[Location, Kind]]:
    kinds: dict[Kind, Sequence[str | Path]] = {"prediction": predictions, "outcome": outcomes}
    return [(Location.of(given), kind) for kind, of_kind in kinds.items() for given in of_kind]


def more_precise(location: Location, locations: Sequence[tuple[Location, Kind]]) -> list[Location]:
    """Return the locations that take a file away from this one, as `logs/labels` does from `logs`."""
    return [other for other, _ in locations if other.precision > location.precision]


def describe_unreadable(problems: Sequence[str]) -> list[str]:
    """Return the first few sentences about files and folders that could not be read, and then their number."""
    count = f"{len(problems):,} files or folders" if problems[1:] else "1 file or folder"
    return [*problems[:MAX_PROBLEMS_SHOWN], f"{count} could not be read, and the events there are missing."]


def describe_no_match(location: Location, found: Found) -> str:
    start = f"No file of events {'matches' if location.pattern else 'is in'} {location}."
    left_out = [f"Left out: {found.describe_left_out()}."] if found.left_out else []
    return " ".join([start, *left_out, *found.unreadable[:1]])


def walk(location: Location, skipped: Set[str] = frozenset(), shallow: Set[str] = frozenset()) -> Found:
    """List a folder or a pattern, apart from the folders in `skipped`.

    A bucket gives all that is below a folder in one listing. The folders in `shallow` are listed one level at a time
    instead, which is cheaper if most of what is below them is skipped.
    """
    found, seen = Found(), set[tuple[int, int]]()
    # A pattern such as `*.tmp` or `_old/*` asks for what would be left out.
    asked_for = {why_left_out(part, False) for part in location.pattern}

    def enter(folder: str, steps: Steps, tree: _Tree | None) -> Iterator[tuple[str, Child, Steps, _Tree | None]]:
        found.folders.add(folder)
        if location.bucket and tree is None and location.goes_to_any_depth(steps) and folder not in shallow:
            tree = location.bucket.list_folder(folder, recursive=True)
        if location.bucket:
            children = (location.bucket.list_folder(folder, False) if tree is None else tree).get(folder, [])
        else:
            children = _list_local_folder(folder, found)
        for child in sorted(children, key=lambda child: reading_order(child.name)):
            if after := location.step(steps, child.name):
                yield child.name if folder == "." else f"{folder.removesuffix('/')}/{child.name}", child, after, tree

    def is_repeat(path: str) -> bool:
        """Return whether a link has led to a local file or folder for the second time."""
        try:
            status = Path(path).stat()
        except OSError:
            return False
        count = len(seen)
        seen.add((status.st_dev, status.st_ino))
        return len(seen) == count

    if not location.bucket:
        is_repeat(location.root)
    stack = [enter(location.root, location.start, None)]
    while stack:
        if not (entry := next(stack[-1], None)):
            stack.pop()
            continue
        path, child, steps, tree = entry
        if path in skipped or not (child.is_folder or location.fits(steps)):
            continue
        file = DataFile(path, child.size, child.modified, location.bucket, is_named=False)
        reason = why_left_out(child.name, child.is_folder)
        reason = ("" if reason in asked_for else reason) or child.problem
        if not (reason or child.is_folder or child.size):
            reason = "empty"
        if not reason and not location.bucket and is_repeat(path):
            reason = "reached again by a link"
        if reason:
            found.left_out.setdefault(reason, []).append(str(file))
        elif child.is_folder:
            stack.append(enter(path, steps, tree))
        elif len(found.files) < MAX_FILES:
            found.files.append(file)
        else:
            raise UserError(f"{location} has over {MAX_FILES:,} files. Name a part of it.")
    return found


def _list_local_folder(folder: str, found: Found) -> list[Child]:
    try:
        with os.scandir(folder) as entries:
            return list(map(_local_child, entries))
    except OSError as error:
        found.unreadable.append(f"Cannot list {DataFile(folder, 0, 0)}: {error.strerror}.")
        return []


def _local_child(entry: os.DirEntry[str]) -> Child:
    try:
        status = entry.stat()
    except PermissionError:
        raise
    except OSError:
        return Child(entry.name, False, problem="missing or a broken link")
    is_folder = stat.S_ISDIR(status.st_mode)
    problem = "" if is_folder or stat.S_ISREG(status.st_mode) else "not a plain file"
    return Child(entry.name, is_folder, status.st_size, status.st_mtime_ns // 1000, problem)
