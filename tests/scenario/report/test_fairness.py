"""The fairness ratios against fairlearn and statsmodels, and in every output."""

import numpy as np
import pandas as pd
import pytest
from fairlearn.metrics import MetricFrame, false_positive_rate, selection_rate, true_positive_rate
from pydantic import ValidationError
from scipy.stats import norm
from sklearn.metrics import precision_score
from statsmodels.stats.proportion import confint_proportions_2indep, proportion_confint

from benchmarks import fairness as benchmark
from monitor import evaluate
from monitor.config.model import ModelSettings
from monitor.core.times import DAY, HOUR, MINUTE
from monitor.report.history import GridCursor, Query, QueryCursor
from monitor.stats.intervals import proportion
from monitor.stats.ratios import rate_ratio
from monitor.tasks.fairness import GROUP_UNITS, RATIOS
from tests.driver import MODEL, START, Driver, alike, printed
from tests.series import report_series
from tests.unit.rows.querying import sliced

SETTINGS = {"task": "binary", "fairness": {"sex": "M"}, "labels": {"wait": "1h"}, "bucket": "15m"}
FOUR_FIFTHS = {"metric": "selection_rate_ratio", "below": 0.8}
ORACLES = dict(zip(RATIOS, (selection_rate, true_positive_rate, false_positive_rate, precision_score), strict=True))
UNDEFINED = {"ratio": None, "low": None, "high": None}


def applicants(seed, size, at=START, handicap=0.0, groups=("M", "F", "X"), shares=(0.5, 0.3, 0.2)):
    """The model scores the second group lower by `handicap`, in log-odds."""
    random = np.random.default_rng(seed)
    sex, label = random.choice(groups, size, p=shares), random.integers(2, size=size)
    score = 1 / (1 + np.exp(-random.normal(1.6 * label - 0.8 - handicap * (sex == groups[1]), 1.2)))
    ids = [f"{at}-{seed}-{index}" for index in range(size)]
    return pd.DataFrame({"id": ids, "ts": at, "sex": sex, "score": score, "label": label})


def events(rows, *without):
    return rows.drop(columns=[*without]).to_dict("records")


def expected_ratios(rows, weights=None):
    frame = MetricFrame(
        metrics=ORACLES,
        y_true=rows.label.astype(int),
        y_pred=(rows.score >= 0.5).astype(int),
        sensitive_features=rows.sex,
        sample_params=None if weights is None else {name: {"sample_weight": weights} for name in ORACLES},
    )
    return (frame.by_group / frame.by_group.loc["M"]).to_dict("index")


def ratios_of(version, field="sex"):
    return {
        group: {rate: figure["ratio"] for rate, figure in rates.items()}
        for group, rates in version["fairness"][field].items()
    }


def mature(driver):
    driver.advance(driver.now + 3 * HOUR)
    return driver.version()


def alerts_of(driver, name="MetricThreshold"):
    return [alert for alert in driver.report()["alerts"] if alert["name"] == name]


@pytest.mark.parametrize("seed", range(4))
def test_the_ratios_equal_fairlearn_after_late_corrected_and_retracted_labels(tmp_path, seed):
    random, rows = np.random.default_rng(seed), applicants(seed, 1500, handicap=0.7)
    rows["w"] = random.lognormal(0, 0.7, len(rows)) if seed % 2 else 1.0
    rows["version"] = random.choice(["v1", "v2"], len(rows))
    wrong, retracted = rows.sample(300, random_state=seed), rows.sample(100, random_state=seed + 9)
    with Driver(tmp_path, SETTINGS | ({"weight": "w"} if seed % 2 else {})) as driver:
        driver.feed(events(rows, "label"), events(wrong.assign(label=1 - wrong.label)[["id", "ts", "label"]]))
        driver.restart()
        driver.feed([], events(rows.assign(ts=START + MINUTE)[["id", "ts", "label"]]), at=START + 20 * MINUTE)
        driver.feed([], [{"id": each, "ts": START + 2 * MINUTE, "retract": True} for each in retracted.id])
        driver.advance(START + 3 * HOUR)
        for name, own in rows.groupby("version"):
            kept = own[~own.id.isin(retracted.id)]
            of_all, expected = expected_ratios(own, own.w), expected_ratios(kept, kept.w)
            for group, rates in expected.items():
                rates["selection_rate"] = of_all[group]["selection_rate"]
            version = driver.version(name)
            assert ratios_of(version) == alike(expected)
            in_window = version["segments"]["sex"]["F"]["windows"]["6h"]["metrics"]
            assert {rate: in_window[metric]["value"] for rate, metric in RATIOS.items()} == alike(expected["F"])


