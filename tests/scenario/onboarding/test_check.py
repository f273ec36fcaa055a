"""`check` on samples that are wrong on purpose."""

import json
from contextlib import suppress

import pytest
import yaml

from monitor.cli.check import check
from monitor.core.errors import UserError
from monitor.core.times import SECOND
from tests.driver import START

SECONDS = START // SECOND
PREDICTIONS = [{"txn": {"id": 100 + at}, "ts": SECONDS + at, "score": at / 50, "amount": at} for at in range(50)]
OUTCOMES = [{"txn": {"id": 100 + at}, "ts": SECONDS + at + 60, "label": at % 2} for at in range(50)]
MODEL = {"task": "binary", "features": {"amount": "numeric"}, "fields": {"id": "txn.id"}}


def changed(rows, **changes):
    return [row | {key: change(row) for key, change in changes.items()} for row in rows]


@pytest.fixture
def checked(tmp_path, capsys):
    def run(predicted=PREDICTIONS, observed=OUTCOMES, **model):
        (tmp_path / "monitor.yml").write_text(yaml.safe_dump({"models": {"m": MODEL | model}}))
        for name, rows in {"predicted": predicted, "observed": observed}.items():
            (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        # With no good event it fails, and has named the mistakes first.
        with suppress(UserError):
            check(tmp_path / "monitor.yml", tmp_path / "predicted.jsonl", [tmp_path / "observed.jsonl"])
        return capsys.readouterr().out

    return run


def test_a_path_that_reads_one_row_of_a_batch_is_named_with_its_remedy(checked):
    batches = changed(PREDICTIONS, scores=lambda row: [row["score"], 2 / 3, 2 / 3])
    said = " ".join(checked(batches, fields={"id": "txn.id", "score": "scores[0]"}).split())
    assert "In 50 of 50 predictions, scores[0] reads one entry" in said
    assert "`predictions: {each: scores}`" in said
    said = checked(batches, fields={"id": "$message.txn.id"}, predictions={"each": "scores", "columns": "score"})
    assert "m default: 150 predictions" in said
    assert "reads one entry" not in said


def test_check_does_not_judge_alerts_by_the_windows_of_its_quick_replay(checked):
    # Three weeks cannot fill the quick replay's 30d window, but they are plenty for the model's own windows.
    predicted = [{"txn": {"id": at}, "ts": SECONDS + 600 * at, "score": at % 10 / 10} for at in range(3000)]
    observed = [{"txn": row["txn"], "ts": row["ts"] + 60, "label": int(row["score"] > 0.6)} for row in predicted]
    said = " ".join(checked(predicted, observed, features={}, labels={"wait": "6h"}).split())
    assert "3,000 predictions, 3,000 with an outcome" in said
    assert "cannot fire" not in said


def test_a_forecasts_quantiles_are_listed_and_a_wrong_path_of_one_is_named(checked):
    rows = changed(PREDICTIONS, low=lambda row: 1, p50=lambda row: 2, high=lambda row: 3)
    fields = {"id": "txn.id", "p10": "low", "p90": "hihg"}
    said = " ".join(checked(rows, task="regression", quantiles=[0.1, 0.5, 0.9], fields=fields).split())
    assert "p10 low 100% 1 p50 p50 100% 2" in said
    assert "No prediction has hihg, the path of `p90`. Did you mean high?" in said


def test_right_samples_show_their_fields_and_end_with_the_disk(checked):
    lines = [" ".join(line.split()) for line in checked().splitlines()]
    assert "id txn.id 100% '100'" in lines
    assert "ts ts 100% 1767225600, which is 2026-01-01T00:00:00Z" in lines
    assert "m default: 50 predictions, 50 with an outcome." in lines
    assert lines[-1].startswith("m: At the sample's 86,400 predictions a day, 691,200 ids are remembered for 8d to")


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ({"fields": {"id": "txn.ide"}}, "No prediction has txn.ide, the path of `id`. Did you mean txn.id?"),
        ({"features": {"amont": "numeric"}}, "No prediction has amont. Did you mean amount?"),
        (
            {"observed": changed(OUTCOMES, txn=lambda row: {"id": f"tx-{row['txn']['id']}"})},
            "prefix: '' on predictions, and 'tx-'",
        ),
        (
            {"observed": changed(OUTCOMES, txn=lambda row: {"id": "x"})},
            "ids such as '100', '101', '102', and outcomes such as 'x'",
        ),
        ({"time": {"format": "ms"}}, "seconds are taken for milliseconds"),
        ({"observed": changed(OUTCOMES, ts=lambda row: row["ts"] // 1000)}, "seconds are taken for milliseconds"),
        (
            {"time": {"format": "s"}, "predicted": changed(PREDICTIONS, ts=lambda row: row["ts"] * 1000)},
            "seconds, or milliseconds?",
        ),
        ({"predicted": OUTCOMES, "observed": PREDICTIONS}, "look swapped"),
        (
            {"observed": changed(OUTCOMES, label=lambda row: ["paid", "fraud"][row["label"]])},
            "(0, 1): 'paid' (25), 'fraud' (25)",
        ),
        ({"outcomes": {"where": {"label": "fraud"}}}, "`outcomes.where` keeps no event: label is 0, 1"),
        ({"observed": changed(OUTCOMES, txn=lambda row: {"id": f"{row['txn']['id']}.0"})}, "differ by a decimal point"),
        (
            {"predicted": [{"specversion": "1.0", "data": row} for row in PREDICTIONS]},
            "set `predictions: {format: cloudevents}`",
        ),
        ({"bucket": "1s", "windows": ["10s"]}, "the longest window, 10s, holds 10 predictions"),
        ({"labels": {"wait": "30s"}}, "100% of outcomes come after `labels.wait`"),
        (
            {"fields": {"id": ["txn.id", "ts"]}},
            "'100, 1767225660', '101, 1767225661', '102, 1767225662'. The predictions' txn.id and the outcomes'",
        ),
    ],
)
def test_each_mistake_is_named(checked, wrong, words):
    assert words in checked(**wrong)


def test_it_fails_if_every_prediction_is_rejected_though_the_outcomes_are_good(checked, tmp_path):
    checked(predicted=changed(PREDICTIONS, score=lambda _: "high"))
    with pytest.raises(UserError, match=r"m: every sample prediction was rejected\. For example: score: 'high'"):
        check(tmp_path / "monitor.yml", tmp_path / "predicted.jsonl", [tmp_path / "observed.jsonl"])


def test_values_that_differ_only_by_case_are_named_once(checked):
    predicted = changed(PREDICTIONS, country=lambda row: "GERMANY" if row["amount"] == 7 else "Germany")
    assert checked(predicted, segments="country").count("'GERMANY' and 'Germany'") == 1


def test_the_absent_part_of_a_crossed_segment_is_named(checked):
    out = checked(
        changed(PREDICTIONS, country=lambda row: "BR", devise=lambda row: "iOS"), segments=[["country", "device"]]
    )
    assert [line for line in out.splitlines() if "No prediction has" in line] == [
        "m: No prediction has device. Did you mean devise?"
    ]


def test_ids_whose_dates_are_written_differently_are_explained(checked):
    predicted, observed = (
        changed(PREDICTIONS, day=lambda row: "2026-03-04"),
        changed(OUTCOMES, day=lambda row: "2026-03-04 00:00:00"),
    )
    assert "differ in how a date or a time is written" in checked(predicted, observed, fields={"id": ["txn.id", "day"]})


def mistakes(out):
    """Returns what `check` prints after the disk use."""
    return out.partition("besides the stored metrics.")[2].strip()


@pytest.mark.parametrize(
    ("path", "weight", "words"),
    [
        ("sample_weight", lambda row: 1 + row["label"], ""),
        (
            "sample_wieght",
            lambda row: 2,
            "No event has sample_wieght, the path of `weight`, so each has the weight 1. Did you mean sample_weight?",
        ),
        ("sample_weight", lambda row: [2, "heavy"][row["label"]], "25 of 50 outcomes are rejected for their `weight`"),
        ("sample_weight", lambda row: [2, -1][row["label"]], "as with sample_weight: -1 is not a weight"),
        ("sample_weight", lambda row: [0.02, 1][row["label"]], "`weight` needs its inverse"),
        ("sample_weight", lambda row: 0, "Every outcome's sample_weight is 0"),
    ],
)
def test_mistakes_in_weights(checked, path, weight, words):
    said = mistakes(checked(observed=changed(OUTCOMES, sample_weight=weight), weight=path))
    assert words in said if words else not said, said


# Ten customers are scored each minute, and each of them cancels once.
SCORED = [
    row | {"customer": f"c{at % 10}", "ts": SECONDS + 6 * at, "score": at % 10 / 10}
    for at, row in enumerate(PREDICTIONS)
]
CANCELLED = [{"customer": f"c{at}", "ts": SECONDS + 200 + at, "label": 1} for at in range(10)]
BY_UNIT = {"fields": {"id": "txn.id", "unit": "customer"}, "labels": {"join_on": "unit", "wait": "7d"}}
USE_UNIT = "set `labels: {join_on: unit}` with a `wait`, and `fields: {unit: customer}`."


def without(rows, key):
    return [{name: value for name, value in row.items() if name != key} for row in rows]


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (BY_UNIT, ""),
        ({}, USE_UNIT),
        ({"observed": changed(CANCELLED, txn=lambda row: {"id": f"ticket-{row['ts']}"})}, USE_UNIT),
        ({"fields": {"id": "customer"}}, "an id of its own, such as `id: [customer, ts]`"),
        ({"labels": BY_UNIT["labels"]}, "No prediction has unit, which `join_on: unit` needs"),
        (BY_UNIT | {"observed": without(CANCELLED, "customer")}, "No outcome has customer, the path of `unit`, which"),
        (BY_UNIT | {"observed": without(CANCELLED, "ts")}, "No outcome has ts, which `join_on: unit` needs"),
        (BY_UNIT | {"observed": without(CANCELLED, "label")}, "set `outcomes: {label: 1}` and"),
        (BY_UNIT | {"predicted": without(SCORED, "ts")}, "No prediction has ts, which `join_on: unit` needs"),
        (
            BY_UNIT | {"observed": changed(CANCELLED, customer=lambda row: row["customer"][1:])},
            "units differ by a prefix",
        ),
        (BY_UNIT | {"labels": {"join_on": "unit", "wait": "5s"}}, "of outcomes come after `labels.wait`"),
    ],
)
def test_mistakes_in_outcomes_by_customer(checked, wrong, words):
    said = mistakes(checked(**{"predicted": SCORED, "observed": CANCELLED} | wrong))
    assert words in said if words else not said, said


