"""A user's program against release 0.1.0. It uses every documented name, and is never edited.

It runs in an empty folder, with the released example plug-in installed.
"""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

import parity
from parity.activation import Activation, Math, Params, Real
from parity.backend import (
    Absent,
    Array,
    Backend,
    Call,
    Failed,
    Kernel,
    Launch,
    Provenance,
    Script,
    Unsupported,
)
from parity.layout import Layout

FIELDS = {
    "results": "results comparisons findings audit remarks exit_status passed",
    "result": "backend cell status graded reason inputs max_ulp worst findings untried unreached "
    "provenance",
    "cell": "activation dtype direction",
    "finding": "grade symptom region count worst cause explanation cure condition standing layers",
    "point": "x got truth ulp absolute grade remark place",
    "place": "case output index",
    "comparison": "cell verdict blame",
    "audit": "uses unrecognised effects made_up batches",
}


def has(kind, value):
    missing = [name for name in FIELDS[kind].split() if not hasattr(value, name)]
    assert not missing, (kind, missing)
    return value


def relu(x):
    return np.maximum(x, 0)


def relu_gradient(x, y, dy):
    return dy * (x > 0)


def loses_nan(x):
    return np.fmax(x, 0)


def naive_softmax(x, axis=-1, temperature=1):
    e = np.exp(x / np.float32(temperature))
    return e / e.sum(axis, keepdims=True)


def grading():
    import torch

    passed = parity.assert_accurate(relu, "relu", grad=relu_gradient, dtype=["float16", "float32"])
    assert isinstance(passed, parity.Results)
    assert has("results", passed)

    options = {"direction": "forward", "conditions": False, "timeout": 30, "progress": False}
    found = parity.check(loses_nan, "relu", save_baseline="known.txt", repro="bugs", **options)
    (result,) = found.results
    cell = has("cell", has("result", result).cell)
    assert (cell.activation, cell.dtype, cell.direction) == ("relu", "float32", "forward")
    (finding,) = found.findings
    assert (has("finding", finding).cause, has("point", finding.worst).got) == ("nan_lost", 0)
    assert (found.exit_status, finding.worst.place) == (1, None)
    assert "numpy" in str(result.provenance)
    known = parity.check(loses_nan, "relu", baseline="known.txt", strict=True, **options)
    assert [finding.standing for finding in known.findings] == ["KNOWN"]

    own = {"inputs": [-1e-8], "direction": "forward"}
    assert not parity.check(lambda x: np.exp(x) - 1, "elu:alpha=1", ulps=8, **own)
    assert parity.check(lambda x: np.exp(x) - 1, "elu", rtol=0, atol=1e-6, **own)
    assert parity.check(lambda x: np.exp(x) - 1, "elu", fail_on="wrong", **own)
    assert parity.check(torch.nn.ReLU(), "relu", arrays="torch", device="cpu", inputs=[-1, 2])

    (comparison,) = parity.compare("numpy", (loses_nan, None), "relu", **options).comparisons
    assert has("comparison", comparison).blame == ["loses_nan"]

    worst = parity.check(naive_softmax, "softmax", **options).findings[0].worst
    assert (has("place", worst.place).output, len(worst.place.index)) == ("y", 2)

    swept = parity.sweep("numpy", "relu", range="1:2", dtype="float16", resume="done.txt", jobs=1)
    assert [result.inputs for result in swept.results] == [1025, 1025]
    try:
        parity.check("numpy", "rleu")
    except ValueError as error:
        refusal = error
    assert isinstance(refusal, parity.UsageError)


