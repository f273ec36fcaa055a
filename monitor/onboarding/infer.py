"""Infers a commented configuration from sample events. This is the entry point of `init`.

For each model it guesses the fields' roles, the task, the business values, the features and segments, the time
settings, and how labels come. If the events have arms, it adds an experiment.
"""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from monitor.config.model import EVENT_FIELDS, FOLD, MAX_FEATURES
from monitor.config.sections import Segment
from monitor.config.task import metric_names, task_of
from monitor.ingest.batch import Document
from monitor.onboarding import roles as guessing
from monitor.onboarding.blocking import ask_about_blocking, draft_blocking, find_blocking, reserve_decisions
from monitor.onboarding.draft import Draft
from monitor.onboarding.embeddings import embedding_length, reserve_embeddings
from monitor.onboarding.horizons import draft_shared_actuals, join_shared_actuals, reserve_horizon
from monitor.onboarding.profile import FieldProfile, detect_envelope, profile
from monitor.onboarding.quantiles import Forecast, draft_forecast, reserve_quantiles
from monitor.onboarding.roles import FEW_VALUES, NOT_FEATURES, Roles
from monitor.onboarding.samples import SAMPLE_SIZE
from monitor.onboarding.tasks import guess_task, guessed_cutoffs
from monitor.onboarding.timing import (
    date_pattern,
    follows_calendar,
    guess_labels,
    guess_timing,
    has_only_positives,
    lacks_zone,
    times_by_row,
)
from monitor.onboarding.units import assign_unit, choose_join, draft_unit_join
from monitor.onboarding.weights import draft_weight, reserve_weight_by_score, reserve_weights

MAX_CATEGORIES = 200
"""A text field with more distinct values is not used as a feature."""
MAX_SEGMENTS, MAX_SEGMENT_VALUES, MAX_VALUES = 2, 100, 20
"""How many segments to suggest, how many values a segment may have, and how many business values to suggest."""
SEGMENT_WORDS = {"country", "region", "city", "market", "device", "platform", "channel", "segment", "tier", "language"}
"""A feature whose path has one of these words is preferred as a segment."""
EARNINGS = {"revenue", "value", "amount", "gmv", "spend", "profit", "sales"}
"""A number on a click whose path has one of these words is taken for a business value."""
_PARTS = {"unit": "what is forecast", "id": "one forecast of it"}


class Configuration(NamedTuple):
    text: str
    questions: int  # the lines marked CHECK


def infer_configuration(
    prediction_messages: list[Document], outcome_messages: list[Document] | None, name: str
) -> Configuration:
    """Returns a commented configuration for the samples. `name` is the model's, unless the events name their models."""
    whole = Draft()
    prediction_format, predictions = detect_envelope(prediction_messages, "prediction")
    outcome_format, outcomes = detect_envelope(outcome_messages or [], "outcome")
    for model, (own_predictions, own_outcomes) in _by_model(predictions, outcomes, name).items():
        draft = whole.section("models", model)
        for kind, envelope in {"predictions": prediction_format, "outcomes": outcome_format}.items():
            if envelope != "plain":
                draft.guess(f"{kind}.format", envelope, "from the events' envelope")
        if experiment := _draft_model(draft, own_predictions, own_outcomes):
            section = whole.section("experiments", f"{model}-test")
            section.put("model", model)
            for key, (value, why) in experiment.items():
                section.guess(key, value, why)
    whole.comment("kafka: {bootstrap_servers: localhost:9092}  # without it, events come over HTTP or from files")
    whole.comment("notify: [{webhook: http://127.0.0.1:9000/hook}]")

    source = f"{len(prediction_messages):,} predictions"
    if outcomes:
        source += f" and {len(outcomes):,} outcomes"
    header = [f"# From {source}. Read each `guess`, and settle each `CHECK`."]
    if len(prediction_messages) >= SAMPLE_SIZE:
        header.append("# Those are the first in the file, so a version or an experiment that begins later is not seen.")
    return Configuration("\n".join([*header, *whole.lines()]), whole.questions)


