"""The known faults of real backends are found and explained."""

import pytest

import parity


@pytest.mark.parametrize(
    ("backend", "activation", "direction", "x", "cause", "words"),
    [
        ("onednn", "softplus", "forward", -17, "cancellation", "log1p(exp(-abs(x)))"),
        ("onednn", "softplus", "forward", -20, "out_of_range", "spacing near x"),
        ("ort", "elu", "forward", -1e-8, "cancellation", "exp(x) - 1"),
        ("ort", "sigmoid", "forward", 17.844, "out_of_range", "hard end at 1"),
        ("torch", "tanh", "gradient", 10, "gradient_from_output", "nothing is left above x = 9"),
        ("torch", "hardswish", "forward", 3e38, "overflow", "x = 5.671373e+37"),
        ("ort-dnnl:domain=ai.onnx", "gelu_tanh", "forward", 2, "variant", "it is gelu"),
    ],
)
def test_a_real_fault_gets_its_cause(need, backend, activation, direction, x, cause, words):
    need(backend.partition(":")[0])
    found = parity.check(backend, activation, direction=direction, inputs=[x])
    (finding,) = (finding for finding in found.findings if not finding.when)
    assert finding.cause == cause
    assert words in f"{finding.explanation} {finding.cure}"


def test_torchs_gelu_overflows_only_where_its_own_onednn_runs_on_avx512(need):
    need("torch")
    (result,) = parity.check("torch", "gelu", direction="forward", inputs=[3e38]).results
    if not result.provenance.target.startswith("avx512"):
        pytest.skip("it takes AVX-512")
    finding = result.findings[0]
    assert (finding.cause, finding.when) == ("overflow", "")
    assert finding.condition.startswith("not at length 1, nor with a stride of 2")