# Every other payment with a score from 0.3 is fraud. From 0.5, all but one in 25 are blocked.
PAYMENTS = [
    {"txn": {"id": at}, "ts": SECONDS + at, "score": at / 500, "amount": 1}
    | {"action": "allow" if at < 250 else "block" if at % 25 else "holdout"}
    for at in range(500)
]


def chargebacks(*actions, below=1):
    return [
        {"txn": row["txn"], "ts": row["ts"] + 60, "label": 1}
        for row in PAYMENTS[150::2]
        if row["action"] in actions and row["score"] < below
    ]


@pytest.mark.parametrize(
    ("possible_where", "observed", "words"),
    [
        ({"action": ["Allow", "holdout"]}, chargebacks("allow", "holdout"), ""),
        ({}, chargebacks("allow", "holdout", "block"), ""),
        ({"acton": "allow"}, chargebacks("allow"), "so no label would count. Did you mean action?"),
        ({"action": "allowed"}, chargebacks("allow"), "count. In the sample, action is 'allow' (250), 'block' (240)"),
        ({"action": ["allow", "hold_out"]}, chargebacks("allow"), "lists action 'hold_out', which no prediction has"),
        ({"action": ["allow", "block", "holdout"]}, chargebacks("allow"), "Every prediction passes"),
        ({"action": "allow"}, chargebacks("allow", "holdout"), "5 of the 250 predictions that fail"),
        ({}, chargebacks("allow"), "None of the 250 flagged predictions got a positive label"),
        ({}, chargebacks("allow", "holdout"), "Only 5 of the 250 flagged predictions got a positive label"),
        ({}, chargebacks("allow", "holdout", "block", below=0.8), "None of the 101 highest-scored predictions"),
    ],
)
def test_mistakes_about_what_was_blocked(checked, possible_where, observed, words):
    said = mistakes(checked(PAYMENTS, observed, labels={"absent": "negative", "possible_where": possible_where}))
    assert words in said if words else not said, said


