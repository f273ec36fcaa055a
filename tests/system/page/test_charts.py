"""Tests how charts are drawn and used, in Chromium, on a page that has only the charts' own script and style."""

import json
import re
from datetime import UTC, datetime
from html import escape

import pytest
from playwright.sync_api import expect

from monitor.export.page import marks
from monitor.export.page.charts import padded_range
from monitor.export.page.render import asset

HOUR = 3_600_000
START = int(datetime(2026, 3, 1, tzinfo=UTC).timestamp() * 1000)


def hourly(values):
    """Returns a chart with a step for each hour. A click on a step names its hour."""
    x = [START + at * HOUR + HOUR // 2 for at in range(len(values))]
    tooltips = [
        marks.tooltip(f"hour {at}", [("--accent", str(value))], x=x[at], size=HOUR, link={"hour": str(at)})
        for at, value in enumerate(values)
        if value is not None
    ]
    x_axis = marks.axis(START, START + len(values) * HOUR, "time")
    return marks.chart(x_axis, marks.axis(0, 10), [marks.line(x, values, "--accent")], tooltips)


@pytest.fixture
def chart(visit, tmp_path):
    figure = escape(json.dumps(hourly([2, 4, None, None, 6, 8, 8, 5])))
    scripts = "".join(asset(name) for name in ("ticks.js", "plot.js", "charts.js"))
    (tmp_path / "chart.html").write_text(
        f'<!DOCTYPE html><meta charset="utf-8"><style>{asset("page.css")}</style><p id="announcer"></p>'
        f'<div data-base="" style="margin: 100px"><div class="chart" tabindex="0" data-figure="{figure}"></div></div>'
        f"<script>{scripts} Charts.update(); var clicks = [];"
        "addEventListener('barclick', ({ detail }) => clicks.push(detail.hour));</script>"
    )
    found = visit((tmp_path / "chart.html").as_uri(), timezone_id="Asia/Kolkata").locator(".chart")
    expect(found.locator(".line")).to_be_attached()
    return found


def middle_of(chart, selector, text):
    """Returns where a tick's label is on the screen."""
    box = chart.locator(f"{selector}:text-is('{text}')").bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def at_hour(chart, hour):
    """Returns the point of the screen that the ticks of the unzoomed chart give for a time."""
    (one, y), (two, _) = middle_of(chart, ".x-tick", "01:00"), middle_of(chart, ".x-tick", "02:00")
    return one + (hour - 1) * (two - one), y - 60


def drag(mouse, start, end):
    mouse.move(*start)
    mouse.down()
    mouse.move(*end, steps=3)
    mouse.up()


def test_a_line_agrees_with_its_axes_and_has_its_gaps(chart):
    path, corner = chart.locator(".line").get_attribute("d"), chart.bounding_box()
    assert re.findall("[ML]", path) == [*"MLMLLL"]
    x, y = map(float, re.findall(r"M([\d.]+),([\d.]+)", path)[1])
    assert corner["x"] + x == pytest.approx(at_hour(chart, 4.5)[0], abs=1)
    assert corner["y"] + y == pytest.approx(middle_of(chart, ".y-tick", "6")[1], abs=1.5)


def test_the_mouse_reads_clicks_and_zooms_and_a_refresh_keeps_the_zoom(chart):
    page, ticks = chart.page, chart.locator(".x-tick")
    whole, start, end = ticks.all_text_contents(), at_hour(chart, 3.99), at_hour(chart, 6.01)
    page.mouse.click(*at_hour(chart, 2.4))  # in the gap
    page.mouse.click(*at_hour(chart, 4.9))
    expect(chart.locator(".tooltip")).to_have_text("hour 46")
    page.wait_for_function("clicks.length")

    drag(page.mouse, end, start)
    assert (ticks.first.text_content(), ticks.last.text_content()) == ("04:00", "06:00")
    page.mouse.move(*start)
    page.mouse.move(*end)
    refreshed = json.dumps(hourly([2, 4, None, None, 6, 9, 8, 5]))
    chart.evaluate("(chart, figure) => { chart.dataset.figure = figure; Charts.update(); }", refreshed)
    expect(chart.locator(".tooltip")).to_have_text("hour 59")
    expect(ticks.first).to_have_text("04:00")
    page.clock.install()
    chart.dblclick()
    page.clock.run_for(1000)
    expect(ticks).to_have_text(whole)

    drag(page.mouse, start, end)
    chart.get_by_text("Reset zoom").click()
    expect(ticks).to_have_text(whole)
    assert page.evaluate("clicks") == ["4"]


def test_the_keyboard_does_the_same(chart):
    page, title, ticks = chart.page, chart.locator(".tooltip b"), chart.locator(".x-tick")
    whole = ticks.all_text_contents()
    for key, hour in [("Tab", 7), ("ArrowLeft", 6), ("+", 6), ("+", 6), ("Home", 0), ("ArrowRight", 1)]:
        page.keyboard.press(key)
        expect(title).to_have_text(f"hour {hour}")
    assert (ticks.first.text_content(), ticks.last.text_content()) == ("00:00", "02:00")
    expect(page.locator("#announcer")).to_have_text("hour 1. 4")
    page.keyboard.press("Enter")
    assert page.evaluate("clicks") == ["1"]
    page.keyboard.press("Escape")
    expect(ticks).to_have_text(whole)


def test_ticks_are_round_at_every_size(chart):
    def labels(low, high, kind="number"):
        ticks = chart.page.evaluate("axis => Ticks.of(axis, 400, 100)", marks.axis(low, high, kind))
        return " | ".join(f"{tick['label']} {tick.get('context') or ''}".strip() for tick in ticks)

    def times(hours):
        return labels(START - hours * HOUR / 2, START + hours * HOUR / 2, "time")

    assert labels(-0.31, 0.31) == "-0.2 | 0 | 0.2"
    assert labels(0.99981, 1) == "0.99985 | 0.99990 | 0.99995 | 1.00000"
    assert labels(0, 7e-7) == "0 | 2E-7 | 4E-7 | 6E-7"
    assert labels(0, 1.6e6, "count") == "0 | 500K | 1M | 1.5M"
    assert labels(0, 1.05, "count") == "0 | 1"
    assert labels(0, 0.012, "share") == "0.0% | 0.5% | 1.0%"
    assert labels(*padded_range([0.3, 0.1 + 0.2])) == "0.29 | 0.30 | 0.31"
    assert times(0.01) == "23:59:50 2026-02-28 | 00:00:00 2026-03-01 | 00:00:10"
    assert times(20) == "18:00 2026-02-28 | 00:00 2026-03-01 | 06:00"
    assert times(24 * 20) == "Feb 23 2026 | Mar 2 | Mar 9"  # Mondays
    assert times(24 * 330) == "Oct 2025 | Jan 2026 | Apr | Jul"
    assert times(24 * 365 * 7) == "2024 | 2026 | 2028"
