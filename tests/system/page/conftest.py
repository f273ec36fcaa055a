import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser(chromium):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """`visit(url, **options)` opens a page. The test fails if the page logs an error or requests any other address.

    List this fixture after `start_daemon`, so that its pages are closed before the daemon is gone.
    """
    pages = []

    def open_page(url, **options):
        page = browser.new_context(**options).new_page()
        page.set_default_timeout(60_000)
        page.faults = faults = []
        page.on("console", lambda message: message.type in ("error", "warning") and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.route(
            lambda asked: not asked.startswith(url), lambda route: (faults.append(route.request.url), route.abort())
        )
        pages.append(page)
        page.goto(url)
        return page

    yield open_page
    for page in pages:
        page.context.close()
    assert [fault for page in pages for fault in page.faults] == []
