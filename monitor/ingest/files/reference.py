"""Reads the labelled hold-out files that a model's setting `reference` names.

Their rows go through the same decoder as live events, so offline and live metrics are comparable. This module decides
which rows belong to which version. Later stages aggregate them into the model's offline metrics and its baseline.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from monitor.config.fields import FOLD
from monitor.config.model import DEFAULT_VERSION, ModelSettings
from monitor.config.sections import Segment
from monitor.config.source import Fields, Source, steps
from monitor.config.spelling import CROSS, MISSING, canonical_text, crossed_parts
from monitor.core.errors import UserError
from monitor.ingest import parse
from monitor.ingest.batch import Events, HoldOut, Records, References, Reject, fold_names
from monitor.ingest.columns import Columns
from monitor.ingest.decoder import Decoder
from monitor.ingest.envelopes import CARRIED, ENVELOPE
from monitor.ingest.fields import FieldMapping
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.reader import Files
from monitor.ingest.objects import as_dicts

MAX_FOLDS = 100
_ID, _VERSION = "__id__", "__version__"
_FIELD_OVERRIDES = {"id": (_ID,), "version": (_VERSION,), "ts": None, "outcome_ts": None}
"""A hold-out row needs no id or timestamp, and its version is decided here, so the file's own columns are bypassed."""
_UNNAMED = ""
"""The version of a row that names none."""

_RowsByVersions = dict[tuple[str, str], list[Events]]
"""Decoded rows, by a pair of versions: (named, target).

The *named* version is the one in the row, or _UNNAMED. The *target* is the version whose threshold the row was decoded
with. In a shared file with thresholds for v1 and v2, a row that names no version is decoded for v1, v2 and the default.
"""


def read_references(models: Mapping[str, ModelSettings]) -> References:
    """Read the hold-out sets of all models. Raises UserError."""
    references: References = {}
    for name, model in models.items():
        with _naming(name):
            references[name] = _read_model(name, model)
    return references


class _Read(NamedTuple):
    model: ModelSettings
    digests: list[bytes]
    hold_outs: dict[str, HoldOut]


class ReferenceFiles:
    """Reads the hold-out sets at each reload, apart from those of the models whose settings and files are as before."""

    def __init__(self) -> None:
        self._known: dict[str, _Read] = {}
        self._tried: dict[str, _Read] = {}

    def read(self, models: Mapping[str, ModelSettings], kept: Collection[str] = ()) -> References:
        """Return what `read_references` would. A model that has not changed gets the same object as last time.

        A model in `kept` runs under its last good settings, and keeps its hold-out sets even if its files have changed.
        """
        found = {}
        for name, model in models.items():
            with _naming(name):
                found[name] = self._read(name, model, name in kept)
        self._known, self._tried = found, {}
        return {name: read.hold_outs for name, read in found.items()}

    def try_model(self, name: str, model: ModelSettings, is_kept: bool) -> None:
        """Read one model's files ahead of `read`. Raises UserError, which does not name the setting."""
        self._tried[name] = self._read(name, model, is_kept)

    def _read(self, name: str, model: ModelSettings, is_kept: bool) -> _Read:
        digests = [*map(_digest, model.reference.values())]
        for known in (self._known.get(name), self._tried.get(name)):
            if known and (is_kept or known.digests == digests) and known.model.is_same(model):
                return known
        return _Read(model, digests, _read_model(name, model))


@contextmanager
def _naming(model: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"models.{model}.reference: {error}") from None


def _read_model(name: str, model: ModelSettings) -> dict[str, HoldOut]:
    """Return a model's hold-out sets. The file that all versions share is read first, so a version's own file wins."""
    hold_outs: dict[str, HoldOut] = {}
    for version, path in sorted(model.reference.items(), key=lambda entry: entry[0] != DEFAULT_VERSION):
        hold_outs |= _read_file(name, model, version, path)
    return hold_outs


def _digest(path: Path) -> bytes:
    """Return a hash of a file's content. It is empty if the file cannot be read, which reading it then explains."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    return b""


def _read_file(name: str, model: ModelSettings, version: str, path: Path) -> dict[str, HoldOut]:
    """Return one file's hold-out sets by version. Each set gets all rejects, since a bad row may name no version."""
    decoded, rejects = _decode_file(name, model, version, path)
    chosen = (
        _assign_shared_file(decoded)
        if version == DEFAULT_VERSION
        else {version: _assign_own_file(decoded, version, path)}
    )
    needs_labels = model.expects_outcomes
    usable = {
        target: HoldOut(path, _blank_partial_crosses(rows, model), rejects)
        for target, rows in chosen.items()
        if any(part.outcome_fields if needs_labels else part.predictions for part in rows)
    }
    if not usable:
        wanted = [*model.ml_task.label_fields[:1], *model.values]
        causes = [f"{reject.origin}: {reject.detail}" for reject in rejects[:1]]
        if decoded:
            causes.append(f"no {'other row' if rejects else 'row'} has a value for {' or '.join(wanted) or 'label'}")
        raise UserError(f"{path} has no row with a prediction and its label ({'; '.join(causes) or 'it is empty'}).")
    for hold_out in usable.values():
        if len({fold for part in hold_out.events for fold in fold_names(part, model)} - {None}) > MAX_FOLDS:
            raise UserError(f"{path} has over {MAX_FOLDS} folds. To ignore the column: `fields: {{fold: null}}`.")
    return usable


