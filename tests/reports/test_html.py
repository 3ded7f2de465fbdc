"""The page, in Chromium."""

from dataclasses import replace

import numpy as np
import pytest

import parity
from parity.backend import Provenance
from parity.commands.history.changes import with_changes
from parity.core.results import Blame, Culprit, Drift, Effect, Run
from parity_reports import blame_page
from parity_reports.cells import news_first
from parity_reports.html import render


@pytest.fixture(scope="module")
def results():
    def naive(x):
        return np.log(1 + np.exp(x))

    found = parity.check(["numpy", "ort", naive], ["softplus", "elu"], dtype=["float32", "float16"])
    return replace(found, results=tuple(replace(result, ns=1.25) for result in found.results))


def cell(page, name):
    return page.locator(f'#matrix .cell[aria-label^="{name}:"]')


def shown(page):
    return [button.get_attribute("aria-label") for button in page.locator("#matrix .cell").all()]


@pytest.mark.slow
def test_the_verdict_is_on_top_even_without_javascript(open_page, results):
    page = open_page(results, java_script_enabled=False)
    assert page.inner_text("h1").endswith("FAIL")
    assert page.locator(".items li").first.inner_text().startswith("SERIOUS")


@pytest.mark.slow
def test_the_top_names_the_worst_backend_and_where_to_begin(open_page, results):
    page = open_page(results)
    assert page.inner_text("#worst").startswith("naive")
    assert "SERIOUS" in page.inner_text("#first")
    assert "no earlier run" in page.inner_text("#earlier")


def test_a_pass_beside_known_findings_says_what_it_means(open_page, tmp_path):
    parity.check(np.tanh, "relu", save_baseline=tmp_path / "known")
    page = open_page(parity.check(np.tanh, "relu", baseline=tmp_path / "known"))
    assert page.inner_text("h1").endswith("PASS")
    assert "nothing is new or worse" in page.inner_text("#meaning")


def test_a_known_fault_stands_before_what_is_tolerated(tmp_path):
    def kernel(x):
        return np.where(x < 0, -x, np.tanh(x) * np.float32(1 + 2**-20))

    options = {"inputs": [-1, 1], "direction": "forward", "conditions": False}
    parity.check(kernel, "tanh", save_baseline=tmp_path / "known", **options)
    (result,) = parity.check(kernel, "tanh", baseline=tmp_path / "known", **options).results
    assert [finding.standing for finding in news_first(result)] == ["KNOWN", None]


def test_filters_narrow_the_matrix_and_live_in_the_address(open_page, results):
    page = open_page(results)
    assert len(shown(page)) == 24
    for name, value in {"backend": "naive", "activation": "elu", "impact": "serious"}.items():
        page.select_option(f"#{name}", value)
    narrowed = shown(page)
    assert [label.split()[:2] for label in narrowed] == [["naive", "elu"]] * 2
    page.reload()
    assert shown(page) == narrowed
    page.select_option("#grade", "accurate")
    assert not page.is_visible("#matrix")
    page.go_back()
    assert shown(page) == narrowed


@pytest.mark.slow
def test_back_returns_from_a_cell_whose_link_holds_in_another_run(open_page, results):
    page = open_page(results)
    cell(page, "ort elu float16 forward").click()
    address = "#" + page.url.partition("#")[2]
    page.go_back()
    assert not page.is_visible("dialog")
    fewer = replace(results, results=tuple(r for r in results.results if r.backend == "ort"))
    title = open_page(fewer, address=address).inner_text("#detail-title")
    assert title.startswith("ort elu float16 forward")
    other = replace(results, results=results.results[:1])
    assert "no cell ort/elu" in open_page(other, address=address).inner_text("#missing")


def test_a_cell_shows_the_figure_that_decided_its_grade(open_page):
    def loses_nan(x):
        return np.where(x > 0, x, 0)

    page = open_page(parity.check([loses_nan, "numpy"], ["relu", "gelu"], direction="forward"))
    assert "0 for NaN" in cell(page, "loses_nan relu float32 forward").inner_text()
    assert "of allowance" in cell(page, "numpy gelu float32 forward").inner_text()


