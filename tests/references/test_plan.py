"""A pass means that the whole plan ran, however slow the kernel or however real the example."""

import itertools
import json
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from small_checks import logged, outcome, rows_of

import parity
from parity.references.values import CHANGES
from parity_reports import json as json_report
from parity_reports.terminal import render

pytestmark = pytest.mark.usefixtures("no_search")


def softmax(x):
    return x.softmax(-1)


def softmax_without_its_maximum(x):
    return x.exp() / x.exp().sum(-1, keepdim=True)


def test_the_calls_are_the_same_in_every_run_and_those_of_a_shape_come_together():
    (first, calls), (second, again) = logged(softmax), logged(softmax)
    found = parity.check([first, second], reference=softmax, inputs=rows_of)
    assert [x.numpy().tobytes() for x in calls] == [x.numpy().tobytes() for x in again]
    assert calls[0][0, 0] == np.float32(np.random.default_rng(0).standard_normal())

    shapes = [shape for shape, _ in itertools.groupby(x.shape for x in calls)]
    assert (shapes[0], len(set(shapes))) == ((2, 16), len(shapes))
    assert found.results[0].shapes == len(shapes) <= 32
    assert {width for _, width in shapes} >= {1, 2, 3, 17, 48, 127, 257, 1025, 4111}
    assert any(x.shape[1] == 4111 and x[:, :2055].isneginf().all() for x in calls)
    assert any(x.abs().max() > 1e30 for x in calls)
    assert any(0 < x.abs().max() < 1e-30 for x in calls)


def test_the_verdict_counts_the_calls_and_the_shapes():
    kernel, calls = logged(torch.tanh)
    found = parity.check(kernel, reference=torch.tanh, inputs=rows_of, conditions=False)
    (result,) = found.results
    assert (result.calls, result.shapes) == (len(calls), len({x.shape for x in calls}))
    assert f"{result.calls} calls at {result.shapes} shapes" in render(found).splitlines()[0]


def test_a_kernel_that_is_slow_to_start_gets_its_layouts():
    calls = itertools.count()

    def reads_w_as_dense(x, w):
        time.sleep(0.6 if next(calls) == 0 else 0)
        return x * w.as_strided(w.shape, (1,))

    inputs = torch.randn(3, 8), torch.randn(8)
    found = parity.check(reads_w_as_dense, reference=torch.mul, inputs=inputs, timeout=1)
    assert {finding.when for finding in found.findings} == {"strided"}


@pytest.mark.slow
def test_a_matmul_that_compiles_for_each_shape_gets_every_shape(cli, kernel_file):
    """Each first call takes longer than the timeout."""
    kernel_file("""
        import time, torch
        seen = set()
        def example(m=8, k=64, n=8): return torch.randn(m, k), torch.randn(k, n)
        def plain(a, b): return a @ b
        def fused(a, b):
            time.sleep(0 if (shape := (a.shape, b.shape)) in seen or len(seen) > 3 else 1.2)
            seen.add(shape)
            end = -1 if a.shape[1] % 64 == 1 and a.shape[1] > 1 else None
            return a[:, :end] @ b[:end]
    """)
    named = "--reference=k.py:plain", "--inputs=k.py:example", "--timeout=1", "--json=-"
    run = cli("check", "k.py:fused", *named)
    assert (run.status, run.json["results"][0]["shapes"] > 25) == (1, True)


@settings(max_examples=3)
@given(st.sets(st.integers(0, 40), min_size=1, max_size=3))
def test_a_delay_in_the_kernel_changes_no_result(delayed):
    def results(delayed):
        calls = itertools.count()

        def kernel(x):
            time.sleep(0.02 if next(calls) in delayed else 0)
            return softmax_without_its_maximum(x)

        found = parity.check(kernel, reference=softmax, inputs=rows_of, quick=True, timeout=0.001)
        return json.loads(json_report.render(found))["results"]

    assert results(delayed) == results(())


