"""Each usual mistake is caught, and named as that and as nothing else."""

from itertools import permutations

import ml_dtypes
import numpy as np
import pytest
from scipy.special import erf, expit
from tensor_kernels import cell_of, softmax_of

import parity

pytestmark = pytest.mark.usefixtures("no_search")
SOFTMAX, _ = softmax_of()
BY_SYMPTOM = {"unknown", "nan_lost", "out_of_range"}


def causes(result):
    assert result.findings
    # A maximum over the batch also raises on an empty one, and numpy's sum varies with the strides.
    return {f.cause for f in result.findings if not f.when} - BY_SYMPTOM


def named(kernel, activation, **options):
    options = {"direction": "forward", "conditions": False, **options}
    (result,) = parity.check(kernel, activation, **options).results
    return causes(result)


@pytest.mark.parametrize(
    ("kernel", "activation", "dtype", "cause"),
    [
        (softmax_of(subtract=False)[0], "softmax", "float32", "no_max_subtraction"),
        (softmax_of(subtract=False, logs=True)[0], "log_softmax", "float32", "no_max_subtraction"),
        (
            lambda x: (e := np.exp(x)) / e.sum(-1, keepdims=True),
            "softmax",
            "float16",
            "no_max_subtraction",
        ),
        (
            lambda x: (e := np.exp(x - x.max())) / e.sum(-1, keepdims=True),
            "softmax",
            "float32",
            "no_max_subtraction",
        ),
        (lambda x: np.log(SOFTMAX(x)), "log_softmax", "float32", "log_of_softmax"),
        (lambda x: np.log(SOFTMAX(x)), "log_softmax", "float16", "log_of_softmax"),
        (softmax_of(total_type=np.float16)[0], "softmax", "float32", "half_precision_sum"),
        (softmax_of(total_type=np.float16)[0], "softmax", "float16", "half_precision_sum"),
        (
            softmax_of("forwards", total_type=np.float16)[0],
            "softmax",
            "float16",
            "half_precision_sum",
        ),
        (
            softmax_of("lanes", total_type=ml_dtypes.bfloat16)[0],
            "softmax",
            "bfloat16",
            "half_precision_sum",
        ),
        (lambda x: SOFTMAX(x, 0), "softmax", "float32", "wrong_axis"),
        (lambda x, axis: SOFTMAX(x), "softmax", "float32", "wrong_axis"),
        (lambda x: SOFTMAX(x.ravel()).reshape(x.shape), "softmax", "float32", "wrong_axis"),
        (lambda x, temperature: SOFTMAX(x), "softmax", "float32", "temperature"),
    ],
)
@pytest.mark.slow
def test_a_faulty_softmax_is_named(kernel, activation, dtype, cause):
    assert named(kernel, activation, dtype=dtype) == {cause}


@pytest.mark.slow
def test_a_gradient_from_a_faulty_softmax_has_its_cause():
    assert named([softmax_of(subtract=False)], "softmax", direction="gradient") == {
        "no_max_subtraction"
    }


def shifted(shift):
    def kernel(x, temperature=1):
        e = np.exp(x / np.float32(temperature) - shift(x, np.float32(temperature)))
        return e / e.sum(-1, keepdims=True)

    return kernel


def online_without_a_guard(x):
    top, total = np.full_like(x[:, :1], -np.inf), 0
    for block in np.array_split(x, 1 + x.shape[-1] // 128, -1):
        top, old = np.maximum(top, block.max(-1, keepdims=True)), top
        total = total * np.exp(old - top) + np.exp(block - top).sum(-1, keepdims=True)
    return np.exp(x - top) / total


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        (shifted(lambda x, t: x[:, :32].max(-1, keepdims=True) / t), "towering"),
        (shifted(lambda x, t: x.max(-1, keepdims=True)), "cold-offset"),
        (shifted(lambda x, t: x.max(-1, keepdims=True, initial=-1e9) / t), "negative-lowest"),
        (online_without_a_guard, "minus-inf-runs"),
    ],
)
@pytest.mark.slow
def test_a_slip_in_the_maximum_is_caught(kernel, case):
    found = parity.check(kernel, "softmax", direction="forward").findings
    assert (case, "wrong") in {(finding.worst.place.case, finding.grade) for finding in found}


