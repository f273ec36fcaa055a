"""What `init` drafts for labels that are weighted, blocked or by customer."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import yaml

from monitor.config.load import load
from monitor.core.times import DAY, HOUR, MINUTE, iso
from monitor.onboarding.infer import infer_configuration
from tests.driver import START
from tests.scenario.onboarding.test_init import table

SIZE = 600
_random = np.random.default_rng(0)
ROW, NOISE = np.arange(SIZE), _random.random(SIZE)
SCORE = _random.random(SIZE).round(4)
LABEL = _random.random(SIZE) < SCORE
IDS, TIMES = np.array([f"p{at}" for at in ROW]), np.array([iso(START + at * MINUTE) for at in ROW.tolist()])
BY_SCORE = np.where(abs(SCORE - 0.5) < 0.2, 2, 50)


def drafted(predictions, outcomes=None):
    """Returns the model's settings, which must be valid, and the text."""
    text = infer_configuration(predictions, outcomes, "m").text
    with TemporaryDirectory() as folder:
        (path := Path(folder, "monitor.yml")).write_text(text)
        load(path)
    return yaml.safe_load(text)["models"]["m"], text


def scored(**columns):
    return table(id=IDS, ts=TIMES, score=SCORE, **columns)


@pytest.mark.parametrize("name", ["sample_weight", "samplingWeight", "sampling.weight", "ipw", "inverse_probability"])
@pytest.mark.parametrize("on_outcome", [False, True])
def test_a_sampling_weight_is_drafted_and_is_nothing_else(name, on_outcome):
    weights = {name: 1 + 9 * NOISE}
    model, text = drafted(
        scored(**{} if on_outcome else weights), table(id=IDS, label=LABEL, **weights if on_outcome else {})
    )
    assert (model["weight"], text.count(name)) == (name, 1), text


@pytest.mark.parametrize(
    ("name", "values", "says_what_to_set"),
    [
        ("weight", 40 + 60 * NOISE, True),
        ("weight", np.array([1, 2, 5])[ROW % 3], True),
        ("weight_kg", BY_SCORE + NOISE, False),
        ("parcel_weight", 1 + NOISE, False),
        ("patient.weight", 40 + 60 * NOISE, False),
        ("sample_weight_mg", 1 + NOISE, False),
        ("features.sample_weight", 1 + NOISE, False),
        ("sample_rate", np.array([8000, 44100])[ROW % 2], False),
    ],
)
def test_a_weight_of_something_else_stays_a_feature(name, values, says_what_to_set):
    model, text = drafted(scored(label=LABEL, **{name: values}))
    assert ("weight" in model, [*model["features"]]) == (False, [name.rpartition(".")[2]]), text
    assert ("set `weight: weight`" in text) == says_what_to_set


def test_a_plain_weight_that_follows_the_score_is_a_question():
    model, text = drafted(scored(), table(id=IDS, label=LABEL, weight=BY_SCORE)[::2])
    assert ("weight: weight  # CHECK" in text, "values" in model) == (True, False), text


def test_a_path_that_is_a_parcels_weight_on_the_predictions_is_not_drafted():
    model, text = drafted(scored(weight=1 + NOISE), table(id=IDS, label=LABEL, weight=BY_SCORE))
    assert "weight" not in model, text


@pytest.mark.parametrize("name", ["sample_rate", "sampling_probability", "review_prob"])
def test_a_sampling_rate_is_no_weight_score_or_feature(name):
    model, text = drafted(table(id=IDS, **{name: 1 / BY_SCORE}, fraud_risk=SCORE, label=LABEL))
    assert (model["fields"], "weight" in model, "features" in model) == ({"score": "fraud_risk"}, False, False), text
    assert f"CHECK: {name} is left out: it is a sampling rate, and `weight` needs its inverse" in text


def test_the_weight_of_a_review_does_not_weight_the_traffic():
    model, text = drafted(scored(review_weight=BY_SCORE), table(id=IDS, label=LABEL)[::9])
    assert ("weight" in model, "send the weight of a label on its outcome" in text) == (False, True), text


