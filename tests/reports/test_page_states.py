"""What the pages say in each state of a run, and how they fit a phone. They run in Chromium."""

import json
import shlex
from dataclasses import replace

import numpy as np
import pytest

import parity
from parity.backend import Provenance
from parity.commands.history.changes import with_changes
from parity.core import registry
from parity.core.results import Blame, Culprit, Drift, Effect, Extent, Run, Survival
from parity_reports import html, markdown

PHONE = 320
FEW = {"direction": "forward", "conditions": False, "inputs": [-3, 1, 12, 100, 1e30]}
MARKUP = "<img src=x onerror=alert(1)>"
BROKEN_NUMBERS = r"""(root) => {
    const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
    const numbers = [];
    while (walker.nextNode()) {
        const node = walker.currentNode;
        for (const match of node.data.matchAll(/(?<![\w.])-?\d[\d.]*(e[-+]\d+)?\b/g)) {
            const range = new Range();
            range.setStart(node, match.index);
            range.setEnd(node, match.index + match[0].length);
            if (node.parentElement.checkVisibility()) numbers.push(range);
        }
    }
    const lines = (range) => new Set([...range.getClientRects()].map((box) => box.top)).size;
    const broken = [];
    for (let width = 280; width < 400; width += 8) {
        root.style.width = `${width}px`;
        broken.push(...numbers.filter((range) => lines(range) > 1).map(String));
    }
    return broken;
}"""
FUSED = """
import torch

def example():
    return (torch.randn(4, 8),)

def plain(x):
    return torch.tanh(x) / 100

def offset(x):
    return plain(x) + 3e-6

def dense_only(x):
    return plain(x) + (0 if x.is_contiguous() else 1)
"""


def relu_off_by(errors, name="kernel"):
    """A relu that adds an error at each of these inputs."""

    def kernel(x):
        added = np.select([x == np.float32(at) for at in errors], list(errors.values()))
        return (np.maximum(x, 0) + added).astype(x.dtype)

    kernel.__name__ = name
    return kernel


def labels(page):
    """The names of the cells that the matrix shows."""
    cells = page.locator("#matrix .cell").all()
    return [cell.get_attribute("aria-label").partition(": ")[0] for cell in cells]


def beside(page, within, label):
    return page.inner_text(f'{within} dt:text-is("{label}") + dd')


def item(page, tag):
    return page.locator(f"main .items li:has(.tag.{tag})").first


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    """Two runs. In the second, faults are worse and gone, a gradient is lost, and relu6 is new."""
    baseline = tmp_path_factory.mktemp("nights") / "known"
    first = parity.check(
        relu_off_by({-3: 0.5, 1: 0.01, 12: 1}),
        "relu",
        grad=lambda x, y, dy: np.where(np.isnan(x), x, dy * (x > 0)),
        conditions=False,
        save_baseline=baseline,
    )
    kernel = relu_off_by({-3: 0.5, 1: 0.5})
    second = parity.check(kernel, ["relu", "relu6"], conditions=False, baseline=baseline)
    return first, second


@pytest.fixture(scope="module")
def tonight(nights):
    first, second = nights
    return with_changes(second, first)


@pytest.fixture(scope="module")
def graver_and_milder():
    """One cell with a serious, an edge and a minor finding, and one with only a minor one."""
    mixed = relu_off_by({1: 1, 12: 1e-5, 1e30: 1e30}, "mixed")
    return parity.check([mixed, relu_off_by({12: 1e-5}, "mild")], "relu", **FEW)


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    pytest.importorskip("torch")
    path = tmp_path_factory.mktemp("fused") / "k.py"
    path.write_text(FUSED)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path.parent)
        kernels = ["k.py:offset", "k.py:dense_only"]
        return parity.check(kernels, reference="k.py:plain", inputs="k.py:example", quick=True)


