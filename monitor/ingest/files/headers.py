"""Lists the columns that a file's reader looks for, and matches a file's header against them.

The readers use these names to find the header row, to accept `Score` for `score`, and to know which columns hold
numbers, times and ids.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property

from monitor.config.fields import EVENT_FIELDS
from monitor.config.model import ModelSettings
from monitor.ingest.batch import KINDS
from monitor.ingest.fields import FieldMapping
from monitor.ingest.paths import IN_MESSAGE

NO_HEADER_MESSAGE = "no header names a field such as id, score or label; name your columns under `fields`"


@dataclass(frozen=True)
class Headers:
    """The column names to look for in a file.

    The daemon serves this class as JSON to the `send` command, so the attribute names are part of the HTTP API.
    """

    wanted: frozenset[str]
    """Every column that is read."""
    numeric: frozenset[str]
    """The columns of numbers, in which a comma may be a decimal mark."""
    times: frozenset[str]
    """The columns of timestamps that have no `time.format`, in which the order of day and month must be inferred."""
    if_none: str = NO_HEADER_MESSAGE
    """The error message for a file that has none of the wanted columns."""
    ids: frozenset[str] = frozenset()
    """The columns that make up an id, except timestamp columns to which a `time.zone` other than UTC applies."""
    vectors: frozenset[str] = frozenset()
    """The columns whose lists of numbers a Parquet file may give as numpy arrays, which only the decoder reads."""
    reads_path: bool = False
    """Whether each row gets its file's path as `$path`. Unless a model reads the path, it stays on this machine."""

    @classmethod
    def for_models(cls, models: Iterable[ModelSettings]) -> "Headers":
        """Collect the columns that any of the models reads, in predictions or in outcomes."""
        wanted, numeric, times, formatted_times = set[str](), set[str](), set[str](), set[str]()
        ids, zoned_times = set[str](), set[str]()
        reads_path = False
        for model in models:
            numeric_fields = _numeric_fields(model)
            for mapping in (FieldMapping(model, kind) for kind in KINDS):
                wanted |= _columns(mapping, [*EVENT_FIELDS, *model.inputs, *numeric_fields]) | {*mapping.plain_paths}
                wanted |= _columns(mapping, model.ml_task.output_fields) | {*filter(None, [mapping.source.each or ""])}
                reads_path |= mapping.reads_path
                numeric |= _columns(mapping, numeric_fields)
                numeric |= {*filter(None, [model.weight])}
                ids |= _columns(mapping, ["id", "unit", "event_id"])
                time_columns = _columns(mapping, ["ts", "outcome_ts"])
                times |= time_columns
                if mapping.time.format:
                    formatted_times |= time_columns
                if mapping.time.tzinfo.utcoffset(None) != timedelta():
                    zoned_times |= time_columns
        return cls(
            frozenset(wanted),
            frozenset(numeric),
            frozenset(times - formatted_times),
            ids=frozenset(ids - zoned_times),
            reads_path=reads_path,
        )

    def with_vectors(self, models: Iterable[ModelSettings]) -> "Headers":
        """Add the columns of the models' embeddings to `vectors`."""
        paths = {path for model in models for path in _columns(FieldMapping(model, "prediction"), model.embeddings)}
        return replace(self, vectors=frozenset({*paths, *(f"features.{path}" for path in paths)}))

    @cached_property
    def _by_normalized_name(self) -> dict[str, str]:
        return {_normalize(name): name for name in sorted(self.wanted)}

    def knows(self, name: str) -> bool:
        """Return whether a header cell names a wanted column, ignoring case and spacing."""
        return _normalize(name) in self._by_normalized_name

    def rename(self, names: Sequence[str]) -> list[str]:
        """Return a file's column names, with each wanted column spelled as the settings spell it.

        `Event ID` becomes `event_id`, unless another column already has that exact name. Raises ValueError if two
        columns end up with the same wanted name.
        """
        matches = [
            name if name in self.wanted else self._by_normalized_name.get(_normalize(name), name) for name in names
        ]
        in_file = set(names)
        renamed = [name if match in in_file else match for name, match in zip(names, matches, strict=True)]
        for name in self.wanted.intersection(renamed):
            if renamed.count(name) > 1:
                raise ValueError(f"{renamed.count(name)} columns are called {name}; rename or remove all but one")
        return renamed


def _numeric_fields(model: ModelSettings) -> list[str]:
    fields = ["score", "grade", *(f"proba_{name}" for name in model.classes), *model.values, *model.covariate_fields]
    if not model.classes:
        fields += ["prediction", "label", *model.ml_task.named_outputs]
    return fields + [name for name, kind in model.features.items() if kind == "numeric"]


def _columns(mapping: FieldMapping, fields: Iterable[str]) -> set[str]:
    return {path.removeprefix(IN_MESSAGE) for name in fields for path in mapping.paths(name)}


def _normalize(name: str) -> str:
    return "_".join(name.casefold().split())