FLAGGED = SCORE >= 0.7
HELD_OUT = FLAGGED & (NOISE < 0.1)
BLOCKED = FLAGGED & ~HELD_OUT
CHARGEBACKS = table(id=IDS[LABEL & ~BLOCKED])


@pytest.mark.parametrize(
    ("name", "values", "possible"),
    [
        ("action", np.select([BLOCKED, HELD_OUT], ["block", "holdout"], "allow"), ["allow", "holdout"]),
        (
            "risk.decision",
            np.select([BLOCKED, HELD_OUT], ["AUTO_DECLINE", "would_decline"], "OK"),
            ["OK", "would_decline"],
        ),
        ("decision", np.where(BLOCKED, "gesperrt", "frei"), ["frei"]),
        ("status", np.where(BLOCKED, "declined", "settled"), ["settled"]),
        ("action", np.where(BLOCKED, "block", "👩\u200d🔧"), ["👩\u200d🔧"]),
        ("is_blocked", BLOCKED, [False]),
        ("approved", ~BLOCKED, [True]),
        ("action", np.where(BLOCKED, "block", None), ["__missing__"]),
    ],
)
def test_a_column_that_says_what_was_blocked(name, values, possible):
    model, text = drafted(scored(**{name: values}), CHARGEBACKS)
    assert (model["labels"]["possible_where"], model["threshold"]) == ({name: possible}, 0.7), text
    assert ("features" in model, "do you act on" in text) == (False, False), text


def test_the_predicted_class_may_say_what_was_blocked():
    model, text = drafted(scored(prediction=np.where(BLOCKED, "block", "allow")), CHARGEBACKS)
    assert (model["classes"], model["labels"]["possible_where"]) == (["allow", "block"], {"prediction": ["allow"]}), (
        text
    )


@pytest.mark.parametrize("if_blocked", [None, 0])
def test_in_one_table_the_action_is_not_the_label(if_blocked):
    fraud = np.where(BLOCKED, if_blocked, LABEL.astype(int))
    model, text = drafted(scored(blocked=BLOCKED, is_fraud=np.where(SCORE < 0.4, 0, fraud)))
    assert (model["fields"], model["labels"]) == ({"label": "is_fraud"}, {"possible_where": {"blocked": [False]}}), text


def test_a_row_of_units_does_not_turn_a_small_binary_sample_into_a_regression():
    model, text = drafted([{"score": "-", "label": "-"}, *table(score=SCORE, label=LABEL.astype(int))[:40]])
    assert (model["task"], "classes" in model) == ("binary", False), text


def test_in_two_rows_the_action_is_not_the_id():
    model, text = drafted(table(action=["allow", "block"], score=[0.1, 0.9]))
    assert ("fields" in model, model["labels"]) == (False, {"possible_where": {"action": ["allow"]}}), text


def test_a_hold_out_that_the_action_hides_is_a_question():
    _, text = drafted(scored(action=np.where(FLAGGED, "block", "allow"), holdout=HELD_OUT), CHARGEBACKS)
    assert "CHECK: action says blocked even where holdout is true" in text


def test_a_decision_that_was_not_enforced_blocks_nothing():
    model, text = drafted(scored(action=np.where(FLAGGED, "block", "allow")), table(id=IDS[LABEL]))
    assert ("possible_where" in model["labels"], "features" in model) == (False, False), text


def test_other_actions_stay_features_and_only_positives_bring_the_question():
    rows = scored(action=np.where(NOISE < 0.5, "view", "click"), last_decision=np.where(ROW % 2, "block", "allow"))
    model, text = drafted(rows, table(id=IDS[LABEL]))
    assert ([*model["features"]], "CHECK: do you act on" in text) == (["action", "last_decision"], True), text
    assert "do you act on" not in drafted(rows, table(id=IDS, label=LABEL))[1]


CUSTOMER, SCORED_AT = ROW % 60, START + ROW // 60 * DAY
DATES = np.array([iso(time)[:10] for time in SCORED_AT.tolist()])
NAMES = np.array([f"c{each}" for each in CUSTOMER])
LEFT = ROW[ROW % 61 == 3]  # rows of different customers, on different days
LEFT_AT = [iso(time + 5 * HOUR) for time in SCORED_AT[LEFT].tolist()]


