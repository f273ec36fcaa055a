"""Infers a commented configuration from sample events. This is the entry point of `init`.

It first unpacks the messages, as their format says. For each model it then guesses the fields' roles, the task, the
business values, the features and segments, the time settings, and how labels come. If the events have arms, it adds an
experiment.
"""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from monitor.config.fields import EVENT_FIELDS, FOLD
from monitor.config.task import metric_names, task_of
from monitor.ingest.batch import Document
from monitor.onboarding import bentoml
from monitor.onboarding import roles as guessing
from monitor.onboarding.answers import assign_answers
from monitor.onboarding.blocking import ask_about_blocking, draft_blocking, find_blocking, reserve_decisions
from monitor.onboarding.draft import Draft
from monitor.onboarding.embeddings import reserve_embeddings
from monitor.onboarding.features import claim_name, draft_features
from monitor.onboarding.horizons import draft_shared_actuals, join_shared_actuals, reserve_horizon
from monitor.onboarding.profile import profile
from monitor.onboarding.quantiles import Forecast, draft_forecast, reserve_quantiles
from monitor.onboarding.roles import NOT_FEATURES, Roles
from monitor.onboarding.sources import ask_if_nothing_joins, draft_layout, require_events
from monitor.onboarding.tasks import guess_task, guessed_cutoffs
from monitor.onboarding.timing import (
    date_pattern,
    guess_labels,
    guess_timing,
    has_only_positives,
    lacks_zone,
    times_by_row,
)
from monitor.onboarding.units import assign_unit, choose_join, draft_unit_join
from monitor.onboarding.unpacking import Sample, name_inputs, unpack_sample
from monitor.onboarding.weights import draft_weight, reserve_weight_by_score, reserve_weights

MAX_VALUES = 20
"""How many business values to suggest."""
EARNINGS = {"revenue", "value", "amount", "gmv", "spend", "profit", "sales"}
"""A number on a click whose path has one of these words is taken for a business value."""
_UNKNOWN_ZONE = "UTC", "the timestamps have no time zone; name the one that they are in, such as Europe/Berlin"
_PARTS = {"unit": "identifies what is forecast", "id": "identifies one forecast, with its horizon"}


class Configuration(NamedTuple):
    text: str
    questions: int  # the lines marked CHECK


def infer_configuration(
    prediction_messages: list[Document],
    outcome_messages: list[Document] | None,
    name: str,
    schema: bentoml.Schema | None = None,
    is_cut: bool = False,
) -> Configuration:
    """Returns a commented configuration for the samples. `name` is the model's, unless the events name their models.

    `is_cut` says that the files have more predictions. Raises UserError if the messages of a kind hold no event.
    """
    whole = Draft()
    predictions, outcomes = (
        unpack_sample(prediction_messages, "prediction"),
        unpack_sample(outcome_messages or [], "outcome"),
    )
    require_events(predictions)
    if outcome_messages:
        require_events(outcomes)
    for model, (own_predictions, own_outcomes) in _by_model(predictions.rows, outcomes.rows, name).items():
        draft = whole.section("models", model)
        sides = name_inputs(predictions.take(own_predictions)), outcomes.take(own_outcomes)
        for sample in sides:
            draft_layout(draft, sample)
        if experiment := _draft_model(draft, *sides, schema):
            section = whole.section("experiments", f"{model}-test")
            section.put("model", model)
            for key, (value, why) in experiment.items():
                section.guess(key, value, why)
    whole.comment("kafka: {bootstrap_servers: localhost:9092}  # without Kafka, events come over HTTP or from files")
    whole.comment("notify: [{webhook: http://127.0.0.1:9000/hook}]")
    for sample in (predictions, outcomes):
        if sample.problems:
            whole.comment(
                f"Left out {len(sample.problems):,} {sample.kind}s that cannot be read: {sample.problems[0]}."
            )

    source = f"{len(predictions.rows):,} predictions"
    if outcomes.rows:
        source += f" and {len(outcomes.rows):,} outcomes"
    header = [f"# From {source}. Read each `guess`, and settle each `CHECK`."]
    if is_cut or predictions.is_cut:
        header.append(
            "# These are only a part of the files, so a version or an experiment in the other events is missed."
        )
    return Configuration("\n".join([*header, *whole.lines()]), whole.questions)


