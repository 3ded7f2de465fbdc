"""Whole sweeps, as a user runs them."""

import json
import math

import numpy as np
import pytest

import parity
from parity.core.format import FLOAT32

# Each is alone in its run of bins, so each must be a finding of one input.
PLANTED = {
    0x00000001: "the first subnormal",
    0x007FFFFF: "the last subnormal",
    0x0C000000: "a shard's first",
    0x13FFFFFF: "a shard's last",
    0x18200000: "a chunk's first",
    0x1A5FFFFF: "a chunk's last",
    0x1C040000: "a call's first",
    0x1E03FFFF: "a call's last",
    0x20000801: "a block's first",
    0x22001000: "a block's last",
    0x3F9E0652: "anywhere",
    0x7F7FFFFF: "the largest",
    0x7F800000: "infinity",
    0x7F800001: "a signalling NaN",
    0x80000000: "minus zero",
    0x80400000: "a negative subnormal",
    0xC2C80001: "among zeros",
    0xFF800000: "minus infinity",
}


def relu(x):
    return np.maximum(x, np.float32(0))


def planted(function, bits, value):
    def kernel(x):
        y = function(x)
        y[x.view(f"u{x.itemsize}") == bits] = value
        return y

    return kernel


def worst_inputs(results):
    """The grade and the count of each finding, and the bits of its worst input."""
    return [(f.grade, f.count, FLOAT32.to_bits(f.worst.x)) for f in results.findings]


@pytest.mark.slow
def test_single_wrong_outputs_among_all_floats_are_found_with_their_exact_inputs(cli, kernel_file):
    kernel_file(f"""
        def relu(x):
            y, first = np.maximum(x, np.float32(0)), int(x.view("u4")[0])
            for bits in {list(PLANTED)}:
                if 0 <= bits - first < x.size and x.view("u4")[bits - first] == bits:
                    y[bits - first] = 0.125
            return y
    """)
    run = cli("sweep", "k.py:relu", "-a", "relu", "--json", "-")
    forward, gradient = run.json["results"]
    assert (run.status, forward["inputs"], forward["exhaustive"]) == (1, 2**32, True)
    assert gradient["status"] == "unsupported"
    findings = [(int(f["x_bits"], 16), f["count"], f["grade"]) for f in forward["findings"]]
    assert sorted(findings) == [(bits, 1, "wrong") for bits in PLANTED]
    assert run.err.startswith("sweep   0%")


def test_a_nan_is_named_by_its_bits_in_a_command_that_repeats_it(cli, kernel_file, tmp_path):
    kernel_file("""
        def relu(x):
            return np.where(x.view("u2") == 0xFC17, 0, np.maximum(x, 0))
    """)
    run = cli("sweep", "k.py:relu", "-arelu", "-dfloat16", "--direction=forward", "--json=r.json")
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert (run.status, result["inputs"], result["exhaustive"]) == (1, 2**16, True)
    assert [(f["x_bits"], f["count"]) for f in result["findings"]] == [("0xfc17", 1)]
    assert "fails at 1 of all 65,536 inputs" in run.out
    repeat = run.out.split("repeat  parity ")[1].split()
    assert repeat[:3] == ["eval", "relu", "nan:0xfc17"]
    assert cli(*repeat).status == 1
    assert cli(*(word.replace("fc17", "fc18") for word in repeat)).status == 0


def test_one_wrong_output_inside_an_imprecise_region_is_a_finding_of_its_own():
    def loose(x):
        return (x.view(np.int32) + 5 + x.view(np.int32) % 7).view(np.float32)

    kernel = planted(loose, 0x3FC12345, 1.51)
    results = parity.sweep(kernel, "relu", direction="forward", range=(1.25, 1.75))
    assert worst_inputs(results)[0] == ("wrong", 1, 0x3FC12345)
    assert [(f.grade, f.count) for f in results.findings[1:]] == [("imprecise", 2**22)]


