"""Finds the customer or user whose predictions repeat, for `init`, and drafts a join by unit where outcomes need one.

For example, customers are scored each day, and a cancellation has only the customer and its own time. The field that
both kinds of event share is then the unit, and not the id of a prediction.
"""

import re
from bisect import bisect_right
from collections import defaultdict

import numpy as np

from monitor.core.times import DAY, about, format_duration
from monitor.onboarding.draft import Draft
from monitor.onboarding.periods import guess_periods
from monitor.onboarding.profile import NEARLY_ALL, FieldProfile
from monitor.onboarding.roles import FEW_VALUES, Roles, assign_id, is_named_unit
from monitor.onboarding.timing import WAIT_MARGIN, has_only_positives, parse_times, times_by_row, wait_for

USUAL_HORIZON = 30
"""Unless a name says how far ahead the model looks, `wait` is this many of a unit's predictions, or at most days."""
MIN_OUTCOMES_PER_UNIT = 1.5
"""With this many outcomes for each unit that has any, outcomes are said to recur."""
OWN_IDS = ("id", "event_id", "uuid")
"""Under such a name, each kind of event may have ids of its own."""


def assign_unit(roles: Roles) -> None:
    """Assigns the role `unit` to a field that names a customer or a user, and that repeats.

    A few values are more likely tenants or kinds of customer, and count only as the units of an experiment.
    """
    if "unit" in roles.parts:
        return
    min_values = 1 if "arm" in roles.assigned else FEW_VALUES
    repeated_id = [roles.assigned["id"]] if roles.id_part else []
    candidates = [
        column
        for column in (*roles.unassigned, *repeated_id)
        if len(column.counts) > min_values
        and (column.path == "unit" or (is_named_unit(column) and not column.is_unique))
    ]
    roles.assign("unit", sorted(candidates, key=lambda column: (column.path != "unit", column.name != "user_id")))


def choose_join(predictions: Roles, outcomes: Roles) -> None:
    """Turns the shared id into the unit, if the outcomes name a unit and no single one of its predictions."""
    own, other = predictions.assigned.get("id"), outcomes.assigned.get("id")
    if not (own and other and _is_scored_again(predictions, own)) or _names_the_prediction(predictions, outcomes):
        return
    for roles in (predictions, outcomes):
        roles.assigned["unit"], roles.id_part = roles.assigned.pop("id"), None
        roles.questions.pop("id", None)
    assign_id(predictions)
    key = predictions.assigned.get("id")
    namesakes = [column for column in outcomes.unassigned if key and column.name == key.name not in OWN_IDS]
    if namesakes:
        # The samples are probably of different periods, so that they share users and no predictions.
        outcomes.assign("id", namesakes[:1])
        outcomes.unassign("unit")
        outcomes.questions["id"] = "none of these ids is among the sample's predictions; is this the join?"
        return
    predictions.joins_on = outcomes.joins_on = "unit"
    if not key:
        predictions.assigned["id"], predictions.id_part = own, predictions.assigned["ts"]


def _is_scored_again(predictions: Roles, key: FieldProfile) -> bool:
    """Whether one version scores the same key at several times.

    A sample of a single batch cannot show that, so there it is enough that the key is named as a customer.
    """
    if not (time := predictions.assigned.get("ts")):
        return False
    if len(time.counts) == 1:
        return is_named_unit(key)
    versions = predictions.assigned["version"].texts if "version" in predictions.assigned else {}
    scored = {(text, versions.get(row), time.texts.get(row)) for row, text in key.texts.items()}
    return NEARLY_ALL * len(scored) > len({each[:2] for each in scored})


