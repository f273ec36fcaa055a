"""Holds slices against scikit-learn, against the exact aggregates, and against filters written in plain Python."""

import numpy as np
import pytest
from sklearn import metrics as sk

from benchmarks.sampled_slices import coverage
from monitor.core.errors import UserError
from monitor.core.times import DAY, HOUR, iso
from monitor.rows import scan, slices
from monitor.rows.scan import RowQuery
from tests.driver import START, Driver, values
from tests.unit.rows.querying import QUIET, exported, sliced, summary

SETTINGS = QUIET | {
    "task": "binary",
    "weight": "w",
    "features": {"amount": "numeric", "device": "categorical", "tier": "categorical", "a<b": "numeric"},
    "segments": {"country": {"max": 1}, "shop/till": {}},
    "values": ["tip"],
}


def payments(size=1500):
    rng = np.random.default_rng(1)
    events = []
    for at in range(size):
        score = round(float(rng.random()), 3)
        event = {"id": at, "ts": START + at * 3 * DAY // size, "version": f"{1 + at % 2}.0", "score": score}
        event |= {"w": float(rng.choice([0.5, 1, 4])), "country": str(rng.choice(["BR", "DE", "US"]))}
        event |= {"device": [None, "web", "iOS"][at % 3], "tier": float(at % 4), "a<b": at % 3 - 1}
        event |= {"amount": None if at % 10 == 0 else max(float(rng.normal(50, 60)), 0), "tip": at % 7}
        events.append(event | {"shop": f"s{at % 5}", "till": at % 2, "label": int(rng.random() < score)})
    return [event | {"label": None} if event["id"] % 11 == 0 else event for event in events]


EVENTS = payments()


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    with Driver(tmp_path_factory.mktemp("slices"), SETTINGS) as driver:
        driver.feed(EVENTS, at=START + 3 * DAY)
        yield driver


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(scan, "CHUNK_BYTES", 1)
    monkeypatch.setattr(slices, "BATCH_SIZE", 400)


def assert_equals_scikit_learn(found, events):
    labelled = [event for event in events if event["label"] is not None]
    label, score, weight = (np.array([event[name] for event in labelled]) for name in ("label", "score", "w"))
    expected = {
        "accuracy": sk.accuracy_score(label, score >= 0.5, sample_weight=weight),
        "recall": sk.recall_score(label, score >= 0.5, sample_weight=weight),
        "auc": sk.roc_auc_score(label, score, sample_weight=weight),
        "log_loss": sk.log_loss(label, score, sample_weight=weight),
        "tip": np.average([event["tip"] for event in events], weights=[event["w"] for event in events]),
    }
    assert (found["predictions"], found["labelled"]) == (len(events), len(labelled))
    assert {name: values(found)[name] for name in expected} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("where", "test"),
    [
        (["country=BR", " device = iOS "], lambda e: e["country"] == "BR" and e["device"] == "iOS"),
        (["device!=web"], lambda e: e["device"] != "web"),
        (["device=__missing__"], lambda e: e["device"] is None),
        (["amount=__missing__"], lambda e: e["amount"] is None),
        (["amount!=0"], lambda e: e["amount"] != 0),
        (["amount>0", "amount<=1e2"], lambda e: 0 < (e["amount"] or 0) <= 100),
        (["amount=20 to 60"], lambda e: 20 <= (e["amount"] or 0) < 60),
        (["a<b=under 0"], lambda e: e["a<b"] < 0),
        (["tier=2.0"], lambda e: e["tier"] == 2),
        (["tier>=2"], lambda e: e["tier"] >= 2),
        (["shop/till=s1/1.0"], lambda e: e["shop"] == "s1" and e["till"] == 1),
        (["shop=s1"], lambda e: e["shop"] == "s1"),
        (["version=2", "tip=3 or more"], lambda e: e["version"] == "2.0" and e["tip"] >= 3),
        (["label=true"], lambda e: e["label"] == 1),
        (["label=__missing__"], lambda e: e["label"] is None),
        (["prediction=0", "score>=0.25"], lambda e: 0.25 <= e["score"] < 0.5),
        (["loss>0.8"], lambda e: e["label"] is not None and abs(e["score"] - e["label"]) > 0.8),
        (["id=17"], lambda e: e["id"] == 17),
        ([f"ts<{iso(START + HOUR)}"], lambda e: e["ts"] < START + HOUR),
        (["country=BR' OR '1'='1"], lambda e: False),
    ],
)
def test_conditions_choose_the_rows_that_python_does(driver, where, test):
    found = exported(driver, *where, to="csv").table["id"].to_pylist()
    assert found == [str(event["id"]) for event in EVENTS if test(event)]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("colour=red", "no field 'colour'; they have id, "),
        ("country", "is not a condition"),
        ("country=", "has no value"),
        ("amount>=lots", "'lots' is not a number"),
        ("amount>nan", "'nan' is not a number"),
        ("amount=5 to 1", "should start below its end"),
        ("country>BR", "'BR' is not a number"),
        ("label=maybe", "not one of the model's `classes`"),
        ("id>5", "only be tested with = and !="),
    ],
)
def test_a_bad_condition_is_explained(driver, where, message):
    with pytest.raises(UserError, match=f"^where: .*{message}"):
        sliced(driver, where)


