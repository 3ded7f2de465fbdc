"""C functions as their authors declare them, and functions of SIMD registers."""

import ctypes.util
import platform
import subprocess
import sys
from pathlib import Path

import pytest

import parity

SOURCE = """
#include <stdint.h>
#define EACH(n) for (size_t i = 0; i < (size_t)(n); i++)
#define RELU(x) ((x) < 0 ? 0 : (x))
static float silu(double x) { return x / (1 + exp(-x)); }
void ggml_style(int n, float *y, const float *x) { EACH(n) y[i] = RELU(x[i]); }
void xnn_style(size_t bytes, const float *x, float *y, void *p) {
    if (!p) ggml_style(bytes / 4, y, x);
}
void plain(const float *x, float *y, size_t n) { ggml_style(n, y, x); }
void in_place(float *x, int n) { ggml_style(n, x, x); }
void backward(int n, float *dx, const float *x, const float *dy) {
    EACH(n) dx[i] = x[i] > 0 ? dy[i] : 0;
}
float elu1(float x, float alpha) { return x > 0 ? x : alpha * expm1(x); }
void elu(const float *x, float *y, int n, float alpha) { EACH(n) y[i] = elu1(x[i], alpha); }
void elu_d(const float *x, float *y, int n, double alpha) { elu(x, y, n, alpha); }
void half_tail(int n, float *y, const float *x) { ggml_style(n, y, x); if (n % 8) y[n - 1] /= 2; }
void codes(const int8_t *x, int8_t *y, int n, int zero) {
    EACH(n) y[i] = x[i] < zero ? zero : x[i];
}
void softmax1(const float *x, float *y, int n) {
    double top = -INFINITY, sum = 0;
    EACH(n) top = x[i] > top ? x[i] : top;
    EACH(n) sum += exp(x[i] - top);
    EACH(n) y[i] = exp(x[i] - top) / sum;
}
void softmax(const float *x, float *y, int rows, int cols) {
    EACH(rows) softmax1(x + i * cols, y + i * cols, cols);
}
void split(int n, float *y, const float *g, const float *u) { EACH(n) y[i] = silu(g[i]) * u[i]; }
void by_half(float *y, const float *x, int rows, int d) {
    EACH(rows) split(d, y + i * d, x + 2 * i * d, x + 2 * i * d + d);
}
void by_whole(float *y, const float *x, int rows, int cols) { by_half(y, x, rows, cols / 2); }
void rms(const float *x, const float *w, float *y, int rows, int cols, float eps) {
    for (; rows--; x += cols, y += cols) {
        double sum = 0;
        EACH(cols) sum += (double)x[i] * x[i];
        EACH(cols) y[i] = x[i] / sqrt(sum / cols + eps) * w[i];
    }
}
typedef float four __attribute__((vector_size(16)));
four relu4(four x) { EACH(4) x[i] = RELU(x[i]); return x; }
four lane2(four x) { x = relu4(x); x[2] *= 1.001f; return x; }
four one_input(four x) { four y = relu4(x); if (x[1] == 20) y[1] = 0; return y; }
four slow_path(four x) {
    four y = relu4(x);
    EACH(4) if (x[i] != x[i]) EACH(4) if (x[i] > 8 && x[i] < 9) y[i] = 8;
    return y;
}
four grad4(four x, four y, four dy) { EACH(4) dy[i] = y[i] > 0 ? dy[i] : 0; return dy; }
#ifdef __x86_64__
typedef float eight __attribute__((vector_size(32)));
__attribute__((target("avx"))) eight relu8(eight x) { EACH(8) x[i] = RELU(x[i]); return x; }
four xop(four x) { __asm__(".byte 0x8f, 0xe9, 0x78, 0x80, 0xc0"); return x; }
#endif
"""
FORWARD = {"direction": "forward"}
FLAGS = Path("/proc/cpuinfo").read_text().split() if sys.platform == "linux" else []
needs_avx2 = pytest.mark.skipif("avx2" not in FLAGS, reason="the CPU has no AVX2")


@pytest.fixture
def check(c_library):
    library = c_library(SOURCE)
    return lambda text, name, **options: parity.check(f"{library}:{text}", name, **options)


@pytest.mark.parametrize(
    ("text", "name", "dtype"),
    [
        ("ggml_style,args=n+y+x", "relu", "float32"),
        ("xnn_style,args=bytes+x+y+null", "relu", "float32"),
        ("in_place,args=xy+n", "relu", "float32"),
        ("elu,args=x+y+n+alpha", "elu:alpha=0.25", "float32"),
        ("elu_d,args=x+y+n+alpha:double", "elu:alpha=0.25", "float32"),
        ("elu1,args=x+alpha", "elu:alpha=0.25", "float32"),
        ("codes,args=x+y+n+zero", "relu", "int8:scale=0.5,zero=-3"),
        ("softmax,args=x+y+rows+cols", "softmax", "float32"),
        ("softmax1,args=x+y+n", "softmax", "float32"),
        ("rms,args=x+weight+y+rows+cols+eps", "rms_norm:eps=1e-3", "float32"),
        ("split,args=n+y+x+up", "swiglu:gate=separate", "float32"),
        ("by_half,args=y+x+rows+cols", "silu_and_mul", "float32"),
        ("by_whole,args=y+x+rows+cols", "silu_and_mul", "float32"),
        ("relu4,lanes=4", "relu", "float32"),
        pytest.param("relu8,lanes=8", "relu", "float32", marks=needs_avx2),
    ],
)
@pytest.mark.slow
def test_a_sound_function_passes_as_it_is_declared(check, text, name, dtype):
    (result,) = check(text, name, dtype=dtype, **FORWARD).results
    assert (result.status, result.reason) == ("accurate", "")


