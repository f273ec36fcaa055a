"""The engine's join equals the dictionary model under any order, batching, repeats and restarts."""

from collections import Counter
from datetime import datetime
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

from hypothesis import given, settings
from hypothesis import strategies as st

from monitor.core.times import DAY, HOUR, MINUTE, from_datetime
from monitor.engine.counts import STATUSES
from tests.driver import START, Driver, alike, values
from tests.unit.join.reference import Reference

WAIT = 3 * HOUR
SETTINGS = {
    "task": "binary",
    "segments": ["country"],
    "values": {"rating": {}, "revenue": {"combine": "sum"}},
    "labels": {"wait": "3h", "grace": "16h", "mature_after": "3h"},
    "bucket": "1h",
    "windows": ["24h", "26h"],
}
FIRST_ARRIVAL = START + 8 * HOUR

ids = st.sampled_from([7, "7", "007", "a"])
times = st.builds(lambda hour, nudge: START + hour * HOUR + nudge, st.integers(0, 6), st.sampled_from([0, 0, 1]))
outcome_values = {
    "label": st.integers(0, 1),
    "rating": st.integers(1, 5),
    "revenue": st.sampled_from([-2, 0, 1, 2.5, 1e9]),
}
predictions = st.fixed_dictionaries(
    {
        "id": ids,
        "version": st.sampled_from(["v1", "v2"]),
        "ts": times,
        "score": st.sampled_from([0.1, 0.4, 0.5, 0.9]),
        "country": st.sampled_from(["BR", "DE"]),
    },
    optional={"label": outcome_values["label"], "revenue": outcome_values["revenue"], "outcome_ts": times},
)
outcomes = st.fixed_dictionaries(
    {"id": ids, "ts": times, "label": st.none() | outcome_values["label"]},
    optional={
        "rating": outcome_values["rating"],
        "revenue": outcome_values["revenue"],
        "event_id": st.sampled_from(["x", "y"]),
    },
) | st.fixed_dictionaries(
    {"id": ids, "ts": times, "retract": st.just(True)}, optional={"label": outcome_values["label"]}
)
endings = st.sampled_from(["commit", "restart", "crash"])


@st.composite
def deliveries(draw, events):
    """Draws batches of the events, in any order and with duplicates, each with what happens after it."""
    shuffled = draw(st.permutations(events + draw(st.lists(st.sampled_from(events), max_size=5))))
    batches = []
    while shuffled:
        size = draw(st.integers(1, 10))
        batch, shuffled = shuffled[:size], shuffled[size:]
        batches.append(([e for e in batch if "score" in e], [e for e in batch if "score" not in e], draw(endings)))
    return batches


def deliver(driver, batches):
    """Yields each batch with the statuses that the engine gave."""
    for number, (scored, observed, ending) in enumerate(batches):
        at = FIRST_ARRIVAL + number * 20 * MINUTE
        if ending == "crash":
            driver.feed(scored, observed, at, commit=False)
            driver.restart()
        statuses = driver.feed(scored, observed, at)
        if ending == "restart":
            driver.restart()
        yield scored, observed, statuses


def check_summary(summary, joined):
    labelled = [(prediction["score"], effective["label"]) for prediction, effective in joined if "label" in effective]
    cells = Counter((label, int(score >= 0.5)) for score, label in labelled)
    samples = {
        "brier": [(score - label) ** 2 for score, label in labelled],
        "rating": [effective["rating"] for _, effective in joined if "rating" in effective],
        "revenue": [effective.get("revenue", 0) for _, effective in joined],
    }
    assert (summary["predictions"], summary["labelled"]) == (len(joined), len(labelled))
    assert summary["confusion"]["counts"] == [[cells[label, served] for served in (0, 1)] for label in (0, 1)]
    assert {name: values(summary)[name] for name in samples} == alike(
        {name: fmean(sample) if sample else None for name, sample in samples.items()}
    )


def check_periods(periods, joined):
    check_summary(periods["total"], joined)
    for window in [*periods["windows"].values(), *periods["provisional"].values()]:
        start, end = (from_datetime(datetime.fromisoformat(window[edge])) for edge in ("start", "end"))
        check_summary(window, [pair for pair in joined if start <= pair[0]["ts"] < end])


def check_deliveries(driver, batches, reference):
    """Holds each batch's statuses and waiting outcomes to the reference, and returns the statuses' totals."""
    counts = Counter()
    for scored, observed, statuses in deliver(driver, batches):
        expected = Counter([*map(reference.predict, scored), *map(reference.observe, observed)])
        assert statuses == expected
        assert driver.engine.models["m"].join_stats.waiting == reference.waiting
        counts += expected
    return counts


@settings(max_examples=120)
@given(st.lists(predictions | outcomes, min_size=6, max_size=30).flatmap(deliveries))
def test_the_join_equals_the_reference(batches):
    reference = Reference(WAIT)
    with TemporaryDirectory() as folder, Driver(Path(folder), SETTINGS) as driver:
        counts = check_deliveries(driver, batches, reference)
        # Late enough for all to be mature, and early enough for the windows to begin among the predictions.
        driver.advance(START + 30 * HOUR)
        report = driver.report()

    assert {status: report["events"][status] for status in STATUSES} == {status: counts[status] for status in STATUSES}
    assert report["events"]["read"] == sum(len(scored) + len(observed) for scored, observed, _ in batches)
    model = report["models"]["m"]
    assert model["waiting_outcomes"] + model["unmatched_outcomes"] == reference.waiting
    assert set(model["versions"]) == {version for version, _ in reference.predictions}
    for name, version in model["versions"].items():
        joined = [pair for pair in reference.joined() if pair[0]["version"] == name]
        check_periods(version, joined)
        assert set(version["segments"]["country"]) == {prediction["country"] for prediction, _ in joined}
        for country, periods in version["segments"]["country"].items():
            check_periods(periods, [pair for pair in joined if pair[0]["country"] == country])


def agreeing(events):
    """Drops the events whose effect depends on the order of reading: conflicting duplicates, and ties in time."""
    kept, taken = [], set()
    for event in events:
        keys = {(str(event["id"]), event.get("outcome_ts", event["ts"]))}
        keys |= {(str(event["id"]), event[name]) for name in ("version", "event_id") if name in event}
        if not keys & taken:
            kept.append(event)
            taken |= keys
    return kept


@settings(max_examples=40)
@given(st.data(), st.lists(predictions | outcomes, min_size=6, max_size=30).map(agreeing))
def test_the_metrics_do_not_depend_on_delivery(data, events):
    totals = []
    for _ in range(2):
        with TemporaryDirectory() as folder, Driver(Path(folder), SETTINGS) as driver:
            list(deliver(driver, data.draw(deliveries(events))))
            driver.advance(START + 3 * DAY)
            totals.append({name: values(version["total"]) for name, version in driver.model()["versions"].items()})
    assert totals[0] == alike(totals[1])