def test_a_slice_and_the_period_that_it_is_against_equal_scikit_learn(driver):
    middle, where = START + 30 * HOUR + 1, ["amount>10"]
    answer = sliced(driver, *where, start=middle, by=["country", "device"], against=RowQuery(end=middle, where=where))
    assert len(answer["groups"]) == 9
    for group in answer["groups"]:
        own = [e for e in EVENTS if [e["country"], e["device"] or "__missing__"] == [*group["by"].values()]]
        own = [event for event in own if (event["amount"] or 0) > 10]
        assert_equals_scikit_learn(group["summary"], [event for event in own if event["ts"] >= middle])
        assert_equals_scikit_learn(group["against"], [event for event in own if event["ts"] < middle])
    assert (answer["sampled"], answer["notes"]) == (False, ["The figures are of 2 versions together: 1.0, 2.0."])


@pytest.mark.parametrize("by", [["amount"], ["a<b"], ["ts"], ["score", "label"], ["amount", "shop"], ["version"]])
def test_every_row_is_in_one_group_whose_values_select_it(driver, by):
    groups = sliced(driver, by=by)["groups"]
    assert 1 < len(groups) <= 50
    assert sum(group["summary"]["predictions"] for group in groups) == len(EVENTS)
    for group in groups[:: 1 + len(groups) // 6]:
        where = [f"{name}={value}" for name, value in group["by"].items()]
        assert exported(driver, *where, limit=1).scan.matched == group["summary"]["predictions"], where


def test_ranges_have_round_ends_and_set_a_common_value_apart(driver):
    first, *others, last, missing = sliced(driver, by=["amount"])["groups"]
    assert first["summary"]["predictions"] == sum(event["amount"] == 0 for event in EVENTS)
    assert all(len(group["by"]["amount"]) <= 12 for group in [first, *others, last]), others
    assert missing["by"] == {"amount": "__missing__"}


def test_groups_beyond_the_limit_are_pooled(driver):
    *kept, rest = sliced(driver, by=["country"], limit=1)["groups"]
    commonest = max("BR", "DE", "US", key=[event["country"] for event in EVENTS].count)
    assert ([group["by"] for group in kept], rest["by"]) == ([{"country": commonest}], {"country": "__other__"})
    assert rest["pooled"] == 2
    assert_equals_scikit_learn(rest["summary"], [event for event in EVENTS if event["country"] != commonest])


def test_a_value_that_no_row_has_gives_undefined_figures_and_a_note(driver):
    answer = sliced(driver, "country=br")
    assert answer["notes"] == ["No row of the period has 'country=br'."]
    assert set(values(answer["groups"][0]["summary"]).values()) == {None}
    assert sliced(driver, "country=br", by=["amount"])["groups"] == []


def test_the_worst_rows_come_first_and_the_unlabelled_last(driver):
    def loss(event):
        return -1 if event["label"] is None else abs(event["score"] - event["label"])

    worst = [str(event["id"]) for event in sorted(EVENTS, key=lambda event: -loss(event))]
    assert [row["id"] for row in exported(driver, order="loss", limit=20).as_json()] == worst[:20]
    assert exported(driver, order="loss", to="csv").table["id"].to_pylist() == worst
    assert exported(driver, limit=700).table["id"].to_pylist() == [*map(str, range(700))]


@pytest.mark.parametrize(
    ("limit", "message"),
    [("MAX_ROWS", "has about 1,500 rows"), ("MAX_BYTES_A_DAY", "2026-01-01 has"), ("MAX_SECONDS", "was stopped")],
)
def test_a_query_past_a_limit_is_refused(driver, monkeypatch, limit, message):
    monkeypatch.setattr(scan, limit, -1)
    with pytest.raises(UserError, match=f"{message}.*Shorten the period"):
        sliced(driver)


def test_an_absent_outcome_counts_only_in_mature_rows(tmp_path):
    labels = {"wait": "1d", "mature_after": "1d", "absent": "negative"}
    settings = QUIET | {"task": "binary", "labels": labels, "values": {"spend": {"absent": "zero"}}}
    with Driver(tmp_path, settings | {"check_every": "1h"}) as driver:
        for day in range(3):
            events = [{"id": f"{day}-{at}", "score": 0.9} for at in range(4)]
            driver.feed(events, [{"id": f"{day}-0", "label": 1, "spend": 8}], at=START + day * DAY)
        driver.advance(START + 2 * DAY + 12 * HOUR)
        answer = sliced(driver, by=["ts"], step=DAY)
        found = [(values(g["summary"])["precision"], values(g["summary"])["spend"]) for g in answer["groups"]]
        assert (found, answer["basis"]) == ([(0.25, 2), (0.25, 2), (None, 8)], "provisional")
        assert [group["summary"]["labelled"] for group in answer["groups"]] == [4, 4, 1]
        assert sliced(driver, end=START + 2 * DAY)["basis"] == "mature"
        assert summary(driver, "label=0")["predictions"] == 6


def test_rows_from_before_a_field_was_configured_are_not_taken_for_missing(tmp_path):
    with Driver(tmp_path, QUIET | {"task": "binary"}) as driver:
        driver.feed([{"id": at, "score": 0.5, "device": "web", "age": 3} for at in range(3)])
        driver.restart(QUIET | {"task": "binary", "features": {"device": "categorical", "age": "numeric"}})
        driver.feed([{"id": "new", "score": 0.5}])
        for name in ("device", "age"):
            groups = {g["by"][name]: g["summary"]["predictions"] for g in sliced(driver, by=[name])["groups"]}
            assert groups == {"__missing__": 1, "__unrecorded__": 3}
            assert all(summary(driver, f"{name}={value}")["predictions"] == rows for value, rows in groups.items())
        assert "3 rows are left out" in sliced(driver, "device!=web")["notes"][0]


def test_a_built_in_field_is_reached_with_a_dollar_sign_whatever_the_features_are_named(tmp_path):
    own = {"id": 7, "ts": 7, "score": 7, "label": 7, "unit": 7, "version": 7, "$label": 7}
    with Driver(tmp_path, QUIET | {"task": "binary", "features": dict.fromkeys(own, "numeric")}) as driver:
        scores = {"a": 0.2, "b": 0.9, "c": 0.9}
        driver.feed(
            [
                {"id": at, "unit": name, "version": name, "score": score, "label": int(at == 2), "features": own}
                for at, (name, score) in enumerate(scores.items())
            ]
        )
        expected = {f"{name}=7": 3 for name in own} | {"$score>0.5": 2, "$$label=1": 1, "$unit=a": 1, "$version=b": 1}
        expected |= {f"$ts>={iso(START - DAY)}": 3, "prediction=1": 2, "$prediction=1": 2}
        assert {where: summary(driver, where)["predictions"] for where in expected} == expected
        assert [row["id"] for row in exported(driver, "$id=1").as_json()] == ["1"]
        assert "3 versions" in sliced(driver, by=["version"])["notes"][0]
        assert not sliced(driver, by=["$version"])["notes"]
        assert len(sliced(driver, by=["$ts"], step=HOUR)["groups"]) == 1
        with pytest.raises(UserError, match=r"requires `by=\$ts`"):
            sliced(driver, by=["ts"], step=HOUR)
        with pytest.raises(UserError, match=r"\$ts, \$version, arm, prediction, \$\$label"):
            sliced(driver, "nothing=1")


def test_a_slice_has_the_design_effect_of_its_own_units(tmp_path):
    rng = np.random.default_rng(2)
    units = [*(f"loyal{at // 10}" for at in range(1000)), *(f"new{at}" for at in range(1000))]
    label = {unit: int(rng.random() < 0.5) for unit in units}
    with Driver(tmp_path, QUIET | {"task": "binary", "features": {"kind": "categorical"}}) as driver:
        driver.feed(
            [{"id": at, "unit": u, "kind": u[:3], "score": 0.9, "label": label[u]} for at, u in enumerate(units)]
        )
        loyal, new = (group["summary"]["metrics"]["accuracy"] for group in sliced(driver, by=["kind"])["groups"])
        assert 6 < loyal["design_effect"] < 16
        assert "design_effect" not in new
        assert summary(driver, "unit=loyal7")["predictions"] == 10


@pytest.mark.parametrize("budget", [100_000, 3000])
def test_a_hold_out_stands_for_the_blocked_rows_of_a_slice(tmp_path, budget):
    rng, size = np.random.default_rng(3), 12_000
    score, is_web = rng.beta(1, 4, size), rng.random(size) < 0.5
    label, blocked = rng.random(size) < score, (score >= 0.5) & (rng.random(size) < 0.7)
    settings = {"task": "binary", "segments": ["web"], "rows": {"per_day": budget}}
    with Driver(tmp_path, QUIET | settings | {"labels": {"possible_where": {"blocked": "false"}}}) as driver:
        columns = zip(score.tolist(), is_web.tolist(), label.tolist(), blocked.tolist(), strict=True)
        driver.feed(
            [{"id": at, "score": s, "web": w, "label": y, "blocked": b} for at, (s, w, y, b) in enumerate(columns)]
        )
        found = summary(driver, "web=true")
        recall = found["metrics"]["recall"]
        assert found["adjusted"]
        assert recall["low"] < sk.recall_score(label[is_web], score[is_web] >= 0.5) < recall["high"]
        assert recall["low"] > sk.recall_score(label[is_web & ~blocked], score[is_web & ~blocked] >= 0.5)
        if budget > size:
            view = driver.engine.models["m"].view()
            stats = view.total(segments=True)
            exact, at = (
                stats.estimate(view.metrics["recall"]),
                stats.segments == view.codebook.segments.code("web", "true"),
            )
            assert [recall[end] for end in ("value", "low", "high")] == pytest.approx(
                [*exact.value[at], *exact.low[at], *exact.high[at]]
            )
        else:
            assert found["predictions"] < budget
            assert found["estimated_predictions"] == pytest.approx(is_web.sum(), rel=0.1)


def test_sampled_slices_with_rare_positives_have_honest_intervals():
    counts = coverage("binary, 2% positive", budget=4000, shops=20, trials=2)
    assert min(held[True] for held in counts.values()) >= 36, counts


def test_the_sampling_rate_is_not_taken_for_a_weight_that_makes_up_for_selective_labels(tmp_path):
    rng, size = np.random.default_rng(5), 30_000
    score = rng.beta(0.3, 3, size)
    label, is_reviewed = rng.random(size) < score, rng.random(size) < np.where(score >= 0.1, 0.9, 0.15)
    settings = {"task": "binary", "rows": {"per_day": 6000}, "labels": {"mature_after": "1h"}, "check_every": "2h"}
    with Driver(tmp_path, QUIET | settings) as driver:
        labels = np.where(is_reviewed, label, None).tolist()
        driver.feed([{"id": at, "score": s, "label": labels[at]} for at, s in enumerate(score.tolist())])
        driver.advance(START + 5 * HOUR)
        found = summary(driver, "score<0.4")
        rate, chosen = found["metrics"]["positive_rate"], score < 0.4
        assert found["adjusted"]
        assert rate["low"] < label[chosen].mean() < rate["high"] < label[chosen & is_reviewed].mean()
