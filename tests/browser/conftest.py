import os
import shutil

import pytest

sync_api = pytest.importorskip("playwright.sync_api")

_FLAGS = "gpu quic background-networking component-update sync"


@pytest.fixture(scope="package")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    path = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, names)), None)
    if path is None:
        pytest.fail("The browser tests need Chromium. Run `make chromium`, or set CHROMIUM to its path.")
    sync_api.expect.set_options(timeout=60_000)
    with sync_api.sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in _FLAGS.split())]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    yield page
    page.context.close()


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    from tests.browser.jupyter import Server

    server = Server(tmp_path_factory.mktemp("jupyter"))
    yield server
    server.stop()
