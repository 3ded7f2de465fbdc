"""The same commands, baseline and reports serve tensor ops."""

import json

import numpy as np
import pytest
import torch
from tensor_kernels import cell_of, softmax_of

import parity
from parity.backend import Call
from parity_backends.torch.kernels import source_of

KERNELS = """
def sound(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)
def naive(x): return np.exp(x) / np.exp(x).sum(-1, keepdims=True)
def crashes(x):
    if x.shape[-1] == 17: import os; os.abort()
    return sound(x)
"""
FORWARD = ("--direction", "forward")


@pytest.mark.slow
def test_torchs_float16_log_softmax_of_70000_zeros_is_minus_infinity(cli, need):
    need("torch")
    run = cli("check", "torch", "-a", "log_softmax", "-d", "float16", *FORWARD, "--json", "-")
    first = run.json["results"][0]["findings"][0]
    assert (run.status, first["grade"], first["got"]) == (1, "wrong", "-inf")
    assert (first["case"], first["output"], first["index"]) == ("zeros-70000", "y", [0, 0])
    assert float(first["truth"]) == pytest.approx(-np.log(70000), rel=1e-15)
    assert first["cause"] == "half_precision_sum"


@pytest.mark.slow
def test_onednns_softrelu_makes_the_loss_of_a_confident_prediction_negative(cli, need, tmp_path):
    need("onednn")
    run = cli("compare", "numpy", "onednn", "-a", "bce_with_logits", *FORWARD, "--json=r.json")
    (comparison,) = json.loads((tmp_path / "r.json").read_text())["comparisons"]
    assert (run.status, comparison["blame"]) == (1, ["onednn"])
    assert any(
        mismatch["symptom"] == "out_of_range" and float(mismatch["got"]) < 0
        for mismatch in comparison["mismatches"]
    )
    assert "negative, which bce_with_logits never is" in " ".join(run.out.split())
    assert "hard targets that they predict" in " ".join(run.out.split())
    assert max(map(len, run.out.splitlines())) <= 100


def test_a_sweep_says_that_it_does_not_apply(cli):
    run = cli("sweep", "numpy", "-a", "softmax")
    assert (run.status, "a sweep does not apply to softmax" in run.err) == (2, True)


def test_eval_takes_its_numbers_as_one_row(cli):
    values = cli("eval", "softmax", "0", "-inf", "0", "--json", "-").json["values"]
    assert [(float(v["got"]), float(v["truth"])) for v in values] == [
        (0.5, 0.5),
        (0, 0),
        (0.5, 0.5),
    ]


def test_the_cases_that_a_function_cannot_take_are_listed(cli, kernel_file, tmp_path):
    kernel_file(KERNELS)
    run = cli("check", "k.py:sound", "-a", "softmax", *FORWARD, "--json=r.json")
    (result,) = json.loads((tmp_path / "r.json").read_text())["results"]
    assert (run.status, result["status"]) == (0, "accurate")
    (untried,) = result["untried"]
    assert untried.startswith("on cold, cold-offset, warm, warm-offset: sound takes no")
    assert f"NOT GRADED  {untried}" in run.out


@pytest.mark.slow
def test_a_crash_on_one_case_is_a_finding_and_the_rest_are_graded(cli, kernel_file):
    kernel_file(KERNELS)
    (result,) = cli("check", "k.py:crashes", "-a", "softmax", *FORWARD, "--json", "-").json[
        "results"
    ]
    (finding,) = result["findings"]
    assert (finding["case"], finding["symptom"], result["calls"] > 25) == (
        "length-17",
        "call_failed",
        True,
    )


def test_a_function_that_never_answers_is_an_error():
    found = parity.check(lambda x, *rest: x, "lstm")
    assert (found.exit_status, found.results[0].reason) == (
        2,
        "it must return y, h, c, but gave 1 arrays",
    )


@pytest.mark.slow
def test_a_baseline_knows_a_fault_by_its_case(tmp_path):
    def kernel(x):
        return softmax_of()[0](x) * np.float32(1 - faults.get(x.shape[-1], 0))

    def standings():
        found = parity.check(kernel, "softmax", direction="forward", baseline=path)
        stale = [entry.standing for entry in found.results[0].stale]
        return found.passed, {(f.worst.place.case, f.standing) for f in found.findings}, stale

    path, faults = tmp_path / "known.txt", {1000: 1e-4}
    parity.check(kernel, "softmax", direction="forward", save_baseline=path)
    assert " imprecise digits_lost case=length-1000 output=y ulp=" in path.read_text()
    assert standings() == (True, {("length-1000", "KNOWN")}, [])
    faults = {1000: 1e-4, 129: 2e-5}
    assert standings() == (False, {("length-1000", "KNOWN"), ("length-129", "NEW")}, [])
    faults = {1000: 3e-4}
    assert standings()[:2] == (False, {("length-1000", "WORSE")})
    faults = {}
    assert standings() == (True, set(), ["FIXED"])
    parity.check(kernel, "softmax", direction="forward", save_baseline=path)
    assert "case=" not in path.read_text()


def test_a_baseline_of_one_file_excuses_nothing_in_another(tmp_path):
    def nan(x):
        return x * np.nan

    path = tmp_path / "known.txt"
    parity.check(nan, "softmax", inputs=[[1.0, 2]], save_baseline=path)
    assert parity.check(nan, "softmax", inputs=[[1.0, 2]], baseline=path)
    assert not parity.check(nan, "softmax", inputs=[[1.0, 3]], baseline=path)


