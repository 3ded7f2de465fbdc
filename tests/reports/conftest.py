import shutil
from dataclasses import replace

import numpy as np
import pytest

import parity
from parity.core.results import Blame
from parity_reports import blame_page, html

ODD = "</script><img src=x onerror=alert(1)> a|b `c` *d* [e](f) @g &amp; \x1b[31m\x00\n# h ]]>"


@pytest.fixture(scope="module")
def browser(need):
    """One for each file. Playwright's event loop must end before other tests start their own."""
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    need("chromium", present=bool(program))
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a report with no network, and fails the test on any error, alert or request."""
    trouble = []

    def open_page(results, width=1100, address="", **options):
        path = tmp_path / "index.html"
        path.write_text((blame_page if isinstance(results, Blame) else html).render(results))
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda message: trouble.append(message))
        page.on("request", lambda r: r.url.startswith(path.as_uri()) or trouble.append(r.url))
        page.goto(path.as_uri() + address)
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert trouble == []


@pytest.fixture(scope="session")
def odd_results(tmp_path_factory):
    """A run whose kernel names, error messages and baseline reasons are full of markup."""

    def faulty(x):
        return np.where(x == 3, 4, np.maximum(x, 0))

    def raises(x):
        raise ValueError(ODD)

    faulty.__name__, raises.__name__ = ODD, f"2 {ODD}"
    path = tmp_path_factory.mktemp("odd") / "<b>known"
    parity.check(faulty, "relu", save_baseline=path)
    path.write_text(
        path.read_text().replace("  # ", "  # <i>x</i> https://example.org/1 javascript:f() ")
    )
    return parity.check([faulty, raises], ["relu", "relu6"], baseline=path)


@pytest.fixture(scope="session")
def vast_results(odd_results):
    """Thousands of failing cells, with the longest of names."""
    (result,) = parity.check(np.tanh, "gelu", direction="forward").results
    copies = (
        replace(
            result,
            backend="<" * 60 + str(n % 8),
            cell=replace(result.cell, activation=f"elu:alpha={n // 8}"),
        )
        for n in range(3000)
    )
    return replace(odd_results, results=tuple(copies), baseline=None)
