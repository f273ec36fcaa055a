"""Decides which field a model server's answer is, where the setting `fields` does not say.

A server answers with a bare value, such as 0.91 or [0.09, 0.91], or with values under names of its own. An adapter puts
each row's answer under the reserved key OUTPUT. The model's task then says what such a value is, so that one adapter
serves all the models that read a message.
"""

from typing import Any, cast

from monitor.ingest import parse
from monitor.ingest.batch import Document, Unreadable
from monitor.ingest.calls import OUTPUT, PROBLEM
from monitor.ingest.fields import FieldMapping
from monitor.ingest.json import excerpt
from monitor.ingest.objects import Dicts, Parsed
from monitor.tasks.base import Task

_MAX_NAMES_LISTED = 5


def with_named_outputs(events: Parsed, mapping: FieldMapping, task: Task) -> Parsed:
    """Return one model's events, with each OUTPUT under the field that it is. An unclear output rejects its row."""
    if not mapping.source.has_rows or OUTPUT not in events.objects.keys:
        return events
    fields = {*task.answer_fields, *task.output_fields, *(f"proba_{name}" for name in task.classes)}
    is_mapped = any(mapping.is_remapped(name) and mapping.paths(name) for name in fields)

    def named(event: Document) -> Document:
        if OUTPUT not in event or PROBLEM in event:
            return event
        output = event[OUTPUT]
        own = {name: output[name] for name in fields.intersection(output)} if isinstance(output, dict) else {}
        if is_mapped:
            return event | own
        if "score" in own and "label" in output:
            del own["score"]  # It may be the confidence in that label, whichever class that is.
        if found := _inferred(output, task) | own:
            return event | found
        return event | {PROBLEM: _unclear(output, task)} if task.has_labels and output is not None else event

    return events._replace(objects=Dicts([*map(named, cast(Dicts, events.objects).documents)]))


def _inferred(output: Any, task: Task) -> Document:
    """Return the one field that an output can only be, or nothing."""
    if isinstance(output, dict):
        by_class = {parse.normalize(str(key)): value for key, value in output.items()}
        classes = [*map(parse.normalize, task.classes)]
        if classes and by_class.keys() == set(classes):
            output = [by_class[name] for name in classes]
        elif "probabilities" in output:
            output = output["probabilities"]
        elif len(output) == 1 and output.keys().isdisjoint([*task.answer_fields, *task.output_fields]):
            (output,) = output.values()
    meaning = task.meaning_of(output)
    if meaning is None:
        return {}
    return {meaning.field: output if meaning.entry is None else output[meaning.entry]}


def _unclear(output: Any, task: Task) -> Unreadable:
    """Return the reject for an output that may be several things, with the entries of `fields` that would settle it."""
    entries = []
    if isinstance(output, dict):
        for name, value in output.items():
            if meaning := task.meaning_of(value):
                entries.append((meaning.field, f"outputs.{name}{'' if meaning.entry is None else [meaning.entry]}"))
    elif isinstance(output, list):
        entries = [(task.answer_fields[0], f"output[{index}]") for index in range(min(len(output), _MAX_NAMES_LISTED))]
    entries = entries or [(task.answer_fields[0], "outputs.NAME" if isinstance(output, dict) else "output")]
    choices = " or ".join(f'`fields: {{{field}: "{path}"}}`' for field, path in entries[:_MAX_NAMES_LISTED])
    detail = f"it is not clear what the output {parse.short_repr(output)} is; say so with {choices}"
    return Unreadable("unclear_output", detail, excerpt(output))