def test_a_case_that_the_baseline_had_graded_is_lost_when_it_is_refused(tmp_path):
    path, (whole, _) = tmp_path / "known.txt", softmax_of()

    def softmax(x, **params):
        return whole(x, **params)

    parity.check(softmax, "softmax", direction="forward", save_baseline=path)

    def softmax(x):
        return whole(x)

    found = parity.check(softmax, "softmax", direction="forward", baseline=path, save_baseline=path)
    assert (found.exit_status, found.results[0].lost) == (1, True)
    assert parity.check(softmax, "softmax", direction="forward", baseline=path)


def test_a_module_is_not_given_attributes_that_it_lacks():
    (result,) = parity.check(torch.nn.Softmax(-1), "softmax", direction="forward").results
    assert (result.status, len(result.untried)) == ("accurate", 2)


@pytest.mark.slow
@pytest.mark.usefixtures("no_search", "few_cases")
def test_a_recording_holds_its_cases(tmp_path):
    path, faulty = tmp_path / "cell.parity", cell_of("ifoc")
    parity.record(faulty, path, "lstm", direction="forward")
    stored, live = (
        found.findings for found in (parity.check(str(path)), parity.check(faulty, "lstm"))
    )
    assert [(f.worst, f.cause) for f in stored] == [(f.worst, f.cause) for f in live]
    assert parity.compare("numpy", str(path)).comparisons[0].blame == [str(path)]
    assert parity.compare(faulty, str(path), "lstm").comparisons[0].verdict == "match"


def test_a_report_shows_the_case_and_is_rendered_again_from_its_json(cli, kernel_file, tmp_path):
    kernel_file(KERNELS)
    run = cli("report", "-b", "k.py:naive", "-a", "softmax", "--out", "first", "--repro", "bugs")
    assert (run.status, cli("report", "--from", "first", "--out", "again").status) == (1, 1)
    for name in ("index.html", "summary.md", "junit.xml", "results.json"):
        text = (tmp_path / "first" / name).read_text()
        assert ("no_max_subtraction" in text, text) == (
            True,
            (tmp_path / "again" / name).read_text(),
        )
    first = json.loads((tmp_path / "first/results.json").read_text())["results"][0]["findings"][0]
    (saved,) = (tmp_path / "bugs").glob("*-1.npz")
    assert list(np.load(saved)["x"].shape) == first["smallest"]["x"] == [1, 1]


def test_a_users_tensors_and_a_programs_outputs_are_graded(cli, tmp_path):
    x = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)
    np.savez(tmp_path / "in.npz", x=x, lengths=[6, 6, 6, 5])
    np.save(tmp_path / "out.npy", softmax_of()[0](x))
    for name, status in (("softmax", 0), ("masked_softmax", 1)):
        run = cli("compare", "numpy", "out.npy", "-a", name, "--inputs", "in.npz", "--json", "-")
        assert (run.status, run.json["results"][1]["inputs"]) == (status, 24)
    assert run.json["results"][1]["findings"][0]["cause"] == "mask_leak"


@pytest.mark.parametrize(
    ("name", "inputs", "words"),
    [
        ("glu", np.ones(3), "must have two halves"),
        ("bce_with_logits", np.ones(3), "takes the tensors x and target"),
        ("lstm", np.ones(3), "golden cases only"),
        ("softmax", np.ones((1 << 21) + 1), "the limit is 2,097,152"),
    ],
)
def test_tensors_that_do_not_fit_get_a_message(name, inputs, words):
    with pytest.raises(parity.UsageError, match=words):
        parity.check("numpy", name, inputs=inputs)


def test_a_torch_function_gets_tensors_and_autograd():
    found = parity.check(lambda x, dim: x.log_softmax(dim), "log_softmax")
    assert [(r.status, "torch" in r.provenance.library) for r in found.results] == [
        ("accurate", True)
    ] * 2


@pytest.mark.parametrize(("name", "gates"), [("lstm", 4), ("gru", 3)])
def test_the_default_state_is_zeros_on_the_inputs_device_and_in_its_type(name, gates):
    """On `meta`, as on a GPU, a state made on the CPU or in float32 would raise."""
    shapes = {"x": (5, 2, 3), "w_ih": (gates * 4, 3), "w_hh": (gates * 4, 4)}
    shapes |= dict.fromkeys(("b_ih", "b_hh"), (gates * 4,))
    inputs = (*shapes, *("h0", "c0")[: gates - 2])
    call = Call(name, {}, "float32", "forward", inputs=inputs, attributes={"batch_first": False})
    exec(source_of(call, inplace=False), names := {})

    def cell(**given):
        return names["run"](*map(given.get, inputs))

    outputs = cell(
        **{k: torch.empty(s, device="meta", dtype=torch.float64) for k, s in shapes.items()}
    )
    assert {(y.device.type, y.dtype) for y in outputs} == {("meta", torch.float64)}
    given = {k: torch.full(s, 0.25, dtype=torch.bfloat16) for k, s in shapes.items()}
    zeros = dict.fromkeys(("h0", "c0")[: gates - 2], torch.zeros(2, 4, dtype=torch.bfloat16))
    assert all(map(torch.equal, cell(**given), cell(**given, **zeros)))
