"""Decides which field a model server's answer is, where the setting `fields` does not say.

A server answers with a bare value, such as 0.91 or [0.09, 0.91], or with values under names of its own. An adapter puts
each row's answer under the reserved key OUTPUT. The model's task then says what such a value is, so that one adapter
serves all the models that read a message.
"""

from contextlib import suppress
from typing import Any, cast

from monitor.ingest import parse
from monitor.ingest.batch import Document, Unreadable
from monitor.ingest.calls import OUTPUT, PROBLEM
from monitor.ingest.fields import FieldMapping
from monitor.ingest.json import excerpt
from monitor.ingest.objects import Dicts, Parsed
from monitor.ingest.task_fields import ClassReader
from monitor.tasks.base import SUM_TOLERANCE, Task

_MAX_NAMES_LISTED = 5
_FLOAT32_ERROR = 1e-6


def with_named_outputs(events: Parsed, mapping: FieldMapping, task: Task) -> Parsed:
    """Return one model's events, with each OUTPUT under the field that it is. An unclear output rejects its row."""
    if not mapping.source.has_rows or OUTPUT not in events.objects.keys:
        return events
    fields = {*task.answer_fields, *task.output_fields, *(f"proba_{name}" for name in task.classes)}
    is_mapped = any(mapping.is_remapped(name) and mapping.paths(name) for name in fields)
    read_class = parse.class_reader(task.classes, task.has_positive_class)

    def named(event: Document) -> Document:
        if OUTPUT not in event or PROBLEM in event:
            return event
        output = event[OUTPUT]
        own = {name: output[name] for name in fields.intersection(output)} if isinstance(output, dict) else {}
        if is_mapped:
            return event | own
        if "score" in own and "label" in output:
            del own["score"]  # It may be the confidence in that label, whichever class that is.
        if task.classes and own.keys() <= {"prediction"} and (pair := _class_and_probability(output)):
            return event | _of_pair(*pair, output, task, read_class)
        if found := _inferred(output, task) | own:
            return event | found
        return event | {PROBLEM: _unclear(output, task)} if task.has_labels and output is not None else event

    return events._replace(objects=Dicts([*map(named, cast(Dicts, events.objects).documents)]))


def _inferred(output: Any, task: Task) -> Document:
    """Return the one field that an output can only be, or nothing."""
    if isinstance(output, dict) and isinstance(output.get("probabilities"), dict):
        output = output["probabilities"]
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


def _class_and_probability(output: Any) -> tuple[Any, float] | None:
    """Return the parts of an output such as ["fraud", 0.9], which SageMaker's Autopilot gives."""
    if isinstance(output, dict):
        is_pair = "prediction" in output and "probabilities" not in output and "probability" in output
        output = [output["prediction"], output["probability"]] if is_pair else None
    if not isinstance(output, list) or len(output) != 2 or type(output[1]) not in (int, float):
        return None
    served, probability = output
    if not 0 <= probability <= 1:
        return None
    if type(served) in (int, float) and 0 <= served <= 1:
        # These may be two classes' probabilities. A class is more often written as 1 than as 1.0.
        tolerance = _FLOAT32_ERROR if type(served) is int else SUM_TOLERANCE
        return (served, probability) if served in (0, 1) and abs(served + probability - 1) > tolerance else None
    is_class = isinstance(served, str | int) or (isinstance(served, float) and served.is_integer())
    return (served, probability) if is_class else None


def _of_pair(served: Any, probability: float, output: Any, task: Task, read_class: ClassReader) -> Document:
    """Return the fields of a class and a probability. That is a score only if it is the positive class's."""
    if not task.has_positive_class:
        return {"prediction": served}
    with suppress(ValueError):  # The decoder rejects an unknown class.
        if probability > 0.5 and read_class(served) == 0:
            paths = ("output[0]", "output[1]") if isinstance(output, list) else ("prediction", "outputs.probability")
            detail = (
                f"the output gives the negative class with the probability {probability:g}. If that is the positive "
                f'class\'s, write `fields: {{prediction: "{paths[0]}", score: "{paths[1]}"}}`. '
                f'If it is the predicted class\'s, write `fields: {{prediction: "{paths[0]}"}}`'
            )
            return {PROBLEM: Unreadable("unclear_output", detail, excerpt(output))}
    return {"prediction": served, "score": probability}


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
    detail = f"it is not clear what the output {parse.short_repr(output)} is; name its field with {choices}"
    return Unreadable("unclear_output", detail, excerpt(output))
