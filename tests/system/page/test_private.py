"""Tests the page of a daemon that needs its token for reading too."""

from playwright.sync_api import expect

from tests.running import WATCHED, positives
from tests.system.page.pages import draw_all


def test_the_token_as_a_password_opens_the_page_and_keeps_it_fresh(start_daemon, visit):
    model = WATCHED | {"windows": ["10m"]}
    daemon = start_daemon({"token": "sesame", "token_guards": "everything", "models": {"fraud": model}})
    page = visit(daemon.url, http_credentials={"username": "anyone", "password": "sesame"})
    daemon.post("/v1/predictions", positives(0.1), headers={"Authorization": "Bearer sesame"}).raise_for_status()
    expect(page.locator("h1")).to_contain_text("firing on fraud")
    assert draw_all(page)