@pytest.mark.parametrize("backend", ["numpy", "onednn", "ort", "ort-dnnl", "torch"])
@pytest.mark.slow
def test_a_sweep_finds_what_check_finds_on_the_same_inputs(backend, need):
    need(backend)
    low, high = (FLOAT32.to_bits(x) for x in (17.75, 18.25))
    x = np.arange(low, high + 1, dtype=np.uint32).view(np.float32)
    names = ["sigmoid", "tanh", "leaky_relu"]
    swept, checked = (
        parity.sweep(backend, names, range="17.75:18.25"),
        parity.check(backend, names, inputs=x),
    )
    for ours, theirs in zip(swept.results, checked.results, strict=True):
        assert ours.exhaustive == ours.graded
        assert (ours.cell, ours.status, ours.inputs) == (theirs.cell, theirs.status, theirs.inputs)
        assert (ours.provenance, ours.notes) == (theirs.provenance, theirs.notes)
        assert (ours.max_ulp or 0) == pytest.approx(theirs.max_ulp or 0, rel=1e-9, abs=1e-6)
        assert [(f.symptom, f.region, f.count) for f in ours.findings] == [
            (f.symptom, f.region, f.count) for f in theirs.findings
        ]


def test_onnxruntimes_sigmoid_passes_one_at_a_few_floats(need):
    need("ort")
    import onnx.parser
    import onnxruntime

    text = '<ir_version: 9, opset_import: ["": 17]> g (float[n] x) => (float[n] y) {y = Sigmoid(x)}'
    model = onnx.parser.parse_model(text).SerializeToString()
    x = np.arange(*(FLOAT32.to_bits(end) for end in (15, 19)), dtype=np.uint32).view(np.float32)
    above = x[onnxruntime.InferenceSession(model).run(None, {"x": x})[0] > 1]
    findings = parity.sweep("ort", "sigmoid", range="15:19").findings
    ours = [finding for finding in findings if finding.symptom == "out_of_range"]
    assert sum(finding.count for finding in ours) == above.size
    assert all(finding.worst.x in above for finding in ours)


def test_a_gradient_is_swept():
    def gradient(x, y, dy):
        return np.where(x == np.float32(0.3), 0, dy * (x > 0))

    results = parity.sweep(relu, "relu", grad=gradient, range="0.25:0.5")
    assert [result.status for result in results.results] == ["accurate", "wrong"]
    assert worst_inputs(results) == [("wrong", 1, FLOAT32.to_bits(np.float32(0.3)))]


@pytest.mark.parametrize(
    ("limits", "count"),
    [("0:0", 2), ("1:1", 1), ("-1e-45:3e-45", 5), ("3.4028235e38:", 2), (":-1e39", 1)],
)
def test_a_range_includes_both_ends_and_both_zeros(limits, count):
    assert parity.sweep(relu, "relu", range=limits).results[0].inputs == count


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--range", "2:1"], "lower end first"),
        (["--range", "-5"], "LOW:HIGH"),
        (["--range", "0:nan"], "holds no NaN"),
        (["--range", "a:1"], "'a' is not a number"),
        (["--jobs", "0"], "number of cores"),
        (["--resume", "gone/c"], "no folder"),
        (["--resume", "c", "--json", "c"], "would overwrite"),
        (["--resume", "c", "--save-baseline", "c"], "both the checkpoint"),
    ],
)
def test_bad_usage_is_named(cli, arguments, words):
    run = cli("sweep", "numpy", "-a", "relu", *arguments)
    assert run.status == 2
    assert words in run.err


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("os.abort()", "it crashed"),
        ("raise KeyError('no')", "KeyError"),
        ("time.sleep(600)", "it hung"),
        ("return x[1:]", "wrong shape"),
    ],
)
@pytest.mark.slow
def test_a_kernel_that_fails_midway_is_an_error_that_says_where(kernel_file, fault, words):
    path = kernel_file(f"""
        import os, time
        def relu(x):
            if (x == 1.5).any():
                {fault}
            return x
    """)
    results = parity.sweep(f"{path}:relu", "relu", direction="forward", range="1:2", timeout=3)
    (result,) = results.results
    assert (results.exit_status, result.status, result.inputs) == (2, "error", 0)
    assert words in result.reason
    assert "x = 1.5 to 1.6249999" in result.reason