@pytest.mark.parametrize("counts", [(30, 100, 50, 100), (90, 300, 420, 700), (12, 400, 45, 600), (190, 200, 290, 300)])
@pytest.mark.parametrize("alpha", [0.05, 0.001])
def test_the_interval_combines_the_wilson_intervals_of_statsmodels(counts, alpha):
    hits, cases, reference_hits, reference_cases = np.array(counts, float)[:, None]
    found = rate_ratio(proportion(hits, cases), proportion(reference_hits, reference_cases), norm.isf(alpha / 2))
    # At each end r, the interval of p - r * q just reaches 0.
    p, q = counts[0] / counts[1], counts[2] / counts[3]
    of_p, of_q = (proportion_confint(*each, alpha, "wilson") for each in (counts[:2], counts[2:]))
    for r, p_end, q_end in zip((found.low[0], found.high[0]), of_p, of_q[::-1], strict=True):
        assert abs(p - r * q) == pytest.approx(np.hypot(p - p_end, r * (q - q_end)))
    # Koopman's score interval is another method, so it agrees only roughly.
    koopman = confint_proportions_2indep(*counts, compare="ratio", method="score", alpha=alpha, correction=False)
    assert (found.low[0], found.high[0]) == pytest.approx(koopman, rel=0.03)


@pytest.mark.parametrize("title", benchmark.SAMPLES)
def test_the_intervals_cover(title):
    for name, (held, given) in benchmark.coverage(runs=600, **benchmark.SAMPLES[title]).items():
        assert given > 0.5 or ("3%" in title and name != "selection_rate_ratio"), name
        assert held >= 0.93 or given < 0.5, name


def test_a_small_group_is_undefined_and_one_that_is_never_selected_is_not():
    rows = applicants(0, 1000)
    rows.loc[:19, "sex"], rows.loc[20:119, "sex"], rows.loc[:119, "score"] = "few", "shunned", 0.1
    report = evaluate(rows.drop(columns="ts"), task="binary", fairness={"sex": "M"})
    groups = next(iter(report["models"].values()))["versions"]["default"]["fairness"]["sex"]
    assert groups["few"] == dict.fromkeys(RATIOS, UNDEFINED)
    assert groups["shunned"]["selection_rate"] == {"ratio": 0, "low": 0, "high": pytest.approx(0.07, abs=0.02)}
    assert groups["shunned"]["recall"]["ratio"] == 0
    assert groups["shunned"]["precision"] == UNDEFINED
    assert groups["M"]["recall"] == {"ratio": 1, "low": 1, "high": 1}
    assert "sex, against M" in report.html


def test_many_rows_of_a_few_units_are_a_small_group(tmp_path):
    people = applicants(0, 200, shares=(0.6, 0.38, 0.02)).rename(columns={"id": "unit"})
    rows = pd.concat([people] * 20, ignore_index=True).reset_index(names="id")
    with Driver(tmp_path, SETTINGS) as driver:
        driver.feed(events(rows))
        version = mature(driver)
    assert version["segments"]["sex"]["X"]["total"]["predictions"] > 30
    assert version["fairness"]["sex"]["X"]["selection_rate"] == UNDEFINED
    figure = version["fairness"]["sex"]["F"]["selection_rate"]
    selected = (people.score >= 0.5).groupby(people.sex).agg(["sum", "count"])
    by_person = confint_proportions_2indep(*selected.loc["F"], *selected.loc["M"], compare="ratio", method="score")
    assert (figure["low"], figure["high"]) == pytest.approx(by_person, rel=0.1)


