"""A user's reference through the commands, and what is said when it cannot answer."""

import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import parity
from parity_reports.terminal import render

SOURCE = """
import torch

def example():
    x = torch.randn(3, 8, dtype=torch.bfloat16, requires_grad=True)
    return x, torch.ones(8, requires_grad=True), 2.0

def plain(x, weight, gain):
    y = x.float().sigmoid() * weight * gain
    return y.bfloat16(), y.detach().argmax(-1)

def sound(x, weight, gain):
    y = gain * weight * torch.sigmoid(x.float())
    return y.bfloat16(), y.detach().argmax(-1).int()

def faulty(x, weight, gain):
    return plain(x.clamp(min=-9), weight, gain)[0], plain(x, weight, gain)[1]
"""
NAMED = ("--reference", "k.py:plain", "--inputs", "k.py:example")
X = torch.linspace(-3, 3, 24).reshape(3, 8)


def check(kernel, reference, inputs=(X,), **options):
    return parity.check(
        kernel, reference=reference, inputs=inputs, **{"conditions": False, **options}
    )


@pytest.fixture
def file(kernel_file):
    return kernel_file(SOURCE)


@pytest.mark.slow
def test_the_command_has_a_cell_for_each_type_a_baseline_a_page_and_reproducers(
    cli, file, tmp_path
):
    run = cli(
        "check",
        "k.py:sound",
        "k.py:faulty",
        *NAMED,
        "--json=-",
        "--html=p.html",
        "--repro=r",
        "--save-baseline=known.txt",
    )
    cells = [
        (r["backend"], r["direction"], r["out_dtype"], r["status"] == "accurate")
        for r in run.json["results"]
    ]
    kinds = [("forward", ""), ("forward", "integer"), ("gradient", ""), ("gradient", "float32")]
    assert cells == [
        (name, *kind, name == "k.py:sound" or kind[1] == "integer")
        for kind in kinds
        for name in ("k.py:sound", "k.py:faulty")
    ]
    assert 0.004 < run.json["results"][0]["sharpness"] < 0.012
    assert "k.py:plain" in (tmp_path / "p.html").read_text()
    assert cli("check", "k.py:faulty", *NAMED, "--baseline=known.txt").status == 0
    scripts = sorted((tmp_path / "r").glob("*-1.py"))
    for source, status in ((SOURCE, 1), (SOURCE.replace("x.clamp(min=-9)", "x"), 0)):
        file.write_text(source)
        for script in scripts:
            with pytest.raises(SystemExit, match=f"^{status}$"):
                runpy.run_path(str(script))
    assert len(scripts) == 3


@pytest.mark.slow
def test_a_recording_stands_for_its_kernel(cli, file):
    assert cli("record", "k.py:faulty", *NAMED, "-o", "faulty.zip").status == 0
    run = cli("compare", "faulty.zip", "torch", *NAMED, "--json=-")
    assert (run.status, {tuple(c["blame"]) for c in run.json["comparisons"]}) == (
        1,
        {("faulty.zip",), ()},
    )
    assert "--reference" in cli("check", "faulty.zip").err


@pytest.mark.slow
def test_pytest_gates_the_kernels_of_the_table(file, tmp_path):
    entry = '{ reference = "k.py:plain", inputs = "k.py:example" }'
    entries = [f'"k.py:{name}" = {entry}' for name in ("sound", "faulty")]
    table = "\n".join(["[tool.parity]", 'dtypes = "float16"', "[tool.parity.kernels]", *entries])
    (tmp_path / "pyproject.toml").write_text(table)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-qm", "parity", "--tb=no"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "1 failed, 1 passed" in done.stdout


