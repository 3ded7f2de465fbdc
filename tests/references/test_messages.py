"""What a kernel's author is told of a check against a reference."""

import shlex

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from small_checks import X, check, rows_of

import parity
from parity_backends.references.failures import described
from parity_reports import cells, json_reader, lists, repeat, terminal
from parity_reports import json as json_report
from parity_reports.facts import Facts

pytestmark = [
    pytest.mark.usefixtures("no_search"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]


def double(x):
    return 2 * x


def in_sevens(x):
    return x.view(7, -1)


def by_methods(x):
    return in_sevens(2 * x)


def by_torch(x):
    return in_sevens(torch.add(x, x))


def by_numpy(x):
    return np.ascontiguousarray(x).reshape(7, -1)


def reason_of(kernel, reference=double):
    (result,) = check(kernel, reference).results
    return result.reason


def test_a_wrong_count_of_results_names_those_of_both_sides():
    assert reason_of(double, lambda x: (2 * x, x.sum(1))) == (
        "it returns 1 tensor: float32 (3, 8); "
        "the reference returns 2 tensors: y0 = float32 (3, 8), y1 = float32 (3,)"
    )


@pytest.mark.parametrize(
    ("kernel", "error"),
    [(by_methods, "RuntimeError"), (by_torch, "RuntimeError"), (by_numpy, "ValueError")],
)
def test_only_the_error_in_the_kernels_framework_is_told(kernel, error):
    reason = reason_of(kernel)
    assert reason.startswith(f"it raised {error}")
    assert reason.count("it raised") == 1


def test_an_error_shows_the_kernels_lines():
    report = terminal.render(check(by_methods, double))
    line = in_sevens.__code__.co_firstlineno + 1
    assert [words.strip() for words in report.splitlines() if "test_messages.py" in words] == [
        f"at test_messages.py line {line}: `return x.view(7, -1)`",
        f"called at test_messages.py line {line + 4}: `return in_sevens(2 * x)`",
    ]


def test_a_wrapped_error_shows_the_line_that_caused_it_and_the_end_of_a_long_message():
    def launch():
        try:
            in_sevens(X)
        except RuntimeError as error:
            raise OSError("source " * 200 + "the reason") from error

    with pytest.raises(OSError, match="the reason") as caught:
        launch()
    message, _, lines = described(caught.value).partition(", at ")
    assert message.endswith("the reason")
    assert "`return x.view(7, -1)`" in lines.split(", called at ")[0]


@pytest.mark.usefixtures("example_alone")
@pytest.mark.parametrize(
    ("x", "reference", "remark"),
    [
        (-torch.inf, double, "finite, where -inf is due"),
        (3e38, lambda x: 2 * x.double(), "finite, where the truth overflows"),
    ],
)
def test_only_a_finite_truth_is_said_to_overflow(x, reference, remark):
    found = check(lambda x: (2 * x).nan_to_num(), reference, (torch.where(X == -3, x, X),))
    assert {finding.worst.remark for finding in found.findings} == {remark}


@pytest.mark.usefixtures("example_alone")
def test_a_rows_result_is_placed_by_its_index_alone():
    found = check(lambda x: x.sum(1) + torch.tensor([0, 1, 0]), lambda x: x.sum(1))
    assert "y[1], in the case 'the example'" in [Facts(*pair).where for pair in found.found]
    assert ["output", "true", "got"] in map(str.split, terminal.render(found).splitlines())


def test_what_is_tolerated_is_set_beside_the_reference():
    found = check(lambda x: 2 * x * (1 + 2**-20), double, quick=True, hold=["sizes", "x=-9:9"])
    assert found.tolerated
    for words in (terminal.render(found), *lists.closing(found)):
        assert "the reference" in words
        assert "formula" not in words


def test_outputs_that_were_not_graded_come_with_the_references_fault():
    x = X * torch.tensor([[1], [0], [1]])
    found = check(
        F.normalize, lambda x: x / x.norm(dim=1, keepdim=True), (x,), quick=True, hold="sizes"
    )
    (stored,) = json_reader.read(json_report.render(found).encode()).results
    words = "outputs were not graded: the reference gives NaN in the case 'the example'"
    assert cells.excused(stored).startswith(f"{stored.notes['beyond_the_reference']} {words}")


@pytest.mark.usefixtures("example_alone")
@pytest.mark.parametrize(
    ("rounding", "side"),
    [(torch.trunc, "towards zero"), (torch.floor, "downwards"), (torch.ceil, "upwards")],
)
def test_codes_that_lean_are_called_biased(rounding, side):
    x = torch.linspace(-99, 99, 2048).reshape(32, 64)
    found = check(lambda x: rounding(x).to(torch.int8), lambda x: x.round().to(torch.int8), (x,))
    result, finding = found.found[0]
    assert Facts(result, finding).error.startswith(f"off by 1; its codes are biased {side}")


@pytest.mark.usefixtures("example_alone")
def test_a_kernel_that_was_passed_from_python_gets_no_script(tmp_path):
    found = check(torch.sin, double, repro=tmp_path)
    assert not found.results[0].provenance.repeatable
    assert {path.suffix for path in tmp_path.iterdir()} == {".md", ".npz"}


@pytest.mark.slow
def test_infinities_and_nan_on_either_side_raise_no_warning():
    def plain(x):
        return F.log_softmax(x, -1)

    def unwritten(x):
        return torch.empty_like(x)

    def overflowing(x):
        return (x.exp() / x.exp().sum(-1, keepdim=True)).log()

    found = parity.compare(unwritten, overflowing, reference=plain, inputs=rows_of, quick=True)
    assert {"nan", "infinite"} <= {finding.symptom for finding in found.findings}


TASK = """
import torch

rows, width = 4, 16

class Model(torch.nn.Module):
    def forward(self, x):
        return x.softmax(-1)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return x.exp() / x.exp().sum(-1, keepdim=True)

def get_inputs():
    return [torch.randn(rows, width)]

def get_init_inputs():
    return []
"""


@pytest.mark.slow
def test_the_command_to_repeat_a_check_gives_the_same_report(cli, kernel_file):
    kernel_file(TASK)
    options = "-d bfloat16 --hold width=2:32 --direction forward --fail-on serious --quick"
    first = cli("check", "k.py:ModelNew", "--reference", "k.py:Model", *options.split())
    _, _, command = first.out.replace("\\\n", "").partition("  repeat  parity")
    again = cli(*shlex.split(command))
    assert "FAIL" in first.out
    assert again.out == first.out


@pytest.mark.slow
@pytest.mark.usefixtures("example_alone")
def test_no_command_repeats_an_example_from_python(kernel_file):
    path = kernel_file(TASK + "\nsin, cos = torch.sin, torch.cos")
    found = check(f"{path}:sin", f"{path}:cos")
    result, finding = found.found[0]
    assert result.provenance.repeatable
    assert repeat.command(found, [result], finding) == []
