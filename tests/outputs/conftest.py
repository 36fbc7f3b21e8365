import shutil

import pytest


@pytest.fixture(scope="session")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program)
        yield chromium
        chromium.close()


@pytest.fixture
def open_page(browser):
    """Shows HTML in Chromium, and fails the test if the page asks the network for anything."""
    requests, contexts = [], []

    def show(html, **options):
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.set_content(html)
        return page

    yield show
    for context in contexts:
        context.close()
    assert requests == []