@pytest.mark.slow
def test_torch_compile_is_set_beside_eager(cli, kernel_file):
    kernel_file(
        "import torch\nexample = lambda: torch.randn(3, 8)\nplain = lambda x: (x * 2).sigmoid()"
    )
    run = cli(
        "compare",
        "torch",
        "torch:compile=true",
        *NAMED,
        "--no-conditions",
        "--json=-",
        "--timeout=300",
    )
    assert (run.status, ["Inductor" in str(r["ran"]) for r in run.json["results"]]) == (
        0,
        [False, True],
    )


@pytest.mark.slow
def test_the_example_finds_capped_padding(cli):
    path = Path(__file__).parents[2] / "examples/fused/loss.py"
    named = "--reference", f"{path}:plain", "--inputs", f"{path}:example", "--direction=forward"
    run = cli("check", f"{path}:fused", f"{path}:mended", *named, "--json=-")
    assert [r["status"] for r in run.json["results"]] == ["wrong", "accurate"]


@pytest.mark.parametrize(
    ("hold", "passes"), [(None, False), ("y", True), ("y=0:4", True), ("x", False)]
)
def test_an_input_may_be_held_or_given_a_range(hold, passes):
    found = check(lambda x, y: x * y, lambda x, y: x * y.abs(), (X, X.abs()), hold=hold)
    assert found.passed == passes


def test_an_examples_own_layout_is_kept():
    assert check(lambda x: x.T.view(-1).tanh().view(3, 8).T, torch.tanh, (X.T,)).passed


def test_what_the_reference_itself_loses_is_excused_and_counted():
    def reference(x):
        return x.exp() / x.exp().sum(-1, keepdim=True)

    found = check(lambda x: reference(x.flip(-1)).flip(-1), reference)
    assert (
        found.passed,
        0 < found.results[0].notes["beyond_the_reference"] < found.results[0].inputs / 3,
    ) == (True, True)


def test_a_relu_whose_gradient_has_no_mask_fails():
    found = check(
        lambda x: x.relu().detach() + (x - x.detach()).nan_to_num(),
        torch.relu,
        (X.clone().requires_grad_(),),
    )
    assert [result.status for result in found.results] == ["accurate", "wrong"]


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x: x - x.clone(), "zeros"),
        (lambda x: x * 2 / 2, "a copy of x"),
        (lambda x: torch.ones_like(x), "another case"),
    ],
)
def test_a_run_that_no_work_would_pass_is_unanswered(reference, words):
    found = check(reference, reference)
    assert (found.exit_status, found.results[0].status) == (2, "error")
    assert words in found.results[0].reason


def test_a_users_tolerance_that_zeros_would_pass_is_told():
    (result,) = check(torch.square, torch.square, (X / 100,), atol=1e-2).results
    assert (result.status, "zeros" in result.uncovered[0]) == ("accurate", True)


def test_a_gradient_is_owed_and_may_be_given_by_hand():
    inputs, by_hand = (X.clone().requires_grad_(),), lambda x, y, dy: dy * y
    terms = [{}, {"direction": "forward"}, {"grad": by_hand}, {"grad": lambda x, y, dy: y}]
    assert [
        check(np.exp, torch.exp, inputs, arrays="numpy", **own).exit_status for own in terms
    ] == [2, 0, 0, 1]


@pytest.mark.slow
def test_a_kernel_may_be_in_jax(need):
    need("jax")
    import jax

    found = check(
        lambda x: jax.nn.softmax(x), lambda x: x.softmax(-1), (X.clone().requires_grad_(),)
    )
    assert [(found.passed, r.provenance.library) for r in found.results] == [
        (True, "a Python function on JAX")
    ] * 2


def test_a_function_may_close_over_the_references_module():
    module, inputs = torch.nn.Linear(8, 4), (X.clone().requires_grad_(),)
    before = module.weight.detach().clone()
    assert check(lambda x: module(x), module, inputs).passed
    with_copies = partial(torch.nn.functional.linear, weight=before, bias=module.bias.detach())
    assert check(with_copies, module, inputs).exit_status == 2
    assert check(with_copies, module, inputs, frozen="parameters").passed
    assert torch.equal(module.weight, before)


