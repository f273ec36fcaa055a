"""Helpers that render the page of a test's engine, and that find things on it in the browser."""

import json
from dataclasses import replace

from playwright.sync_api import expect

from monitor.export.page.contents import replay_contents
from monitor.export.page.render import standalone_page
from monitor.report.chart_history import read_timeline


def contents_of(driver):
    """Returns the page's contents as a daemon would have them, at the driver's time."""
    engine, report = driver.engine, driver.report()
    timelines = {name: read_timeline(engine, name, report["alerts"]) for name in engine.models}
    return replace(replay_contents(engine, report, []), timelines=timelines, taken=driver.now, files=None)


def save_page(driver):
    """Writes the standalone page, and returns its URL."""
    path = driver.folder / "page.html"
    path.write_text(standalone_page(contents_of(driver)))
    return path.as_uri()


def section(page, name):
    return page.locator(f".panel:visible .{name}")


def drawn(chart):
    """Scrolls to a chart, and returns it once it is drawn."""
    chart.scroll_into_view_if_needed()
    expect(chart.locator(".marks path").first).to_be_attached()
    return chart


def figure_of(chart):
    """Returns the JSON that a chart is drawn from."""
    return json.loads(chart.get_attribute("data-figure"))


def draw_all(page):
    """Draws every visible chart, and returns how many there are."""
    return len([drawn(chart) for chart in page.locator(".chart:visible").all()])


def history_of(page, metric):
    return drawn(section(page, "history").get_by_role("img", name=f"{metric} over time"))