@pytest.mark.parametrize("reference", ["M", "X"])
def test_a_group_of_three_busy_units_is_small_whenever_fairness_was_set(tmp_path, reference):
    people = applicants(0, 3000, shares=(0.6, 0.4, 0)).rename(columns={"id": "unit"})
    people.loc[:2, "sex"], people.loc[:2, "score"] = "X", [0.1, 0.2, 0.9]
    rows = pd.concat([people, *[people[:3]] * 40], ignore_index=True).reset_index(names="id")
    settings = SETTINGS | {"fairness": {"sex": reference}, "alerts": [FOUR_FIFTHS | {"above": 1.25}]}
    with Driver(tmp_path, SETTINGS | {"fairness": {}, "segments": ["sex"]}) as driver:
        driver.feed(events(rows[3:500]))
        driver.restart(settings)
        corrections = rows[3:500].assign(label=lambda rows: 1 - rows.label, ts=START + 1)[["id", "ts", "label"]]
        driver.feed(events(rows[500:]), events(corrections))
        version, cells = mature(driver), driver.engine.models[MODEL].view().total(segments=True).stored
        assert not alerts_of(driver)
    assert cells.count.min() > 0
    assert cells.total(GROUP_UNITS) == 2 * len(rows[500:])
    assert version["fairness"]["sex"]["X" if reference == "M" else "F"]["selection_rate"] == UNDEFINED


@pytest.mark.parametrize("is_declared", [True, False])
def test_labels_of_only_the_approved_leave_the_selection_rate_and_precision(tmp_path, is_declared):
    rows = applicants(0, 4000, handicap=0.7).assign(approved=lambda rows: rows.score >= 0.5)
    labels = {"wait": "1h"} | ({"possible_where": {"approved": "true"}} if is_declared else {})
    with Driver(tmp_path, SETTINGS | {"labels": labels}) as driver:
        driver.feed(events(rows, "label"), events(rows[rows.approved][["id", "ts", "label"]]))
        early = driver.version()["segments"]["sex"]["F"]["total"]["metrics"]
        assert early["recall_ratio"]["value"] is early["false_positive_rate_ratio"]["value"] is None
        unknown = {"recall": None, "false_positive_rate": None}
        assert ratios_of(mature(driver))["F"] == alike(expected_ratios(rows)["F"] | unknown)


def test_a_hold_out_that_one_group_gets_less_of_gives_that_group_no_recall_ratio(tmp_path):
    rows = applicants(0, 12_000, handicap=0.5, shares=(0.55, 0.38, 0.07))
    chance = np.where(rows.score >= 0.5, 1, np.where(rows.sex == "X", 0.03, 0.25))
    known = rows[np.random.default_rng(1).random(len(rows)) < chance]
    with Driver(tmp_path, SETTINGS) as driver:
        driver.feed(events(rows, "label"), events(known[["id", "ts", "label"]]))
        version = mature(driver)
    assert version["mature"]["adjusted"]
    assert version["fairness"]["sex"]["X"]["recall"] == UNDEFINED
    figure = version["fairness"]["sex"]["F"]["recall"]
    assert figure["low"] < expected_ratios(rows)["F"]["recall"] < figure["high"]


def test_the_reference_group_keeps_its_place_in_any_spelling(tmp_path):
    settings = SETTINGS | {"fairness": {"sex/old": [1.0, False]}, "segments": {"sex/old": {"max": 1}}}
    with Driver(tmp_path, settings) as driver:
        for seed, shares in enumerate([(0, 0.7, 0.3), (0.1, 0.6, 0.3), (0, 0, 1), (0, 0, 1)]):
            driver.feed(events(applicants(seed, 1000, groups=(1, 2, 3), shares=shares).assign(old=False)))
            if seed:
                assert driver.engine.models[MODEL].codebook.segments[3].status == "placed"
        ratios = ratios_of(mature(driver), "sex/old")
    assert ratios["1/false"]["selection_rate"] == 1
    assert ratios["2/false"]["selection_rate"] == pytest.approx(1, abs=0.3)


def test_an_absent_reference_group_gets_a_note_and_another_applies_at_once(tmp_path):
    rows = applicants(0, 1000)
    with Driver(tmp_path, SETTINGS | {"fairness": {"sex": "male"}, "alerts": [FOUR_FIFTHS]}) as driver:
        driver.feed(events(rows))
        assert mature(driver)["fairness"]["sex"]["F"] == dict.fromkeys(RATIOS, UNDEFINED)
        (note,) = (note for note in driver.report()["notes"] if "reference group" in note)
        assert "the sex 'male'" in note
        assert "are 'M', 'F', 'X'." in note
        driver.restart(SETTINGS)
        assert ratios_of(driver.version()) == alike(expected_ratios(rows))