FAULTS = {
    "no maximum": softmax_without_its_maximum,
    "a maximum that starts at 0": lambda x: F.normalize(
        (x - x.amax(-1, True).clamp(min=0)).exp(), 1, -1, eps=0
    ),
    "padding of zeros": lambda x: softmax(F.pad(x, (0, -x.shape[1] % 16)))[:, : x.shape[1]],
    "the last column left out of the maximum": lambda x: F.normalize(
        (x - x[:, : max(x.shape[1] - 1, 1)].amax(-1, True)).exp(), 1, -1, eps=0
    ),
    "the first block's maximum alone": lambda x: F.normalize(
        (x - x[:, :128].amax(-1, True)).exp(), 1, -1, eps=0
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
@settings(max_examples=3)
@given(
    rows=st.sampled_from([2, 64, 512]),
    width=st.sampled_from([16, 768, 2048]),
    fill=st.sampled_from([None, -torch.inf, -1e4]),
)
def test_a_fault_that_a_small_example_shows_fails_on_a_larger_or_masked_one(
    fault, rows, width, fill
):
    def example(rows=rows, width=width):
        x = torch.randn(rows, width)
        return x if fill is None or width < 2 else x.index_fill(1, torch.tensor(width - 1), fill)

    assert outcome(FAULTS[fault], softmax, example, conditions=False) == 1


def test_one_infinity_in_the_example_takes_no_hard_value_away():
    x = (
        torch.linspace(-2, 2, 32)
        .reshape(4, 8)
        .index_put((torch.tensor(0), torch.tensor(3)), torch.tensor(-torch.inf))
    )
    assert [outcome(f, softmax, (x,)) for f in (softmax, softmax_without_its_maximum)] == [0, 1]


@pytest.mark.parametrize("kind", ["boolean", "additive"])
def test_a_mask_hides_no_fault_in_the_places_that_it_masks(kind):
    keep = torch.arange(8).expand(2, 8) < 6
    mask = keep if kind == "boolean" else torch.zeros(2, 8).masked_fill(~keep, -torch.inf)

    def plain(x, mask):
        return softmax(x.masked_fill(~mask, -torch.inf) if kind == "boolean" else x + mask)

    def without_the_last(x, mask):
        return F.pad(plain(x[:, :-1], mask[:, :-1]), (0, 1))

    inputs = torch.randn(2, 8), mask
    assert [outcome(f, plain, inputs) for f in (plain, without_the_last)] == [0, 1]


@pytest.mark.slow
def test_a_kernel_that_takes_one_large_shape_gets_the_hard_values_there():
    def fixed(kernel):
        def asserting(x):
            assert x.shape == (512, 1024)
            return kernel(x)

        return asserting

    def example(rows=512, width=1024):
        return torch.randn(rows, width)

    kernels = [fixed(softmax), fixed(softmax_without_its_maximum)]
    found = parity.check(kernels, reference=softmax, inputs=example, conditions=False)
    assert [found.outcome(result) for result in found.results] == ["passed", "failed"]
    assert found.results[0].cases >= len(CHANGES)


@pytest.mark.slow
def test_capped_padding_is_found_at_a_real_vocabulary(kernel_file, cli):
    source = (Path(__file__).parents[2] / "examples/fused/loss.py").read_text()
    kernel_file(source.replace("rows=8, classes=1024", "rows=32, classes=128_256"))
    named = "--reference=k.py:plain", "--inputs=k.py:example", "--direction=forward", "--json=-"
    run = cli("check", "k.py:fused", "k.py:mended", *named)
    assert [result["status"] for result in run.json["results"]] == ["wrong", "accurate"]


@pytest.mark.parametrize(
    ("takes", "words"),
    [
        (lambda n: n % 16 == 0, "widths that are no multiple of 16"),
        (lambda n: n & (n - 1) == 0, "widths that are no power of two"),
        (lambda n: n <= 64, "widths from 65 up"),
        (lambda n: n == 32, "widths other than 32"),
    ],
)
def test_a_refusal_costs_only_its_size_and_is_told_in_a_line(takes, words):
    def refusing(kernel):
        def asserting(x):
            assert takes(x.shape[1]), f"not {x.shape[1]}"
            return kernel(x)

        return asserting

    def example(rows=2, width=32):
        return torch.randn(rows, width)

    in_the_first_rows = refusing(lambda x: softmax(x) * (torch.arange(len(x)) < 200)[:, None])
    kernels = [refusing(softmax), refusing(softmax_without_its_maximum), in_the_first_rows]
    found = parity.check(kernels, reference=softmax, inputs=example, conditions=False)
    assert [found.outcome(result) for result in found.results] == ["passed", "failed", "failed"]
    assert found.results[0].uncovered == (f"it refuses {words}",)
    assert len(found.results[0].untried) == 1


def test_a_kernel_of_whole_vectors_still_gets_a_ragged_and_a_long_width():
    def in_blocks_of_64(x):
        assert x.shape[1] % 16 == 0
        return softmax(F.pad(x, (0, -x.shape[1] % 64)))[:, : x.shape[1]]

    def in_one_block(x):
        assert x.shape[1] % 16 == 0
        return F.pad(softmax(x[:, :4096]), (0, max(x.shape[1] - 4096, 0)))

    for kernel in (in_blocks_of_64, in_one_block):
        assert outcome(kernel, softmax, lambda width=64: torch.randn(2, width)) == 1


@pytest.mark.parametrize(("error", "status"), [(ValueError, 0), (IndexError, 1), (MemoryError, 2)])
def test_values_may_be_refused_only_on_purpose(error, status):
    def kernel(x):
        if x.abs().max() > 1000:
            raise error("too large")
        return x.tanh()

    assert outcome(kernel, torch.tanh, (torch.randn(2, 8),)) == status


def test_the_quick_plan_is_a_part_of_the_full_one_with_one_long_size():
    (quick, few), (full, many) = logged(softmax), logged(softmax)
    found = parity.check(quick, reference=softmax, inputs=rows_of, quick=True)
    parity.check(full, reference=softmax, inputs=rows_of)
    assert len(few) < len(many) / 3
    assert {x.shape for x in few} < {x.shape for x in many}
    assert len({x.shape for x in few if max(x.shape) > 1000}) == 1
    assert (found.passed, found.results[0].uncovered) == (True, ("the quick plan",))
    for fault in FAULTS.values():
        assert outcome(fault, softmax, rows_of, quick=True) == 1


@pytest.mark.slow
def test_a_reference_that_loops_over_a_size_gets_it_long_but_not_as_long():
    def looped(x):
        return torch.stack([(column.tanh() * 2 + 1).square() - 1 for column in x.T], 1)

    def whole(x):
        return (x.tanh() * 2 + 1).square() - 1

    longest = []
    for reference in (looped, whole):
        kernel, calls = logged(whole)
        assert (
            outcome(kernel, reference, lambda width=1024: torch.randn(2, width), quick=False) == 0
        )
        longest.append(max(x.shape[1] for x in calls))
    assert 1024 < longest[0] < longest[1]


def test_a_reference_that_branches_on_its_values_is_traced_for_each():
    def plain(x):
        return x.clamp(max=9) if (x > 50).any() else x.tanh()

    assert [outcome(f, plain, (torch.randn(2, 8),)) for f in (plain, torch.tanh)] == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize("whose", ["plain", "fused"])
def test_a_hang_of_either_side_ends_the_run_unanswered(cli, kernel_file, whose):
    kernel_file(f"""
        import torch
        def example(width=8): return torch.randn(2, width)
        def plain(x): return x.tanh()
        def fused(x): return x.tanh()
        def {whose}(x):
            while x.shape[1] == 3: pass
            return x.tanh()
    """)
    run = cli(
        "check", "k.py:fused", "--reference=k.py:plain", "--inputs=k.py:example", "--timeout=0.3"
    )
    assert (run.status, "hung" in run.out + run.err) == (2, True)


@pytest.mark.slow
def test_an_illegal_access_that_cublas_reports_is_blamed_on_its_own_call(cli, kernel_file):
    kernel_file("""
        import torch
        spoilt = []
        def example(width=8): return torch.randn(2, width)
        def plain(x): return x.tanh()
        def fused(x):
            if spoilt:
                raise RuntimeError("CUDA error: an illegal memory access was encountered")
            if x.shape[1] == 17:
                spoilt.append(True)
                raise RuntimeError("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling gemm")
            return x.tanh()
    """)
    run = cli("check", "k.py:fused", "--reference=k.py:plain", "--inputs=k.py:example", "--json=-")
    findings = {(f["case"], f["cause"]) for f in run.json["results"][0]["findings"]}
    assert (run.status, findings) == (1, {("width-17", "crash")})


def test_progress_names_the_call_and_counts_those_left(monkeypatch):
    shown = []

    class Watched(parity.io.progress.Progress):
        def __setattr__(self, name, value):
            super().__setattr__(name, value)
            shown.extend([value] if name == "doing" else [])

    monkeypatch.setattr("parity.engine.run.Progress", Watched)
    parity.check(torch.tanh, reference=torch.tanh, inputs=rows_of, quick=True)
    left = [int(words.rpartition("(")[2].split()[0]) for words in shown[2:]]
    assert (left == sorted(left, reverse=True), left[-1] <= 1) == (True, True)
    assert any("width=257" in words for words in shown)
