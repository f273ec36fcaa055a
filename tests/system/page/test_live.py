"""Tests the live page of a running daemon, in Chromium."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from monitor.api.page import Timelines
from monitor.config.settings import Settings
from monitor.report.chart_history import ChartCursor
from monitor.runtime.daemon.service import Service
from tests.running import WATCHED, command, positives
from tests.system.page.pages import draw_all, history_of, section

LONG_WINDOW = WATCHED | {"windows": ["10m"], "segments": ["country"], "alerts": [{"metric": "recall", "below": 0.7}]}


def test_the_demos_incident_comes_to_the_page_and_to_its_file(start_daemon, visit, tmp_path):
    def finds_the_incident(page):
        incident = page.locator(".incident.critical")
        expect(incident.locator(".row .suspect").filter(has_text="country = BR")).to_be_visible(timeout=180_000)
        expect(incident).to_contain_text("FeatureBroken amount")
        expect(page.locator("h1")).to_contain_text("firing on fraud")
        expect(section(page, "legend")).to_contain_text("country = BR")
        assert draw_all(page) == 12
        page.get_by_role("navigation", name="Models").get_by_text("picks").click()
        page.get_by_role("navigation", name="Versions").get_by_text("v1").click()
        expect(page.locator(".panel:visible h2")).to_have_text("picks ranking · version v1")
        history_of(page, "ndcg_at_5")
        expect(page.locator(".experiment")).to_contain_text("picks-v2")

    demo = start_daemon({}, ["demo"])
    finds_the_incident(visit(demo.url))
    assert command("report", "--url", demo.url, "--html", tmp_path / "page.html").returncode == 0
    finds_the_incident(visit((tmp_path / "page.html").as_uri(), offline=True))


def test_a_refresh_keeps_the_readers_place_and_a_silent_daemon_is_noticed(start_daemon, visit):
    daemon = start_daemon({"models": {"first": LONG_WINDOW, "second": LONG_WINDOW}})
    page = visit(daemon.url, viewport={"width": 1000, "height": 500})
    expect(page.locator("h1")).to_have_text("No predictions yet")
    daemon.predict(positives(0.9, model="first", country="BR") + positives(0.9, model="second"))
    expect(section(page, "metrics").locator("thead")).to_contain_text("Mature 10m40 labelled")

    period = section(page, "evaluation").get_by_role("radio").last
    section(page, "evaluation").get_by_role("radio").first.press("ArrowRight")
    more = section(page, "metrics").locator("summary")
    more.press("Enter")
    top = more.bounding_box()["y"]
    daemon.predict(positives(0.1, model="second"))
    expect(page.locator(".incident")).to_contain_text("MetricThreshold")
    expect(page).to_have_title("1 alert firing on second · model-monitor")
    expect(page.locator(".panel h2")).to_have_text("first binary")
    expect(more).to_be_focused()
    expect(period).to_be_checked()
    expect(section(page, "metrics").get_by_role("rowheader", name="brier")).to_be_visible()
    assert abs(more.bounding_box()["y"] - top) < 2
    assert page.faults == []

    daemon.process.kill()
    expect(page.get_by_role("alert")).to_contain_text("The daemon does not answer. These figures are from 20")
    daemon.process.start()
    expect(page.locator("#offline")).to_be_hidden()
    page.faults[:] = [fault for fault in page.faults if "net::ERR_" not in fault]


def test_history_is_read_once_for_all_viewers_and_a_fault_in_it_spares_the_writer(tmp_path, monkeypatch):
    reads = []

    def read(engine, name, *others):
        reads.append(name)
        return ChartCursor(engine, name, *others) if name == "sound" else 1 / 0

    async def request_all(timelines):
        answers = await asyncio.gather(*(timelines.get(["sound", "faulty"], False, 60) for _ in range(5)))
        return [*answers, await timelines.get(["sound"], False, 60)]

    monkeypatch.setattr("monitor.api.page.ChartCursor", read)
    monkeypatch.setattr("monitor.api.page.FRESH_SECONDS", 600)
    settings = {"state": str(tmp_path), "models": dict.fromkeys(("sound", "faulty", "unseen"), WATCHED)}
    with Service(lambda: Settings.model_validate(settings)) as service, ThreadPoolExecutor() as own_loop:
        answers = own_loop.submit(asyncio.run, request_all(Timelines(service))).result()
        assert service.writer.health.failed_commits == 0
    assert [[*each] for each in answers] == [["sound"]] * 6
    assert reads == ["sound", "faulty"]