def test_the_four_fifths_rule_needs_no_labels_and_ends_with_the_gap(tmp_path):
    settings = SETTINGS | {"labels": {"wait": "60d"}, "windows": ["1h", "6h"], "alerts": [FOUR_FIFTHS]}
    with Driver(tmp_path, settings) as driver:

        def hours(first, last, handicap):
            for hour in range(first, last):
                rows = applicants(hour, 800, START + hour * HOUR, handicap, shares=(0.6, 0.36, 0.04))
                driver.feed(events(rows, "label"), at=START + hour * HOUR)

        hours(0, 12, handicap=0)
        assert not alerts_of(driver)
        ratios = ratios_of(driver.version())["F"]
        assert ratios.pop("selection_rate") == pytest.approx(1, abs=0.1)
        assert set(ratios.values()) == {None}
        hours(12, 14, handicap=1.5)
        (alert,) = alerts_of(driver)
        assert alert["segment"] == {"sex": "F"}
        assert not alert["ended"]
        assert "against the reference group M" in alert["summary"]
        assert "below the limit of 0.8" in alert["summary"]
        hours(14, 22, handicap=0)
        assert [alert["ending"] for alert in alerts_of(driver)] == ["recovered"]


def test_a_gap_that_no_single_window_can_show_breaches_within_a_week(tmp_path):
    def day_of(day, women_selected):
        scores = [0.9] * 80 + [0.1] * 120 + [0.9] * women_selected + [0.1] * (200 - women_selected)
        return [{"id": f"{day}-{at}", "sex": "MF"[at // 200], "score": score} for at, score in enumerate(scores)]

    with Driver(tmp_path, SETTINGS | {"bucket": "1h", "windows": ["24h"], "alerts": [FOUR_FIFTHS]}) as driver:
        for day in range(17):
            driver.feed(day_of(day, 48 if day < 9 else 80), at=START + day * 24 * HOUR)
            if day == 8:
                (alert,) = alerts_of(driver)
                assert "is 0.6 (" in alert["summary"]
        assert [alert["ending"] for alert in alerts_of(driver)] == ["recovered"]


def test_a_limit_on_a_small_group_needs_more_than_its_noise(tmp_path):
    rows = applicants(0, 2000, shares=(0.98, 0, 0.02))
    small = rows.index[rows.sex == "X"]
    rows.loc[small, "score"] = np.where(np.arange(len(small)) % 4, 0.1, 0.9)
    with Driver(tmp_path, SETTINGS | {"alerts": [FOUR_FIFTHS | {"segment": "sex"}]}) as driver:
        driver.feed(events(rows))
        assert ratios_of(mature(driver))["X"]["selection_rate"] < 0.6
        assert not alerts_of(driver)


def test_a_watched_ratio_drops_when_the_reference_group_gains(tmp_path):
    settings = SETTINGS | {
        "bucket": "1h",
        "windows": ["6h"],
        "baseline": "1d",
        "checks": {"metrics": [*RATIOS.values()]},
    }
    with Driver(tmp_path, settings) as driver:
        for step in range(24):
            at = START + step * 3 * HOUR
            rows = applicants(step, 1500, at, -1.5 * (step >= 20), groups=("F", "M"), shares=(0.5, 0.5))
            driver.feed(events(rows), at=at)
            if step == 19:
                assert not alerts_of(driver, "MetricDrop")
        drops = {alert["metric"]: alert for alert in alerts_of(driver, "MetricDrop")}
        assert "sex, ratio to M" in printed(driver.report())
    assert drops["recall_ratio"]["segment"] == {"sex": "F"}
    assert drops["recall_ratio"]["values"]["usual"] == pytest.approx(1, abs=0.05)
    assert drops["recall_ratio"]["values"]["now"] == pytest.approx(0.77, abs=0.1)


def test_a_slice_by_the_field_holds_each_group_against_its_like(tmp_path):
    rows = applicants(0, 3000, handicap=0.7).assign(city=["a", "b"] * 1500)
    with Driver(tmp_path, SETTINGS | {"segments": ["city"]}) as driver:
        driver.feed(events(rows))
        mature(driver)
        groups = sliced(driver, by=["city", "sex"])["groups"]
        assert "recall_ratio" not in sliced(driver, by=["city"])["groups"][0]["summary"]["metrics"]
    assert len(groups) == 6
    for group in groups:
        found = {rate: group["summary"]["metrics"][name]["value"] for rate, name in RATIOS.items()}
        assert found == alike(expected_ratios(rows[rows.city == group["by"]["city"]])[group["by"]["sex"]])


def series_of(driver):
    views = {MODEL: driver.engine.models[MODEL].view()}
    return [series for series in report_series(driver.report(), views, [], ()) if series.value is not None]


def test_the_history_prometheus_and_the_terminal_show_the_same_ratio(tmp_path):
    rows = applicants(0, 2000, handicap=0.7)
    expected = expected_ratios(rows)["F"]["recall"]
    rows.to_csv(held := tmp_path / "held.csv", index=False)
    with Driver(tmp_path, SETTINGS | {"reference": str(held), "alerts": [FOUR_FIFTHS]}) as driver:
        driver.feed(events(rows))
        figure = mature(driver)["fairness"]["sex"]["F"]["recall"]
        cursor = QueryCursor(driver.engine, Query(MODEL, "recall_ratio", START, START + DAY, DAY, segment="sex=F"))
        cursor.advance(driver.engine)
        assert cursor.points()["default"][0]["value"] == alike(expected)
        grid = GridCursor(MODEL, ["recall_ratio"], [None, ("sex", "F")], range(START, START + DAY, DAY), driver.engine)
        grid.advance(driver.engine)
        steps = (step for segment in (None, ("sex", "F")) for _, step, _ in grid.steps_on_grid("default", segment))
        assert [step.metrics["recall_ratio"]["value"] for step in steps] == alike([None, expected])
        own = {"value": "F", "window": "6h", "basis": "mature"}.items()
        exported = {
            (series.family.name, series.labels.get("metric"), series.labels.get("bound")): series.value
            for series in series_of(driver)
            if own <= series.labels.items()
        }
        assert exported["segment_recall_ratio", None, None] == alike(expected)
        assert exported["segment_interval", "recall_ratio", "low"] == alike(figure["low"])
        assert f"{expected:.3f} ({figure['low']:.2f} to {figure['high']:.2f})" in printed(driver.report())


def test_the_ratios_are_all_that_fairness_adds_to_a_segment(tmp_path):
    found = []
    for name, fairness in {"with": {"sex": "M"}, "without": {}}.items():
        with Driver(tmp_path / name, SETTINGS | {"fairness": fairness, "segments": ["sex"]}) as driver:
            driver.feed(events(applicants(0, 1000)))
            version, view = mature(driver), driver.engine.models[MODEL].view()
            found.append(({each.family.name for each in series_of(driver)}, len(view.total(True).stored), version))
    (families, cells, version), (plain_families, plain_cells, plain) = found
    assert families - plain_families == {"segment_interval", *(f"segment_{name}" for name in RATIOS.values())}
    assert (cells, version["total"], plain["fairness"]) == (plain_cells, plain["total"], {})
    assert view.task is view.settings.ml_task
    assert not view.task.ratio_metrics


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"task": "regression"}, "only a binary model"),
        ({"fairness": ["sex"]}, "give each field its reference group"),
        ({"fairness": {"sex": None}}, "name the reference group"),
        ({"fairness": {"sex": "__other__"}}, "cannot be __other__"),
        ({"fairness": {"sex/age": "M"}}, "a part for each"),
        ({"segments": [f"s{at}" for at in range(20)]}, "over 20 segments"),
        ({"main_metric": "recall_ratio"}, "cannot rank"),
        ({"fairness": {}, "alerts": [FOUR_FIFTHS]}, "gets it from `fairness`"),
        ({"alerts": [FOUR_FIFTHS | {"below": 80}]}, "write 0.8"),
        ({"alerts": [FOUR_FIFTHS | {"segment": "sex=M"}]}, "always 1"),
        ({"segments": ["city"], "alerts": [FOUR_FIFTHS | {"segment": "city"}]}, "needs a field under `fairness`"),
    ],
)
def test_a_mistake_in_the_settings_is_named(change, message):
    with pytest.raises(ValidationError, match=message):
        ModelSettings.model_validate(SETTINGS | change)
