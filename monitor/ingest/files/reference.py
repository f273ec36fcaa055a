"""A model's labelled hold-out files, decoded as its events are."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from monitor.config.model import DEFAULT_VERSION, FOLD, ModelSettings
from monitor.config.sections import Segment
from monitor.config.source import Source
from monitor.config.spelling import CROSS, MISSING, canonical_text, crossed_parts
from monitor.core.errors import UserError
from monitor.ingest import parse
from monitor.ingest.batch import Events, HoldOut, Records, References, Reject, fold_names
from monitor.ingest.decoder import Decoder
from monitor.ingest.fields import Columns, FieldMapping
from monitor.ingest.files.headers import Headers
from monitor.ingest.files.reader import Files

MAX_FOLDS = 100
_ID, _VERSION = "__id__", "__version__"
_OWN_FIELDS = {"id": (_ID,), "version": (_VERSION,), "ts": None, "outcome_ts": None}
_UNNAMED = ""

_Parts = dict[tuple[str, str], list[Events]]
"""By the version that the rows name, and the one that they were decoded for."""


def read_references(models: Mapping[str, ModelSettings]) -> References:
    """A version's own file comes before its rows in the file for all."""
    found: References = {name: {} for name in models}
    for name, model in models.items():
        for version, path in sorted(model.reference.items(), key=lambda entry: entry[0] != DEFAULT_VERSION):
            try:
                found[name] |= _read(name, model, version, path)
            except UserError as error:
                raise UserError(f"models.{name}.reference: {error}") from None
    return found


def _read(name: str, model: ModelSettings, version: str, path: Path) -> dict[str, HoldOut]:
    """Each version gets all the file's rejects, since a bad row need not say whose it is."""
    parts, rejects = _decode(name, model, version, path)
    chosen = _for_all(parts) if version == DEFAULT_VERSION else {version: _for_one(parts, version, path)}
    needs_labels = model.expects_outcomes
    usable = {
        whose: HoldOut(path, _without_partial_crosses(rows, model), rejects)
        for whose, rows in chosen.items()
        if any(part.facts if needs_labels else part.predictions for part in rows)
    }
    if not usable:
        wanted = [*model.ml_task.label_fields[:1], *model.values]
        causes = [f"{bad.origin}: {bad.detail}" for bad in rejects[:1]]
        causes += [f"no {'other ' * bool(rejects)}row has a value for {' or '.join(wanted) or 'label'}"] * bool(parts)
        raise UserError(f"{path} has no row with a prediction and its label ({'; '.join(causes) or 'it is empty'}).")
    for held in usable.values():
        if len({fold for part in held.events for fold in fold_names(part, model)} - {None}) > MAX_FOLDS:
            raise UserError(f"{path} has over {MAX_FOLDS} folds. To ignore the column: `fields: {{fold: null}}`.")
    return usable


def _decode(name: str, model: ModelSettings, version: str, path: Path) -> tuple[_Parts, list[Reject]]:
    # The fold is decoded as one more segment.
    model = model.model_copy(update={"segments": model.segments | {FOLD: Segment()}})
    # A hold-out file is no message: it has no envelope, and all of its rows are wanted.
    source = Source(fields=model.predictions.fields | _OWN_FIELDS)
    decoder = Decoder({name: model.model_copy(update={"predictions": source})})
    parts: _Parts = defaultdict(list)
    rejects: dict[str, Reject] = {}
    spellings = {canonical_text(each): each for each in model.reference}
    for records in Files([(path, "prediction")], replace(Headers.of([model]), times=frozenset())).read():
        for named, rows in _by_version(records, model, spellings).items():
            # The threshold decides a row's class, so a row for all versions is decoded once for each threshold.
            for_all = [named] if named else list({DEFAULT_VERSION: None} | model.threshold)
            for whose in for_all if version == DEFAULT_VERSION else [version]:
                own = {_ID: "-", _VERSION: whose}
                payloads = [p | own if isinstance(p := records.payloads[at], dict) else p for at in rows]
                batch = decoder.decode(replace(records, payloads=payloads, positions=records.positions[rows]))
                for events in (events for _, events in batch.events if events.predictions):
                    parts[named, whose].append(events)
                rejects |= {reject.origin: reject for reject in batch.rejects}
    return parts, list(rejects.values())


def _without_partial_crosses(rows: list[Events], model: ModelSettings) -> list[Events]:
    """A file with no device says nothing of country/device: its BR/__missing__ is all of BR."""
    tables = [events.predictions for events in rows if events.predictions]
    for at, name in enumerate(model.segments):
        column = f"segment_{at}"
        values = {value for table in tables for value in table[column].unique().to_pylist()} if CROSS in name else ()
        crossed = [parts for parts in map(crossed_parts, values) if len(parts) == name.count(CROSS) + 1]
        if any(set(part) == {MISSING} for part in zip(*crossed, strict=True)):
            tables = [t.set_column(t.column_names.index(column), column, pa.repeat(MISSING, len(t))) for t in tables]
    return [replace(events, predictions=table) for events, table in zip(rows, tables, strict=True)]


def _by_version(records: Records, model: ModelSettings, spellings: dict[str, str]) -> dict[str, list[int]]:
    """`spellings` has one spelling for each version, by its canonical text. It gains those that are new."""
    documents = [payload if isinstance(payload, dict) else {} for payload in records.payloads]
    rows = defaultdict(list)
    for at, named in enumerate(Columns(documents, FieldMapping(model, "prediction")).read("version", parse.version)):
        rows[spellings.setdefault(canonical_text(named), named) if named else _UNNAMED].append(at)
    return rows


def _for_all(parts: _Parts) -> dict[str, list[Events]]:
    """Rows of no version stand for every version that has none of its own."""
    unnamed = {whose: rows for (named, whose), rows in parts.items() if not named}
    return unnamed | {named: rows for (named, _), rows in parts.items() if named}


def _for_one(parts: _Parts, version: str, path: Path) -> list[Events]:
    """Offline, a version may have had another name. Among several, it must have its own."""
    names = [named for named, _ in parts if named]
    if len(names) > 1 and version not in names:
        raise UserError(f"{path} has rows of the versions {', '.join(names[:10])}, and none of {version}.")
    wanted = (_UNNAMED, names[0] if len(names) == 1 else version)
    return [events for (named, _), rows in parts.items() if named in wanted for events in rows]
