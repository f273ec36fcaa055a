"""Finds the mistakes in how a model's messages are read, for `check`: `format`, `each`, `where` and `columns`."""

from collections.abc import Iterator

import numpy as np

from monitor.config.model import ModelSettings
from monitor.config.source import ONE_EVENT_FORMATS
from monitor.ingest import parse
from monitor.ingest.adapters import unpack_all
from monitor.ingest.batch import Kind
from monitor.ingest.columns import Columns
from monitor.ingest.objects import Dicts, Parsed
from monitor.ingest.recognition import UNREAD_REASONS
from monitor.onboarding.diagnosis import DecodedSample
from monitor.onboarding.draft import to_yaml
from monitor.onboarding.layouts import find_layout

MAX_LISTED_VALUES = 10
_FORMAT_NAMES = {"kserve": "are events of KServe's logger", "sagemaker": "are SageMaker's records"}


def find_wrong_layout(sample: DecodedSample, kind: Kind) -> str:
    """Returns a sentence with the `format` and `each` that the messages need, or nothing if they are read well."""
    source, layout = sample.columns.mapping.source, find_layout(sample.first_messages, kind)
    reasons = {reject.reason for reject in sample.rejects}
    setting = f"set `{kind}s: {to_yaml(layout.settings)}`."
    if layout.format == source.format:
        lacks_each = layout.each and source.each is None and not reasons.isdisjoint(UNREAD_REASONS)
        return f"Each message has a list of {kind}s: {setting}" if lacks_each else ""
    if layout.format == "plain":
        is_unread = sample.is_all_rejected and reasons == {"bad_envelope"} and not source.topics
        return f"The {kind}s look like plain events: remove `{kind}s.format`." if is_unread else ""
    # Paths such as `data.score` can read an envelope too, and a model with no task rejects little.
    if not reasons and (layout.format in ONE_EVENT_FORMATS or not len(sample.columns)):
        return ""
    return f"The {kind}s {_FORMAT_NAMES.get(layout.format, 'come in an envelope')}: {setting}"


def find_unread_events(model: ModelSettings, sample: DecodedSample, kind: Kind) -> Iterator[str]:
    """Finds a `where` that keeps no event, and a platform's inputs that are missing or have no names."""
    mapping, messages = sample.columns.mapping, sample.first_messages
    if mapping.source.where and messages and not len(sample.columns):
        events = unpack_all(Parsed(np.arange(len(messages)), Dicts(messages)), mapping).events
        columns = Columns(events.objects, mapping)
        values = {path: _distinct(columns.at_path(path)) for path in mapping.source.where}
        seen = "; ".join(f"{path} is {', '.join(texts)}" for path, texts in values.items() if texts)
        yield f"`{kind}s.where` keeps no event: {seen or 'compare its paths and values with the events'}."
    if lacks_inputs(model, sample):
        if inputs := sample.present_at("input"):
            yield (
                f"The inputs, such as {parse.short_repr(inputs[0])}, have no names, so the features are missing. Name "
                f"them all in their order, as in `predictions: {to_yaml({'columns': [*model.features][:3]})}`."
            )
        else:
            yield "No prediction has inputs, so the features are missing. Log the requests too, in CSV or JSON."


def lacks_inputs(model: ModelSettings, sample: DecodedSample) -> bool:
    """Whether a platform's predictions have none of the model's features, because no input has a name of its own."""
    mapping = sample.columns.mapping
    if not mapping.source.is_from_platform or mapping.kind != "prediction" or not model.features:
        return False
    if not len(sample.columns) or sample.columns.unreadable or any(map(sample.present, model.features)):
        return False
    named = (
        value for features in sample.present_at("features") if isinstance(features, dict) for value in features.values()
    )
    return all(isinstance(value, list) and len(value) > 1 for value in named)


def _distinct(values: list[object]) -> list[str]:
    return [*dict.fromkeys(parse.category(value) for value in values if not parse.is_missing(value))][
        :MAX_LISTED_VALUES
    ]