@pytest.mark.parametrize(
    ("text", "statuses"),
    [
        ("backward,args=n+dx+x+dy", ["unsupported", "accurate"]),
        ("plain,grad=backward,args=n+dx+x+dy", ["accurate"] * 2),
        ("in_place,args=xy+n,grad=backward,grad_args=n+dx+x+dy", ["accurate"] * 2),
        ("relu4,lanes=4,grad=grad4", ["accurate"] * 2),
    ],
)
def test_a_gradient_has_a_form_of_its_own(check, text, statuses):
    found = check(text, "relu")
    assert ([result.status for result in found.results], found.exit_status) == (statuses, 0)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        *((name, "args=") for name in ("ggml_style", "xnn_style", "in_place", "elu", "elu1")),
        ("softmax", "args="),
        ("relu4", "lanes=4"),
        pytest.param("relu8", "lanes=8", marks=needs_avx2),
    ],
)
def test_a_form_that_a_trial_cannot_tell_is_never_guessed(check, text, advice):
    (result,) = check(text, "relu", **FORWARD).results
    assert (result.status, advice in result.reason) == ("error", True)


@pytest.mark.parametrize(
    "text",
    [
        "plain,args=y+x+n",
        "plain,args=x+y+bytes",
        "plain,args=n+y+x",
        "plain,args=xy+n",
        "plain,args=x+y+n+gamma",
        "plain,args=x",
        "plain,lanes=4",
        "xnn_style,args=n+x+y+null",
        "relu4,lanes=2",
        "relu4,lanes=8",
        "lane2,lanes=1",
        "elu1,args=x+alpha,lanes=4",
        pytest.param("relu8,lanes=4", marks=needs_avx2),
        pytest.param("relu8,lanes=16", marks=needs_avx2),
    ],
)
def test_a_wrong_form_is_an_error_and_never_a_verdict(check, text):
    found = check(text, "elu" if "elu1" in text else "relu", **FORWARD)
    assert (found.exit_status, found.results[0].graded) == (2, False)


@pytest.mark.parametrize(
    "option", ["args=x+y", "args=x+x+n", "args=y+n", "args=x y n", "lanes=3", "args=x+y+n,lanes=4"]
)
def test_a_form_that_means_nothing_is_refused(check, option):
    with pytest.raises(parity.UsageError, match=option.rpartition(",")[2].partition("=")[0]):
        check(f"plain,{option}", "relu")


@pytest.mark.parametrize("symbol", ["lane2", "one_input", "slow_path"])
def test_a_fault_in_any_lane_or_beside_a_special_value_is_found(check, symbol):
    found = check(f"{symbol},lanes=4", "relu", **FORWARD)
    assert (found.exit_status, found.findings[0].cause) == (1, "position")


def test_a_sweep_reaches_every_lane(c_library):
    found = parity.sweep(f"{c_library(SOURCE)}:lane2,lanes=4", "relu", range="1:1.5", **FORWARD)
    assert [finding.count for finding in found.findings] == [2**20]


@pytest.mark.skipif(platform.machine() != "x86_64" or "xop" in FLAGS, reason="it takes AMD's XOP")
def test_an_instruction_set_that_the_cpu_lacks_is_not_run(check):
    assert check("xop,lanes=4", "relu", **FORWARD).results[0].status == "not_run"


@pytest.mark.parametrize("text", ["half_tail,args=n+y+x", "slow_path,lanes=4"])
@pytest.mark.slow
def test_a_reproducer_calls_it_in_that_form(check, tmp_path, text):
    check(text, "relu", repro=tmp_path / "bugs", **FORWARD)
    script = next((tmp_path / "bugs").glob("*-1.py"))
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert (done.returncode, done.stderr, ", true " in done.stdout) == (1, "", True)
    assert script.stat().st_size < 10_000


@needs_avx2
@pytest.mark.parametrize(
    ("library", "symbol", "name", "dtype", "lanes"),
    [
        ("mvec", "_ZGVdN8v_expf", "exp", "float32", 8),
        ("mvec", "_ZGVbN2v_exp", "exp", "float64", 2),
        ("mvec", "_ZGVeN16v_expf", "exp", "float32", 16),
        ("sleef", "Sleef_tanhf8_u10avx2", "tanh", "float32", 8),
        ("sleef", "Sleef_expf16_u10avx512f", "exp", "float32", 16),
    ],
)
def test_a_real_librarys_lanes_are_read_from_the_name(need, library, symbol, name, dtype, lanes):
    need(library, (file := ctypes.util.find_library(library)) or False)
    (result,) = parity.check(f"{file}:{symbol}", name, dtype=dtype, max_ulp=4, **FORWARD).results
    if lanes == 16 and "avx512f" not in FLAGS:
        assert result.status == "not_run"
    else:
        assert (result.status, result.provenance.details) == ("accurate", (f"{lanes} lanes",))


@needs_avx2
def test_gccs_clone_that_spans_two_registers_is_pointed_to_one_that_fits(c_library):
    source = "#pragma omp declare simd simdlen(8) notinbranch\n"
    library = c_library(source + "float f(float x) { return x < 0 ? 0 : x; }", "-fopenmp-simd")
    names = [f"{library}:_ZGV{isa}N8v_f" for isa in "bd"]
    split, whole = parity.check(names, "relu", **FORWARD).results
    assert (split.status, "_ZGVdN8v_" in split.reason, whole.status) == ("error", True, "accurate")