@pytest.fixture(scope="module")
def blame():
    """Six culprits, of which the first three are neighbours."""
    run = Run("m.onnx", "ort", Provenance())
    names = [f"/encoder/layer.{at}/intermediate/{MARKUP}" for at in range(60)]
    output = Effect("", "last_hidden_state_of_the_encoder", 8, 8, max_change=3.21e-5, scale=1.23e-4)
    culprits = (
        Culprit((names[at],), "Gelu", "variant", "off by 4.73e-04 at -2.6987654", "use erf")
        for at in (3, 4, 5, 20, 40, 59)
    )
    extent = Extent(names[3], names[3], "Gelu", 1234567.0, 0.05, "overflow")
    return Blame(
        run,
        run,
        (output,),
        1e-3,
        culprits=tuple(culprits),
        steps=tuple(Drift(name, 1.2e-5 * (1 + at), 1.2e-7) for at, name in enumerate(names)),
        survival=Survival("float16", extent, (extent,), ()),
    )


def test_a_pass_has_nothing_to_look_at(open_page):
    page = open_page(parity.check(lambda x: np.maximum(x, 0), "relu", **FEW), PHONE)
    assert page.inner_text("header.good h1").endswith("PASS")
    assert page.locator("#first, #story, .items, #backends td a").count() == 0
    page.click(".cell.accurate")
    assert page.is_visible(".plot")
    assert page.locator(".findings").count() == 0


def test_no_answer_is_told_apart_from_a_failure(open_page):
    page = open_page(parity.check([np.sum, relu_off_by({1: 1})], "relu", **FEW), PHONE)
    assert page.inner_text("header.bad h1").endswith("UNANSWERED")
    ungraded, failed = page.inner_text("#story").split(". ")
    assert ungraded.startswith("1 cell could not be graded: sum")
    assert failed.startswith("1 cell fails: kernel")
    assert "shape" in page.inner_text(".cell.error")
    page.click("#first a")
    assert "shape" in beside(page, "dialog", "Reason")


def test_a_cell_is_counted_once_under_its_gravest_finding(open_page, graver_and_milder):
    impacts = {finding.impact for finding in graver_and_milder.results[0].findings}
    assert impacts == {"serious", "edge", "minor"}
    page = open_page(graver_and_milder)
    rows = [row.split()[:4] for row in page.locator("#backends tbody tr").all_inner_texts()]
    assert rows == [["mixed", "1", "0", "0"], ["mild", "0", "0", "1"]]
    assert page.inner_text("#worst") == "mixed: 1 cell serious."
    page.select_option("#impact", "minor")
    assert labels(page) == ["mild relu float32 forward"]


def test_worse_fixed_and_lost_each_lead_to_what_happened(open_page, tonight):
    page = open_page(tonight)
    item(page, "worse").locator("a").first.click()
    assert "WORSE at x = 1: got 1.5" in page.inner_text(".chosen")
    page.click("#close")
    item(page, "fixed").locator("a").click()
    assert beside(page, "dialog", "Fixed").endswith("at 12")
    page.click("#close")
    item(page, "lost").locator("a").click()
    assert page.inner_text("#detail-title").startswith("kernel relu float32 gradient")
    assert "baseline" in beside(page, "dialog", "Lost")


def test_each_standing_has_a_filter(open_page, tonight):
    page = open_page(tonight)
    cells = dict.fromkeys(["KNOWN", "WORSE", "FIXED"], "relu float32 forward")
    cells |= {"LOST": "relu float32 gradient", "ADDED": "relu6 float32 forward"}
    for standing, cell in cells.items():
        page.select_option("#standing", standing)
        assert labels(page) == [f"kernel {cell}"]


def test_an_op_that_ran_for_the_first_time_is_told_from_a_regression(open_page, tonight):
    page = open_page(tonight)
    assert "1 failing cell ran for the first time" in page.inner_text("#story")
    assert "kernel ran relu6 for the first time" in page.inner_text("#earlier")
    assert "first time" in item(page, "new").inner_text()
    assert "first time" not in item(page, "worse").inner_text()
    assert "relu6 for the first time" in markdown.render(tonight)


