"""Tests which versions, segment values and categories get metrics of their own when there are too many."""

from itertools import count

import numpy as np
import pytest

from monitor.core.times import DAY, HOUR, MINUTE, iso
from monitor.export.prometheus.series import expose
from tests.driver import START, Driver, records
from tests.running import parse_series
from tests.scenario.experiments.trials import Trial, conversions
from tests.series import report_series

OTHER = "__other__"
QUICK = {
    "task": "binary",
    "bucket": "1h",
    "check_every": "1d",
    "windows": ["1h"],
    "baseline": "2h",
    "labels": {"wait": "1h", "grace": "1h", "mature_after": "0"},
    "checks": {"metrics": []},
}
_ids = count()


def rows(size, **fields):
    return [{"id": next(_ids), "score": 0.9, "label": 1} | fields for _ in range(size)]


def each_once(field, prefix, size, **fields):
    return [row for at in range(size) for row in rows(1, **{field: f"{prefix}{at}"}, **fields)]


def totals(periods):
    return {name: each["total"]["predictions"] for name, each in periods.items()}


def notes(driver, words):
    return [note for note in driver.report()["notes"] if words in note]


@pytest.mark.parametrize("size", [1, 3000], ids=["one at a time", "in batches"])
def test_junk_that_comes_first_gives_way_to_real_traffic(tmp_path, size):
    with Driver(tmp_path, QUICK | {"segments": ["country"]}) as driver:
        driver.feed(each_once("country", "junk", 100))
        driver.restart()
        for _ in range(max(60 // size, 1)):
            driver.feed(rows(size, country="BR") + rows(size, country="DE"), commit=False)
        found, sent = totals(driver.version()["segments"]["country"]), max(60, size)
        assert min(found["BR"], found["DE"]) >= sent - 22
        assert sum(found.values()) == 100 + 2 * sent


def test_the_pooled_share_and_the_start_of_a_promoted_value_are_shown(tmp_path):
    with Driver(tmp_path, QUICK | {"segments": {"country": {"max": 5}}}) as driver:
        driver.feed(each_once("country", "junk", 5))
        driver.feed(rows(15, country="BR"))
        driver.feed(rows(80, country="BR"), at=START + MINUTE)
        countries = driver.version()["segments"]["country"]
        assert (totals(countries)["BR"], countries["BR"]["since"]) == (80, iso(START + MINUTE))
        [note] = notes(driver, "pooled")
        assert "15% of all predictions" in note
        assert f"BR since {iso(START + MINUTE)}" in note


def test_junk_that_comes_later_takes_no_place_even_after_a_restart(tmp_path):
    with Driver(tmp_path, QUICK | {"segments": {"country": {"max": 2}}}) as driver:
        driver.feed(rows(500, country="BR") + rows(500, country="DE"))
        driver.restart()
        driver.feed(each_once("country", "junk", 3000) + rows(100, country="test"), at=START + DAY)
        driver.feed(rows(1, country="BR") + rows(1, country="DE"))
        assert totals(driver.version()["segments"]["country"]) == {"BR": 501, "DE": 501, OTHER: 3100}


def test_equally_common_values_keep_their_places(tmp_path):
    random = np.random.default_rng(0)
    with Driver(tmp_path, QUICK | {"segments": {"shop": {"max": 20}}}) as driver:
        for day in range(20):
            shops = random.integers(200, size=500).tolist()
            driver.feed([row for shop in shops for row in rows(1, shop=shop)], at=START + day * DAY, commit=False)
        assert len(driver.version()["segments"]["shop"]) <= 23


@pytest.mark.parametrize("hours_at_once", [1, 330], ids=["live", "on a backlog"])
def test_versions_that_have_stopped_give_way(tmp_path, hours_at_once):
    with Driver(tmp_path, QUICK) as driver:
        for first in range(0, 330, hours_at_once):
            hours = np.arange(first, first + hours_at_once)
            events = [row for hour in hours.tolist() for row in rows(30, version=f"v{hour}")]
            arrivals = START + hours.repeat(30) * HOUR
            driver.ingest(
                driver.decoder.decode(records("prediction", events, arrivals)), int(arrivals[-1]), None, False
            )
        driver.advance(driver.now + DAY)
        driver.advance(driver.now + 1)
        driver.restart()
        found = totals(driver.model()["versions"])
        assert [found[f"v{hour}"] for hour in range(180, 330)] == [30] * 150
        assert (len(found), sum(found.values())) == (201, 330 * 30)
        views = {"m": driver.engine.models["m"].view()}
        series = parse_series(expose(report_series(driver.report(), views, [])).decode())
        assert [count for labels, count in series["predictions_total"] if labels["version"] == OTHER] == [0]


def test_a_flood_of_junk_versions_leaves_room_for_a_real_one(tmp_path):
    with Driver(tmp_path, QUICK) as driver:
        driver.feed(rows(500, version="old"))
        for hour in range(0, 12, 3):
            driver.feed(each_once("version", f"junk{hour}-", 300), at=START + hour * HOUR, commit=False)
        driver.feed(rows(100, version="new"))
        found = totals(driver.model()["versions"])
        assert (found["old"], found["new"], sum(found.values())) == (500, 100, 1800)
        assert len(found) <= 403


def test_a_correction_reaches_a_value_that_has_lost_its_place(tmp_path):
    with Driver(tmp_path, QUICK | {"segments": {"country": {"max": 1}}, "labels": {"wait": "10d"}}) as driver:
        [first] = rows(1, country="BR")
        driver.feed([first])
        for day in range(9):
            driver.feed(rows(50, country="DE"), at=START + day * DAY)
        driver.feed(outcomes=[{"id": first["id"], "label": 0}])
        assert driver.version()["segments"]["country"]["BR"]["total"]["confusion"]["counts"] == [[0, 1], [0, 0]]
        driver.advance(START + 30 * DAY)
        driver.advance(START + 30 * DAY + 1)
        countries = driver.version()["segments"]["country"]
        assert totals(countries) == {"DE": 450, OTHER: 1}
        assert countries[OTHER]["total"]["confusion"]["counts"] == [[0, 1], [0, 0]]


def test_a_code_is_used_again_only_when_nothing_refers_to_it(tmp_path):
    """Each campaign runs for one day, and has as many predictions as its number. The first is in the baseline."""
    with Driver(tmp_path, QUICK | {"segments": {"campaign": {"max": 2}}, "retention": "3d"}) as driver:
        for number in range(30, 60):
            driver.feed(rows(number, campaign=f"c{number}"), at=START + 5 * DAY * (number - 30))
            driver.advance(driver.now + 4 * DAY)
            if number % 7 == 0:
                driver.restart()
        found = totals(driver.version()["segments"]["campaign"])
        assert sum(found.values()) == sum(range(30, 60))
        assert all(count == int(name[1:]) for name, count in found.items() if name != OTHER)
        assert {"c58", "c59"} <= found.keys()
        codes = {entry.text: code for code, entry in driver.engine.models["m"].view().codebook.segments.items()}
        assert codes["c30"] == 1
        assert max(codes.values()) < 10


def test_the_churn_of_one_field_costs_no_other_its_codes(tmp_path):
    settings = QUICK | {"segments": {"session": {"max": 5000}, "country": {}}, "retention": "1d", "task": None}
    with Driver(tmp_path, settings | {"labels": {"wait": "100d"}}) as driver:
        for step in range(14):
            sessions = each_once("session", f"s{step}-", 5000, country="BR")
            driver.feed(sessions, at=START + 3 * DAY * step, commit=False)
        driver.feed(rows(1, country="DE"))
        segments = driver.engine.models["m"].view().codebook.segments
        assert segments.code("country", "DE")
        assert not segments.code("country", OTHER)


def test_junk_categories_leave_bins_for_the_real_ones(tmp_path):
    with Driver(tmp_path, QUICK | {"features": {"device": "categorical"}, "check_every": "1h"}) as driver:
        driver.feed(each_once("device", "junk", 300))
        for hour in range(4):
            driver.feed(rows(500, device="ios") + rows(500, device="web"), at=START + hour * HOUR + 1)
        shares = {each["name"]: each["share"] for each in driver.version()["drift"]["device"]["bins"]}
        assert (shares["ios"], shares["web"]) == (0.5, 0.5)


def test_junk_arms_leave_room_for_a_real_challenger(tmp_path):
    with Trial(tmp_path) as trial:
        trial.feed(each_once("version", "junk", 40))
        assert trial.hour(conversions(np.random.default_rng(0), 4000, {"a": 0.3, "b": 0.5}))["winner"] == "b"


def test_the_report_names_values_that_differ_only_by_case(tmp_path):
    with Driver(tmp_path, {"task": "binary", "segments": ["country"]}) as driver:
        driver.feed([{"id": name, "score": 0.9, "country": name} for name in ("Germany", "GERMANY", "France")])
        assert "'GERMANY' and 'Germany'" in "".join(driver.report()["notes"])


def test_a_segment_that_no_prediction_has_is_noted(tmp_path):
    with Driver(tmp_path, QUICK | {"segments": ["country"]}) as driver:
        driver.feed(rows(10, land="BR"))
        assert notes(driver, "no prediction has the segment country")
        driver.feed(rows(1, country="BR"))
        assert not notes(driver, "no prediction has the segment")


def test_a_new_category_stands_out_among_220_others(tmp_path):
    with Driver(tmp_path, QUICK | {"features": {"country": "categorical"}, "check_every": "1h"}) as driver:
        for hour in range(4):
            usual = [row for at in range(220) for row in rows(9, country=f"c{at}")]
            driver.feed(usual + rows(220 if hour == 3 else 0, country="new"), at=START + hour * HOUR + 1)
        assert driver.version()["drift"]["country"]["unseen_rate"] == pytest.approx(0.1)
