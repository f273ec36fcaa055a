"""Follows an incident in Chromium as the engineer on call would: from the notification to the rows, and to acting."""

import csv
import re
import threading
import time
from contextlib import contextmanager, suppress
from itertools import count

import numpy as np
import requests
from playwright.sync_api import expect

from tests.services.waiting import wait_for
from tests.system.page.pages import drawn

TOKEN = {"Authorization": "Bearer sesame"}
MODEL = {
    "task": "binary",
    "bucket": "2s",
    "windows": ["1m"],
    "baseline": "7m",
    "labels": {"mature_after": "0"},
    "segments": ["country"],
    "features": {"device": "categorical", "amount": "numeric"},
    "checks": {"metrics": ["accuracy"]},
}
RATE = 30
COMMENT = "<b>release 41</b> is being rolled back"
_ids = count()


def traffic(random, start, end, is_faulty):
    """Returns the labelled predictions of a time in seconds. The fault inverts most labels of iOS users in Brazil."""
    size = round(RATE * (end - start))
    country, device = random.choice(["BR", "DE", "US"], size), random.choice(["ios", "web"], size)
    score, amount = random.beta(0.3, 0.3, size), random.lognormal(3, 1, size).round(2)
    is_inverted = is_faulty & (country == "BR") & (device == "ios") & (random.random(size) < 0.8)
    columns = {"ts": random.uniform(start, end, size), "score": score, "country": country, "device": device}
    columns |= {"amount": amount, "label": ((random.random(size) < score) ^ is_inverted).astype(int)}
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    return [{"id": f"p{next(_ids)}", **dict(zip(columns, row, strict=True))} for row in rows]


@contextmanager
def faulty_model(daemon):
    """Sends a healthy history that ends in a fault, and then goes on sending the fault."""
    random, now, stop = np.random.default_rng(0), time.time(), threading.Event()
    history = traffic(random, now - 900, now - 60, False) + traffic(random, now - 60, now, True)
    daemon.post("/v1/predictions", history, headers=TOKEN).raise_for_status()

    def serve(sent_until):
        while not stop.wait(1):
            end = time.time()
            with suppress(requests.RequestException):
                daemon.post("/v1/predictions", traffic(random, sent_until, end, True), headers=TOKEN).raise_for_status()
                sent_until = end

    server = threading.Thread(target=serve, args=[now])
    server.start()
    try:
        yield
    finally:
        stop.set()
        server.join()


def link_in(body):
    return body["alerts"][0]["generatorURL"]


def click_bar(chart, index):
    """Clicks the middle of a distribution's row."""
    label = drawn(chart).locator(".y-tick").nth(index)
    box, whole = label.bounding_box(), chart.bounding_box()
    middle = whole["x"] + 0.7 * whole["width"], box["y"] + box["height"] / 2
    chart.page.mouse.move(*middle, steps=2)
    expect(chart.locator(".tooltip b")).to_have_text(label.text_content())
    chart.page.mouse.click(*middle)


def test_from_a_notification_to_the_bad_rows_and_back_through_restarts(start_daemon, start_webhook, visit):
    webhook = start_webhook()
    daemon = start_daemon({"token": "sesame", "models": {"fraud": MODEL}, "notify": [{"webhook": webhook.url}]})

    def restart():
        daemon.process.kill()
        daemon.process.start()
        page.reload()

    def baseline():
        return daemon.report()["models"]["fraud"]["baseline"]["outcomes"]

    with faulty_model(daemon):
        wait_for(lambda: webhook.bodies, "the notification")
        # A notification is sent at the commit, and the report is rebuilt after that.
        wait_for(lambda: daemon.report()["alerts"], "the alert in the report")
        first_baseline, link = baseline(), link_in(webhook.bodies[0])
        page = visit(daemon.url)
        page.goto(link)
        incident, filters, dialog = page.locator("#incident"), page.locator("#filters a"), page.locator("dialog[open]")
        expect(incident.locator("h2")).to_contain_text("MetricDrop on fraud")

        # The evidence and the rows need the token.
        expect(page.locator(".evidence")).to_have_count(0)
        page.get_by_role("button", name="Enter the token").press("Enter")
        page.keyboard.type("guess\n")
        expect(dialog).to_contain_text("That is not the daemon's token")
        dialog.get_by_label("Token").fill("sesame")
        page.keyboard.press("Enter")

        # The worst slice leads to its rows, which can be downloaded.
        incident.locator(".evidence li a").first.click()
        expect(filters).to_have_count(2)
        assert sorted(filters.all_inner_texts()) == ["country = BR ×", "device = ios ×"]  # noqa: RUF001
        accuracy = page.locator("#before-after tr", has_text="accuracy").first
        expect(page.locator("#breakdown th").first).to_have_text("amount")
        before, after = (float(cell.split()[0]) for cell in accuracy.locator("td").all_inner_texts()[:2])
        assert before > 0.8 > 0.5 > after
        with page.expect_download() as download:
            page.get_by_role("link", name="CSV").click()
        rows = [*csv.DictReader(download.value.path().read_text().splitlines())]
        assert {(row["country"], row["device"]) for row in rows} == {("BR", "ios")}
        # The period's last rows may have come after the page read it. The ids are in the order of sending.
        shown = page.locator("#drilldown").get_by_role("link", name=re.compile(r"^[\d,]+ rows$")).first.inner_text()
        rows = sorted(rows, key=lambda row: int(row["id"][1:]))[: int(re.sub(r"\D", "", shown))]
        assert abs(np.mean([row["label"] == row["prediction"] for row in rows]) - after) < 1e-3
        expect(page.locator("#worst-rows tbody th").first).to_have_text(max(rows, key=lambda r: float(r["loss"]))["id"])

        # A bar of a distribution adds a filter, and a chip removes it.
        click_bar(page.get_by_role("img", name="The distribution of amount"), 4)
        expect(filters.last).to_contain_text("amount = ")
        expect(page.locator("#breakdown table")).to_have_count(0)
        filters.last.press("Enter")
        expect(page.locator("#breakdown th").first).to_have_text("amount")

        # Refreshes read no rows, and keep the filters and a half-typed comment.
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        incident.get_by_role("button", name="Silence").click()
        dialog.get_by_label("For how long").fill("3h")
        dialog.get_by_label("Comment").press_sequentially(COMMENT[:9])
        for _ in range(2):
            page.wait_for_event("requestfinished")
        page.keyboard.type(COMMENT[9:] + "\n")
        expect(page.locator("#changes q")).to_have_text(COMMENT)
        assert not [url for url in asked if "drilldown" in url]

        incident.get_by_role("button", name="Accept as normal").click()
        dialog.get_by_role("button", name="Accept as normal").click()
        expect(incident.locator("h2")).to_contain_text("over")
        restart()
        expect(page.locator("#changes q")).to_have_text(COMMENT)
        expect(filters).to_have_count(2)
        expect(page.locator("#worst-rows")).to_be_visible()
        assert baseline()["source"] == "reset"

        page.get_by_role("button", name="Undo silence").click()
        expect(page.locator("#changes q")).to_have_count(0)
        page.get_by_role("button", name="Undo acceptance").click()
        expect(page.locator("#changes")).to_have_count(0)
        restart()
        expect(incident).to_contain_text("This incident is over, but MetricDrop on fraud is firing")
        expect(page.locator("#changes")).to_have_count(0)
        assert baseline() == first_baseline
        wait_for(
            lambda: any(body["status"] == "firing" and link_in(body) != link for body in webhook.bodies),
            "a page",
        )
    page.faults[:] = [fault for fault in page.faults if "net::ERR_" not in fault and "status of 401" not in fault]
