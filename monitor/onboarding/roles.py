"""Guesses which field of the sample events plays which role, such as the id, the timestamp or the score, for `init`.

A *role* is an event field that the decoder reads. In a sample with the fields `txn_id` and `fraud_risk`, those two get
the roles `id` and `score`. A role's *alternatives* are the other fields that might have had it.

The guesses here are based mostly on names and on each field's own values. `outputs.py` refines them by how the values
of two fields correlate. The order of the guesses matters, since a field that has a role is not considered for later
roles.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain

from monitor.config.source import EACH
from monitor.onboarding.profile import NEARLY_ALL, FieldProfile, name_of

FEW_VALUES = 20
"""A field with at most this many distinct values may be a version, an arm or a numeric category."""
_NAMES = {
    "id": "id prediction_id request_id inference_id event_id transaction_id txn_id uuid",
    "ts": "ts timestamp time event_time created_at predicted_at scored_at datetime date",
    "outcome_ts": "outcome_ts label_ts label_time labelled_at labeled_at",
    "version": "version model_version model_release release",
    "arm": "arm variant treatment_group ab_group test_group",
    "score": "score probability prob proba y_score y_prob y_proba pred_proba pred_prob p confidence",
    "prediction": "prediction predicted pred y_pred yhat y_hat predicted_label predicted_class forecast estimate",
    "probabilities": "probabilities probs proba",
    "items": "items recommendations recommended ranked_items results recs slate ranking",
    "label": "label target y y_true actual truth ground_truth true_label outcome class",
    "relevance": "relevance relevant clicked clicks clicked_items",
    "item": "item item_id clicked_item",
}
USUAL_NAMES = {role: names.split() for role, names in _NAMES.items()}
"""The names that a field usually has in each role, the most likely first."""
USUAL_WORDS = {
    "score": {"score", "prob", "proba", "probability", "risk", "margin", "outputs", "output"},
    "prediction": {"prediction", "predictions", "predicted", "pred", "forecast", "estimated", "eta"},
    "label": {"label", "actual", "true", "truth", "target"},
    "version": {"version", "ver"},
    "outcome_ts": {"outcome", "delivered", "arrived", "completed", "finished", "resolved", "closed", "settled"},
}
"""Words that suggest a role when they are part of a longer name, such as `risk` in `fraud_risk`."""
OTHER_VERSIONS = {"app", "schema", "api", "os", "sdk", "client", "browser", "spec"}
"""With one of these words, a version is not the model's, as in `app_version`."""
EVENT_WORDS = {"run", "score", "scored", "scoring", "prediction", "predicted", "event", "snapshot", "request"}
"""Among several timestamps, one with such a word is preferred as the event's own."""
UNIT_WORDS = {
    "user",
    "visitor",
    "customer",
    "member",
    "account",
    "shopper",
    "subscriber",
    "client",
    "patient",
    "player",
}
NOT_FEATURES = ("split", "fold", "set", "dataset", "partition", "grade", "retract", "event_id")
"""These fields describe the file or the event, and are not inputs of the model."""


