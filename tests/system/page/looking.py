"""Making a page of an engine, and reading one as a visitor does."""

from playwright.sync_api import expect

from monitor.export.page.contents import PageContents
from monitor.export.page.render import standalone_page
from monitor.report.history import read_timeline


def contents_of(driver):
    """As a daemon would have them."""
    report, models = driver.report(), driver.engine.models
    timelines = {name: read_timeline(driver.engine, name, report["alerts"]) for name in models}
    return PageContents(report, {name: model.settings for name, model in models.items()}, timelines, driver.now)


def saved(driver):
    """The address of the page as a file."""
    path = driver.folder / "page.html"
    path.write_text(standalone_page(contents_of(driver)))
    return path.as_uri()


def section(page, name):
    return page.locator(f".pane:visible .{name}")


def drawn(chart):
    """Scrolls to a chart, and gives Plotly's element once that has drawn."""
    chart.scroll_into_view_if_needed()
    expect(chart.locator(".trace").first).to_be_attached()
    return chart.locator(".js-plotly-plot")


def draw_all(page):
    """Returns how many charts there are to see."""
    return len([drawn(chart) for chart in page.locator(".chart:visible").all()])


def history_of(page, metric):
    return drawn(section(page, "history").get_by_role("img", name=f"{metric} over time"))