def _by_model(
    predictions: list[Document], outcomes: list[Document], name: str
) -> dict[str, tuple[list[Document], list[Document]]]:
    """Splits the events by the model that they name. An outcome that names no known model goes to every model."""

    def model_names(rows: list[Document]) -> dict[int, str]:
        column = guessing.assign_model(Roles(profile(rows)))
        return {index: str(value) for index, value in column.values.items()} if column else {}

    by_model: dict[str, tuple[list[Document], list[Document]]] = defaultdict(lambda: ([], []))
    prediction_models, outcome_models = model_names(predictions), model_names(outcomes)
    default = next(iter(prediction_models.values()), name)
    for index, row in enumerate(predictions):
        by_model[prediction_models.get(index) or default][0].append(row)
    for index, row in enumerate(outcomes):
        models = [outcome_models[index]] if outcome_models.get(index) in by_model else list(by_model)
        for model in models:
            by_model[model][1].append(row)
    return by_model


def _draft_model(draft: Draft, rows: list[Document], outcome_rows: list[Document]) -> dict[str, tuple[Any, str]]:
    """Writes one model's settings. Returns an experiment's settings with their comments, if the events have arms."""
    predictions, outcomes, forecast = _guess_roles(rows, outcome_rows)
    quantiles = draft_forecast(draft, forecast, predictions, outcomes)
    task = "regression" if quantiles else guess_task(draft, predictions, outcomes)
    if task != "regression":
        predictions.reserved["horizon"] = []
    settings = {
        "task": task,
        "quantiles": quantiles,
        "k": tuple(guessed_cutoffs(predictions) if task == "ranking" else ()),
    }
    assign_unit(predictions)
    draft_weight(draft, predictions, outcomes)
    blocking = find_blocking(predictions, outcomes, task)
    if "arm" in predictions.assigned:
        if task and "unit" not in {*predictions.assigned, *predictions.parts}:
            draft.ask_in_comment("if one user makes many predictions, name the user's id as `unit` under `fields`.")
        if "version" not in predictions.assigned:
            predictions.assigned["version"] = predictions.assigned["arm"]
    reserved = {*EVENT_FIELDS, FOLD, *metric_names(settings), *task_of(settings).output_fields}
    values = _draft_values(draft, outcomes if task else outcomes or predictions, task, reserved)
    times = times_by_row(predictions)
    _draft_features(draft, predictions, reserved | {*values}, times)
    _draft_fields(draft, predictions, outcomes)
    if outcomes and outcomes.parts:
        draft_shared_actuals(draft, predictions, outcomes)
    elif outcomes and outcomes.joins_on == "unit":
        draft_unit_join(draft, predictions, outcomes, task)
    else:
        guess_timing(draft, predictions, outcomes, times, task)
    guess_labels(draft, predictions, outcomes, task)
    if blocking:
        draft_blocking(draft, blocking, predictions, task)
    elif has_only_positives(outcomes, task):
        ask_about_blocking(draft)
    arm = predictions.assigned.get("arm")
    leading = [name for name in task_of(settings).leading_metrics if name != "auc" or "score" in predictions.assigned]
    metrics = [*leading[:1], *values]
    if not (arm and metrics):
        return {}
    arms = {str(value) for value in arm.values.values() if isinstance(value, str)} or arm.counts.keys()
    control = min(arms, key=lambda text: (not re.search("control|base", text.lower()), text))
    return {
        "control": (control, f"of the values of {arm.path}"),
        "metrics": (metrics, "the first decides, and the rest guard"),
    }


def _guess_roles(rows: list[Document], outcome_rows: list[Document]) -> tuple[Roles, Roles | None, Forecast | None]:
    """Guesses the roles that do not depend on the task. Fields with a use of their own are set aside first."""
    predictions, outcomes = Roles(profile(rows)), Roles(profile(outcome_rows)) if outcome_rows else None
    forecast = reserve_quantiles(predictions)
    reserve_embeddings(predictions)
    reserve_horizon(predictions)
    for roles in filter(None, (predictions, outcomes)):
        reserve_weights(roles)
    reserve_decisions(predictions, outcomes)
    if outcomes:
        join_shared_actuals(predictions, outcomes)
    guessing.guess_prediction_roles(predictions, outcomes)
    if predictions.parts and "id" not in predictions.assigned:
        predictions.parts["id"] = [*predictions.parts["unit"], *predictions.reserved["horizon"]]
    if outcomes:
        choose_join(predictions, outcomes)
        guessing.guess_outcome_roles(outcomes)
    reserve_weight_by_score(predictions, outcomes)
    return predictions, outcomes, forecast


