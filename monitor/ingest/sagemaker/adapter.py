"""Turns SageMaker's data capture into predictions, and its ground truth into outcomes, for `format: sagemaker`.

A capture is one call, with the caller's input and the container's output. Each row of it becomes an event with the keys
`input` and `output`, and its named inputs under `features`. `ingest.outputs` later says which field the output is.
The variant, the endpoint and the time of ground truth are only in the file's path.
"""

import re
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple

from monitor.config.source import SAGEMAKER_ENDPOINT, Source
from monitor.ingest import parse
from monitor.ingest.batch import Document, Kind, Unreadable
from monitor.ingest.calls import OUTPUT, Unpacked, call_events, named_inputs
from monitor.ingest.envelopes import PATH
from monitor.ingest.json import excerpt
from monitor.ingest.sagemaker.payloads import (
    MAX_VALUES,
    NotTabularError,
    Payload,
    TooLargeError,
    by_column,
    input_rows,
    input_values,
    open_payload,
    require_few_rows,
    with_numbers,
)

CAPTURE, GROUND_TRUTH = "captureData", "groundTruthData"
MAX_ATTRIBUTES_LENGTH = 4096
"""Longer custom attributes are not split into keys. SageMaker allows 1,024 characters."""
_MAX_PATH_LENGTH = 4096
_ROUNDING_ERROR = 0.001


class Place(NamedTuple):
    """What a path of the form `.../ENDPOINT/VARIANT/yyyy/mm/dd/hh/FILE` says."""

    grandparent: str | None = None
    parent: str | None = None
    """The folder that holds the years."""
    hour_end: str | None = None
    """The hour's last second, in UTC."""


def place_of(path: Any) -> Place:
    """Read a file's path or URL. One without the four folders of an hour says nothing.

    >>> place_of("s3://logs/fraud/blue/2026/03/04/14/05-09.jsonl")
    Place(grandparent='fraud', parent='blue', hour_end='2026-03-04T14:59:59Z')
    """
    return _place_of(path) if isinstance(path, str) and len(path) <= _MAX_PATH_LENGTH else Place()


@lru_cache(maxsize=64)
def _place_of(path: str) -> Place:
    parts = ["", "", *re.split(r"[/\\]", path)]
    if re.fullmatch(r"\d{4}/\d\d/\d\d/\d\d", hour := "/".join(parts[-5:-1])):
        with suppress(ValueError):
            start = datetime.strptime(f"{hour}Z", "%Y/%m/%d/%H%z")
            return Place(parts[-7] or None, parts[-6] or None, f"{start:%Y-%m-%dT%H}:59:59Z")
    return Place()


def unpack(message: Document, source: Source, kind: Kind) -> Unpacked:
    """Return the rows of a capture, or of a record of ground truth."""
    if problem := _wrong_record(message, CAPTURE if kind == "prediction" else GROUND_TRUTH):
        return [problem]
    return _unpack_capture(message, source) if kind == "prediction" else _unpack_ground_truth(message, source)


def _unpack_capture(message: Document, source: Source) -> Unpacked:
    metadata, place = message["eventMetadata"], place_of(message.get(PATH))
    envelope = metadata | {"endpoint": place.grandparent, "variant": place.parent} | _custom_attributes(metadata)
    defaults = {
        "id": metadata.get("eventId") if metadata.get("inferenceId") in (None, "") else metadata["inferenceId"],
        "ts": metadata.get("inferenceTime"),
        "version": place.parent,
        "model": message.get("model") or (None if SAGEMAKER_ENDPOINT in source.where else place.grandparent),
    }
    try:
        inputs = _open_half(message[CAPTURE], "endpointInput", is_needed=bool(source.columns))
        outputs = _open_half(message[CAPTURE], "endpointOutput", is_needed=True)
        envelope |= {"request": inputs and inputs.whole, "response": outputs and outputs.whole}
        pairs = list(zip(*_paired(inputs, outputs, source), strict=True))
        if inputs and len(pairs) * len(source.columns) > MAX_VALUES:  # Sparse rows could fill any memory.
            raise TooLargeError(f"the call's rows have over {MAX_VALUES:,} values")
        rows = [_prediction(given, output, source) for given, output in pairs]
    except ValueError as error:
        rows = [_reject(error, message)]
    return call_events(rows, message, envelope, defaults)


def _unpack_ground_truth(message: Document, source: Source) -> Unpacked:
    """Return an outcome for each row of a record of ground truth.

    Its time is the end of the hour in its path. The hour's start could be before the prediction, and a replay would
    then know a label before anyone did.
    """
    metadata, place = message["eventMetadata"], place_of(message.get(PATH))
    defaults = {"id": metadata.get("eventId"), "ts": place.hour_end, "model": message.get("model") or place.parent}
    try:
        payload = open_payload(message[GROUND_TRUTH])
        values = payload.rows if source.columns else payload.by_value.rows
        rows = [_outcome(row, source) for row in require_few_rows(values)]
    except ValueError as error:
        rows = [_reject(error, message)]
    return call_events(rows, message, metadata | {"folder": place.parent}, defaults)


def _wrong_record(message: Document, key: str) -> Unreadable | None:
    if isinstance(message.get(key), dict) and isinstance(message.get("eventMetadata"), dict):
        return None
    if key == CAPTURE and GROUND_TRUTH in message:
        detail = "this is SageMaker's ground truth, and is read as a prediction; give it as outcomes"
    elif key == GROUND_TRUTH and CAPTURE in message:
        detail = "this is a SageMaker capture, and is read as an outcome; give it as predictions"
    elif "SageMakerInferenceId" in message:
        detail = (
            "this is the output of a batch transform, which is plain JSON; "
            "remove `format`, and set `fields: {id: SageMakerInferenceId, ts: SageMakerInferenceTime}`"
        )
    else:
        detail = f"not a SageMaker record: it lacks the object {key} or eventMetadata"
    return Unreadable("bad_envelope", detail, excerpt(message))