def files():
    import onnx
    import torch

    statuses = parity.record(relu, "relu.parity", "relu", inputs=[-1, 2])
    assert {cell.direction: status for cell, status in statuses.items()} == {
        "forward": "recorded",
        "gradient": "unsupported",
    }
    assert parity.compare("relu.parity", "numpy")

    model = """<ir_version: 9, opset_import: ["" : 17]>
        net (float[batch, 2] x) => (float[batch, 2] y) { y = Relu(x) }"""
    onnx.save(onnx.parser.parse_model(model), "net.onnx")
    inputs = {"x": np.ones((4, 2), np.float32)}
    audit = has("audit", parity.audit("net.onnx", "numpy", inputs=inputs, batch_size=2).audit)
    assert (len(audit.uses), audit.batches, audit.made_up) == (1, 2, False)

    shapes = parity.capture(torch.nn.Sequential(torch.nn.Tanh()), torch.ones(3), "seen.npz")
    assert shapes == {"tanh@0": (3,)}

    with parity.open_kernel("numpy", "relu", dtype="float32") as kernel:
        assert kernel.forward([-1, 2]).tolist() == [0, 2]
        assert kernel.gradient([-1, 2], [3, 4]).tolist() == [0, 4]

    weights = [np.ones((8, 3)), np.ones((8, 2)), np.ones(8), np.ones(8)]
    converted = parity.convert_weights(weights, "torch", "onnx")
    assert [array.shape for array in converted] == [(1, 8, 3), (1, 8, 2), (1, 16)]


def cube(m: Math, x: Real, p: Params) -> Real:
    return p.scale * x * x * x


class Rows(Backend):
    """Uses each member of a backend, and serves a softmax as the released page describes."""

    summary = "for the released program"
    options = {"version": "what it reports"}  # noqa: RUF012

    @classmethod
    def launch(cls, options):
        return Launch((sys.executable,), {"ROWS": "launched"})

    @classmethod
    def script(cls, call: Call, options, layout: Layout, ran: Provenance):
        assert (call.activation, layout.threads, layout.strides) == ("relu", 1, (1,))
        return Script("def run(x):\n    return abs(x)", "numpy", {"ROWS": "scripted"})

    def __init__(self, options):
        if options.get("version") == "none":
            raise Absent("run `pip install rows`")
        if options.get("version") == "other":
            raise Failed("version=other did not take effect")
        self.provenance = Provenance("rows", "1")

    def use_threads(self, count):
        self.threads = count

    def kernel(self, call: Call) -> Kernel:
        def softmax(x: Array, axis=-1, temperature=1.0) -> Array:
            z = x.view(call.numpy_type()).astype(np.float64)
            e = np.exp((z - z.max(axis, keepdims=True)) / temperature)
            return (e / e.sum(axis, keepdims=True)).astype(x.dtype)

        kernels = {"relu": lambda x: np.abs(x), "softmax": softmax, "log_softmax": softmax}
        if call.activation not in kernels or call.direction != "forward":
            raise Unsupported("it has no such kernel")
        assert list(call.inputs) == ([] if call.activation == "relu" else ["x"])
        formula = kernels[call.activation]
        return Kernel(lambda **given: formula(**given, **call.params), self.provenance)


ACTIVATIONS = (Activation("cube", cube, lambda m, x, p: 3 * p.scale * x * x, {"scale": "1"}),)


def command(*words):
    line = [sys.executable, "-m", "parity", *words, "--json", "-"]
    done = subprocess.run(line, capture_output=True, text=True)
    assert not done.stderr, done.stderr
    return done.returncode, json.loads(done.stdout)


def plug_ins():
    forward = ("--direction", "forward")
    assert command("check", "textbook", "-a", "relu")[0] == 0
    assert command("check", "textbook", "-a", "isru", *forward)[0] == 1
    assert command("check", "rows", "-a", "softmax")[0] == 0
    assert command("eval", "cube:scale=2", "3")[1]["values"][0]["truth"].startswith("54.0")
    for version, status in (("none", "not_run"), ("other", "error")):
        (result,) = command("check", f"rows:version={version}", "-a", "relu", *forward)[1][
            "results"
        ]
        assert result["status"] == status
    Path("x.txt").write_text("-2 1")
    names = ("-a", "relu", "-a", "log_softmax", "--inputs", "x.txt", "--no-conditions")
    assert command("check", "rows", *names, "--repro", "rows")[0] == 1
    (script,) = Path("rows").glob("*relu*.py")
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 1


if __name__ == "__main__":
    grading()
    files()
    plug_ins()
    print("done")