def _claim_name(draft: Draft, column: FieldProfile, taken: set[str], section: str = "fields") -> str:
    """Returns an unused name for a field, adds it to `taken`, and writes the path if it is not the name's default."""
    name = column.leaf if column.leaf not in taken else "_".join([*column.words, "x"][: max(len(column.words), 2)])
    while name in taken:
        name += "_"
    taken.add(name)
    if column.path not in (name, f"features.{name}", f"segments.{name}", f"values.{name}"):
        draft.put((section, name), column.path)
    return name


def _draft_values(draft: Draft, roles: Roles | None, task: str | None, reserved: set[str]) -> list[str]:
    """Writes the business values, which are the numbers that come with an outcome, and returns their names."""
    if not roles:
        return []
    numbers = [column for column in roles.unassigned if column.is_numeric and not (column.is_id or column.is_time)]
    are_clicks = task == "ranking" and "item" in roles.assigned
    if task and not {"label", "relevance"} & roles.assigned.keys():
        # Without a label, the numbers on a chargeback or a click are not business values, except a click's earnings.
        numbers = [column for column in numbers if are_clicks and EARNINGS & {*column.words}]
    numbers = roles.alternatives["values"] = [column for column in numbers if column.name not in NOT_FEATURES][
        :MAX_VALUES
    ]
    taken = set(reserved)
    names = [_claim_name(draft, column, taken) for column in numbers]
    if names and are_clicks:
        draft.guess(
            "values", {name: {"combine": "sum"} for name in names}, "added up over a list's clicks; 0 with none"
        )
    elif names:
        draft.guess("values", names, "numbers that come with the outcome; more is taken as better")
    return names


def _draft_features(draft: Draft, predictions: Roles, taken: set[str], times: dict[int, int]) -> None:
    """Writes the unassigned fields as features, picks segments among them, and says why any field is left out."""
    left_out = {
        column.path: f"might be the {role}"
        for role in ("score", "prediction", "label", "items")
        for column in predictions.alternatives.get(role, [])
    }
    for column in (*predictions.reserved["decision"], *predictions.reserved["hold-out"]):
        left_out[column.path] = "it says what was done with the prediction"
    horizons = {_claim_name(draft, column, taken): len(column.counts) for column in predictions.reserved["horizon"]}
    chosen: dict[str, tuple[FieldProfile, str]] = {}
    room = MAX_FEATURES - len(predictions.reserved["embeddings"])
    for column in predictions.unassigned:
        if why := _why_no_feature(column, times) or ("past the limit" if len(chosen) == room else ""):
            left_out[column.path] = why
        else:
            is_numeric_category = column.is_whole and len(column.counts) <= min(FEW_VALUES, len(column.values) / 5)
            chosen[_claim_name(draft, column, taken)] = (
                column,
                "numeric" if column.is_numeric and not is_numeric_category else "categorical",
            )
    for name, (column, kind) in chosen.items():
        draft.guess(("features", name), kind, f"{len(column.counts):,} values")
    for column in predictions.reserved["embeddings"]:
        draft.guess(
            ("features", _claim_name(draft, column, taken)), "embedding", f"{embedding_length(column):,} numbers"
        )
    _draft_segments(draft, chosen, horizons)
    for path, why in list(left_out.items())[:FEW_VALUES]:
        draft.comment(f"{path} is left out: {why}.")


