"""With many models, the page lists the worst first, and filters them by tag and by text."""

from playwright.sync_api import expect

from tests.running import WATCHED, send_until

TEAMS = ("risk", '<b>"ads"\'')
MODELS = {f"m{at}": {"task": "binary", "tags": {"team": TEAMS[at % 2]}} for at in range(30)}


def test_a_filter_narrows_the_page_and_outlasts_refreshes_and_links(start_daemon, visit):
    daemon = start_daemon({"models": MODELS | {"m28": MODELS["m28"] | WATCHED}})

    def send(events):
        daemon.predict([event | {"model": "m28"} for event in events])

    send_until(send, 0.1, lambda: daemon.series("alert_active", alert="MetricThreshold"), "an alert")
    page = visit(daemon.url)
    names = page.locator("#fleet tbody tr:visible th")
    expect(names).to_have_count(15)
    expect(page.locator("#all-models")).to_have_text("Show all 30 models")
    page.locator("#all-models").click()
    expect(names).to_have_count(30)

    page.get_by_role("combobox").select_option(label=TEAMS[1])
    page.get_by_role("searchbox").fill("M2")
    wanted = [f"m{at}" for at in range(21, 30, 2)]
    expect(names).to_have_text(wanted)
    expect(page.locator(".panel h2")).to_contain_text("m21")
    expect(page.locator("#alerts > .incident:visible")).to_have_count(0)
    page.get_by_role("link", name="m25", exact=True).click()
    expect(page.locator(".panel h2")).to_contain_text("m25")
    expect(page.get_by_role("navigation", name="Models")).to_have_count(0)
    page.reload()
    expect(names).to_have_text(wanted)
    expect(page.get_by_role("searchbox")).to_have_value("M2")
    page.get_by_role("button", name="Clear").click()
    expect(names).to_have_count(15)
