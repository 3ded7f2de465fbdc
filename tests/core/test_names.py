"""A kernel has one name in a baseline however it is given, and no other kernel has that name."""

import importlib
import runpy
import shutil
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

import parity
from parity import baseline
from parity.tasks.spec import read_spec, read_specs

FEW = {"direction": "forward", "conditions": False}
KERNELS = """
import functools

def leaky(x, slope=0.5): return np.where(x > 0, x, slope * x)
def doubled(f):
    @functools.wraps(f)
    def wrapper(x): return 2 * f(x)
    return wrapper

class Leaky:
    def __init__(self, slope=0.5): self.slope = slope
    def __call__(self, x): return leaky(x, self.slope)
    @classmethod
    def apply(cls, x): return leaky(x)

class Renames:
    def __init__(self, slope=0.5): self.a = slope
    def __call__(self, x): return leaky(x, self.a)

twice = doubled(leaky)
steep = functools.partial(leaky, slope=2)
layer = Leaky(0.25)
anonymous = lambda x: leaky(x)
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch, kernel_file):
    for folder in ("named_package", "named_space"):
        (tmp_path / folder).mkdir()
        kernel_file(KERNELS, f"{folder}/ops.py")
    kernel_file("from .ops import leaky", "named_package/__init__.py")
    kernel_file(KERNELS, "named_file.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [name for name in sys.modules if name.startswith(("named_", "stored_kernels"))]:
        del sys.modules[name]


def label(kernel):
    return read_spec(kernel).label


def standings(results):
    assert results.passed
    return {finding.standing for _, finding in results.found}


@pytest.mark.parametrize("name", ["leaky", "twice", "steep", "layer", "anonymous", "Leaky"])
@pytest.mark.parametrize(
    ("module", "expected"), [("named_file", "named_file.py"), ("named_package.ops",) * 2]
)
def test_a_file_an_import_path_and_the_object_have_one_label(module, expected, name):
    kernel = getattr(importlib.import_module(module), name)
    spellings = [f"{module.replace('.', '/')}.py:{name}", f"{module}:{name}", kernel]
    assert set(map(label, spellings)) == {f"{expected}:{name}"}


@pytest.mark.parametrize("name", ["Leaky", "Renames"])
def test_an_object_with_its_defaults_goes_by_its_class(name):
    kind = getattr(importlib.import_module("named_file"), name)
    assert label(kind()) == label(kind(0.5)) == f"named_file.py:{name}"


def test_different_kernels_have_different_labels():
    k, other = map(importlib.import_module, ["named_file", "named_space.ops"])

    def leaky(x):
        return x

    kernels = [k.leaky, other.leaky, leaky, k.twice, k.doubled(k.leaky), cache(k.leaky)]
    kernels += [partial(k.leaky, slope=2), partial(k.leaky, slope=3), k.Leaky.apply]
    kernels += [k.Leaky(), k.Leaky(2.0), k.Renames(), k.Renames(2.0), k.Renames(3.0)]
    kernels += [lambda x: x, lambda x: -x, lambda x: 2 * x if x else (x + 1)]
    assert len(set(map(label, kernels))) == len(kernels)


def test_torchs_modules_are_told_apart_by_their_settings_and_children():
    nn = pytest.importorskip("torch.nn")
    modules = [nn.GELU(), nn.GELU("tanh"), nn.Sequential(nn.GELU()), nn.Sequential(nn.ReLU())]
    assert len(set(map(label, modules))) == len(modules)
    assert label("torch.nn:GELU") in read_spec(nn.GELU()).aliases


@pytest.mark.slow
def test_a_compiled_kernel_is_not_the_eager_one():
    torch = pytest.importorskip("torch")
    eager = [importlib.import_module("named_file").leaky, torch.nn.GELU(), torch.nn.ReLU()]
    assert len({label(kernel) for kernel in (*eager, *map(torch.compile, eager))}) == 6


def test_a_lambda_keeps_its_label_on_another_line():
    first = label(lambda x: 2 * x + 1)
    assert label(lambda x: 2 * x + 1) == first


def test_a_scripts_variables_name_no_imported_kernel(tmp_path):
    (tmp_path / "script.py").write_text(
        "import named_file\n"
        "from parity.tasks.spec import read_spec\n"
        "layer, labels = named_file.Leaky(), []\n"
        "for f in (lambda x: x, lambda x: -x, layer):\n"
        "    labels.append(read_spec(f).label)\n"
    )
    labels = runpy.run_path("script.py", run_name="__main__")["labels"]
    assert (len(set(labels)), labels[2]) == (3, "named_file.py:Leaky")


def test_closures_of_one_function_have_two_labels_in_one_run():
    def scaled(factor):
        return lambda x: factor * x

    first, second = read_specs([scaled(1), scaled(2)], {})
    assert first.label != second.label


@pytest.mark.parametrize(
    ("module", "text"),
    [
        ("named_file", "named_file.py:leaky"),
        ("named_package", "named_package:leaky"),
        ("named_space.ops", "named_space/ops.py:leaky"),
    ],
)
@pytest.mark.parametrize("step", [1, -1], ids=["from Python", "from the command line"])
def test_a_baseline_serves_the_other_way_of_naming_a_kernel(module, text, step):
    first, second = [importlib.import_module(module).leaky, text][::step]
    parity.check(first, "relu", save_baseline="known.txt", **FEW)
    saved = Path("known.txt").read_text()
    found = parity.check(second, "relu", baseline="known.txt", save_baseline="known.txt", **FEW)
    assert standings(found) == {"KNOWN"}
    assert {name for name, _ in baseline.read(Path("known.txt")).graded} == {label(first)}
    assert Path("known.txt").read_text().count("\n") == saved.count("\n")


def test_a_baseline_does_not_excuse_a_namesake_in_another_module():
    first, second = map(importlib.import_module, ["named_package.ops", "named_space.ops"])
    parity.check(first.leaky, "relu", save_baseline="known.txt", **FEW)
    assert parity.check(second.leaky, "relu", baseline="known.txt", **FEW).exit_status == 1


def test_a_file_in_a_package_is_still_found_under_the_files_name():
    kernel, path = "named_package/ops.py:leaky", Path("known.txt")
    parity.check(kernel, "relu", save_baseline=path, **FEW)
    saved = path.read_text()
    path.write_text(saved.replace("named_package.ops:", "ops.py:"))
    found = parity.check(kernel, "relu", baseline=path, save_baseline=path, **FEW)
    assert (standings(found), path.read_text()) == ({"KNOWN"}, saved)


@pytest.fixture
def stored(tmp_path):
    """The module whose kernels release 0.2.0 saved from Python, beside what it saved."""
    pytest.importorskip("torch")
    shutil.copytree(Path(__file__).parents[1] / "formats/from_python", tmp_path, dirs_exist_ok=True)
    return importlib.import_module("stored_kernels")


def keys():
    graded = baseline.read(Path("baseline.txt")).graded
    return {(name, cell.activation) for name, cell in graded}


def test_bare_names_stay_known_and_saving_renames_only_what_ran(stored):
    known, before = {"baseline": "baseline.txt", **FEW}, keys()
    recorded = {"baseline": "baseline.txt", "ulps": 8}
    assert standings(parity.check("elu.parity", **recorded)) == {"KNOWN"}
    assert standings(parity.check(lambda x: np.fmax(x, 0), "relu", **known)) == {"KNOWN"}
    found = parity.check(stored.elu, "elu", ulps=8, save_baseline="baseline.txt", **known)
    assert standings(found) == {"KNOWN"}
    assert keys() == before - {("elu", "elu")} | {("stored_kernels.py:elu", "elu")}
    assert standings(parity.check("elu.parity", **recorded)) == {"KNOWN"}


def test_a_bare_name_keeps_its_contract(stored):
    with pytest.raises(parity.UsageError, match="--ulps=8"):
        parity.check(stored.elu, "elu", baseline="baseline.txt", **FEW)


@pytest.mark.slow
@pytest.mark.usefixtures("no_search")
@pytest.mark.parametrize("names", [("scaled", "plain"), ("Scaled", "Plain")], ids=str)
def test_a_fused_kernel_with_bare_names_stays_known_and_then_serves_the_command_line(stored, names):
    kernel, reference = (getattr(stored, name) for name in names)
    if isinstance(kernel, type):
        kernel, reference = kernel(), reference()
    known = {"baseline": "baseline.txt", "quick": True, "hold": "x=-2:2", **FEW}
    passed = {"reference": reference, "inputs": stored.example(), "save_baseline": "baseline.txt"}
    assert standings(parity.check(kernel, **passed, **known)) == {"KNOWN"}

    texts = tuple(f"stored_kernels.py:{name}" for name in names)
    assert texts in keys()
    assert names[0] not in {name for name, _ in keys()}
    named = {"reference": texts[1], "inputs": "stored_kernels.py:example", "hold": "x=-2:2"}
    assert standings(parity.check(texts[0], **known | named)) == {"KNOWN"}


@pytest.mark.slow
@pytest.mark.usefixtures("no_search")
def test_a_recording_with_a_bare_reference_is_graded_and_stays_known(stored):
    options = {"reference": stored.plain, "inputs": stored.example(), "direction": "forward"}
    assert [r.status for r in parity.check("scaled.parity", **options).results] == ["wrong"]
    assert standings(parity.check("scaled.parity", baseline="baseline.txt", **options)) == {"KNOWN"}
