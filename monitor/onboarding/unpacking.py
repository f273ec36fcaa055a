"""Unpacks sample messages with the decoder's own adapters, so that `init` can guess from their events.

Each event becomes a *row*: an object whose paths are those that the setting `fields` would give. A value that the
format supplies, such as a SageMaker capture's id, is under its field's own name, which needs no setting.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import numpy as np

from monitor.config.model import MAX_FEATURES, ModelSettings
from monitor.config.source import KSERVE_COMPONENT, ONE_EVENT_FORMATS, Source
from monitor.ingest import parse
from monitor.ingest.adapters import unpack_all
from monitor.ingest.batch import Document, Kind, Unreadable
from monitor.ingest.calls import ELEMENT, MESSAGE, PROBLEM, row_id
from monitor.ingest.columns import Columns
from monitor.ingest.envelopes import ENVELOPE, PATH
from monitor.ingest.fields import INHERITED_FIELDS, FieldMapping
from monitor.ingest.kserve import adapter as kserve
from monitor.ingest.objects import Dicts, Parsed
from monitor.ingest.tables import read_ids
from monitor.onboarding.embeddings import EMBEDDING_WORDS
from monitor.onboarding.layouts import Layout, find_layout
from monitor.onboarding.profile import MAX_DEPTH, profile, words_of
from monitor.onboarding.roles import is_named_unit
from monitor.onboarding.samples import SAMPLE_SIZE

_CALLERS_KEYS = ("metadata", "annotations", "attributes")
"""The parts of a platform's envelope that hold the user's own values."""
_SUPPLIED = tuple(name for name in INHERITED_FIELDS if name != "retract")
_MESSAGE_BATCH_SIZE = 20
"""Unpacking stops within this many messages of a full sample. One message may hold thousands of rows."""


@dataclass(frozen=True)
class Sample:
    """The events in some messages of one kind."""

    kind: Kind
    layout: Layout
    where: dict[str, str] = field(default_factory=dict)
    columns: tuple[str, ...] = ()
    answer: str = "output[0]"
    """A path that tells SageMaker's adapter whether a line of values is one row or, with `output`, a row for each."""
    rows: list[Document] = field(default_factory=list)
    messages: list[Document] = field(default_factory=list)
    """The message of each row."""
    problems: list[str] = field(default_factory=list)
    """What is wrong with each message or row that is left out."""
    is_cut: bool = False
    """Whether the messages have more events than these."""

    @property
    def is_from_platform(self) -> bool:
        return self.layout.format not in ONE_EVENT_FORMATS

    @property
    def has_rows(self) -> bool:
        return self.is_from_platform or bool(self.layout.each)

    @property
    def answer_keys(self) -> tuple[str, ...]:
        """The keys under which a row has the model's answer as it came."""
        return ("output", "outputs") if self.is_from_platform else (ELEMENT,)

    def take(self, rows: Sequence[int]) -> Self:
        return replace(self, rows=[self.rows[row] for row in rows], messages=[self.messages[row] for row in rows])


def unpack_sample(messages: list[Document], kind: Kind) -> Sample:
    """Recognises the messages' layout, and returns their events."""
    empty = Sample(kind, find_layout(messages, kind))
    if not empty.layout.settings:
        rows = [{key: value for key, value in row.items() if key != PATH} if PATH in row else row for row in messages]
        return replace(empty, rows=rows, messages=messages)
    if empty.layout.format != "kserve":
        sample = _unpack(empty, messages)
        return _unpack(replace(empty, answer="output"), messages) if _has_unsplit_answers(sample) else sample
    sample = _unpack(empty, calls := _paired(messages))
    if sample.rows or sample.problems:
        return sample
    return _unpack(replace(empty, where={KSERVE_COMPONENT: "transformer"}), calls)


def _has_unsplit_answers(sample: Sample) -> bool:
    """Whether calls whose inputs were not captured answer with varying numbers of fractions, which are then rows."""
    answers = [row.get("output") for row in sample.rows if sample.is_from_platform and row.get("input", ()) is None]
    lists = [answer if isinstance(answer, list) else [answer] for answer in answers]
    return len({*map(len, lists)}) > 1 and any(type(value) is float for values in lists for value in values)


def name_inputs(sample: Sample) -> Sample:
    """Returns one model's predictions with placeholder `columns`, if their inputs have only positions.

    The names are dropped unless the adapter can apply them to most rows.
    """
    if not sample.is_from_platform:
        return sample
    usual = Counter(map(_placeholders, sample.rows))
    columns = max(usual, key=lambda names: usual[names] if names else 0)
    if not 0 < len({*columns}) == len(columns) <= MAX_FEATURES:
        return sample
    named = _unpack(replace(sample, columns=columns), [*{id(each): each for each in sample.messages}.values()])
    with_names = sum(row.get("features", {}).keys() >= {*columns} for row in named.rows)
    return named if 2 * with_names > usual[columns] else sample


def _placeholders(row: Document) -> tuple[str, ...]:
    """Returns a name for each value of a row's input, or none if all have names.

    A tensor `x` of two values gives x_0 and x_1. A tensor that is named as an embedding stays whole.
    """
    if not isinstance(named := row.get("features"), dict):
        return tuple(f"input_{at}" for at in range(_count_values(row.get("input"), MAX_DEPTH)))
    widths = {name: len(value) if isinstance(value, list) else 1 for name, value in named.items()}
    if all(width == 1 or EMBEDDING_WORDS & {*words_of(name)} for name, width in widths.items()):
        return ()
    return tuple(name if width == 1 else f"{name}_{at}" for name, width in widths.items() for at in range(width))