def test_infinite_outputs_are_on_the_plot_which_has_a_key(open_page, results):
    page = open_page(results)
    cell(page, "naive softplus float32 forward").click()
    assert "got ±∞" in page.locator(".plot text").all_text_contents()
    assert page.locator(".plot .found .span").count()
    assert "allowance" in page.inner_text("#figure .legend")


@pytest.mark.parametrize(
    ("name", "axis"), [("softmax", "position along axis"), ("lstm", ("step", "unit"))]
)
@pytest.mark.slow
def test_a_tensor_ops_sample_is_told_and_drawn_in_its_own_terms(open_page, name, axis):
    found = parity.check("ort", name, direction="forward", conditions=False, max_ulp=0)
    page = open_page(found)
    page.locator("#matrix .cell").click()
    assert found.findings[0].worst.place.about in page.inner_text(".sample")
    assert any(text.startswith(axis) for text in page.locator(".plot text").all_text_contents())


def test_it_works_by_keyboard_and_a_command_can_be_copied(open_page, results):
    page = open_page(results, permissions=["clipboard-read", "clipboard-write"])
    page.focus("#order")
    for key in ("Tab", "ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    second_row = page.locator("#matrix tbody tr").nth(1).locator(".cell").nth(1)
    name = second_row.get_attribute("aria-label").partition(":")[0]
    assert page.inner_text("#detail-title").startswith(name)
    page.locator("dialog .command button").first.press("Enter")
    page.wait_for_selector("text=Copied")
    copied = page.evaluate("navigator.clipboard.readText()")
    assert copied == page.locator("dialog pre").first.inner_text()
    page.keyboard.press("Escape")
    assert page.evaluate("document.activeElement.ariaLabel").startswith(name)


def test_the_matrixs_header_stays_in_view(open_page, results):
    page = open_page(results)
    page.set_viewport_size({"width": 1100, "height": 300})
    page.locator("#matrix tbody tr").last.scroll_into_view_if_needed()
    assert page.locator("#matrix thead th").first.bounding_box()["y"] == 0


def test_a_cell_opens_its_plot_findings_provenance_and_command(open_page, results):
    page = open_page(results)
    assert "1.2\N{NO-BREAK SPACE}ns" in cell(page, "ort elu float32 forward").inner_text()
    cell(page, "ort elu float32 forward").click()
    words = page.inner_text("dialog")
    for expected in ("onnxruntime 1.", "parity eval elu -", "-b ort", "off by"):
        assert expected in words
    assert page.locator(".plot .series").count() == 3
    page.keyboard.press("Escape")
    assert not page.is_visible("dialog")


def test_failing_marks_lie_above_the_allowance_and_accurate_ones_within(open_page, results):
    page = open_page(results)
    cell(page, "ort elu float32 forward").click()
    sides = page.evaluate("""() => {
        const allowance = document.querySelector(".plot .allowance");
        return [...document.querySelector(".plot > .series:last-of-type").children].map((mark) => {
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
    assert len({shape.get_attribute("d") for shape in page.locator(".backends path").all()}) == 3


def test_it_fits_a_phone_in_dark_mode(open_page, odd_results):
    page = open_page(odd_results, width=360, color_scheme="dark")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(16, 20, 26)"
    boxes = [element.bounding_box() for element in page.locator("#matrix .cell").all()]
    assert max(box["x"] + box["width"] for box in boxes) <= 360
    page.locator("#matrix .cell").first.click()
    assert page.eval_on_selector("dialog", "(d) => d.scrollWidth <= d.clientWidth")


def test_a_users_words_stay_text_and_only_a_web_address_becomes_a_link(open_page, odd_results):
    page = open_page(odd_results)
    assert "</script><img src=x onerror=alert(1)>" in page.inner_text("#matrix thead")
    page.locator('#matrix .cell.wrong[aria-label*=" relu float32"]').click()
    assert "<i>x</i>" in page.inner_text("dialog")
    assert page.locator("img, i, header b").count() == 0
    links = page.locator("dialog .findings a:not(.permalink)").all()
    assert [link.get_attribute("href") for link in links] == ["https://example.org/1"]


@pytest.mark.slow
def test_a_vast_run_stays_under_5_mb_and_keeps_every_cell(open_page, vast_results):
    assert len(render(vast_results).encode()) < 5_000_000
    page = open_page(vast_results)
    assert page.locator("#matrix .cell").count() == 3000
    assert "To keep this page small" in page.inner_text("main")
    assert "in the JSON" not in page.content()


def test_a_figure_belongs_to_the_input_beside_it(open_page):
    shares = {0.01: 2e-6, 20: 2.6e-5, -80: 1e-4}

    def kernel(x):
        off = np.select([x == np.float32(at) for at in shares], list(shares.values()))
        return (np.exp(x.astype(float)) * (1 + off)).astype(x.dtype)

    options = {"direction": "forward", "inputs": list(shares), "fail_on": "imprecise"}
    page = open_page(parity.check(kernel, "exp", **options))
    figure, where = cell(page, "kernel exp float32 forward").locator("small").all_inner_texts()
    x = float(where.split()[-1])
    due = np.exp(x) * shares[x] / (np.spacing(np.float32(np.exp(x))) if "ULP" in figure else 1)
    assert float(figure.split()[2]) == pytest.approx(due, rel=0.05)


def test_the_counts_on_top_agree_with_the_lists_and_the_matrix(open_page, tmp_path):
    def at(*places):
        return lambda x: np.where(np.isin(x, places), 99, np.maximum(x, 0))

    options = {"dtype": ["float16", "float32"], "direction": "forward"}
    before = parity.check(at(3), "relu", save_baseline=tmp_path / "b", **options)
    now = parity.check(at(1, 7, 12), "relu", baseline=tmp_path / "b", **options)
    page = open_page(with_changes(now, before))
    assert page.inner_text("#story").startswith("2 cells fail")
    assert page.inner_text("header").count("2 cells NEW, 2 FIXED") == 2
    assert [page.locator(f"main .items .tag.{tag}").count() for tag in ("new", "fixed")] == [2, 2]
    for link in page.locator("#backends td a").all():
        link.click()
        assert len(shown(page)) == int(link.inner_text())


def test_a_link_shows_its_finding_and_a_filter_its_result(open_page, results):
    page = open_page(results)
    page.locator(".items a").last.evaluate("(link) => link.click()")
    assert 0 <= page.locator(".findings .chosen").bounding_box()["y"] < 800
    page.click("#close")
    page.evaluate("scrollTo(0, 0); location.hash = 'backend=ort'")
    page.wait_for_function("() => scrollY > 0")
    assert page.locator("#matrix .cell").first.bounding_box()["y"] < 800


@pytest.mark.slow
def test_every_verdict_fits_320_px(open_page, results, odd_results):
    runs = [results, odd_results, parity.check("numpy", "relu"), parity.check(np.sum, "relu")]
    runs += [parity.compare("numpy", "ort", "relu", inputs=[1]), parity.check(np.exp, "softmax")]
    pages = [open_page(run, width=320) for run in runs]
    assert {page.inner_text("h1")[2:] for page in pages} == {"FAIL", "PASS", "UNANSWERED", "MATCH"}
    assert {page.evaluate("document.documentElement.scrollWidth") for page in pages} == {320}


@pytest.mark.parametrize(("nodes", "culprits"), [(5, [4]), (600, [3, 300, 599]), (9, [])])
@pytest.mark.slow
def test_blames_culprits_and_limit_are_in_view_on_a_phone(browser, nodes, culprits):
    run = Run("m.onnx", "ort", Provenance())
    effect = Effect("", "y", 8, changed=8, max_change=0.32 * bool(culprits), scale=1)
    blame = Blame(
        run,
        run,
        (effect,),
        1e-3,
        culprits=tuple(
            Culprit((f"n{at}",), "Gelu", "variant", "why", "use erf") for at in culprits
        ),
        steps=tuple(Drift(f"n{at}", 1e-7 * (1 + at), 1e-7) for at in range(nodes)),
    )
    page = browser.new_page(viewport={"width": 360, "height": 800})
    page.set_content(blame_page.render(blame))
    boxes = [element.bounding_box() for element in page.locator(".culprit, #limit, #end").all()]
    assert len(boxes) == len(culprits) + 2
    assert all(box["x"] >= 0 and box["x"] + box["width"] <= 360 for box in boxes)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert f"by {page.text_content('#end')} of" in page.inner_text("header")
    assert ("use erf" in page.inner_text("header")) == bool(culprits)
    page.press("summary", "Enter")
    assert page.locator("details td:visible").count() == 3 * nodes
    page.close()