def test_a_first_run_is_named_by_cell_for_an_old_op_and_survives_json(nights):
    first, _ = nights
    now = with_changes(first, replace(first, results=first.results[:1]))
    (change,) = now.changes
    assert (change.kind, "relu float32 gradient" in change.text) == ("ADDED", True)
    assert with_changes(first, first).changes == ()
    stored = registry.load("reports", "json")(now)
    assert json.loads(stored)["changes"][0]["kind"] == "ADDED"
    assert registry.load("readers", "json")(stored.encode()).changes == now.changes


def test_every_finding_has_a_link_that_shows_it_below_the_title_bar(open_page):
    errors = {1: 1.5e-6, 12: 1, 100: 1e-3, -3: 2}
    kernel = relu_off_by(errors, "a_kernel_whose_name_takes_up_several_lines_" * 2)
    results = parity.check(kernel, "relu", direction="forward", conditions=False)
    page = open_page(results, PHONE)
    page.set_viewport_size({"width": PHONE, "height": 400})
    on_top = [link.get_attribute("href") for link in page.locator(".items a").all()]
    page.click(".cell")
    links = [link.get_attribute("href") for link in page.locator(".permalink").all()]
    assert len(links) == len(errors)
    assert on_top == links
    for number, link in reversed(list(enumerate(links, 1))):
        page.evaluate("(link) => { location.hash = link; }", link)
        chosen = page.wait_for_selector(f'.chosen[value="{number}"]').bounding_box()
        bar = page.locator(".bar").bounding_box()
        assert 0 <= chosen["y"] - (bar["y"] + bar["height"]) < 20


def test_a_comparison_gives_both_sides_values_and_a_command_for_both(open_page):
    first, second = relu_off_by({12: 1}, "first"), relu_off_by({100: 3}, MARKUP)
    results = parity.compare(first, second, "relu", **FEW)
    page = open_page(results)
    items = page.inner_text("main .items")
    assert f"{MARKUP} gives 12." in items
    assert "first gives 100." in items
    page.click("#first a")
    assert beside(page, ".chosen", "Mismatch").endswith("gives 103 and first gives 100")
    assert page.locator("img").count() == 0

    def as_named(result):
        return replace(result, provenance=Provenance())

    page = open_page(results.with_results(list(map(as_named, results.results))))
    assert shlex.split(page.inner_text("header pre"))[-4:] == ["-b", "first", "-b", MARKUP]


def test_a_fault_that_needs_gaps_says_so_wherever_it_shows(open_page):
    def kernel(x):
        has_gaps = x.ndim == 2 and x.strides[1] == x.itemsize and not x.flags.c_contiguous
        return np.maximum(x, 0) + x.dtype.type(has_gaps)

    page = open_page(parity.check(kernel, "relu", direction="forward"), PHONE)
    assert "only in some calls" in page.locator("#first .tag").all_inner_texts()
    assert page.inner_text(".cell .needs").startswith("only with gaps between rows")
    assert "at x" not in page.inner_text(".cell")
    page.click(".cell")
    assert "only with gaps between rows" in page.inner_text("#figure .needs")


@pytest.mark.slow
def test_a_fused_kernels_page_shows_its_reference_call_and_command(open_page, fused):
    page = open_page(fused, PHONE)
    assert page.inner_text("#reference") == "k.py:plain, on the example k.py:example"
    assert "k.py:offset against k.py:plain" in page.inner_text("#first")
    assert beside(page, "header", "Smallest call").startswith("x = ")
    commands = [shlex.split(words)[:5] for words in page.locator("pre:visible").all_inner_texts()]
    kernels = ["k.py:offset", "k.py:dense_only"]
    assert commands == [["parity", "check", name, "--reference", "k.py:plain"] for name in kernels]
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE
    page.click("#first a")
    assert "Smallest call" in page.inner_text(".chosen")