@dataclass
class Roles:
    """The roles that have been given to the fields of one sample so far. The guessing functions fill it in."""

    fields: list[FieldProfile]
    assigned: dict[str, FieldProfile] = field(default_factory=dict)  # by role
    alternatives: dict[str, list[FieldProfile]] = field(default_factory=dict)  # by role; these are never features
    questions: dict[str, str] = field(default_factory=dict)  # by role: what the user should settle
    id_part: FieldProfile | None = None  # the second part of the id, if it has two
    parts: dict[str, list[FieldProfile]] = field(default_factory=dict)  # the `id` and `unit` of a forecast's events
    ignored: list[str] = field(default_factory=list)  # roles whose usual path holds something else
    reserved: dict[str, list[FieldProfile]] = field(default_factory=dict)  # by use, such as `weight`; these get no role
    joins_on: str = "id"  # the role by which outcomes find their predictions: `id` or `unit`

    @property
    def size(self) -> int:
        """The number of events in the sample."""
        return self.fields[0].size if self.fields else 0

    def key(self, row: int) -> object:
        """Returns a row's join key: its id or its unit, or its row number if the sample has no id."""
        columns = self.assigned.get(self.joins_on), self.id_part if self.joins_on == "id" else None
        parts = [column.texts.get(row) for column in self.parts.get(self.joins_on, columns) if column]
        return tuple(parts) or row

    def unassign(self, role: str, to: str = "") -> None:
        """Removes a role from its field.

        The field becomes an alternative for the role `to`, by default the same role, so that it is not used as a
        feature.
        """
        if role in self.assigned:
            self.alternatives.setdefault(to or role, []).append(self.assigned.pop(role))

    @property
    def unassigned(self) -> list[FieldProfile]:
        used = {self.id_part.path} if self.id_part else set[str]()
        taken = chain(self.assigned.values(), *self.alternatives.values(), *self.reserved.values())
        used |= {column.path for column in taken}
        return [column for column in self.fields if column.path not in used]

    def assign_by_name(
        self, role: str, fits: Callable[[FieldProfile], bool] = lambda column: True, loosely: bool = False
    ) -> None:
        """Gives the role to an unassigned field that `fits` and has a usual name, or with `loosely` a usual word.

        Fields under `features` are never chosen: they are the model's inputs, whatever their names.
        """
        names = USUAL_NAMES[role]
        candidates = [column for column in self.unassigned if not column.is_input and fits(column)]
        exact = sorted(
            (column for column in candidates if column.name in names),
            key=lambda column: (names.index(column.name), len(column.path)),
        )
        loose = [
            column
            for column in candidates
            if loosely and column.name not in names and USUAL_WORDS[role] & {*column.words}
            if not (column.words[-1] == "id" and column.is_unique)  # such as `prediction_id`
        ]
        self.assign(role, exact[:1] if role in self.assigned else exact[:1] + loose)

    def assign(self, role: str, candidates: Sequence[FieldProfile]) -> None:
        """Gives the role to the first candidate, and makes the other candidates its alternatives.

        Nothing changes if the role is already assigned.
        """
        if candidates and role not in self.assigned:
            self.assigned[role], *self.alternatives[role] = candidates


def guess_prediction_roles(roles: Roles, outcomes: "Roles | None") -> Roles:
    """Assigns the predictions' roles, and returns them. It also assigns the roles in `outcomes` that the two share."""
    if outcomes and outcomes.joins_on == "id":
        assign_shared_id(roles, outcomes)
    assign_id(roles)
    assign_model(roles)
    # A version such as 2026.08.1 looks like a date.
    roles.assign_by_name("version", lambda column: column.is_time and len(column.counts) <= FEW_VALUES)
    has_two_times = sum(column.is_time for column in roles.unassigned) > 1
    roles.assign_by_name("outcome_ts", lambda column: column.is_time, loosely=has_two_times and not outcomes)
    _assign_time(roles)
    _extend_id_with_time(roles, outcomes)
    roles.assign_by_name(
        "version", lambda column: _has_few_values(column) and not OTHER_VERSIONS & {*column.words}, loosely=True
    )
    roles.assign_by_name("arm", lambda column: _has_few_values(column) and len(column.counts) > 1)
    roles.assign_by_name("probabilities", lambda column: column.is_structure)
    _assign_items(roles, outcomes)
    if columns := [column for column in roles.unassigned if column.path.startswith("proba_") and column.is_probability]:
        roles.alternatives["proba_"] = columns
    roles.assign_by_name("label", _is_scalar, loosely=not outcomes)
    roles.assign_by_name("relevance", lambda column: column.is_structure)
    roles.assign_by_name("prediction", _is_scalar)
    roles.assign_by_name("score", lambda column: column.is_numeric, loosely=True)
    roles.assign_by_name("prediction", _is_scalar, loosely=True)
    _assign_lone_probability(roles)
    if outcomes and "label" in roles.assigned:
        # Beside a file of outcomes, a prediction's label is the one that the model gave.
        roles.assign("prediction", [roles.assigned["label"]])
        roles.unassign("label", "unused")
    return roles