def test_an_absent_backend_is_not_a_pass():
    results = parity.sweep(["numpy", "ort:python=gone/python"], "relu", range="1:1.1")
    assert [r.status for r in results.results] == ["accurate", "not_run"] * 2
    assert results.exit_status == 2


@pytest.mark.slow
def test_float64_is_sampled_and_says_so(cli, tmp_path):
    run = cli("sweep", "numpy", "-a", "tanh", "-d", "float64", "--direction", "forward",
              "--range", "0.5:4", "--json", "out.json")  # fmt: skip
    assert run.status == 0
    assert "a sample, not a proof" in run.out
    assert " all " not in run.out
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert not result["exhaustive"]


def test_the_search_climbs_to_a_float64_fault_too_narrow_for_the_sample():
    def peaked(x):  # within the allowance, but for a band 2**-33 wide
        return x + 2.0**-52 * np.minimum(np.abs(x - math.e / 2) ** -0.5, 1e6)

    options = {"direction": "forward", "dtype": "float64", "ulps": 2**17}
    assert parity.check(peaked, "relu", inputs=np.linspace(1, 2, 20_000), **options)
    (finding,) = parity.sweep(peaked, "relu", range="1:1.9", **options).findings
    assert abs(finding.worst.x - math.e / 2) < 2.0**-33


def test_a_short_float64_range_is_exhausted():
    (result,) = parity.sweep(
        relu, "relu", direction="forward", dtype="float64", range=(1, 1 + 2.0**-42)
    ).results
    assert (result.inputs, result.exhaustive) == (1025, True)


def test_a_sweep_has_a_page_and_a_table_and_its_json_renders_again(cli, tmp_path, need):
    need("onednn")
    arguments = ["--html", "page.html", "--json", "r.json", "--table", "t.md"]
    run = cli("sweep", "numpy", "onednn", "-a", "softplus", "--range", "-20:-19", *arguments)
    assert run.status == 1
    assert "x from -20 to -19 only" in run.out
    assert "all 524,289 inputs" in (tmp_path / "page.html").read_text()
    wrong = json.loads((tmp_path / "r.json").read_text())["results"][1]["findings"][0]["count"]
    (row,) = [r for r in (tmp_path / "t.md").read_text().splitlines() if "32 forward" in r]
    assert row.split(" | ")[1].startswith("accurate, 0.")
    assert row.split(" | ")[2].startswith(f"{wrong:,} wrong")
    assert cli("report", "--from", "r.json", "--out", "again").status == 1
    assert (tmp_path / "again/index.html").read_text() == (tmp_path / "page.html").read_text()


@pytest.mark.slow
def test_what_a_sweep_saved_survives_a_save_on_the_golden_inputs(tmp_path):
    later_faults = []

    def kernel(x):  # a run of bins of which the golden inputs see only the witness
        hit = (x.view(np.uint32) % 65536 == 12345) & (x > 1) & (x < 3)
        hit |= np.isin(x.view(np.uint32), later_faults)
        return np.where(hit, x + 1, relu(x))

    path, forward = tmp_path / "known.txt", {"direction": "forward"}
    swept = {"range": "0.5:4", **forward}
    assert not parity.sweep(kernel, "relu", save_baseline=path, **swept)
    saved = path.read_text()
    assert parity.check(kernel, "relu", baseline=path, strict=True, save_baseline=path, **forward)
    assert path.read_text() == saved.replace(" conditions=off", "")
    assert parity.sweep(kernel, "relu", baseline=path, strict=True, **swept)

    later_faults.append(0x40600001)
    results = parity.sweep(kernel, "relu", baseline=path, **swept)
    assert [(f.standing, f.count) for f in results.findings if results.fails(f)] == [("NEW", 1)]

    def kernel(x):
        return relu(x)

    def standings(limits):
        (result,) = parity.sweep(kernel, "relu", baseline=path, range=limits, **forward).results
        return {entry.standing for entry in result.stale}

    assert (standings("0.5:4"), standings("5:6")) == ({"FIXED"}, {"NOT RUN"})
    parity.check(kernel, "relu", save_baseline=path, **forward)
    assert "by=sweep" in saved
    assert "by=sweep" not in path.read_text()
