"""Says what the names of files and folders mean: which hold no events, their order, and Hive's partitions."""

import re
from urllib.parse import unquote

_PARTITION = re.compile(r"([^\W\d][\w.-]*)=(.*)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_ROTATED = re.compile(r"(.+\.[a-zA-Z]+)[.-](\d[\d_T:-]*)(?:\.(?:gz|bz2|zst|lz4))?")
_MAX_ROTATION_DIGITS = 3
"""A rotated file's number of up to this many digits counts backwards in time. A longer one is a date."""
_WITHOUT_EVENTS = {
    "unfinished": re.compile(r".*(\.(tmp|temp|part|partial|inprogress|crdownload|_copying_|swp)|~)|~\$.*"),
    "metadata": re.compile(
        r"(.*[-_.])?manifest(\.(json|csv|checksum))?|schema\.\d+\.log.*|.*(\.(crc|md5|sha\d+|metadata)|_\$folder\$)"
    ),
    "of another type": re.compile(
        r".*\.(md|rst|ya?ml|toml|ini|html?|pdf|png|jpe?g|svg|py|pyc|ipynb|sh|sql|lock|pid|pkl|joblib|db|sqlite)"
        r"|(readme|license)(\.txt)?|thumbs\.db"
    ),
}


def why_left_out(name: str, is_folder: bool) -> str:
    """Return why an entry of a folder holds no events, judging by its name, or nothing if it may hold some.

    >>> [why_left_out(name, False) for name in ("_SUCCESS", "part-0.csv.crc", "README.md", "data.1.log.2026-03-04")]
    ['hidden', 'metadata', 'of another type', '']
    """
    if is_folder:
        return "hidden" if name.startswith((".", "_")) and not _PARTITION.fullmatch(name) else ""
    if name.startswith((".", "_")):
        return "hidden"
    return next((reason for reason, names in _WITHOUT_EVENTS.items() if names.fullmatch(name.lower())), "")


def before_rotation(name: str) -> str:
    """Return the name that a rotated log had while it was written. Any other name is returned as it is.

    >>> [before_rotation(name) for name in ("app.log.2.gz", "data.1.log.2026-03-04", "part-1.csv")]
    ['app.log', 'data.1.log', 'part-1.csv']
    """
    return rotated[1] if (rotated := _ROTATED.fullmatch(name)) else name


def reading_order(name: str) -> tuple[object, ...]:
    """Return a sort key under which numbers go by value, and a log's rotated files come oldest first, before the log.

    >>> sorted(["a.log", "a.log.1", "a.log.2.gz", "hour=10", "hour=9"], key=reading_order)
    ['a.log.2.gz', 'a.log.1', 'a.log', 'hour=9', 'hour=10']
    """
    if not (rotated := _ROTATED.fullmatch(name)):
        return _by_value(name), 2, name
    log, mark = rotated.groups()
    if mark.isdecimal() and len(mark) <= _MAX_ROTATION_DIGITS:
        return _by_value(log), 1, -int(mark), name
    return _by_value(log), 0, name


def _by_value(name: str) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", name))]


def partitions(path: str) -> dict[str, str | None]:
    """Return the columns that Hive-style folders give the rows of a file.

    >>> partitions("scores/version=v2/city=S%C3%A3o Paulo/part-0.parquet")
    {'version': 'v2', 'city': 'São Paulo'}
    """
    found = filter(None, map(_PARTITION.fullmatch, path.split("/")[:-1]))
    return {each[1]: None if each[2] == _NULL_PARTITION else unquote(each[2]) for each in found}
