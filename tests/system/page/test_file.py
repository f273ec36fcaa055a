"""Tests the standalone page, in Chromium."""

import json

import numpy as np
import pytest
import yaml
from playwright.sync_api import expect

from monitor.core.times import DAY, HOUR, MINUTE, iso
from monitor.export.format import number
from tests.driver import START, Driver, version_of
from tests.running import command
from tests.scenario.checks.serving import SETTINGS, TASKS, Served, events
from tests.scenario.experiments.trials import Trial, conversions
from tests.system.page.pages import draw_all, drawn, figure_of, history_of, save_page, section

ODD = "</script><b>x</b><a href='/y'>\"&amp; %{x}\n"
ODD_SHOWN = ODD.replace("\n", r"\n")


def break_brazil(columns):
    columns["flipped"] = (columns["country"] == "BR") & (columns["noise"] > -1)


def export(folder, rows, model):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "monitor.yml").write_text(yaml.safe_dump({"models": {"m": model}}))
    return "replay", folder / "monitor.yml", folder / "rows.jsonl"


@pytest.fixture(scope="module")
def incident(tmp_path_factory):
    """Returns the page's URL and the report of a replay whose last half hour is wrong in Brazil."""
    folder, random = tmp_path_factory.mktemp("incident"), np.random.default_rng(0)
    rows = events(random, 9000) + events(random, 1800, change=break_brazil)
    rows = [row | {"ts": START + at * 3 * HOUR // len(rows)} for at, row in enumerate(rows)]
    done = command(*export(folder, rows, TASKS["binary"] | SETTINGS), "--json", "--html", folder / "page.html")
    return (folder / "page.html").as_uri(), json.loads(done.stdout)


def test_a_replays_file_shows_the_incident_with_no_network(visit, incident):
    url, report = incident
    page = visit(url, offline=True, timezone_id="Asia/Tokyo")
    expect(page.locator("h1")).to_have_text(f"{len(report['alerts'])} alerts firing on m at the end")
    expect(page.locator(".incident .suspect").first).to_have_text("country = BR")
    auc = version_of(report)["windows"]["10m"]["metrics"]["auc"]["value"]
    expect(page.locator(".big b")).to_have_text(number(auc))
    expect(section(page, "segments").locator("tbody th").first).to_have_text("BR alert")
    counts = section(page, "matrix").first.locator("tbody td").evaluate_all("all => all.map(td => td.firstChild.data)")
    assert counts == [f"{n:,}" for row in version_of(report)["total"]["confusion"]["counts"] for n in row]

    chart = history_of(page, "accuracy")
    started = min(alert["started"] for alert in report["alerts"] if alert["metric"] == "accuracy")
    assert [iso(mark["x"][0] * 1000) for mark in figure_of(chart)["marks"] if mark["type"] == "shade"] == [started]
    expect(chart.locator(".shade")).to_have_count(1)
    expect(chart.locator(".x-tick").first).to_have_text("00:00")
    assert draw_all(page) == 11


def test_it_follows_the_theme_and_fits_a_phone(visit, incident):
    page = visit(incident[0], viewport={"width": 360, "height": 740}, has_touch=True, color_scheme="dark")
    draw_all(page)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    chart = history_of(page, "auc")
    chart.tap()
    expect(chart.locator(".tooltip")).to_contain_text("all traffic: 0.")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    expect(chart.locator(".line").last).to_have_css("stroke", "rgb(116, 167, 255)")
    page.emulate_media(color_scheme="light")
    expect(chart.locator(".line").last).to_have_css("stroke", "rgb(36, 96, 208)")


@pytest.mark.parametrize(
    ("task", "metric", "charts"),
    [("multiclass", "accuracy", 7), ("regression", "rmse", 9), ("ranking", "ndcg_at_3", 6), ("value", "rating", 5)],
)
def test_each_task_is_drawn(visit, tmp_path, task, metric, charts):
    with Served(tmp_path, task, labels={"mature_after": "10m"}) as served:
        served.serve(90 * MINUTE, size=150)
        page = visit(save_page(served))
    expect(page.locator("h1")).to_have_text("No alert is firing")
    assert draw_all(page) == charts
    texts = [tooltip["rows"][0][1] for tooltip in figure_of(history_of(page, metric))["tooltips"]]
    assert ["provisional" in text for text in texts] == [False] * 16 + [True] * 2
    expect(section(page, "metrics").locator("thead")).to_contain_text("Last 10m*")


def test_models_with_no_task_no_labels_and_no_data_by_keyboard(visit, tmp_path):
    models = {"plain": SETTINGS, "waiting": TASKS["binary"] | SETTINGS | {"labels": {}}, "empty": TASKS["regression"]}
    with Driver(tmp_path, {"models": models}) as driver:
        for _ in range(12):
            rows = [row | {"label": None} for row in events(np.random.default_rng(driver.now), 100)]
            driver.feed([row | {"model": name} for row in rows for name in ("plain", "waiting")])
            driver.advance(driver.now + 5 * MINUTE)
        page = visit(save_page(driver))
    expect(page.locator("h1")).to_have_text("No alert is firing, but not everything can be checked")
    expect(page.locator(".models .pill")).to_have_text(["No labels", "No data", "No alert"])
    expect(section(page, "evaluation")).to_contain_text("No prediction has a label yet.")
    for _ in range(8):
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".panel:visible h2")).to_have_text("plain no task")
    expect(page.locator(".panel:visible h2")).to_be_focused()
    assert draw_all(page) == 4
    page.get_by_role("navigation", name="Models").get_by_text("empty").press("Enter")
    page.reload()
    expect(page.locator(".panel:visible")).to_contain_text("No predictions yet.")