def _draft_segments(draft: Draft, features: dict[str, tuple[FieldProfile, str]], horizons: dict[str, int]) -> None:
    """Picks segments among the features. A forecast's horizon, given with its number of values, is always one."""
    # Sorting these puts first the usual segment names, then text before numbers, then the fewest values.
    segment_candidates = [
        (not SEGMENT_WORDS & {*column.words}, column.is_numeric, len(column.counts), name)
        for name, (column, kind) in features.items()
        if kind == "categorical" and len(column.counts) <= MAX_SEGMENT_VALUES
    ]
    likely = [name for unnamed, numeric, _, name in sorted(segment_candidates) if not (unnamed and numeric)]
    first = [{name: {"max": count}} if count > Segment().max else name for name, count in horizons.items()]
    if segments := [*first, *likely][:MAX_SEGMENTS]:
        draft.guess("segments", segments, "each value gets metrics and alerts of its own")
    elif segment_candidates:
        draft.comment(f"segments: [{min(segment_candidates)[3]}]  # to give each value metrics and alerts of its own")


def _why_no_feature(column: FieldProfile, times: dict[int, int]) -> str:
    """Returns the reason to leave a field out, or "" if it can be a feature."""
    tests = {
        "an embedding past the limit of their number or length": embedding_length(column) > 0,
        "a list or an object": column.is_structure,
        "a time": column.is_time,
        "it looks like a spreadsheet's day numbers; save the column as dates": column.is_day_number,
        "numbers with units or currency signs are not read": column.is_formatted,
        "it looks like an id": column.is_id,
        "it describes the file": column.name in NOT_FEATURES,
        "it might be the label": column.name in guessing.USUAL_NAMES["label"].split()
        and column.words[:1] != ["features"],
        "it has one value": len(column.counts) == 1 and len(column.values) == column.size > FEW_VALUES,
        "text with too many values": not column.is_numeric and len(column.counts) > MAX_CATEGORIES,
        "it follows the calendar, so each new value would look like a fault": follows_calendar(column, times),
    }
    return next((why for why, holds in tests.items() if holds), "")


def _draft_fields(draft: Draft, predictions: Roles, outcomes: Roles | None) -> None:
    """Writes the path of each role whose field has another name or is in doubt, and the format and zone of `ts`."""
    for section, roles in {"predictions": predictions, "outcomes": outcomes}.items():
        if not roles:
            continue
        keys = (section, "fields") if outcomes else ("fields",)
        for role, column in roles.assigned.items():
            path = [column.path, roles.id_part.path] if role == "id" and roles.id_part else column.path
            others = ", ".join(alternative.path for alternative in roles.alternatives.get(role, [])[:3])
            if role in roles.questions:
                question = roles.questions[role]
                draft.ask((*keys, role), path, f"{question}; or {others}" if others else question)
            elif others or path != role:
                draft.guess((*keys, role), path, f"or {others}" if others else "")
        for role, parts in roles.parts.items():
            paths = [column.path for column in parts]
            draft.guess((*keys, role), paths if len(paths) > 1 else paths[0], _PARTS[role])
        for role in roles.ignored:
            draft.put((*keys, role), None, "not used")
        for column in roles.fields:
            # An unused column with the name of an event field must be switched off, or it would be read as that field.
            if (
                column.name in EVENT_FIELDS
                and column.leaf == column.path
                and column.name not in {*roles.assigned, *roles.parts}
                and column not in roles.assigned.values()
            ):
                draft.put((*keys, column.name), None, "not used")
        time = (*keys[:-1], "time")
        if pattern := date_pattern(roles.assigned.get("ts"), predictions.assigned.get("ts")):
            draft.ask((*time, "format"), pattern, "is the day first, or the month?")
        if lacks_zone(roles.assigned.get("ts"), pattern):
            draft.ask((*time, "zone"), "UTC", "the times have no zone; name theirs, such as Europe/Berlin")
    if "id" not in {*predictions.assigned, *predictions.parts} and outcomes:
        draft.ask_in_comment(
            "no field looks like an id, which joins an outcome to its prediction. Name it under `fields`."
        )
    if "ts" not in predictions.assigned:
        draft.comment(
            "No field looks like a time, so `replay` gives totals only, and the daemon takes each event's arrival."
        )