def _decode_file(name: str, model: ModelSettings, version: str, path: Path) -> tuple[_RowsByVersions, list[Reject]]:
    # The model's envelope format, `where` and `possible_where` are for live messages, and do not apply to this file.
    plain = Source(fields=_fields_of_file(model), each=False)
    # The fold is decoded as one more segment.
    model = model.model_copy(
        update={"fields": {}, "predictions": plain, "segments": model.segments | {FOLD: Segment()}}
    )
    source = Source(fields=plain.fields | _FIELD_OVERRIDES, each=False)
    # Each row has its own outcome, so it needs no unit even if live outcomes are joined by unit.
    labels = model.labels.model_copy(update={"possible_where": {}, "join_on": "id", "applies_to": "all"})
    decoder = Decoder({name: model.model_copy(update={"predictions": source, "labels": labels})})
    decoded: _RowsByVersions = defaultdict(list)
    rejects: dict[str, Reject] = {}
    spellings = _VersionSpellings(model.reference)
    headers = replace(Headers.for_models([model]).with_vectors([model]), times=frozenset())
    for records in Files([(path, "prediction")], headers).read():
        for named, rows in _rows_by_version(records, model, spellings).items():
            # The threshold decides a row's class, so a row for all versions is decoded once for each threshold.
            targets = [named] if named else list({DEFAULT_VERSION: None} | model.threshold)
            for target in targets if version == DEFAULT_VERSION else [version]:
                overrides = {_ID: "-", _VERSION: target}
                payloads = [p | overrides if isinstance(p := records.payloads[row], dict) else p for row in rows]
                batch = decoder.decode(replace(records, payloads=payloads, positions=records.positions[rows]))
                for events in (events for _, events in batch.events if events.predictions):
                    decoded[named, target].append(events)
                rejects |= {reject.origin: reject for reject in batch.rejects}
    return decoded, list(rejects.values())


def _fields_of_file(model: ModelSettings) -> Fields:
    """Returns the model's `fields`, without the paths that only a live message has.

    With `version: $envelope.subject`, for example, the file's version is read from its column `version`.
    """
    live_only = {ENVELOPE, *CARRIED, *(["output"] if model.predictions.is_from_platform else [])}
    fields = model.fields | model.predictions.fields
    return {name: paths for name, paths in fields.items() if not live_only & {steps(path)[0] for path in paths or ()}}


def _blank_partial_crosses(rows: list[Events], model: ModelSettings) -> list[Events]:
    """Mark a crossed segment as missing if the file lacks one of its fields.

    A file with no device column says nothing about country/device. Its `BR/__missing__` is all of BR, and must not be
    compared with the live events of BR that lack a device.
    """
    tables = [events.predictions for events in rows if events.predictions]
    for index, name in enumerate(model.segments):
        if CROSS not in name:
            continue
        column = f"segment_{index}"
        values = {value for table in tables for value in table[column].unique().to_pylist()}
        crossed = [parts for parts in map(crossed_parts, values) if len(parts) == name.count(CROSS) + 1]
        if any(set(part) == {MISSING} for part in zip(*crossed, strict=True)):
            tables = [t.set_column(t.column_names.index(column), column, pa.repeat(MISSING, len(t))) for t in tables]
    return [replace(events, predictions=table) for events, table in zip(rows, tables, strict=True)]


class _VersionSpellings:
    """Gives all spellings of a version, such as 2 and 2.0, one name: the configured one, or else the first seen."""

    def __init__(self, configured: Iterable[str]) -> None:
        self._by_canonical = {canonical_text(name): name for name in configured}

    def unify(self, name: str) -> str:
        return self._by_canonical.setdefault(canonical_text(name), name)


def _rows_by_version(records: Records, model: ModelSettings, spellings: _VersionSpellings) -> dict[str, list[int]]:
    """Group the indexes of the records by the version that each names."""
    documents = as_dicts(list(records.payloads))
    rows = defaultdict(list)
    for row, named in enumerate(Columns(documents, FieldMapping(model, "prediction")).read("version", parse.version)):
        rows[spellings.unify(named) if named else _UNNAMED].append(row)
    return rows


def _assign_shared_file(decoded: _RowsByVersions) -> dict[str, list[Events]]:
    """Assign the rows of a shared file to versions. Rows that name no version go to each version without rows."""
    unnamed = {target: rows for (named, target), rows in decoded.items() if not named}
    return unnamed | {named: rows for (named, _), rows in decoded.items() if named}


def _assign_own_file(decoded: _RowsByVersions, version: str, path: Path) -> list[Events]:
    """Return the rows of a file that is configured for one version.

    If the file names a single version, that name need not match, because a model may have had another name offline. If
    the file names several versions, one of them must be `version`.
    """
    names = [named for named, _ in decoded if named]
    if len(names) > 1 and version not in names:
        raise UserError(f"{path} has rows of the versions {', '.join(names[:10])}, and none of {version}.")
    wanted = (_UNNAMED, names[0] if len(names) == 1 else version)
    return [events for (named, _), rows in decoded.items() if named in wanted for events in rows]