def test_a_replay_without_times_gives_no_all_clear(visit, tmp_path):
    arguments = export(tmp_path, events(np.random.default_rng(0), 500), TASKS["binary"] | SETTINGS)
    command(*arguments, "--html", tmp_path / "page.html")
    page = visit((tmp_path / "page.html").as_uri())
    expect(page.locator("h1")).to_have_text("No alert fired, but not everything can be checked")
    expect(section(page, "history")).to_contain_text("no timestamps, so there is no history")
    assert draw_all(page) == 3


def test_an_experiment(visit, tmp_path):
    with Trial(tmp_path, metrics=["sale", "kept"]) as trial:
        for day in range(3):
            rows = conversions(np.random.default_rng(day), 3000, {"a": 0.2, "b": 0.3}, kept=[0.5, 0.5])
            trial.hour(rows, length=DAY)
        page, sale = visit(save_page(trial)), trial.compared()
    card = page.locator(".experiment")
    expect(card.locator(".pill")).to_have_text(["Winner: b", "better", "undecided"])
    expect(card.locator("tbody tr").first).to_contain_text(f"+{number(sale['low'])} to +{number(sale['high'])}")
    expect(card.locator("tbody th small")).to_have_text(["decides", "guardrail"])
    expect(card.locator("thead th").last).to_have_text("Classical p†")
    chart = drawn(card.locator(".chart"))
    expect(chart.locator(".x-tick")).to_have_text(["Jan 1", "Jan 2", "Jan 3"])
    assert chart.locator(".dot").get_attribute("d").count("M") == 3


def test_users_text_stays_text(visit, tmp_path):
    name = "<i>f</i> '"
    model = SETTINGS | {
        "task": "multiclass",
        "classes": [ODD + "c", "b"],
        "features": {name: "categorical"},
        "alerts": [{"metric": "accuracy", "below": 0.9, "segment": "country"}],
        "experiments": {"e": {"control": "a", "metrics": ["accuracy"]}},
    }
    row = {"version": ODD + "v", "country": ODD + "s", "prediction": "b"}
    with Driver(tmp_path, model) as driver:
        for _ in range(12):
            own = [{"label": [ODD + "c", "b"][at % 2], "arm": ["a", ODD + "a"][at % 3 > 0]} for at in range(90)]
            extra = {"features": {name: "<b>x</b>\n&lt;"}}
            driver.feed([row | each | extra | {"id": f"{driver.now} {at}"} for at, each in enumerate(own)])
            driver.advance(driver.now + 5 * MINUTE)
        page = visit(save_page(driver))
    draw_all(page)
    places = {"v": ".panel h2", "s": ".alert summary", "c": ".matrix >> nth=0", "a": ".experiment thead"}
    for mark, place in places.items():
        expect(page.locator(place)).to_contain_text(ODD_SHOWN + mark)
    expect(section(page, "drift").locator("tbody")).to_contain_text(name)
    expect(section(page, "drift").locator(".y-tick").filter(has_text="lt;")).to_have_text(r"<b>x</b>\n&lt;")
    history_of(page, "accuracy").hover()
    expect(page.locator(".tooltip:visible")).to_contain_text(f"country = {ODD_SHOWN}s: 0.5000")
    assert (page.locator("script").count(), page.locator("a[*|href='/y']").count()) == (5, 0)


def test_long_tables_start_short_and_count_what_they_leave_out(visit, tmp_path):
    classes = [f"class {at}" for at in range(1000)]
    model = SETTINGS | {"task": "multiclass", "classes": classes, "features": {}, "segments": {"shop": {"max": 400}}}
    with Driver(tmp_path, model | {"windows": ["10m"]}) as driver:
        served = [classes[at % 1000 if at % 320 != 7 else 0] for at in range(6400)]
        driver.feed(
            [{"id": at, "label": classes[at % 1000], "prediction": c, "shop": at % 320} for at, c in enumerate(served)]
        )
        driver.advance(driver.now + 5 * MINUTE)
        page = visit(save_page(driver))
    segments = section(page, "segments")
    expect(segments.locator("tbody th:visible").first).to_have_text("7")
    expect(segments.locator("tbody tr:visible")).to_have_count(10)
    segments.locator("summary:visible").press("Enter")
    expect(segments.locator("tbody tr:visible")).to_have_count(300)
    expect(segments).to_contain_text("20 further values are in the JSON report only.")
    expect(section(page, "evaluation")).to_contain_text("700 further classes are in the JSON report only.")


@pytest.mark.parametrize(("path", "problem"), [("none/page.html", "Cannot write"), ("rows.jsonl", "one of the files")])
def test_a_path_that_cannot_be_used_is_refused_before_the_replay(tmp_path, path, problem):
    done = command(*export(tmp_path, [{"id": 1, "score": 7}], TASKS["binary"]), "--html", tmp_path / path)
    assert (done.returncode, problem in done.stderr, "rejected" in done.stderr) == (2, True, False)


def test_a_replay_that_fails_leaves_no_file(tmp_path):
    done = command(*export(tmp_path, [{"id": 1, "score": 7}], TASKS["binary"]), "--html", tmp_path / "page.html")
    assert (done.returncode, (tmp_path / "page.html").exists()) == (2, False)
