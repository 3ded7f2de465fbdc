"""Integers, plain numbers and NaN: what an example never varies by itself."""

import pytest
import torch
import torch.nn.functional as F
from small_checks import X, check

QUICK = {"quick": True, "hold": "sizes"}
TARGET = torch.tensor([1, 5, 2])


def cases(found):
    return {finding.scope.case for finding in found.findings}


def counting_ignored_tokens(logits, target):
    return F.cross_entropy(logits, target, reduction="sum") / len(target)


def test_a_constant_that_the_reference_looks_for_is_tried():
    found = check(counting_ignored_tokens, F.cross_entropy, (X, TARGET), **QUICK)
    assert cases(found) == {"target-marked-100"}
    holds = ["sizes", "target=0:"]
    assert check(
        counting_ignored_tokens, F.cross_entropy, (X, TARGET), quick=True, hold=holds
    ).passed


@pytest.mark.parametrize("ends", [(1, 7), (0, 6)])
def test_the_first_and_the_last_valid_index_are_tried(ends):
    def pick(x, index):
        return x.gather(1, index[:, None])

    found = check(lambda x, index: pick(x, index.clamp(*ends)), pick, (X, TARGET), **QUICK)
    assert cases(found) == {"index-ends"}


def loss(logits, target, smoothing, ignore_index, cap, scaled):
    capped = cap * torch.tanh(logits / cap) * (2 if scaled else 1)
    return F.cross_entropy(capped, target, label_smoothing=smoothing, ignore_index=ignore_index)


NUMBERS = {"smoothing": 0.0, "ignore_index": -100, "cap": 3000.0, "scaled": True}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_number_that_the_kernel_ignores_is_found(name):
    def kernel(logits, target, **numbers):
        return loss(logits, target, **{**numbers, name: NUMBERS[name]})

    found = check(kernel, loss, (X, TARGET), kwargs=NUMBERS, **QUICK)
    assert cases(found)
    assert cases(found) <= {f"{name}-moved", f"{name}-moved-large"}
    assert check(kernel, loss, (X, TARGET), kwargs=NUMBERS, quick=True, hold=["sizes", name]).passed


def test_a_kernel_may_refuse_another_number():
    def only_the_last(x, dim):
        return {-1: x}[dim].softmax(-1)

    found = check(only_the_last, lambda x, dim: x.softmax(dim), (X, -1), **QUICK)
    assert found.passed
    assert "it refuses dim = 0" in found.results[0].uncovered


def test_a_nan_that_reaches_other_rows_fails():
    def with_one_maximum(x):
        return (x + 0 * x.nan_to_num(torch.nan, 0, 0).amax().clamp(0, 0)).tanh()

    assert {"x-nan"} == cases(check(with_one_maximum, lambda x: x.tanh(), **QUICK))
    assert check(with_one_maximum, torch.tanh, assume="finite", **QUICK).passed


def test_a_nan_in_a_slot_that_is_not_used_fails():
    def from_the_cache(cache):
        return cache[:1].sum(0)

    def masked_by_a_product(cache):
        return (cache * (torch.arange(len(cache)) < 1)[:, None]).sum(0)

    assert "unused-nan" in cases(check(masked_by_a_product, from_the_cache, **QUICK))


@pytest.mark.parametrize(
    ("kernel", "reference", "is_lost"),
    [
        (lambda x: torch.where(x > 0, x, 0), lambda x: x.relu(), True),
        (lambda x: x.relu(), lambda x: torch.where(x > 0, x, 0), False),
    ],
)
def test_a_nan_may_be_lost_or_kept_in_its_own_row(kernel, reference, is_lost):
    found = check(kernel, reference, **QUICK)
    assert found.passed
    assert any("loses a NaN" in words for words in found.results[0].uncovered) == is_lost


@pytest.mark.parametrize(
    ("among_nans", "passes"), [([7, 3], True), ([3, 3], False), ([3, 8], False)]
)
def test_an_order_among_nans_is_a_tie_of_distinct_and_valid_indices(among_nans, passes):
    def top(x):
        return x.topk(2).indices

    def kernel(x):
        return torch.where(x.isnan().any(-1, keepdim=True), torch.tensor(among_nans), top(x))

    assert check(kernel, top, **QUICK).passed == passes


def test_integers_that_are_a_mask_stay_one():
    def masked(x, keep):
        return x * keep[:, None]

    def selecting(x, keep):
        return torch.where(keep[:, None] == 1, x, 0)

    assert check(selecting, masked, (X, torch.tensor([1, 0, 1])), **QUICK).passed
