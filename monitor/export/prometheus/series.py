"""Prometheus series as plain values, and their exposition."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from typing import Literal, NamedTuple

from prometheus_client import Metric, generate_latest

PREFIX = "model_monitor_"
LABELS_REMEMBERED = 50_000

Labels = dict[str, str]


class Family(NamedTuple):
    name: str  # without the prefix, and for a counter without _total
    help: str
    kind: Literal["gauge", "counter"] = "gauge"


class Series(NamedTuple):
    family: Family
    labels: Labels
    value: float | None  # None is undefined, and is not exposed


class _Collector:
    def __init__(self, metric: Metric) -> None:
        self._metric = metric

    def collect(self) -> list[Metric]:
        return [self._metric]


@lru_cache(maxsize=LABELS_REMEMBERED)
def _spelt(label: tuple[str, str]) -> bytes:
    """The client library escapes a label, and takes far longer over that than over all else."""
    metric = Metric("any", "", "gauge")
    metric.add_sample("any", dict([label]), 0)
    return generate_latest(_Collector(metric)).partition(b"{")[2].rpartition(b"}")[0]


def expose(series: Iterable[Series]) -> bytes:
    lines: dict[str, list[bytes]] = {}
    for family, labels, value in series:
        if value is not None:
            name = f"{PREFIX}{family.name}_total" if family.kind == "counter" else PREFIX + family.name
            if name not in lines:
                lines[name] = [generate_latest(_Collector(Metric(PREFIX + family.name, family.help, family.kind)))]
            braces = b"{%b}" % b",".join(map(_spelt, sorted(labels.items()))) if labels else b""
            lines[name].append(b"%b%b %a\n" % (name.encode(), braces, float(value)))
    return b"".join(chain.from_iterable(lines.values()))