def masked(form):
    def kernel(x, lengths):
        return form(x, np.arange(x.shape[-1]) < lengths[:, None]).astype(x.dtype)

    return kernel


def test_a_mask_that_selects_is_accurate():
    sound = masked(lambda x, ok: np.where(ok, SOFTMAX(np.where(ok, x, -np.inf)), 0))
    assert (
        parity.check(sound, "masked_softmax", direction="forward").results[0].status == "accurate"
    )


@pytest.mark.parametrize(
    "form",
    [
        lambda x, ok: SOFTMAX(x),
        lambda x, ok: SOFTMAX(x) * ok,
        lambda x, ok: SOFTMAX(x * ok),
        lambda x, ok: SOFTMAX(x + np.float32(-1e4) * ~ok),
        lambda x, ok: np.where(ok, SOFTMAX(x + np.where(ok, 0, -np.inf).astype(x.dtype)), 0),
        lambda x, ok: SOFTMAX(np.where(ok, x, np.float32(-1e9))),
        lambda x, ok: SOFTMAX(np.where(ok, x, -np.inf)),
        lambda x, ok: np.where(ok, SOFTMAX(np.where(ok, x, -np.inf)), 1e-30),
        lambda x, ok: (e := np.exp(x - x.max(-1, keepdims=True)) * ok) / e.sum(-1, keepdims=True),
    ],
)
@pytest.mark.slow
def test_a_mask_that_leaks_is_named(form):
    assert named(masked(form), "masked_softmax") == {"mask_leak"}


def test_a_sound_mask_without_the_maximum_is_not_called_a_leak():
    naive = softmax_of(subtract=False)[0]
    kernel = masked(lambda x, ok: np.where(ok, naive(np.where(ok, x, -np.inf)), 0))
    assert named(kernel, "masked_softmax") == {"no_max_subtraction"}


GATES = {
    "glu": expit,
    "swiglu": lambda b: b * expit(b),
    "geglu": lambda b: b * (1 + erf(b / 2**0.5)) / 2,
}


def unit(gate, swapped=False):
    def kernel(x, axis=-1):
        a, b = np.split(x.astype(np.float64), 2, axis)[:: -1 if swapped else 1]
        return (a * gate(b)).astype(x.dtype)

    return kernel


@pytest.mark.parametrize("name", GATES)
def test_swapped_halves_are_named(name):
    assert named(unit(GATES[name], swapped=True), name) == {"swapped_halves"}


def test_swapped_halves_of_a_gradient_are_named():
    def gradient(x, y, dy):
        a, b = np.split(x.astype(np.float64), 2, -1)
        return np.concatenate([dy * a * expit(b) * expit(-b), dy * expit(b)], -1).astype(x.dtype)

    assert named([(unit(expit), gradient)], "glu", direction="gradient") == {"swapped_halves"}


@pytest.mark.parametrize(
    ("gate", "cause"),
    [(lambda b: b * expit(1.702 * b), "variant"), (lambda b: b.clip(max=150) * expit(b), "clamp")],
)
def test_a_gated_unit_has_the_cause_of_its_gate(gate, cause):
    assert named(unit(gate), "swiglu") == {cause}


@pytest.mark.parametrize(
    ("kernel", "activation"),
    [
        (lambda x: unit(GATES["swiglu"])(x)[..., ::-1], "swiglu"),
        (lambda x, t: np.zeros_like(x), "bce_with_logits"),
    ],
)
def test_a_fault_that_no_mistake_gives_is_caught_and_not_named(kernel, activation):
    assert named(kernel, activation) == set()


