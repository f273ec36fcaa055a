"""Guessing which field plays which part."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from monitor.config.source import EACH
from monitor.onboarding.profile import NEARLY_ALL, Field

FEW_VALUES = 20
NAMES = {
    "id": "id prediction_id request_id inference_id event_id transaction_id txn_id uuid",
    "ts": "ts timestamp time event_time created_at predicted_at scored_at datetime date",
    "outcome_ts": "outcome_ts label_ts label_time labelled_at labeled_at",
    "version": "version model_version",
    "arm": "arm variant treatment_group ab_group test_group",
    "unit": "unit user_id userid customer_id",
    "score": "score probability prob proba y_score y_prob y_proba pred_proba pred_prob p confidence",
    "prediction": "prediction predicted pred y_pred yhat y_hat predicted_label predicted_class forecast estimate",
    "probabilities": "probabilities probs proba",
    "items": "items recommendations recommended ranked_items results recs slate ranking",
    "label": "label target y y_true actual truth ground_truth true_label outcome class",
    "relevance": "relevance relevant clicked clicks clicked_items",
    "item": "item item_id clicked_item",
}
WORDS = {
    "score": {"score", "prob", "proba", "probability", "risk", "margin", "outputs", "output"},
    "prediction": {"prediction", "predictions", "predicted", "pred", "forecast", "estimated", "eta"},
    "label": {"label", "actual", "true", "truth", "target"},
    "version": {"version"},
    "outcome_ts": {"outcome", "delivered", "arrived", "completed", "finished", "resolved", "closed", "settled"},
}
"""That a name may have among others."""
OTHER_VERSIONS = {"app", "schema", "api", "os", "sdk", "client", "browser", "spec"}
EVENT_WORDS = {"run", "score", "scored", "scoring", "prediction", "predicted", "event", "snapshot", "request"}
UNIT_WORDS = {"user", "visitor", "customer", "member", "account", "shopper"}
NO_FEATURES = ("split", "fold", "set", "dataset", "partition", "grade", "retract", "event_id")


@dataclass
class Roles:
    """Of one sample. A field gets at most one role."""

    fields: list[Field]
    found: dict[str, Field] = field(default_factory=dict)
    rivals: dict[str, list[Field]] = field(default_factory=dict)  # that might have had the role, and so are no features

    doubts: dict[str, str] = field(default_factory=dict)  # by role: what the user should settle
    id_part: Field | None = None  # that makes the id of two fields

    def key(self, row: int) -> object:
        """What joins the row."""
        parts = [each.texts.get(row) for each in (self.found.get("id"), self.id_part) if each]
        return tuple(parts) or row

    def unseat(self, role: str, to: str = "") -> None:
        """Its field is then no feature either."""
        if role in self.found:
            self.rivals.setdefault(to or role, []).append(self.found.pop(role))

    @property
    def free(self) -> list[Field]:
        used = {self.id_part.path} if self.id_part else set[str]()
        used |= {each.path for each in (*self.found.values(), *(f for some in self.rivals.values() for f in some))}
        return [each for each in self.fields if each.path not in used]

    def by_name(self, role: str, fits: Callable[[Field], bool] = lambda each: True, loosely: bool = False) -> None:
        """Fields under `features` are what the model was given, whatever their names."""
        names, free = NAMES[role].split(), [each for each in self.free if each.words[:1] != ["features"] and fits(each)]
        exact = sorted((each for each in free if each.name in names), key=lambda f: (names.index(f.name), len(f.path)))
        loose = [each for each in free if loosely and each.name not in names and WORDS[role] & {*each.words}]
        self.give(role, exact[:1] if role in self.found else exact[:1] + loose)

    def give(self, role: str, candidates: Sequence[Field]) -> None:
        if candidates and role not in self.found:
            self.found[role], *self.rivals[role] = candidates


def of_predictions(fields: list[Field], outcomes: "Roles | None") -> Roles:
    roles = Roles(fields)
    if outcomes:
        shared_id(roles, outcomes)
    _common(roles)
    has_two_times = sum(each.is_time for each in fields) > 1
    roles.by_name("outcome_ts", lambda each: each.is_time, loosely=has_two_times and not outcomes)
    _time(roles)
    _scored_again(roles, outcomes)
    roles.by_name("version", lambda each: _is_few(each) and not OTHER_VERSIONS & {*each.words}, loosely=True)
    roles.by_name("arm", lambda each: _is_few(each) and len(each.counts) > 1)
    roles.by_name("probabilities", lambda each: each.is_structure)
    _items(roles, outcomes)
    if columns := [each for each in roles.free if each.path.startswith("proba_") and each.is_share]:
        roles.rivals["proba_"] = columns
    roles.by_name("label", _is_scalar, loosely=not outcomes)
    roles.by_name("relevance", lambda each: each.is_structure)
    roles.by_name("prediction", _is_scalar)
    roles.by_name("score", lambda each: each.is_numeric, loosely=True)
    roles.by_name("prediction", _is_scalar, loosely=True)
    if outcomes and "label" in roles.found:
        # Beside a file of outcomes, a prediction's label is the one that the model gave.
        roles.give("prediction", [roles.found["label"]])
        roles.unseat("label", "unused")
    return roles


def of_outcomes(roles: Roles) -> Roles:
    _common(roles)
    roles.give("ts", [each for each in roles.free if each.is_time and each.name == "outcome_ts"])
    _time(roles)
    roles.by_name("relevance", lambda each: each.is_structure)
    roles.by_name("item")
    roles.by_name("label", _is_scalar, loosely=True)
    return roles


def _is_few(each: Field) -> bool:
    return _is_scalar(each) and len(each.counts) <= FEW_VALUES


def _is_scalar(each: Field) -> bool:
    return not (each.is_structure or each.is_time)


def _common(roles: Roles) -> None:
    roles.by_name("id", _is_scalar)
    roles.give("id", [each for each in roles.free if each.is_id and each.is_unique and _is_scalar(each)][:1])
    model_name(roles)


def model_name(roles: Roles) -> Field | None:
    roles.give(
        "model", [each for each in roles.free if each.words in (["model"], ["model", "name"]) and _is_few(each)][:1]
    )
    return roles.found.get("model")


def _items(roles: Roles, outcomes: Roles | None) -> None:
    """The list whose entries unlabelled outcomes name, or else one with a likely name."""
    lists = [each for each in roles.free if each.lists and each.words[:1] != ["features"]]
    if outcomes and not any(WORDS["label"] & {*each.words} for each in outcomes.fields):
        named = [(shown, each) for shown in lists for each in outcomes.free if _are_among(each, shown)]
        for shown, each in sorted(named, key=lambda pair: -len(pair[0].entries))[:1]:
            roles.give("items", [shown])
            outcomes.give("relevance" if each.is_structure else "item", [each])
    likely = [each for each in lists if Field(each.root, 0).name in NAMES["items"].split()]
    roles.give("items", sorted(likely, key=lambda each: (EACH not in each.path, -len(each.entries)))[:1])
    if (items := roles.found.get("items")) and EACH in items.path:
        roles.rivals["entries"] = [each for each in roles.free if each.root == items.root]


def _are_among(each: Field, shown: Field) -> bool:
    """Few values, such as positions, are in common by chance."""
    named = each.entries or each.counts.keys()
    return 2 * len(named & shown.entries) > len(named) and len(shown.entries) > 2 * max(map(len, shown.lists))


def unit(roles: Roles) -> None:
    """Who was randomised."""
    roles.by_name("unit", lambda each: not each.is_unique)
    roles.give(
        "unit", [each for each in roles.free if each.is_id and UNIT_WORDS & {*each.words} and not each.is_unique]
    )


def _time(roles: Roles) -> None:
    roles.by_name("ts", lambda each: each.is_time)
    times = [each for each in roles.free if each.is_time]
    roles.give("ts", sorted(times, key=lambda each: not EVENT_WORDS & {*each.words}))
    if roles.rivals.get("ts"):
        roles.doubts["ts"] = "the time of the event itself"


def _scored_again(roles: Roles, outcomes: Roles | None) -> None:
    """An id that comes back at other times is a customer's, and takes the time to be a prediction's."""
    key, time = roles.found.get("id"), roles.found.get("ts")
    if (
        key
        and time
        and len({(text, time.texts.get(row)) for row, text in key.texts.items()}) * NEARLY_ALL > len(key.counts)
    ):
        roles.id_part, roles.doubts["id"] = time, f"{key.path} repeats, so it is taken together with the time"
        if outcomes:
            same = [each for each in outcomes.free if each.counts.keys() & time.counts.keys()]
            outcomes.id_part = max(
                same,
                key=lambda each: (each.name == time.name, len(each.counts.keys() & time.counts.keys())),
                default=None,
            )
            outcomes.doubts["id"] = "must be the same as the predictions' id"


def shared_id(predictions: Roles, outcomes: Roles) -> None:
    """The two fields that have the most values in common, if they look like ids."""

    def candidates(roles: Roles) -> list[Field]:
        return [f for f in roles.fields if _is_scalar(f) and (f.is_id or (f.is_unique and f.is_whole))]

    def rank(own: Field, other: Field) -> tuple[bool, ...] | None:
        """Two tables that each number their rows have those numbers in common by chance."""
        common = len(own.counts.keys() & other.counts.keys())
        if not common:
            return None
        # Two samples may be of different periods. Users still recur in both then, and predictions seldom.
        is_no_chance = own.is_unique and (not own.is_whole or own.name == other.name != "id")
        is_likely = is_no_chance or 2 * common > min(len(own.counts), len(other.counts))
        return is_likely, not (own.path == other.path == "id" and own.is_serial), own.is_unique, own.name == other.name

    pairs = [(found, a, b) for a in candidates(predictions) for b in candidates(outcomes) if (found := rank(a, b))]
    for _, own, other in sorted(pairs, key=lambda pair: pair[0], reverse=True)[:1]:
        predictions.give("id", [own])
        outcomes.give("id", [other])
        if own.is_whole and sum(found[0] for found, _, _ in pairs) > 1:
            predictions.doubts["id"] = outcomes.doubts["id"] = (
                "other fields have values in common too; is this the join?"
            )