def _by_model(
    predictions: list[Document], outcomes: list[Document], name: str
) -> dict[str, tuple[list[int], list[int]]]:
    """Returns the rows of each model that the events name. An outcome that names no known model goes to every model."""

    def model_names(rows: list[Document]) -> dict[int, str]:
        column = guessing.assign_model(Roles(profile(rows)))
        return {index: str(value) for index, value in column.values.items()} if column else {}

    by_model: dict[str, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    prediction_models, outcome_models = model_names(predictions), model_names(outcomes)
    default = next(iter(prediction_models.values()), name)
    for index in range(len(predictions)):
        by_model[prediction_models.get(index) or default][0].append(index)
    for index in range(len(outcomes)):
        models = [outcome_models[index]] if outcome_models.get(index) in by_model else list(by_model)
        for model in models:
            by_model[model][1].append(index)
    return by_model


def _draft_model(
    draft: Draft, prediction_sample: Sample, outcome_sample: Sample, schema: bentoml.Schema | None
) -> dict[str, tuple[Any, str]]:
    """Writes one model's settings. Returns an experiment's settings with their comments, if the events have arms."""
    predictions, outcomes, forecast = _guess_roles(prediction_sample, outcome_sample, schema)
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
    predictions.reserved.pop("inputs", None)
    draft_features(draft, predictions, reserved | {*values}, times, schema.kinds if schema else {})
    _draft_fields(draft, predictions, outcomes, schema, by_kind=bool(outcomes or schema or prediction_sample.has_rows))
    if schema:
        bentoml.draft_version(draft, schema, predictions)
    if outcomes:
        ask_if_nothing_joins(draft, prediction_sample, predictions, outcomes)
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
        "metrics": (metrics, "the first metric decides the winner, and the others are guardrails"),
    }


def _guess_roles(
    prediction_sample: Sample, outcome_sample: Sample, schema: bentoml.Schema | None
) -> tuple[Roles, Roles | None, Forecast | None]:
    """Guesses the roles that do not depend on the task. Fields with a use of their own are set aside first."""
    predictions = Roles(profile(prediction_sample.rows))
    outcomes = Roles(profile(outcome_sample.rows)) if outcome_sample.rows else None
    forecast = reserve_quantiles(predictions)
    assign_answers(predictions, schema.with_role("prediction") if schema else prediction_sample.answer_keys)
    reserve_embeddings(predictions)
    reserve_horizon(predictions)
    for roles in filter(None, (predictions, outcomes)):
        reserve_weights(roles)
    reserve_decisions(predictions, outcomes)
    if schema:
        bentoml.apply_schema(schema, predictions, outcomes)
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
    names = [claim_name(draft, column, taken) for column in numbers]
    if names and are_clicks:
        draft.guess(
            "values",
            {name: {"combine": "sum"} for name in names},
            "summed over a list's clicks, and 0 for a list with no click",
        )
    elif names:
        draft.guess("values", names, "numbers that come with the outcome; higher is assumed to be better")
    return names


def _draft_fields(
    draft: Draft, predictions: Roles, outcomes: Roles | None, schema: bentoml.Schema | None, by_kind: bool
) -> None:
    """Writes the path of each role whose field has another name or is in doubt, and the format and zone of `ts`.

    With `by_kind`, these go under `predictions` and `outcomes`, since they hold for only one kind of event.
    """
    for section, roles in {"predictions": predictions, "outcomes": outcomes}.items():
        if not roles:
            continue
        keys = (section, "fields") if by_kind else ("fields",)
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
            is_bentomls = schema and roles is predictions and roles.assigned["ts"].path == bentoml.TIMESTAMP
            draft.ask((*time, "zone"), *(bentoml.zone_question() if is_bentomls else _UNKNOWN_ZONE))
        if schema and roles is predictions and (outcomes or "label" not in predictions.assigned):
            bentoml.draft_id(draft, keys, predictions)
    if "id" not in {*predictions.assigned, *predictions.parts} and outcomes and not schema:
        draft.ask_in_comment(
            "no field looks like an id, which joins an outcome to its prediction. Name it under `fields`."
        )
    if "ts" not in predictions.assigned:
        draft.comment("No field looks like a time, so `replay` gives totals only, and the daemon uses arrival times.")