def test_another_gate_is_a_variant():
    assert named(unit(GATES["swiglu"]), "geglu") == {"variant"}


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (lambda x, t: -t * np.log(s := expit(x)) - (1 - t) * np.log(1 - s), "log_of_sigmoid"),
        (lambda x, t: np.logaddexp(0, x) - t * x, "cancellation"),
    ],
)
def test_a_faulty_loss_is_named(kernel, cause):
    (result,) = parity.check(kernel, "bce_with_logits", direction="forward").results
    assert cause in causes(result) <= {cause, "cancellation"}


@pytest.mark.parametrize(("name", "true"), [("lstm", "ifco"), ("gru", "rzh")])
@pytest.mark.slow
@pytest.mark.usefixtures("few_cases", "no_search")
def test_each_wrong_order_of_the_gates_is_named(name, true):
    orders = ["".join(order) for order in permutations(true)][1:]
    for order, result in zip(
        orders,
        parity.check(
            list(map(cell_of, orders)), name, direction="forward", conditions=False
        ).results,
        strict=True,
    ):
        assert (result.status, causes(result)) == ("wrong", {"gate_order"})
        said = {f.explanation[: 14 + 2 * len(order)] for f in result.findings if f.explanation}
        assert said == {f"your gates are {' '.join(order)}"}


@pytest.mark.parametrize(
    ("name", "gates", "mistake", "cause", "words"),
    [
        ("gru", "rzh", "reset first", "reset_before_product", "reset applied before the product"),
        ("gru", "zrh", "reset first", "gate_order", "onnx), and the weights' are r z h; reset"),
        ("gru", "rzh", "one bias", "bias_dropped", "one bias dropped: b_hh"),
        ("lstm", "ifco", "one bias", "bias_dropped", "one bias dropped: b_hh"),
        ("lstm", "ifco", "no state", "state_ignored", "the initial state h0 and c0 is ignored"),
    ],
)
@pytest.mark.slow
def test_a_cell_of_another_convention_is_named(name, gates, mistake, cause, words):
    (result,) = parity.check(cell_of(gates, mistake=mistake), name, direction="forward").results
    assert causes(result) == {cause}
    assert {words in f.explanation for f in result.findings if f.worst.place.case == "short"} == {
        True
    }


def test_a_final_state_that_is_stale_shows_in_it_and_in_the_next_call():
    def kernel(x, *rest):
        y, _ = cell_of("rzh")(x, *rest)
        return y, y[0]

    places = {
        (f.worst.place.case, f.worst.place.output) for f in parity.check(kernel, "gru").findings
    }
    assert {("short", "h"), ("carried", "y")} <= places
    assert ("short", "y") not in places


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("factor", [0.9, 0.97, 1.5])
def test_a_cause_is_not_named_for_errors_that_it_does_not_predict(factor, dtype):
    kernel = lambda x: SOFTMAX(x) * x.dtype.type(factor)  # noqa: E731
    assert named(kernel, "softmax", inputs=[[1, 2, 3]], dtype=dtype) == set()


def test_a_nan_at_an_infinite_logit_is_not_put_down_to_the_cancellation_beside_it():
    kernel = lambda x, target: (1 - target) * x + np.logaddexp(0, -x)  # noqa: E731
    found = parity.check(kernel, "bce_with_logits", direction="forward").findings
    assert {f.cause for f in found if f.symptom == "nan"} == {"indeterminate"}
    assert "cancellation" in {f.cause for f in found}


def test_a_sum_that_stops_short_in_long_rows_is_not_a_16_bit_sum():
    def kernel(x):
        gaps = x - x.max(-1, keepdims=True).astype(float)
        return (gaps - np.log(np.exp(gaps[..., :65536]).sum(-1, keepdims=True))).astype(x.dtype)

    assert named(kernel, "log_softmax") == set()
