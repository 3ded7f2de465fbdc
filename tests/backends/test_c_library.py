"""A user's C kernels, through the installed command."""

import subprocess
import sys

import pytest

SOURCE = """
#define EACH(n) for (size_t i = 0; i < (n); i++)
void relu(const float *x, float *y, size_t n) { EACH(n) y[i] = x[i] < 0 ? 0 : x[i]; }
void relu_int(const double *x, double *y, int n) { EACH(n) y[i] = x[i] < 0 ? 0 : x[i]; }
void relu_bits(const short *x, short *y, size_t n) {
    EACH(n) y[i] = x[i] < 0 && (x[i] & 0x7FFF) <= 0x7F80 ? 0 : x[i];
}
void relu_grad(const float *x, const float *y, const float *dy, float *dx, size_t n) {
    EACH(n) dx[i] = y[i] > 0 ? dy[i] : 0;
}
float elu(float x) { return x > 0 ? x : expm1f(x); }
float elu_grad(float x, float y, float dy) { return dy * (x > 0 ? 1 : y + 1); }
void no_tail(const float *x, float *y, size_t n) { relu(x, y, n / 8 * 8); }
void overruns(const float *x, float *y, size_t n) { relu(x, y, (n + 7) / 8 * 8); }
void backwards(float *y, const float *x, size_t n) { relu(x, y, n); }
void aligned(const float *x, float *y, size_t n) {
    if ((size_t)x % 64) __builtin_trap();
    relu(x, y, n);
}
void stores_aligned(const float *x, float *y, size_t n) { aligned(y, y, 0); relu(x, y, n); }
void underruns(const float *x, float *y, size_t n) { relu(x, y, n); if (n == 3) y[-1] = 0; }
void half_done(const float *x, const float *y, const float *dy, float *dx, size_t n) {
    relu_grad(x, y, dy, dx, n / 2);
}
float crashes(float x) { return x < -50 ? *(volatile float *)0 : x; }
float hangs(float x) { for (volatile int on = x < -50; on;); return x; }
"""
FLUSHES = """
#include <xmmintrin.h>
__attribute__((constructor)) static void flush(void) { _mm_setcsr(_mm_getcsr() | 0x8040); }
float half(float x) { return x > 0 ? x : 0.5f * x; }
"""


@pytest.fixture
def check(cli, c_library):
    c_library(SOURCE)
    return lambda *arguments: cli("check", *arguments, "--json=-")


def statuses(run):
    return [result["status"] for result in run.json["results"]]


def test_libm_is_found_by_name_and_each_function_is_graded_in_its_own_type(cli):
    both = ["-d", "float32", "-d", "float64", "-d", "float16", "--direction=forward"]
    run = cli("check", "libm.so.6:tanhf", "libm.so.6:tanh", "-a", "tanh", *both, "--json=-")
    assert statuses(run) == [
        "accurate",
        "unsupported",
        "unsupported",
        "accurate",
        *["unsupported"] * 2,
    ]
    assert "tanh takes double, not float32: use -d float64" in run.json["results"][1]["reason"]


@pytest.mark.slow
def test_array_kernels_are_told_from_scalar_ones_and_may_have_gradients(check):
    assert statuses(check("k.so:relu,grad=relu_grad", "-a", "relu")) == ["accurate"] * 2
    assert statuses(check("k.so:relu,grad=half_done", "-a", "relu")) == ["accurate", "wrong"]
    forward, gradient = check("./k.so:elu,grad=elu_grad", "-a", "elu").json["results"]
    assert (forward["status"], forward["ran"]["details"]) == ("accurate", ["scalar"])
    assert gradient["findings"][0]["cause"] == "gradient_from_output"


@pytest.mark.parametrize(("symbol", "dtype"), [("relu_int", "float64"), ("relu_bits", "bfloat16")])
def test_an_array_kernel_is_run_only_on_elements_of_its_own_size(check, symbol, dtype):
    run = check(f"k.so:{symbol}", "-a", "relu", "-d", dtype, "-d", "float32", "--direction=forward")
    assert statuses(run) == ["accurate", "unsupported"]


@pytest.mark.parametrize(
    ("symbol", "when", "words"),
    [
        ("no_tail", "length", "never written"),
        ("overruns", "length", "wrote outside its output"),
        ("aligned", "misaligned", "it crashed"),
        ("stores_aligned", "misaligned", "it crashed"),
        ("underruns", "length", "wrote outside its output"),
    ],
)
def test_a_fault_of_memory_is_found_and_reproduced(check, tmp_path, symbol, when, words):
    run = check(f"k.so:{symbol}", "-a", "relu", "--repro", "bugs")
    finding = run.json["results"][0]["findings"][0]
    assert (run.status, finding["when"]) == (1, when)
    assert words in f"{finding['remark']} {finding['explanation']}"
    script = next((tmp_path / "bugs").glob("*-1.py"))
    assert subprocess.run([sys.executable, "-S", script], capture_output=True).returncode != 0


@pytest.mark.parametrize(
    ("symbol", "words"), [("crashes", "Segmentation"), ("hangs", "hung"), ("backwards", "order")]
)
@pytest.mark.slow
def test_a_library_that_breaks_harms_no_other_backend(check, symbol, words):
    run = check(f"k.so:{symbol}", "numpy", "-a", "relu", "--direction=forward", "--timeout=8")
    assert (run.status, statuses(run)) == (2, ["error", "accurate"])
    assert words in run.json["results"][0]["reason"]


def test_a_library_that_flushes_subnormals_does_so_alone(cli, c_library):
    c_library(FLUSHES)
    run = cli(
        "eval", "leaky_relu:alpha=0.5", "-0x1p-140", "-b", "k.so:half", "-b", "numpy", "--json=-"
    )
    flushed, sound = run.json["values"]
    assert (float(flushed["got"]), float(sound["got"])) == (0, -(2.0**-141))
    assert float(flushed["truth"]) == -(2.0**-141)
    assert "flush subnormals" in flushed["ran"]["details"][1]


@pytest.mark.parametrize("symbol", ["elu", "relu"])
def test_either_kind_can_be_swept(cli, c_library, symbol):
    c_library(SOURCE)
    run = cli("sweep", f"k.so:{symbol}", "-a", symbol, "--range=-2:-1", "--json=-")
    assert (run.status, run.json["results"][0]["inputs"]) == (0, 2**23 + 1)


@pytest.mark.parametrize(
    ("backend", "words"),
    [("k.so:nope", "has no symbol nope"), ("gone.so:f", "cannot load"), ("k.so", "so:symbol")],
)
def test_a_wrong_name_is_said(check, backend, words):
    run = check(backend, "-a", "relu")
    assert (run.status, words in run.err) == (2, True)