@pytest.mark.parametrize("absent", ["negative", "unknown"])
def test_weights_are_advised_only_if_unlabelled_predictions_are_not_negatives(checked, absent):
    predicted = [{"txn": {"id": at}, "ts": SECONDS + 600 * at, "score": at % 10 / 10} for at in range(3000)]
    positives = [row for at, row in enumerate(predicted) if at // 10 % 10 < at % 10]
    observed = [{"txn": row["txn"], "ts": row["ts"] + 60, "label": 1} for row in positives]
    said = " ".join(checked(predicted, observed, features={}, labels={"wait": "6h", "absent": absent}).split())
    assert ("Give the outcomes a `weight`" in said) == (absent == "unknown")


@pytest.mark.parametrize(("hour", "words"), [(3, "so 10 of 10 come before their unit's prediction"), (0, "")])
def test_outcomes_with_only_a_date_that_miss_the_prediction_of_their_day_are_named(checked, hour, words):
    scored = [
        {"customer": f"c{customer}", "ts": f"2026-03-{day:02}T{hour:02}:00:00Z", "score": customer / 20}
        for day in range(1, 21)
        for customer in range(20)
    ]
    cancelled = [{"customer": f"c{customer}", "ts": f"2026-03-{customer + 5:02}", "label": 1} for customer in range(10)]
    fields, labels = {"id": ["customer", "ts"], "unit": "customer"}, BY_UNIT["labels"]
    said = " ".join(checked(scored, cancelled, features={}, fields=fields, labels=labels).split())
    assert "400 sample predictions" in said
    assert words in said if words else "no time of day" not in said