def test_a_file_of_tensors_is_an_example(tmp_path):
    np.savez(tmp_path / "x.npz", shift=np.float16([1, 2]), x=np.float32([[0.5, 3]]))
    found = check(
        lambda x, shift: x - shift, lambda x, shift: x - shift.float(), tmp_path / "x.npz"
    )
    assert (found.passed, found.results[0].cell.dtype) == (True, "float32")


def leaves(x):
    return torch.tensor(np.tanh(x.numpy()))


def scalar(x):
    return x / float(x.max())


def draws(x):
    return torch.nn.functional.dropout(x)


def unbounded(x):
    return torch.fft.fft(x).real


@pytest.mark.parametrize("reference", [leaves, scalar, draws, unbounded])
def test_a_reference_that_cannot_be_graded_is_told_its_line(reference):
    line = reference.__code__.co_firstlineno + 1
    with pytest.raises(parity.UsageError, match=f"test_references.py line {line}"):
        check(torch.tanh, reference)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"inputs": None}, "needs an example"),
        ({"inputs": (torch.zeros(1 << 23),), "hold": "sizes"}, "the limit is 4,194,304"),
        ({"inputs": (X, X)}, "the reference fails: TypeError"),
        ({"inputs": (X, object())}, "an example cannot hold"),
        ({"inputs": ()}, "holds no tensor"),
        ({"inputs": (torch.zeros(0, 4),)}, "the example is empty"),
        ({"suggest": True}, "no contract to suggest"),
        ({"hold": "y"}, "unknown input or size of the reference"),
        ({"contract": "tosa"}, "takes no contract"),
        ({"activation": "gelu"}, "takes no -a"),
    ],
)
def test_bad_usage_gets_a_message(options, words):
    with pytest.raises(parity.UsageError, match=words):
        check(torch.tanh, lambda x: x.tanh(), **options)


def test_a_plain_number_may_be_of_any_size():
    assert check(lambda x, top: x.tanh(), lambda x, top: x.tanh(), (X, 2**70))
    with pytest.raises(parity.UsageError, match="the reference fails: OverflowError"):
        check(torch.mul, torch.mul, (X, 2**70))


def test_arguments_may_be_a_tree_or_keywords():
    def plain(x, *, weights, scale):
        return {"y": x * weights["gain"] * scale, "top": [x.amax(-1)]}

    def faulty(x, *, weights, scale):
        return plain(x, weights={"gain": weights["gain"].abs()}, scale=scale)

    example = {"x": X, "weights": {"gain": torch.ones(8)}, "scale": 0.5}
    assert [check(f, plain, example).exit_status for f in (plain, faulty)] == [0, 1]


def test_only_torch_runs_a_reference():
    with pytest.raises(parity.UsageError, match="onednn: it cannot run a reference"):
        check("onednn", torch.tanh)


def test_a_reference_that_names_a_gpu_runs_on_the_cpu():
    def plain(x):
        return x.cuda() * torch.arange(8, device="cuda:1") + torch.ones(8).to(torch.device("cuda"))

    assert check(lambda x: x * torch.arange(8) + 1, plain)
    assert not check(lambda x: x * torch.arange(8), plain)


def test_the_report_blames_the_kernel_by_name_and_not_its_reference():
    found = check(torch.sin, torch.tanh, (X.clone().requires_grad_(),))
    assert render(found).count("sin fails at") == 2


def test_a_share_that_underflows_float64_leaves_its_row_graded():
    """exp(-740) is a subnormal there."""
    x = torch.tensor([[0.0, -1, -2, -740]]).repeat(4, 1)
    (result,) = check(
        lambda x: 1.01 * x.softmax(-1), lambda x: x.softmax(-1), (x,), hold="x"
    ).results
    assert result.findings
    assert "beyond_the_reference" not in result.notes