def _reject(error: ValueError, message: Document) -> Unreadable:
    return Unreadable("too_large" if isinstance(error, TooLargeError) else "bad_payload", str(error), excerpt(message))


def _custom_attributes(metadata: Document) -> Document:
    """Return the caller's custom attributes as one text, and by key if they are a JSON object or pairs `KEY=VALUE`."""
    given = metadata.get("customAttributes")
    text = given[0] if isinstance(given, list) and len(given) == 1 else given
    if not isinstance(text, str) or len(text) > MAX_ATTRIBUTES_LENGTH:
        return {"attributes": None}
    try:
        by_key = parse.structure(text)
    except ValueError:
        pairs = (part.partition("=") for part in re.split("[;,&]", text))
        by_key = {key.strip(): value.strip() for key, equals, value in pairs if equals}
    return {"customAttributes": text, "attributes": by_key}


def _open_half(capture: Document, name: str, is_needed: bool) -> Payload | None:
    """Return None for a half that was not captured, and for one that is not needed and is, say, an image."""
    if capture.get(name) is None:
        return None
    try:
        payload = open_payload(capture[name], text_is_csv=is_needed)
        return input_rows(payload) if name == "endpointInput" else with_numbers(payload)
    except ValueError as error:
        if isinstance(error, NotTabularError) and not is_needed:
            return None
        raise (TooLargeError if isinstance(error, TooLargeError) else ValueError)(f"{name}: {error}") from None


def _paired(inputs: Payload | None, outputs: Payload | None, source: Source) -> tuple[list[Any], list[Any]]:
    """Return the rows of both halves, equally many. Those of a missing half are None."""
    if outputs is None:
        if inputs is None:
            raise ValueError("the capture has no endpointOutput, and no endpointInput in CSV or JSON")
        return require_few_rows(inputs.rows), [None] * len(inputs.rows)
    if inputs is None:
        is_split = outputs.is_flat and len(outputs.rows[0]) > 1 and _are_rows(outputs.rows[0], source)
        rows = require_few_rows(outputs.by_value.rows if is_split else outputs.rows)
        return [None] * len(rows), rows
    if len(outputs.rows) > 1 and len(outputs.rows) == len(inputs.by_value.rows):
        inputs = inputs.by_value
    count, rows = len(require_few_rows(inputs.rows)), outputs.rows
    if count > 1 and outputs.is_flat:
        rows = outputs.by_value.rows
    elif len(rows) == 1 and isinstance(outputs.whole, dict) and rows[0] is outputs.whole:
        rows = by_column(rows[0], count) or rows
    elif count == 1 and len(rows) > 1 and outputs.whole is not None:
        rows = [rows]  # One JSON list for one row holds its items, or its classes' probabilities.
    if len(rows) != count:
        raise ValueError(f"the input has {_rows(count)} and the output has {_rows(len(rows))}")
    return inputs.rows, rows


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _are_rows(values: list[Any], source: Source) -> bool:
    """Return whether a line of several values has a row for each, where no input gives the number of rows."""
    if (is_one_value := source.output_is_one_value) is not None:
        return is_one_value
    are_fractions = all(type(value) is float and 0 <= value <= 1 for value in values) and max(values) < 1
    if are_fractions and abs(sum(values) - 1) <= _ROUNDING_ERROR:
        return False
    raise ValueError(
        f"the output {parse.short_repr(values)} may be one row or {len(values):,}, and no input says which. "
        "Under `predictions`, write `fields: {score: output}` or `{prediction: output}` if each value is a row. "
        'For one row, write `fields: {score: "output[1]"}`, `{probabilities: output}` or `{items: output}`'
    )


def _prediction(given: Any, output: Any, source: Source) -> Document | Unreadable:
    """The inputs stay under `features`, so that one named `label` or `version` is not taken for the event's own."""
    features = {} if given is None else named_inputs(input_values(given, len(source.columns)), source.columns)
    if isinstance(features, Unreadable):
        return features
    event = {"features": features, "input": given}
    if isinstance(output, dict):
        return event | {OUTPUT: _with_usual_names(output), "output": output, "outputs": output}
    is_one_value = isinstance(output, list) and len(output) == 1
    return event | {OUTPUT: output, "output": output[0] if is_one_value else output}


def _with_usual_names(output: Document) -> Document:
    """Translate the keys of the built-in algorithms, of Autopilot and of Hugging Face's containers."""
    if "label" in output and output.keys().isdisjoint(("prediction", "predicted_label")):
        # A `score` beside it is that class's, whichever the class is.
        return {"prediction": output["label"]}
    named = dict(output)
    if "predicted_label" in named:
        named.setdefault("prediction", named.pop("predicted_label"))
    if isinstance(named.get("score"), list):
        named.setdefault("probabilities", named.pop("score"))
    labels, probabilities = named.get("labels"), named.get("probabilities")
    if isinstance(labels, list) and isinstance(probabilities, list) and len(labels) == len(probabilities):
        named["probabilities"] = dict(zip(map(parse.category, labels), probabilities, strict=True))
    return named


def _outcome(row: Any, source: Source) -> Document | Unreadable:
    if source.columns or isinstance(row, dict):
        return named_inputs(row, source.columns)
    values = row if isinstance(row, list) else [row]
    if len(values) != 1:
        detail = f"it has {len(values):,} values; name them under `outcomes`, as in `columns: [label, revenue]`"
        return Unreadable("bad_row", detail, excerpt(row))
    return {"label": values[0]}