def _assign_lone_probability(roles: Roles) -> None:
    """Takes a field such as `p_churn` for the score, if it is the only one of its kind and no field is an output."""
    if {"score", "prediction", "probabilities", "items"} & roles.assigned.keys() or "proba_" in roles.alternatives:
        return
    named = [
        column
        for column in roles.unassigned
        if column.name.startswith("p_") or {"propensity", "likelihood"} & {*column.words}
        if column.is_probability and not (column.is_whole or column.is_input)
    ]
    if len(named) == 1:
        roles.assign("score", named)


def guess_outcome_roles(roles: Roles) -> Roles:
    if roles.joins_on == "id":
        assign_id(roles)
    assign_model(roles)
    roles.assign("ts", [column for column in roles.unassigned if column.is_time and column.name == "outcome_ts"])
    _assign_time(roles)
    roles.assign_by_name("relevance", lambda column: column.is_structure)
    roles.assign_by_name("item")
    roles.assign_by_name("label", _is_scalar, loosely=True)
    return roles


def _has_few_values(column: FieldProfile) -> bool:
    return _is_scalar(column) and len(column.counts) <= FEW_VALUES


def _is_scalar(column: FieldProfile) -> bool:
    return not (column.is_structure or column.is_time)


def assign_id(roles: Roles) -> None:
    roles.assign_by_name("id", _is_scalar)
    roles.assign(
        "id", [column for column in roles.unassigned if column.is_id and column.is_unique and _is_scalar(column)][:1]
    )


def assign_model(roles: Roles) -> FieldProfile | None:
    """Assigns the field that names the model, and returns it if there is one."""
    roles.assign(
        "model",
        [
            column
            for column in roles.unassigned
            if column.words in (["model"], ["model", "name"]) and _has_few_values(column)
        ][:1],
    )
    return roles.assigned.get("model")


def _assign_items(roles: Roles, outcomes: Roles | None) -> None:
    """Assigns the role `items` to the field that holds a ranking's list.

    If the outcomes have no label, a list whose entries they name is preferred. Otherwise the list needs a usual name.
    """
    lists = [column for column in roles.unassigned if column.lists and not column.is_input]
    if outcomes and not any(USUAL_WORDS["label"] & {*column.words} for column in outcomes.fields):
        named = [(ranked, column) for ranked in lists for column in outcomes.unassigned if _are_among(column, ranked)]
        for ranked, column in sorted(named, key=lambda pair: -len(pair[0].entries))[:1]:
            roles.assign("items", [ranked])
            outcomes.assign("relevance" if column.is_structure else "item", [column])
    likely = [column for column in lists if name_of(column.root) in USUAL_NAMES["items"]]
    roles.assign("items", sorted(likely, key=lambda column: (EACH not in column.path, -len(column.entries)))[:1])
    if (items := roles.assigned.get("items")) and EACH in items.path:
        roles.alternatives["entries"] = [column for column in roles.unassigned if column.root == items.root]


def _are_among(column: FieldProfile, ranked: FieldProfile) -> bool:
    """Whether most of a field's values are entries of the lists in `ranked`.

    The lists must have many distinct entries, since a few values, such as ranks, are shared by chance.
    """
    named = column.entries or column.counts.keys()
    return 2 * len(named & ranked.entries) > len(named) and len(ranked.entries) > 2 * max(map(len, ranked.lists))


def is_named_unit(column: FieldProfile) -> bool:
    """Whether a field identifies a customer or a user, as `customer`, `user.id` and `account_number` do."""
    if column.is_input or not _is_scalar(column) or (column.is_numeric and not column.is_whole):
        return False
    names = {*UNIT_WORDS, *(f"{word}id" for word in UNIT_WORDS)}
    # In `customer.plan_id`, the id is a plan's.
    return column.name in names or (column.is_id and bool(UNIT_WORDS & {*column.words[-2:]}))


