"""Headless Chromium, found on PATH."""

import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

# It reads files only, so no name needs to resolve.
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_QUIET += ["--host-resolver-rules=MAP * ~NOTFOUND"]


@contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert program, "Install Chromium, and put it on PATH."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        yield browser
        browser.close()


@contextmanager
def page_in(browser, path, width=1200, height=800, scheme="light", **options):
    """Yield the page once it is drawn, and the list of its errors, its dialogs and all that it loads."""
    trouble = []
    page = browser.new_page(viewport={"width": width, "height": height}, color_scheme=scheme, **options)
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(str(error)))
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: is_report(request) or trouble.append(request.url))
    try:
        page.goto(Path(path).resolve().as_uri())
        wait_until_drawn(page)
        yield page, trouble
    finally:
        page.close()


@contextmanager
def open_page(path, *arguments, **options):
    """The same, in a browser of its own."""
    with chromium() as browser, page_in(browser, path, *arguments, **options) as opened:
        yield opened


def is_report(request):
    return request.is_navigation_request() and request.url.startswith("file:") and request.url.endswith(".html")


def wait_until_drawn(page):
    page.wait_for_load_state()
    if page.query_selector(".chart"):
        page.wait_for_selector("body[data-drawn]")


def drawn(page, chart):
    """Return what Plotly really plotted: each trace's name and its y values."""
    script = "e => e.calcdata.map(points => [points[0].trace.name, points.map(p => p.s ?? p.y)])"
    return dict(page.eval_on_selector(f"#{chart}", script))
