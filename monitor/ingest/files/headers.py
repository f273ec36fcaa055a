"""The column names that are looked for in a file."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property

from monitor.config.model import EVENT_FIELDS, ModelSettings
from monitor.ingest.batch import KINDS
from monitor.ingest.fields import FieldMapping

NAME_YOUR_COLUMNS = "no header names a field such as id, score or label; name your columns under `fields`"


@dataclass(frozen=True)
class Headers:
    wanted: frozenset[str]
    numeric: frozenset[str]
    times: frozenset[str]  # those with no stated format
    if_none: str = NAME_YOUR_COLUMNS  # what to say of a file that has none of them
    ids: frozenset[str] = frozenset()  # that make up an id, but for times that `time.zone` applies to

    @classmethod
    def of(cls, models: Iterable[ModelSettings]) -> "Headers":
        wanted, numbers, times, stated = set[str](), set[str](), set[str](), set[str]()
        ids, zoned = set[str](), set[str]()
        for model, layout in ((model, FieldMapping(model, kind)) for model in models for kind in KINDS):
            probabilities = [f"proba_{name}" for name in model.classes]
            numeric = ["score", "grade", *probabilities, *model.values, *["prediction", "label"] * (not model.classes)]
            numeric += [name for name, kind in model.features.items() if kind == "numeric"]
            numbers |= _columns(layout, numeric)
            wanted |= _columns(layout, [*EVENT_FIELDS, *model.inputs, *numeric]) | {*layout.source.where}
            (stated if layout.time.format else times).update(_columns(layout, ["ts", "outcome_ts"]))
            ids |= _columns(layout, ["id", "unit", "event_id"])
            zoned |= _columns(layout, ["ts", "outcome_ts"] if layout.time.tzinfo.utcoffset(None) != timedelta() else [])
        return cls(frozenset(wanted), frozenset(numbers), frozenset(times - stated), ids=frozenset(ids - zoned))

    @cached_property
    def _by_spelling(self) -> dict[str, str]:
        return {_spelling(name): name for name in sorted(self.wanted)}

    def knows(self, name: str) -> bool:
        return _spelling(name) in self._by_spelling

    def rename(self, names: Sequence[str]) -> list[str]:
        """Case and stray spaces do not matter, unless another column has the very name."""
        likely = [name if name in self.wanted else self._by_spelling.get(_spelling(name), name) for name in names]
        given = set(names)
        renamed = [name if wanted in given else wanted for name, wanted in zip(names, likely, strict=True)]
        for name in self.wanted.intersection(renamed):
            if renamed.count(name) > 1:
                raise ValueError(f"{renamed.count(name)} columns are called {name}; rename or remove all but one")
        return renamed


def _columns(layout: FieldMapping, fields: Iterable[str]) -> set[str]:
    return {path for name in fields for path in layout.paths(name)}


def _spelling(name: str) -> str:
    return "_".join(name.casefold().split())
