"""Conditions, parameters and reproducers serve tensor ops as they do element-wise ones."""

import numpy as np
import pytest
from reproducing import run
from tensor_kernels import cell_of, softmax_of

import parity
from parity.core.format import FORMATS

SOFTMAX, _ = softmax_of()


def as_if_dense(x, axis=-1, temperature=1):
    return SOFTMAX(x.ravel("K").reshape(x.shape), axis, temperature)


def check(kernel, activation="softmax", **options):
    return parity.check(kernel, activation, direction="forward", **options)


def test_a_softmax_that_reads_a_transposed_input_as_dense_is_wrong_for_its_layout():
    assert check(as_if_dense, conditions=False).passed
    (result,) = check(as_if_dense).results
    assert result.status == "wrong"
    assert {(f.cause, f.when) for f in result.findings} == {("layout", "transposed")}


def test_a_softmax_may_leave_its_result_in_its_input_but_nothing_else():
    def scribbles(x):
        x -= x.max(-1, keepdims=True)
        return SOFTMAX(x)

    def in_place(x):
        x[...] = SOFTMAX(x)
        return x

    assert {finding.symptom for finding in check(scribbles).findings} == {"input_altered"}
    assert check([scribbles, as_if_dense]).results[1] == check(as_if_dense).results[0]
    (result,) = check(in_place).results
    assert (result.status, result.notes["works_in_place"] > 0) == ("accurate", True)


def test_a_known_fault_of_one_layout_hides_none_of_another(tmp_path):
    def kernel(x):
        return as_if_dense(x) * np.float32(0.5 if broken and x.ctypes.data % 16 else 1)

    known, broken = tmp_path / "known.txt", False
    check(kernel, save_baseline=known)
    saved = known.read_text()
    assert check(kernel, baseline=known, strict=True, save_baseline=known).passed
    assert known.read_text() == saved
    broken = True
    standings = {(f.when, f.standing) for f in check(kernel, baseline=known).findings}
    assert standings == {("transposed", "KNOWN"), ("misaligned", "NEW")}


def test_compare_blames_the_side_that_ignores_strides():
    (comparison,) = parity.compare(SOFTMAX, as_if_dense, "softmax", direction="forward").comparisons
    assert comparison.blame == ["as_if_dense"]
    assert {mismatch.other.grade for mismatch in comparison.mismatches} == {"accurate"}


WITH_PARAMETERS = [
    "softmax:temperature=2",
    "softmax:dim=0,temperature=1/3",
    "log_softmax:axis=-2",
    "masked_softmax:axis=1,temperature=30",
    "masked_softmax:axis=0",
    "glu:axis=0",
    "swiglu:axis=2",
    "gru:batch_first=true",
]


@pytest.mark.parametrize("activation", WITH_PARAMETERS)
@pytest.mark.slow
def test_the_reference_is_accurate_with_any_parameters(activation):
    found = parity.assert_accurate("numpy", activation, dtype=list(FORMATS)[:3])
    assert {result.status for result in found.results} == {"accurate"}


@pytest.mark.parametrize("backend", ["torch", "onednn", "ort"])
@pytest.mark.slow
def test_a_backend_gets_the_parameters(need, backend):
    """No library is far off at these inputs, so a failure would be our wiring."""
    need(backend)
    names = [name for name in WITH_PARAMETERS if name.startswith(("soft", "log", "glu", "swi"))]
    x = np.sin(np.arange(48.0)).reshape(4, 2, 6)
    found = parity.check(backend, names, inputs=x, rtol=1e-4, atol=1e-5)
    assert {r.status for r in found.results if r.cell.direction == "forward"} == {"accurate"}
    assert found.passed


def test_a_temperature_divides_the_logits(cli):
    values = cli("eval", "softmax:temperature=2", "0", "2", "--json", "-").json["values"]
    assert float(values[1]["truth"]) == pytest.approx(np.e / (1 + np.e), rel=1e-15)


def test_a_parameter_may_be_held_in_float32():
    def kernel(x, temperature):
        return SOFTMAX(x, temperature=float(np.float32(temperature)))

    options = {"dtype": "float64", "inputs": [[1.0, 2, 4]]}
    (result,) = check(kernel, "softmax:temperature=0.3", **options).results
    assert (result.status, result.notes["parameter_rounded"]) == ("accurate", 3)


