"""Defines Prometheus series as plain values, keeps a model's series within `max_series`, and writes the exposition.

The other modules of this package turn the report into `Block`s: sets of series that are kept or dropped together, such
as the four cells of one window's binary confusion matrix. Here, a *label* is a Prometheus label. `fit_budget` drops the
least important blocks, and `expose` writes what is left in Prometheus's text format.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import lru_cache
from typing import Literal, NamedTuple

from prometheus_client import Metric, generate_latest

PREFIX = "model_monitor_"
LABEL_CACHE_SIZE = 50_000

Labels = dict[str, str]
_HEADERS: dict[str, bytes] = {}
"""Each family's header by its name. Models may word a family's help differently, and a scrape may have only one."""


class Family(NamedTuple):
    name: str  # without the prefix, and for a counter without _total
    help: str
    kind: Literal["gauge", "counter"] = "gauge"


class Series(NamedTuple):
    family: Family
    labels: Labels
    value: float | None  # None is undefined, and is not exposed


class Detail(IntEnum):
    """The kinds of series that can be dropped. The last kind is dropped first. `series_dropped` shows these names."""

    METRICS = 0
    EXPERIMENTS = 1
    COMPARISONS = 2
    DRIFT = 3
    CONFUSION = 4
    CURVES = 5
    CLASSES = 6
    SEGMENTS = 7
    DRIFT_BINS = 8
    SEGMENT_EXTRAS = 9
    PROVISIONAL_DETAIL = 10


class Block(NamedTuple):
    """Series that are kept or dropped together, so that no matrix or curve is ever half there.

    Among blocks of one detail, a higher `priority` is kept first, and then a larger `size`.
    """

    detail: Detail
    priority: int  # usually the length of the window
    size: int  # usually the number of predictions
    series: list[Series]


def fit_budget(blocks: Iterable[Block], budget: int) -> tuple[list[Series], Counter[Detail]]:
    """Returns at most `budget` series, and how many of each detail were dropped.

    Once a block does not fit, all less important blocks are dropped too, even small ones that would fit.
    """
    kept: list[Series] = []
    dropped: Counter[Detail] = Counter()
    for block in sorted(blocks, key=lambda block: (block.detail, -block.priority, -block.size)):
        defined = [series for series in block.series if series.value is not None]
        if dropped or len(kept) + len(defined) > budget:
            dropped[block.detail] += len(defined)
        else:
            kept += defined
    return kept, dropped


Rendered = dict[bytes, bytes]
"""Series in the text format: for each family's HELP and TYPE lines, the lines of its samples."""


def expose(series: Iterable[Series]) -> bytes:
    """Writes the series in Prometheus's text format, grouped by family."""
    return b"".join(by_family([render(series)]))


def by_family(parts: Iterable[Rendered]) -> Iterator[bytes]:
    """Yields the text of each family, since the format wants all of a family's samples in one place."""
    families: dict[bytes, list[bytes]] = {}
    for part in parts:
        for header, samples in part.items():
            families.setdefault(header, [header]).append(samples)
    return map(b"".join, families.values())


def render(series: Iterable[Series]) -> Rendered:
    """Writes the samples. The client library writes only the headers, because it is slow at thousands of samples."""
    lines: dict[Family, list[bytes]] = {}
    for family, labels, value in series:
        if value is not None:
            braces = b"{%b}" % b",".join(map(_encode_label, sorted(labels.items()))) if labels else b""
            lines.setdefault(family, []).append(b"%b %a\n" % (braces, float(value)))
    rendered: Rendered = {}
    for family, samples in lines.items():
        name = f"{PREFIX}{family.name}_total" if family.kind == "counter" else PREFIX + family.name
        header = _HEADERS.get(name) or _HEADERS.setdefault(name, generate_latest(_EmptyFamily(family)))
        rendered[header] = rendered.get(header, b"") + name.encode().join([b"", *samples])
    return rendered


class _EmptyFamily:
    """A collector with one family and no samples, for which the client library writes just the HELP and TYPE lines."""

    def __init__(self, family: Family) -> None:
        self._metric = Metric(PREFIX + family.name, family.help, family.kind)

    def collect(self) -> list[Metric]:
        return [self._metric]


@lru_cache(maxsize=LABEL_CACHE_SIZE)
def _encode_label(label: tuple[str, str]) -> bytes:
    """Writes name="value", with the three escapes of the text format. The names are our own, and need none."""
    name, value = label
    escaped = value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
    return f'{name}="{escaped}"'.encode()
