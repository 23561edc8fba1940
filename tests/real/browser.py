"""Headless Chromium, found on PATH."""

import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

# It reads files only, so no name needs to resolve.
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_QUIET += ["--host-resolver-rules=MAP * ~NOTFOUND"]


@contextmanager
def open_page(path, width=1200, height=800, scheme="light", **options):
    """Yields the page once it is drawn, and the list of its errors and network requests."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert program, "Install Chromium, and put it on PATH."
    address, trouble = Path(path).resolve().as_uri(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        page = browser.new_page(viewport={"width": width, "height": height}, color_scheme=scheme, **options)
        page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
        page.on("pageerror", lambda error: trouble.append(str(error)))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url != address and trouble.append(request.url))
        page.goto(address)
        if page.query_selector(".chart"):
            page.wait_for_selector("body[data-drawn]")
        yield page, trouble
        browser.close()
