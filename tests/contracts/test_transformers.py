"""The example's table gates transformers' activations without a baseline."""

import shutil
import tomllib
from pathlib import Path

import pytest
from transformers import activations

import parity

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "examples/transformers"
TABLE = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["tool"]["parity"]


@pytest.mark.parametrize("kernel", TABLE["kernels"])
def test_each_entry_passes(kernel):
    """In this process, since a worker for each would import transformers again."""
    entry = TABLE["kernels"][kernel]
    own = {"activation": entry} if isinstance(entry, str) else dict(entry)
    function = activations.ACT2FN[kernel.partition(":")[2]]
    found = parity.check(function, own.pop("activation"), range=TABLE["range"], **own)
    assert {found.outcome(result) for result in found.results} <= {"passed", "tolerated"}


def test_the_command_reads_the_table_and_needs_no_baseline(cli, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    run = cli("check", "-amish", "--json=-")
    assert (run.status, run.json["baseline"]) == (0, None)
    assert {f["impact"] for r in run.json["results"] for f in r["findings"]} == {"tolerated"}


@pytest.mark.parametrize(
    ("name", "right", "mistyped"),
    [
        ("gelu_new", "0.044715", "0.044751"),
        ("gelu_fast", "0.7978845608", "0.7978485608"),
        ("quick_gelu", "1.702", "1.7"),
    ],
)
def test_a_mistyped_constant_turns_it_red(cli, tmp_path, name, right, mistyped):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    source = Path(activations.__file__).read_text().replace("from .", "from transformers.")
    (tmp_path / "mistyped.py").write_text(source.replace(right, mistyped))
    adapter = tmp_path / "act2fn.py"
    adapter.write_text(adapter.read_text().replace("transformers.activations", "mistyped"))
    run = cli("check", f"act2fn.py:{name}", "--direction=forward", "--no-conditions")
    assert run.status == 1
