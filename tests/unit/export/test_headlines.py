"""Tests that the terminal, the page and Prometheus lead with no figure that is known to mislead."""

import re

import numpy as np
import pytest

from monitor.core.times import HOUR
from monitor.export.page.contents import replay_contents
from monitor.export.page.render import live_page, standalone_page
from monitor.export.page.status import model_statuses
from monitor.export.prometheus.series import expose
from tests.driver import MODEL, START, Driver, printed
from tests.running import parse_series
from tests.series import report_series
from tests.system.page.pages import contents_of

CHARGEBACKS = {"task": "binary", "bucket": "1h", "windows": ["1h", "1d"], "segments": ["country"]}
CHARGEBACKS |= {"labels": {"wait": "7h", "absent": "negative"}}
FRAUDS = {"BR": 5, "DE": 15}
"""How many of each country's 20 flagged payments an hour are fraud."""


def section(page, start):
    return page.partition(start)[2].partition("</section>")[0]


@pytest.fixture(scope="module")
def chargebacks(tmp_path_factory):
    """Feeds ten hours. A flagged payment that is not yet mature has a label only if it was fraud."""
    with Driver(tmp_path_factory.mktemp("state"), CHARGEBACKS) as driver:
        for hour in range(10):
            for country, frauds in FRAUDS.items():
                ids = [f"{hour} {country} {at}" for at in range(100)]
                scored = [{"id": id, "score": 0.9 if at < 20 else 0.1, "country": country} for at, id in enumerate(ids)]
                driver.feed(scored, [{"id": id, "label": 1} for id in ids[:frauds]], at=START + hour * HOUR)
        yield driver


def test_the_terminal_gives_each_segment_its_mature_precision(chargebacks):
    text = printed(chargebacks.report(), width=200)
    assert re.search(r"^country, mature.* +labelled +accuracy +precision", text, re.MULTILINE)
    rows = re.findall(r"^(BR|DE) +\S+ +\S+ +(\S+)", text, re.MULTILINE)
    assert {country: float(value) for country, value in rows} == {key: each / 20 for key, each in FRAUDS.items()}


def test_the_terminal_gives_each_segment_its_intervals(chargebacks):
    report = chargebacks.report()
    (version,) = report["models"][MODEL]["versions"].values()
    lines = printed(report, width=200).splitlines()
    for country, segment in version["segments"]["country"].items():
        precision = segment["mature"]["metrics"]["precision"]
        below = next(lines[at + 1] for at, line in enumerate(lines) if line.startswith(country))
        assert f"{precision['low']:.4f} to {precision['high']:.4f}" in below


@pytest.mark.parametrize("is_replay", [False, True])
def test_the_page_gives_each_segment_its_mature_precision(chargebacks, is_replay):
    replayed = replay_contents(chargebacks.engine, chargebacks.report(), ["payments.csv"])
    segments = section(standalone_page(replayed if is_replay else contents_of(chargebacks)), 'class="card segments"')
    column = re.findall(r"<th>(\w+)</th>", segments).index("precision") - 1
    rows = re.findall(r'<th scope="row">(\w+)</th>(.*?)</tr>', segments, re.DOTALL)
    shown = {
        (country, float(re.findall(r"<td(?: class=\"young\")?>([^<]*)", cells)[column])) for country, cells in rows
    }
    assert shown == {(country, frauds / 20) for country, frauds in FRAUDS.items()}


def test_a_model_whose_report_fails_is_not_shown_as_one_without_data(chargebacks):
    contents = contents_of(chargebacks)
    contents.report["models"][MODEL] |= {"versions": {}, "failing_checks": ["report"]}
    assert [each.label for each in model_statuses(contents)] == ["Check failing"]


@pytest.fixture(scope="module", params=[0.5, 0.6], ids=["valid", "invalid"])
def trial(tmp_path_factory, request):
    """The challenger sells more and gets fewer tips. It has `request.param` of the traffic, where half is planned."""
    experiment = {"control": "a", "metrics": ["sale", "tip"], "split": {"a": 1, "b": 1}, "min_duration": "1h"}
    settings = {"values": ["sale", "tip"], "bucket": "1h", "labels": {"mature_after": "0"}}
    random = np.random.default_rng(0)
    with Driver(tmp_path_factory.mktemp("state"), settings | {"experiments": {"e": experiment}}) as driver:
        arms = np.where(random.random(4000) < request.param, "b", "a").tolist()
        events = [
            {
                "id": at,
                "version": arm,
                "sale": int(draw < 0.3 + 0.2 * (arm == "b")),
                "tip": int(draw > 0.5 + 0.2 * (arm == "b")),
            }
            for at, (arm, draw) in enumerate(zip(arms, random.random(len(arms)), strict=True))
        ]
        driver.feed(events)
        driver.advance(START + 2 * HOUR)
        driver.is_valid = request.param == 0.5
        assert (driver.report()["experiments"]["e"]["verdict"] != "invalid") == driver.is_valid
        yield driver


def test_the_terminal_tests_only_a_valid_experiment(trial):
    text = printed(trial.report(), width=200).partition("e (experiment on m)")[2]
    rows = re.findall(r"^(?:sale|tip) +0\.\d+ +0\.\d+ +(.*\S)", text, re.MULTILINE)
    assert [row.split()[-1] for row in rows] == (["better", "worse"] if trial.is_valid else ["invalid"] * 2)
    assert [(" to " in row, "e-" in row) for row in rows] == [(trial.is_valid, trial.is_valid)] * 2


def test_the_report_has_a_verdict_on_each_metric_only_in_a_valid_experiment(trial):
    verdicts = [each["verdict"] for each in trial.report()["experiments"]["e"]["arms"]["b"].values()]
    assert verdicts == (["better", "worse"] if trial.is_valid else ["invalid"] * 2)


def test_the_page_tests_only_a_valid_experiment(trial):
    html = section(live_page(contents_of(trial), MODEL, None, all_time=False), '<section id="experiments">')
    assert set(re.findall(r'class="(?:pill|whisker) (better|worse)', html)) == (
        {"better", "worse"} if trial.is_valid else set()
    )
    assert bool(re.search(r"\de-\d", html.partition("<tbody>")[2].partition("</tbody>")[0])) == trial.is_valid


def test_the_versions_of_an_invalid_experiment_are_not_ranked(trial):
    for shown in (printed(trial.report(), width=200), live_page(contents_of(trial), MODEL, None, all_time=False)):
        assert ("gap to the first" in shown.lower()) == trial.is_valid


def test_prometheus_gets_a_test_only_of_a_valid_experiment(trial):
    views = {MODEL: trial.engine.models[MODEL].view()}
    series = parse_series(expose(report_series(trial.report(), views, [])).decode())
    verdicts = [labels["verdict"] for labels, _ in series["experiment_metric_verdict"]]
    assert verdicts == (["better", "worse"] if trial.is_valid else ["invalid"] * 2)
    for name in ("p", "fixed_p", "low", "high", "relative_low", "relative_high"):
        assert (f"experiment_{name}" in series) == trial.is_valid
    assert len(series["experiment_value"]) == 2