@pytest.mark.slow
def test_a_function_without_a_parameter_is_taken_to_have_it_built_in():
    assert check(lambda x: SOFTMAX(x, temperature=2), "softmax:temperature=2").passed
    found = check(lambda x: SOFTMAX(x), "softmax:temperature=2")
    assert "temperature" in {finding.cause for finding in found.findings}
    assert check(cell_of("ifco"), "lstm:batch_first=true").passed


@pytest.mark.parametrize(
    "activation", ["softmax:temperature=0", "softmax:axis=0.5", "glu:axis=9", "lstm:batch_first=2"]
)
def test_parameters_that_define_no_op_are_refused(activation):
    with pytest.raises(parity.UsageError):
        parity.check("numpy", activation)


SOUND = """
import sys
sys.path.append({tests!r})
from tensor_kernels import cell_of, softmax_of
softmax, softmax_gradient = f, g = softmax_of()
"""
FAULTS = {
    "transposed": ("softmax", "def f(x): return softmax(x.ravel('K').reshape(x.shape))"),
    "temperature": ("softmax:temperature=2", "def f(x, temperature): return softmax(x)"),
    "overwritten": ("softmax", "def f(x): y = softmax(x); x[...] = 9; return y"),
    "empty": ("softmax", "def f(x): return softmax(x - 0 * np.isnan(x).max().item())"),
    "dy": ("softmax", "def g(x, y, dy): return softmax_gradient(x, y, abs(dy))"),
    "state": ("lstm", "f = cell_of('ifco', mistake='no state')"),
}


@pytest.mark.parametrize(("activation", "fault"), FAULTS.values(), ids=FAULTS)
@pytest.mark.slow
def test_a_script_fails_until_the_kernel_is_cured(
    kernel_file, tmp_path, request, activation, fault
):
    sound = SOUND.format(tests=str(request.config.rootpath / "tests"))
    sound += "f = cell_of('ifco')\n" if activation == "lstm" else ""
    kernel, direction = kernel_file(sound + fault), "gradient" if "def g" in fault else "forward"
    options = {"direction": direction, "repro": tmp_path / "out"}
    found = parity.check(f"{kernel}:f,grad=g", activation, **options)
    scripts = sorted((tmp_path / "out").glob("*.py"))
    assert len(scripts) == len(found.findings) > 0
    scripts = scripts[:: len(scripts) // 4 + 1]
    assert {run(script).returncode for script in scripts} == {1}
    kernel_file(sound)
    assert {run(script).returncode for script in scripts} == {0}


@pytest.mark.parametrize(
    ("backend", "activation", "options"),
    [
        ("torch", "log_softmax", {"dtype": "float16"}),
        ("torch", "bce_with_logits", {"direction": "gradient"}),
        ("onednn", "log_softmax", {}),
        ("onednn", "softmax:temperature=3", {}),
        ("onednn", "bce_with_logits", {}),
        ("onednn", "glu", {"direction": "gradient"}),
        ("ort", "swiglu", {}),
        ("ort", "masked_softmax", {"ulps": 0.01}),
        ("ort", "gru", {"ulps": 0.001, "conditions": False}),
        ("onednn", "lstm", {"ulps": 0.001, "conditions": False}),
        ("jax", "geglu", {"ulps": 0.01}),
        ("openvino", "glu", {"ulps": 0.01}),
    ],
)
@pytest.mark.slow
def test_a_real_finding_shows_with_its_framework_alone(
    need, tmp_path, backend, activation, options
):
    need(backend)
    found = parity.check(backend, activation, repro=tmp_path, **{"direction": "forward", **options})
    assert len(list(tmp_path.glob("*.py"))) == len(found.findings) > 0
    for number in {1, len(found.findings)}:
        (script,), finding = tmp_path.glob(f"*-{number}.py"), found.findings[number - 1]
        worst = (finding.shrunk or finding).worst
        done = run(script)
        assert (done.returncode, done.stderr) == (1, "")
        assert f"got {worst.got!r}, true {worst.truth}" in done.stdout