def _names_the_prediction(predictions: Roles, outcomes: Roles) -> bool:
    """Whether the outcomes have the time of their prediction, as the actuals of a daily forecast do.

    The date of a cancellation is also a day on which its customer was scored. So a plain date counts only if a unit's
    outcomes recur, or if they have another time as their own.
    """
    own, other, scored_at = predictions.assigned["id"], outcomes.assigned["id"], times_by_row(predictions)
    scored = {(own.texts.get(row), time) for row, time in scored_at.items()}
    first, last = min(scored_at.values(), default=0), max(scored_at.values(), default=0)
    columns = [column for column in outcomes.fields if column.is_time]
    for column in columns:
        times = parse_times(column, predictions.assigned["ts"])
        pairs = [(other.texts.get(row), time) for row, time in times.items() if first <= time <= last]
        pairs = [pair for pair in pairs if pair[0] in own.counts]
        matches = 2 * len(scored.intersection(pairs)) > len(set(pairs))
        if not pairs:
            matches = column.name == predictions.assigned["ts"].name and _recurs(other)
        if matches and (_recurs(other) or len(columns) > 1 or len({time % DAY for _, time in pairs}) > 1):
            return True
    return False


def _recurs(unit: FieldProfile) -> bool:
    return len(unit.values) >= MIN_OUTCOMES_PER_UNIT * len(unit.counts)


def draft_unit_join(draft: Draft, predictions: Roles, outcomes: Roles, task: str | None) -> None:
    """Writes the periods, `labels.join_on`, `labels.applies_to` and `labels.wait` of a join by unit."""
    own, other = predictions.assigned["unit"], outcomes.assigned["unit"]
    scored_at, known_at = times_by_row(predictions), times_by_row(outcomes, hint=predictions.assigned["ts"])
    scored: dict[str | None, list[int]] = defaultdict(list)
    for row in sorted(scored_at, key=scored_at.__getitem__):
        scored[own.texts.get(row)].append(scored_at[row])
    # After the sample's last prediction, a unit may have had later ones.
    last = max(scored_at.values(), default=0)
    delays = [
        time - times[before - 1]
        for row, time in known_at.items()
        if time <= last and (before := bisect_right(times := scored.get(other.texts.get(row), []), time))
    ]
    label = outcomes.assigned.get("label")
    only_positives = has_only_positives(outcomes, task)
    guess_periods(draft, scored_at.values(), len(delays) / len(scored_at) if only_positives and delays else None)

    draft.guess("labels.join_on", "unit", f"the outcomes have only {other.path}, and no prediction's id")
    if not known_at:
        draft.ask_in_comment("no field of the outcomes looks like a time, which a join by unit needs. Name it as `ts`.")
    slowest = int(np.quantile(delays, 0.99, method="higher")) if delays else 0
    if task == "ranking" or (_recurs(other) and not only_positives):
        draft.ask(
            "labels.applies_to", "latest", "a unit has many outcomes, so each labels its last prediction; or `all`"
        )
        seen = f"the slowest outcome took {about(slowest)}" if delays else "the sample does not show the delay"
        draft.ask("labels.wait", wait_for(WAIT_MARGIN * slowest if delays else USUAL_HORIZON * DAY), seen)
        return
    draft.guess("labels.applies_to", "all", "an outcome labels all its unit's predictions within `wait`; or `latest`")
    gaps = [gap for times in scored.values() for gap in np.diff(times).tolist() if gap]
    usual = USUAL_HORIZON * min(float(np.median(gaps)) if gaps else DAY, DAY)
    named = _named_horizon([predictions.assigned.get("score"), predictions.assigned.get("prediction"), label])
    draft.ask(
        "labels.wait",
        format_duration(named) if named else wait_for(max(usual, slowest)),
        "how far ahead the model predicts, as in churn within 30 days. It decides which predictions were right",
    )


def _named_horizon(columns: list[FieldProfile | None]) -> int | None:
    """Returns the days that a name such as `churn_risk_90d` gives, as a duration."""
    for column in filter(None, columns):
        if found := re.search(r"(?:^|_)([1-9]\d{0,2})_(?:d|days?)(?:_|$)", column.name):
            return int(found[1]) * DAY
    return None
