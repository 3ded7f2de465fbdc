"""The example's table gates transformers' activations without a baseline."""

import shutil
from pathlib import Path

import pytest
from transformers import activations

pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[2] / "examples/transformers"


def test_the_table_is_green(cli, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    run = cli("check", "--json=-")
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
