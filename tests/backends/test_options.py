"""What users switch takes effect, or is an error."""

import pytest

import parity
from parity_backends.host import cpu_target


def result_of(backend, activation, x=-1e-8, **options):
    options = {"direction": "forward", "conditions": False, **options}
    return parity.check(backend, activation, inputs=[x], **options).results[0]


@pytest.mark.slow
def test_compile_that_runs_eagerly_is_an_error(need, monkeypatch):
    need("torch")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    result = result_of("torch:compile=true", "elu")
    assert (result.status, "did not take effect" in result.reason) == ("error", True)


def test_torchs_isa_reaches_aten_and_its_own_onednn(need):
    need("torch")
    found = parity.check("torch:isa=default", ["gelu", "elu"], direction="forward", inputs=[1.0])
    ran = [(r.provenance.kernel, r.provenance.target) for r in found.results]
    assert ran == [("its own oneDNN jit:sse41", "pre_avx2"), ("ATen", "pre_avx2")]


def test_an_isa_that_the_cpu_lacks_is_an_error_for_torch(need):
    need("torch")
    result = result_of("torch:isa=avx512", "elu")
    if cpu_target().startswith("avx512"):
        assert result.provenance.target == "avx512"
    else:
        assert (result.status, "did not take effect" in result.reason) == ("error", True)


def test_isa_reaches_the_onednn_under_the_provider(need):
    need("ort-dnnl")
    assert result_of("ort-dnnl:isa=sse41", "elu").provenance.kernel == "jit:sse41"


@pytest.mark.parametrize("backend", ["torch", "onednn"])
@pytest.mark.slow
def test_inplace_overwrites_the_input_and_changes_no_grade(need, backend):
    need(backend)
    found = parity.check([backend, f"{backend}:inplace=true"], ["leaky_relu", "prelu"])
    notes = [(r.status, "works_in_place" in r.notes) for r in found.results[:2]]
    assert notes == [("accurate", False), ("accurate", True)]
    assert [r.status for r in found.results[3::2]] == ["accurate", "unsupported", "unsupported"]


def test_the_optimisation_level_decides_what_onnxruntime_fuses():
    ran = [
        result_of(f"ort:opt={level}", "quick_gelu").provenance.kernel for level in ("all", "none")
    ]
    assert ran == ["QuickGelu", "Mul Sigmoid Mul"]


@pytest.mark.parametrize("backend", ["torch:compile=ja", "ort:opt=99", "torch:isa=neon"])
def test_a_value_that_means_nothing_is_refused(backend):
    with pytest.raises(parity.UsageError, match="unknown value of"):
        result_of(backend, "relu")