def _count_values(given: Any, depth: int) -> int:
    if isinstance(given, dict):
        return sum(_count_values(value, depth - 1) for value in given.values()) if depth else 0
    return len(given) if isinstance(given, list) else int(given is not None)


def _paired(messages: list[Document]) -> list[Document]:
    """Returns KServe's messages without the requests, and each response with the request that the sample has for it."""
    halves = [(message, kserve.half_of(message)) for message in messages]
    requests = {half.key: message for message, half in halves if isinstance(half, kserve.Half) and half.is_request}
    calls = []
    for message, half in halves:
        if not isinstance(half, kserve.Half):
            calls.append(message)
        elif not half.is_request:
            calls.append(message | {kserve.REQUEST: requests.get(half.key)})
    return calls


def _unpack(sample: Sample, messages: list[Document]) -> Sample:
    """Returns the sample with the events of these messages, under its own settings."""
    settings = {**sample.layout.settings, "where": sample.where, "columns": sample.columns}
    source = Source.model_validate(settings | {"fields": {"prediction": sample.answer}})
    mapping = _mapping(source, sample.kind)
    events, own_messages, problems, end = list[Document](), list[Document](), list[str](), 0
    while end < len(messages) and len(events) + len(problems) < SAMPLE_SIZE:
        start, end = end, min(end + _MESSAGE_BATCH_SIZE, len(messages))
        contents = unpack_all(Parsed(np.arange(start, end), Dicts(messages[start:end])), mapping)
        problems += [problem.detail for problem in contents.bad_envelopes.values()]
        found = zip(contents.events.indexes.tolist(), cast(Dicts, contents.events.objects).documents, strict=True)
        for index, event in found:
            if not isinstance(problem := event.get(PROBLEM), Unreadable):
                events.append(event)
                own_messages.append(messages[index])
            elif index not in contents.bad_envelopes:
                problems.append(problem.detail)
    rows = as_rows(events[:SAMPLE_SIZE], source, sample.kind)
    return replace(
        sample, rows=rows, messages=own_messages[:SAMPLE_SIZE], problems=problems, is_cut=end < len(messages)
    )


def _mapping(source: Source, kind: Kind) -> FieldMapping:
    return FieldMapping(ModelSettings().model_copy(update={f"{kind}s": source}), kind)


def as_rows(events: list[Document], source: Source, kind: Kind) -> list[Document]:
    """Returns the rows for the events that a source's adapter gave. The source's `fields` is ignored."""
    columns = Columns(Dicts(events), _mapping(source.model_copy(update={"fields": {}}), kind))
    supplied = {name: columns.raw(name) for name in _SUPPLIED}
    if source.has_rows:
        supplied["id"] = read_ids(columns)
    rows = []
    for at, (event, shared) in enumerate(zip(events, _call_values(columns), strict=True)):
        if source.is_from_platform and kind == "prediction":
            own = _platform_values(event, source.columns)
        else:
            own = {key: value for key, value in event.items() if not str(key).startswith("$")}
            if ELEMENT in event and not isinstance(event[ELEMENT], dict):
                own[ELEMENT] = event[ELEMENT]
        rows.append({name: values[at] for name, values in supplied.items() if values[at] is not None} | own | shared)
    return rows


def _platform_values(event: Document, columns: Sequence[str]) -> Document:
    """Returns a row's answer and its inputs. Inputs that have no names stay under `input`."""
    output, features = event.get("output"), event.get("features") or {}
    answer = {"outputs": event["outputs"]} if isinstance(output, dict) and event.get("outputs") else {"output": output}
    if not features:
        return answer | {"input": event.get("input")}
    if columns and features.keys() >= {*columns}:
        return answer | {"features": {name: features[name] for name in columns}}
    return answer | {"features": features}


def _call_values(columns: Columns) -> list[Document]:
    """Returns, for each event, the values that all rows of its call share, by their paths.

    A value that names the call is numbered by the row, as the decoder does once it is chosen as the `id`.
    """
    if not columns.mapping.source.has_rows:
        return [{}] * len(columns)
    calls, call_of_event = list[Document](), []
    for event, number in zip(columns.documents, columns.row_numbers, strict=True):
        if not calls or number is None or event[MESSAGE] is not calls[-1][MESSAGE]:
            calls.append(event)
        call_of_event.append(len(calls) - 1)
    values: list[Document] = [{} for _ in call_of_event]
    for column in profile([_shared(call, columns.mapping.source) for call in calls]):
        if column.is_structure or "[" in column.path:
            continue
        is_id = column.is_id and column.is_unique and not is_named_unit(column)
        for row, call, number in zip(values, call_of_event, columns.row_numbers, strict=True):
            if call in column.values:
                row[column.path] = row_id(_as_id(column.values[call]), number) if is_id else column.values[call]
    return values


def _shared(event: Document, source: Source) -> Document:
    if source.is_from_platform:
        return {ENVELOPE: {key: event[ENVELOPE].get(key) for key in _CALLERS_KEYS}}
    message = event[MESSAGE]
    return {MESSAGE: {key: message[key] for key in message if key not in _SUPPLIED and not str(key).startswith("$")}}


def _as_id(value: Any) -> str | None:
    try:
        return parse.optional_id(value)
    except ValueError:
        return None
