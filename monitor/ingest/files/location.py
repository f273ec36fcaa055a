"""Defines a *location*, which is what a user names: a file, a folder, a pattern or a bucket's URL."""

import os
import re
import stat
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from glob import escape, has_magic
from pathlib import Path
from typing import Self

from monitor.core.errors import UserError
from monitor.ingest.files.bucket import Bucket
from monitor.ingest.files.names import before_rotation

ANY_DEPTH = "**"
_SCHEME = re.compile(r"([a-z][a-z0-9+]+)://", re.IGNORECASE)
_EXTENSION = re.compile(r"(\.\w+)+$")

Steps = frozenset[int]
"""How many parts of a pattern a path may have used up. After `**` there are several possibilities."""


@dataclass(frozen=True)
class DataFile:
    """A file on a disk, or an object in a bucket."""

    path: str
    """The path as the user wrote it. In a bucket, it starts with the bucket's name."""
    size: int
    modified: int
    bucket: Bucket | None = None
    is_named: bool = True
    """Whether the user named this very file, as opposed to a folder or a pattern that has it."""

    def __str__(self) -> str:
        return f"s3://{self.path}" if self.bucket else _printable(self.path)

    @property
    def address(self) -> str:
        """The absolute path or the URL, without credentials. This is the value of `$path`."""
        # Links are not resolved, since the folders' names may mean something, such as a variant.
        return str(self) if self.bucket else _printable(os.path.abspath(self.path))  # noqa: PTH100

    @classmethod
    def at(cls, path: Path) -> Self:
        """Return the local file at a path. Raises UserError if there is none."""
        try:
            status = path.stat()
        except (OSError, ValueError) as error:
            cause = error.strerror if isinstance(error, PermissionError) else "no such file"
            raise UserError(f"Cannot read {path}: {cause}.") from None
        if not stat.S_ISREG(status.st_mode):
            raise UserError(f"Cannot read {path}: it is not a plain file.")
        return cls(str(path), status.st_size, status.st_mtime_ns // 1000)


@dataclass(frozen=True)
class Location:
    """One file, or the files below `root` that fit `pattern`. A folder that fits stands for all that is in it."""

    root: str
    pattern: tuple[str, ...] = ()
    bucket: Bucket | None = None
    file: DataFile | None = None
    """The file at `root`, or None if `root` is a folder."""
    has_rotated: bool = False
    """Whether `app.log.1` fits wherever `app.log` does."""

    @classmethod
    def of(cls, given: str | Path) -> Self:
        """Look up what the user wrote. A name that exists is never a pattern, even if it has `*`, `?` or `[` in it."""
        if not (text := str(given)):
            raise UserError("The name of a file is empty.")
        if scheme := _SCHEME.match(text):
            if scheme[1].lower() != "s3":
                raise UserError(f"Cannot read a URL that starts with {scheme[0]}. Name a file, a folder or s3://.")
            bucket = Bucket(text)
            found = bucket.find(bucket.path)
            if found and not found.is_folder:
                return cls(bucket.path, (), bucket, DataFile(bucket.path, found.size, found.modified, bucket))
            return cls(bucket.path, (), bucket) if found else cls._with_pattern(bucket.path, bucket)
        if os.path.isdir(text):  # noqa: PTH112 (Path.is_dir raises where a folder may not be read)
            return cls(str(Path(text)))
        if has_magic(text) and not os.path.lexists(text):
            return cls._with_pattern(str(Path(text).expanduser()), None)
        return cls(str(Path(text)), file=DataFile.at(Path(text)))

    @classmethod
    def _with_pattern(cls, path: str, bucket: Bucket | None) -> Self:
        parts, exists = path.split("/"), bucket.find if bucket else os.path.isdir
        for at, part in enumerate(parts):
            if has_magic(part) and not exists("/".join(parts[: at + 1])):
                return cls("/".join(parts[:at]) or ("/" if at else "."), tuple(parts[at:]), bucket)
        return cls(path, (), bucket)

    def __str__(self) -> str:
        path = "/".join([self.root, *self.pattern])
        return f"s3://{path}" if self.bucket else _printable(str(Path(path)))

    @cached_property
    def address(self) -> str:
        """The absolute path or the URL of the root."""
        return DataFile(self.root, 0, 0, self.bucket).address

    @property
    def precision(self) -> tuple[int, int]:
        """The length of the location without its wildcards. A file in two locations belongs to the more precise.

        An extension only breaks a tie, since `*.jsonl` says less about a file than `labels` does.
        """
        fixed = "".join(f"/{part}" for part in self.pattern if part != ANY_DEPTH).replace("*", "").replace("?", "")
        address = self.address + fixed
        return len(_EXTENSION.sub("", address) if self.pattern else address), len(address)

    def with_rotated(self) -> Self:
        """Return a location that also has the files that its local logs become when they are rotated."""
        if not self.file:
            return replace(self, has_rotated=not self.bucket)
        folder, name = os.path.split(self.root)
        return replace(self, root=folder or ".", pattern=(escape(name),), file=None, has_rotated=not self.bucket)

    @property
    def start(self) -> Steps:
        return self._skipping_any_depth({0})

    def step(self, steps: Steps, name: str) -> Steps:
        """Return the steps after one more name of a path. They are empty if the path cannot fit."""
        if self.fits(steps):
            return steps
        names = {name, before_rotation(name)} if self.has_rotated else {name}
        after = set()
        for at in steps:
            if (part := self.pattern[at]) == ANY_DEPTH:
                after.add(at)
            elif part in names or any(fnmatchcase(each, part) for each in names):
                after.add(at + 1)
        return self._skipping_any_depth(after)

    def fits(self, steps: Steps) -> bool:
        return len(self.pattern) in steps

    def goes_to_any_depth(self, steps: Steps) -> bool:
        return self.fits(steps) or any(self.pattern[at] == ANY_DEPTH for at in steps)

    def has(self, file: DataFile) -> bool:
        """Return whether a file lies in the location, judging by its path alone."""
        address, folder = file.address, self.address.rstrip("/") + "/"
        if self.file or not address.startswith(folder):
            return address == self.address
        steps = self.start
        for name in address.removeprefix(folder).split("/"):
            steps = self.step(steps, name)
        return self.fits(steps)

    def _skipping_any_depth(self, steps: set[int]) -> Steps:
        for at, part in enumerate(self.pattern):
            if part == ANY_DEPTH and at in steps:
                steps.add(at + 1)
        return frozenset(steps)


def _printable(path: str) -> str:
    """Spell the bytes of a name that are not UTF-8, which JSON cannot carry, as escapes."""
    return path if path.isascii() else os.fsencode(path).decode(errors="backslashreplace")