@pytest.mark.slow
def test_a_fused_kernels_plot_names_the_layout_that_it_needs(open_page, fused):
    page = open_page(fused)
    cell = page.locator('.cell[aria-label^="k.py:dense_only"]').first
    assert cell.locator(".needs").inner_text().startswith("only ")
    cell.click()
    assert fused.results[1].findings[0].condition in page.inner_text("#figure .needs")


@pytest.mark.slow
def test_the_legends_example_of_a_small_serious_error_is_true(open_page, fused):
    legend = open_page(fused).text_content("#legend")
    assert "3e-6 can be serious in a result that never exceeds 0.01" in legend
    (offset,) = (
        result for result in fused.results if result.backend == "k.py:offset" and result.graded
    )
    assert offset.findings[0].impact == "serious"
    assert offset.max_abs == pytest.approx(3e-6, rel=0.01)


def test_a_shortened_page_says_what_it_left_out(open_page, graver_and_milder, monkeypatch):
    assert "To keep this page small" not in open_page(graver_and_milder).inner_text("main")
    monkeypatch.setattr(html, "_MOST_BYTES", 0)
    page = open_page(graver_and_milder, PHONE)
    assert "To keep this page small" in page.inner_text("main")
    assert len(labels(page)) == 2
    page.click("#first a")
    assert "leaves out 3 " in page.inner_text("#left-out")


def test_no_number_breaks_at_any_width_of_a_phone(open_page, blame):
    results = parity.check(relu_off_by({-3: 1.234567e-6}), "relu", **FEW)
    page = open_page(results, PHONE)
    assert page.eval_on_selector("body", BROKEN_NUMBERS) == []
    page.click(".cell")
    assert page.eval_on_selector("dialog", BROKEN_NUMBERS) == []
    assert open_page(blame, PHONE).eval_on_selector("body", BROKEN_NUMBERS) == []


def test_every_column_of_blames_tables_is_on_a_phones_screen(open_page, blame):
    page = open_page(blame, PHONE)
    page.click("summary")
    tables = page.locator(".scroll").all()
    assert [table.evaluate("(t) => t.scrollWidth - t.clientWidth") for table in tables] == [0] * 3
    assert page.locator('[aria-label="Outputs"] td').last.inner_text() == "0.26"
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE


@pytest.mark.slow
def test_a_models_wide_tables_become_lists_on_a_phone(open_page, cli, tmp_path):
    onnx = pytest.importorskip("onnx")
    source = """<ir_version: 9, opset_import: ["" : 17]>
        net (float[2, 4] x) => (float[2, 4] y) { y = Softplus(x) }"""
    onnx.save(onnx.parser.parse_model(source), tmp_path / "m.onnx")
    stored = cli("model", "m.onnx", "-b", "numpy", "--json", "-").out
    page = open_page(registry.load("readers", "json")(stored.encode()), PHONE)
    assert page.locator(".wide").count()
    for table in page.locator(".scroll").all():
        assert table.evaluate("(t) => t.scrollWidth - t.clientWidth") == 0


def test_several_culprits_are_named_on_top_and_their_numbers_do_not_overlap(open_page, blame):
    page = open_page(blame, PHONE)
    assert page.inner_text("#others").endswith("and 1 more")
    assert MARKUP in page.inner_text("#others")
    assert page.locator("img").count() == 0
    assert page.locator(".rank").all_text_contents() == list("123456")
    tops = sorted(float(rank.get_attribute("y")) for rank in page.locator(".rank").all()[:3])
    assert min(np.diff(tops)) >= 12  # the size of their font
    page.locator("#others a").first.click()
    assert page.inner_text(":target h2").startswith("2. Gelu at /encoder/layer.4/")
