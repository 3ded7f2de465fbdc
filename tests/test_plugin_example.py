"""The example plug-in works as a separate package, and its page shows its real code."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "plugin"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, folder / "source")
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps"]
    command = [*pip, "--no-build-isolation", "--target", folder / "site", source]
    subprocess.run(command, check=True, capture_output=True)
    shutil.rmtree(source)
    return folder / "site"


@pytest.fixture
def plugged(process, site):
    path = os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))
    return lambda *arguments: process(*arguments, PYTHONPATH=path)


@pytest.mark.slow
def test_its_backend_is_graded_on_a_built_in_activation(plugged):
    done = plugged("check", "textbook", "-a", "relu", "--json", "-")
    statuses = [result["status"] for result in done.json["results"]]
    assert (done.status, statuses) == (0, ["accurate", "unsupported"])


def test_its_activation_finds_the_overflow_in_its_backend(plugged):
    done = plugged("check", "textbook", "-a", "isru", "--direction", "forward", "--json", "-")
    (result,) = done.json["results"]
    assert (done.status, result["status"]) == (1, "wrong")
    # x * x leaves float32 at 2**64, and below that nothing is amiss.
    ends = [abs(float(end)) for finding in result["findings"] for end in finding["region"]]
    assert 2.0**64 <= min(ends) < 2.0**65


@pytest.mark.parametrize(("direction", "truth"), [("forward", 0.4), ("gradient", 0.216)])
def test_its_formulas_give_the_truth(plugged, kernel_file, direction, truth):
    """With alpha = 4, the root at x = 2/3 is 5/3."""
    kernel_file("def f(x): return x\ndef g(x, y, dy): return dy")
    arguments = ("-b", "k.py:f,grad=g", "-d", "float64", "--direction", direction, "--json", "-")
    (value,) = plugged("eval", "isru:alpha=4", 2 / 3, *arguments).json["values"]
    assert float(value["truth"]) == pytest.approx(truth, rel=1e-15)


def test_without_it_neither_name_is_known(process):
    assert "unknown backend" in process("check", "textbook", "-a", "relu").err
    assert "unknown activation" in process("check", "numpy", "-a", "isru").err


def test_the_page_shows_the_examples_code():
    page = (ROOT / "docs" / "plugins.md").read_text()
    shown = re.findall(r"^```\w+\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    assert shown == [(EXAMPLE / "parity_example/activations.py").read_text()]