@pytest.mark.parametrize(
    ("predictions", "outcomes", "own_id", "units"),
    [
        (
            table(customer_id=NAMES, ts=DATES, score=SCORE),
            table(customer_id=NAMES[LEFT], ts=DATES[LEFT]),
            ["customer_id", "ts"],
            ("customer_id", "customer_id"),
        ),
        (
            table(request_id=IDS, customer=NAMES, ts=DATES, score=SCORE),
            table(ticket=[f"t{at}" for at in LEFT], account=NAMES[LEFT], cancelled_at=LEFT_AT),
            "request_id",
            ("customer", "account"),
        ),
        (
            table(prediction_id=ROW, user_id=CUSTOMER, ts=DATES, score=SCORE),
            table(cancellation_id=np.arange(len(LEFT)), user_id=CUSTOMER[LEFT], ts=LEFT_AT),
            "prediction_id",
            ("user_id", "user_id"),
        ),
        (
            table(machine_id=NAMES, ts=DATES, score=SCORE),
            table(machine_id=NAMES[LEFT], failed_at=LEFT_AT),
            ["machine_id", "ts"],
            ("machine_id", "machine_id"),
        ),
        (
            table(customer_id=NAMES, ts=DATES, score=SCORE)[:60],
            table(customer_id=NAMES[LEFT], ts=LEFT_AT),
            ["customer_id", "ts"],
            ("customer_id", "customer_id"),
        ),
    ],
    ids=["dates", "other names", "running numbers", "machines", "one batch"],
)
def test_outcomes_that_have_only_a_customer(predictions, outcomes, own_id, units):
    model, text = drafted(predictions, outcomes)
    assert model["labels"] == {"join_on": "unit", "applies_to": "all", "wait": "30d", "absent": "negative"}, text
    own, other = (model[side]["fields"] for side in ("predictions", "outcomes"))
    assert (own["id"], own["unit"], other["unit"], "id" in other) == (own_id, *units, False), text


def test_a_name_gives_the_horizon():
    model, _ = drafted(table(user=NAMES, ts=DATES, churn_risk_90d=SCORE), table(user=NAMES[LEFT], ts=LEFT_AT))
    assert model["labels"]["wait"] == "90d"


def test_measurements_that_recur_are_for_the_latest_prediction():
    measured_at = [iso(time + 3 * HOUR) for time in SCORED_AT.tolist()]
    model, text = drafted(
        table(user_id=NAMES, ts=DATES, prediction=9 * SCORE), table(user_id=NAMES, ts=measured_at, actual=9 * NOISE)
    )
    assert model["labels"] == {"join_on": "unit", "applies_to": "latest", "wait": "6h"}, text


@pytest.mark.parametrize(
    ("predictions", "outcomes"),
    [
        (scored(user_id=NAMES), table(id=IDS, user_id=NAMES, label=LABEL)),
        (table(user_id=NAMES, ts=DATES, score=SCORE), table(user_id=NAMES, ts=DATES, label=LABEL)),
        (
            table(user_id=NAMES, ts=DATES, score=SCORE),
            table(user_id=NAMES[LEFT], ts=DATES[LEFT], cancelled_at=LEFT_AT),
        ),
        (
            table(request_id=IDS, user_id=NAMES, ts=TIMES, score=SCORE)[:300],
            table(request_id=IDS, user_id=NAMES, at=TIMES, label=LABEL)[300:],
        ),
    ],
    ids=["an id", "the same day", "the prediction's day", "samples of different periods"],
)
def test_a_user_who_repeats_is_the_unit_though_outcomes_name_their_prediction(predictions, outcomes):
    model, text = drafted(predictions, outcomes)
    assert (model["predictions"]["fields"]["unit"], "join_on" in text) == ("user_id", False), text


def test_no_unit_is_drafted_for_users_who_come_once_or_for_a_few_tenants():
    _, text = drafted(scored(label=LABEL, user_id=ROW + 7, customer=np.array(["acme", "bolt"])[ROW % 2]))
    assert "unit" not in text
