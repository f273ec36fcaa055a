"""Finds and reads the files that the main file's `include` names.

Symbolic links are followed to read a file, and never to name it. Kubernetes mounts a ConfigMap's files as links into a
hidden folder that changes with each update, and a file must keep its name through that.
"""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from glob import glob
from pathlib import Path

from monitor.config.file import ConfigFile, read_file
from monitor.config.variables import fill_variables
from monitor.core.errors import UserError

MAX_FILES = 1000
MAX_READS = 3
_BACKUP = re.compile(r"#.*#|.*(~|\.(bak|orig|old|rej|save|tmp|sw[a-p]|dpkg-\w+|rpm(new|save)))", re.DOTALL)
"""The copies that editors, `patch` and package managers leave beside a file. `glob` leaves out hidden files itself."""


def read_included(main: Path, patterns: Sequence[str]) -> dict[str, ConfigFile]:
    """Return the files by their paths from the main file's folder: pattern by pattern, and then alphabetically.

    The patterns are as written. If one finds nothing, its variables are not shown, since they may hold a secret.

    A pattern that matches nothing counts as a file that cannot be read, since a volume may have failed to mount. If
    links change during the reading, the files are read again, so that all come from one update of a ConfigMap.
    """
    for _ in range(MAX_READS):
        found = list(_find(main, patterns))
        if len(found) > MAX_FILES:
            raise UserError(f"{main}: `include` names {len(found):,} files; the limit is {MAX_FILES:,}.")
        files = {printable(name): _read(main, name, target) for name, target in found}
        if found == list(_find(main, patterns)):
            break
    return files


def printable(text: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8, which could be neither stored nor sent."""
    return text.encode(errors="backslashreplace").decode()


def _find(main: Path, patterns: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    """Yield each file's name and real path, once for each file. A pattern that matches nothing has no real path."""
    folder, seen = main.parent, {os.path.realpath(main)}
    for written in patterns:
        filled = fill_variables(written)
        pattern = str(Path.home() / filled[2:]) if filled.startswith("~/") else filled
        names = [pattern] if filled == written or os.path.lexists(folder / pattern) else []
        if re.search(r"[*?[]", pattern) and not os.path.lexists(folder / pattern):
            matches = sorted(glob(pattern, root_dir=folder, recursive=True))  # noqa: PTH207 (Path's has hidden files)
            names = [name for name in matches if not (_BACKUP.fullmatch(Path(name).name) or _is_folder(folder / name))]
        if not names:
            yield str(Path(pattern)) if filled == written else written, None
        for name in names:
            if (target := os.path.realpath(folder / name)) not in seen:
                seen.add(target)
                yield str(Path(name)), target


def _read(main: Path, name: str, target: str | None) -> ConfigFile:
    path = main.parent / name
    if target is None:
        return ConfigFile(path, error=f"{main} includes {name}, which matches no file.")
    if _is_folder(path):
        return ConfigFile(path, error=f"{main} includes {name}, which is a folder. Write {name}/*.yml.")
    if stat.S_ISFIFO(_mode(path)):
        return ConfigFile(path, error=f"{main} includes {name}, which is a pipe and could not be read again.")
    return read_file(path)


def _is_folder(path: Path) -> bool:
    return stat.S_ISDIR(_mode(path))


def _mode(path: Path) -> int:
    """Return a file's mode, or 0 if it cannot be reached. Reading the file then gives the cause."""
    try:
        return path.stat().st_mode
    except OSError:
        return 0