def _assign_time(roles: Roles) -> None:
    roles.assign_by_name("ts", lambda column: column.is_time)
    times = [column for column in roles.unassigned if column.is_time]
    roles.assign("ts", sorted(times, key=lambda column: not EVENT_WORDS & {*column.words}))
    if roles.alternatives.get("ts"):
        roles.questions["ts"] = "this must be the time at which the event happened"


def _extend_id_with_time(roles: Roles, outcomes: Roles | None) -> None:
    """Adds the timestamp to an id that repeats at other times. Such an id names a customer and not a prediction."""
    key, time = roles.assigned.get("id"), roles.assigned.get("ts")
    if (
        key
        and time
        and len({(text, time.texts.get(row)) for row, text in key.texts.items()}) * NEARLY_ALL > len(key.counts)
    ):
        roles.id_part, roles.questions["id"] = (
            time,
            f"{key.path} repeats, so the id is that field together with the timestamp",
        )
        if outcomes:
            same = [column for column in outcomes.unassigned if column.counts.keys() & time.counts.keys()]
            outcomes.id_part = max(
                same,
                key=lambda column: (column.name == time.name, len(column.counts.keys() & time.counts.keys())),
                default=None,
            )
            outcomes.questions["id"] = "must be the same as the predictions' id"


def assign_shared_id(predictions: Roles, outcomes: Roles) -> None:
    """Gives the role `id` to the best pair of fields, one of each sample, that look like ids and share values."""

    def candidates(roles: Roles) -> list[FieldProfile]:
        return [
            column
            for column in roles.unassigned
            if _is_scalar(column)
            and (
                column.is_id
                or (column.is_unique and column.is_whole)
                or (is_named_unit(column) and len(column.counts) > 2)
            )
        ]

    def rank(own: FieldProfile, other: FieldProfile) -> tuple[bool, ...] | None:
        """Returns a sort key, highest for the best pair, or None if the fields share no value.

        Two serial columns called `id` rank low, because any two tables have row numbers in common.
        """
        common = len(own.counts.keys() & other.counts.keys())
        if not common or (own.is_whole and _joins_strangers(own, other, predictions, outcomes)):
            return None
        # Samples of different periods share many user ids but few prediction ids. A unique field therefore counts
        # even with few values in common, unless it holds whole numbers that could coincide.
        is_beyond_chance = own.is_unique and (not own.is_whole or own.name == other.name != "id")
        is_likely = is_beyond_chance or 2 * common > min(len(own.counts), len(other.counts))
        return is_likely, not (own.path == other.path == "id" and own.is_serial), own.is_unique, own.name == other.name

    pairs = [
        (pair_rank, a, b) for a in candidates(predictions) for b in candidates(outcomes) if (pair_rank := rank(a, b))
    ]
    for _, own, other in sorted(pairs, key=lambda pair: pair[0], reverse=True)[:1]:
        predictions.assign("id", [own])
        outcomes.assign("id", [other])
        if own.is_whole and sum(pair_rank[0] for pair_rank, _, _ in pairs) > 1:
            predictions.questions["id"] = outcomes.questions["id"] = (
                "other fields have values in common too; is this the join?"
            )


def _joins_strangers(own: FieldProfile, other: FieldProfile, predictions: Roles, outcomes: Roles) -> bool:
    """Whether a join on two fields would pair the events of different customers, as running numbers do by chance."""
    units = [
        (a, b)
        for a in filter(is_named_unit, predictions.fields)
        for b in filter(is_named_unit, outcomes.fields)
        if 2 * len(a.counts.keys() & b.counts.keys()) > min(len(a.counts), len(b.counts))
    ]

    def agree(a: FieldProfile, b: FieldProfile) -> bool:
        if other is b and own is not a:
            return False
        predicted = {(text, a.texts.get(row)) for row, text in own.texts.items()}
        known = {(text, b.texts.get(row)) for row, text in other.texts.items() if text in own.counts}
        return 2 * len(predicted & known) > len(known)

    return bool(units) and not any(agree(a, b) for a, b in units)
