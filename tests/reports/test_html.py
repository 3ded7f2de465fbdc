"""The page, in Chromium."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import parity
from parity_reports.html import render


@pytest.fixture(scope="module")
def browser(need):
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    need("chromium", present=bool(program))
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_page(browser, tmp_path):
    """Opens a report with no network, and fails the test on any error, alert or request."""
    trouble = []

    def open_page(results, width=1100, **options):
        path = tmp_path / "index.html"
        path.write_text(render(results))
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True, **options)
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda message: trouble.append(message))
        page.on("request", lambda r: r.url.startswith(path.as_uri()) or trouble.append(r.url))
        page.goto(path.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert trouble == []


@pytest.fixture(scope="module")
def results():
    def naive(x):
        return np.log(1 + np.exp(x))

    found = parity.check(["numpy", "ort", naive], ["softplus", "elu"], dtype=["float32", "float16"])
    return replace(found, results=tuple(replace(result, ns=1.25) for result in found.results))


def cell(page, name):
    return page.locator(f'#matrix button[aria-label^="{name}:"]')


def test_the_verdict_is_on_top_even_without_javascript(open_page, results):
    page = open_page(results, java_script_enabled=False)
    assert page.inner_text("h1").endswith("FAIL")
    assert page.locator(".items li").first.inner_text().startswith("WRONG")


def test_filters_narrow_the_matrix(open_page, results):
    page = open_page(results)
    assert page.locator("tbody tr").count() == 4
    page.select_option("#dtype", "all")
    assert page.locator("tbody tr").count() == 8
    page.select_option("#direction", "gradient")
    page.select_option("#grade", "accurate")
    assert page.locator("tbody button").count() == page.locator("tbody tr").count() == 4
    page.select_option("#grade", "wrong")
    assert page.is_visible("#nothing")


def test_a_cell_opens_its_plot_findings_provenance_and_command(open_page, results):
    page = open_page(results)
    assert "1.2\N{NO-BREAK SPACE}ns" in cell(page, "ort elu float32 forward").inner_text()
    cell(page, "ort elu float32 forward").click()
    words = page.inner_text("dialog")
    for expected in ("onnxruntime 1.", "parity eval elu -", "-b ort", "digits right"):
        assert expected in words
    assert page.locator(".plot .series").count() == 3
    page.keyboard.press("Escape")
    assert not page.is_visible("dialog")


def test_failing_marks_lie_above_the_allowance_and_accurate_ones_within(open_page, results):
    page = open_page(results)
    cell(page, "ort elu float32 forward").click()
    sides = page.evaluate("""() => {
        const allowance = document.querySelector(".plot .allowance");
        return [...document.querySelector(".plot .series:last-of-type").children].map((mark) => {
            const {e: x, f: y} = mark.transform.baseVal[0].matrix;
            const inside = (dy) =>
                [-0.1, 0.1].some((dx) => allowance.isPointInFill(new DOMPoint(x + dx, y + dy)));
            if (mark.getAttribute("fill") !== "none") return ["failing", !inside(-0.5)];
            return ["accurate", inside(-0.5) || inside(0.5)];
        });
    }""")
    assert {tuple(side) for side in sides} == {("accurate", True), ("failing", True)}


def test_an_item_on_top_links_to_its_cell(open_page, results):
    page = open_page(results)
    link = page.locator(".items a").first
    link.click()
    page.wait_for_selector("dialog[open]")
    assert page.inner_text("#detail-title").startswith(link.inner_text())


def test_grades_and_backends_differ_in_more_than_colour(open_page, results):
    page = open_page(results)
    assert "✕ wrong" in cell(page, "naive elu float32 forward").inner_text()
    cell(page, "numpy elu float32 forward").click()
    assert len({shape.get_attribute("d") for shape in page.locator(".legend path").all()}) == 3


def test_it_fits_a_phone_in_dark_mode(open_page, odd_results):
    page = open_page(odd_results, width=360, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(16, 20, 26)"
    page.locator("#matrix button").first.click()
    assert page.eval_on_selector("dialog", "(d) => d.scrollWidth <= d.clientWidth")


def test_a_users_words_stay_text_and_only_a_web_address_becomes_a_link(open_page, odd_results):
    page = open_page(odd_results)
    assert "</script><img src=x onerror=alert(1)>" in page.inner_text("thead")
    page.locator("#matrix button").first.click()
    assert "<i>x</i>" in page.inner_text("dialog")
    assert page.locator("img, i, header b").count() == 0
    links = page.locator("dialog .items a").all()
    assert [link.get_attribute("href") for link in links] == ["https://example.org/1"]


@pytest.mark.slow
def test_a_vast_run_stays_under_5_mb_and_keeps_every_cell(open_page, vast_results):
    assert len(render(vast_results).encode()) < 5_000_000
    page = open_page(vast_results)
    assert page.locator("#matrix button").count() == 3000
    assert "To keep this page small" in page.inner_text("main")
