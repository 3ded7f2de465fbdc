"""Kernels that differ only in sound choices are not flagged; small faults still are."""

import numpy as np
import pytest
from tensor_kernels import cell_of, softmax_of

import parity

pytestmark = pytest.mark.usefixtures("no_search")

ORDERS = ["pairwise", "forwards", "backwards", "lanes", "ascending", "descending"]


def all_accurate(found):
    return {(r.status, r.untried) for r in found.results} == {("accurate", ())}


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.slow
def test_a_softmax_is_accurate_in_any_order_of_its_sum(name, dtype):
    kernels = [softmax_of(order, logs=name == "log_softmax") for order in ORDERS]
    found = parity.check(kernels, name, dtype=dtype)
    assert len(found.results) == 2 * len(ORDERS)
    assert all_accurate(found), found.findings


def by_logsumexp(x, axis=-1, temperature=1):
    z = x / np.float32(temperature)
    top = z.max(axis, keepdims=True)
    return np.exp(z - top - np.log(np.exp(z - top).sum(axis, keepdims=True)))


def by_base_two(x, dim=-1, temperature=1):
    e = np.exp2((x - x.max(dim, keepdims=True)) * np.float32(np.log2(np.e) / temperature))
    return e * (1 / e.sum(dim, keepdims=True))


def online(x, axis=-1, temperature=1):
    """In blocks, rescaling the sum whenever the maximum grows, as fused attention does."""
    z = x.swapaxes(axis, -1)
    top = np.full_like(z[..., :1], np.finfo(x.dtype).min)
    total = np.zeros_like(top)
    for start in range(0, z.shape[-1], 64):
        block = z[..., start : start + 64]
        new = np.maximum(top, block.max(-1, keepdims=True))
        total *= np.exp((top - new) / temperature)
        total, top = total + np.exp((block - new) / temperature).sum(-1, keepdims=True), new
    return (np.exp((z - top) / temperature) / total).swapaxes(axis, -1)


def test_other_sound_forms_of_softmax_are_accurate():
    assert all_accurate(
        parity.check([by_logsumexp, by_base_two, online], "softmax", direction="forward")
    )


@pytest.mark.parametrize(("name", "gates"), [("lstm", "ifco"), ("gru", "rzh")])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.slow
def test_a_cell_is_accurate_in_any_order_of_its_products(name, gates, dtype):
    kernels = [cell_of(gates, order) for order in ("pairwise", "backwards", "descending")]
    assert all_accurate(parity.check(kernels, name, dtype=dtype, direction="forward"))


def test_1e_5_is_beyond_the_allowance_at_every_place_of_a_row_of_1000():
    exact, _ = softmax_of()

    def nudged(x):
        return exact(x) * np.float32(1 + 1e-5 * (x.shape[-1] == 1000))

    (result,) = parity.check(nudged, "softmax", direction="forward").results
    assert {finding.worst.place.case for finding in result.findings} == {"length-1000"}
    assert sum(finding.count for finding in result.findings) == 3 * 1000


def test_one_output_off_by_1e_5_is_found_at_its_index():
    def nudged(x):
        y = softmax_of()[0](x)
        y[1:2, 777:778] *= np.float32(1 - 1e-5 * (x.shape[-1] == 1000))
        return y

    (finding,) = parity.check(nudged, "softmax", direction="forward").findings
    assert (finding.count, finding.worst.place.index) == (1, (1, 777))


@pytest.mark.parametrize(("name", "gates"), [("lstm", "ifco"), ("gru", "rzh")])
@pytest.mark.slow
def test_1e_4_in_any_one_gate_is_caught_in_every_case(name, gates):
    for result in parity.check(
        [cell_of(gates, nudged=gate) for gate in gates], name, direction="forward", conditions=False
    ).results:
        cases = {finding.worst.place.case for finding in result.findings}
        assert cases >= {"short", "long", "batch-major", "carried", "default-state"}
        assert {finding.cause for finding in result.findings} == {"unknown"}
