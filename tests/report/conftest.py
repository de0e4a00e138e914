from pathlib import Path

import pytest


@pytest.fixture
def show(browser):
    def opened(path, **options):
        page = browser.new_page(**options)
        page.goto(Path(path).resolve().as_uri())
        return page

    yield opened
    for context in browser.contexts:
        context.close()
