"""`[tool.parity]` in someone else's repository, under pytest and on the command line."""

import json
import os
import subprocess
import sys

import pytest

from parity import UsageError
from parity.io.project import find_project


def run_pytest(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def counts(done):
    return done.stdout.splitlines()[-1].partition(" in ")[0]


@pytest.mark.parametrize("arguments", [[], ["-n", "2"], ["-W", "error"]], ids=str)
@pytest.mark.slow
def test_pytest_runs_the_repositorys_matrix(cli, repository, arguments):
    done = run_pytest(repository, "-m", "parity", *arguments)
    assert (done.returncode, counts(done)) == (1, "1 failed, 3 passed, 8 skipped")
    assert "FAILED pyproject.toml::test_cell[k.py:elu-elu-float32-forward]" in done.stdout
    cli("check", "--save-baseline", "known.txt")
    done = run_pytest(repository, "-m", "parity", *arguments)
    assert (done.returncode, counts(done)) == (0, "3 passed, 8 skipped, 1 xfailed")


@pytest.mark.slow
def test_the_matrix_is_found_from_a_subfolder_but_stays_out_of_a_named_file(repository):
    (repository / "tests").mkdir()
    (repository / "tests/test_own.py").write_text("def test_own(): assert True")
    assert (
        counts(run_pytest(repository / "tests", "-m", "parity", "-k", "relu and forward"))
        == "1 passed, 12 deselected"
    )
    assert counts(run_pytest(repository, "tests/test_own.py")) == "1 passed"


def test_pytest_fails_on_an_absent_backend_that_is_required(repository):
    done = run_pytest(repository, "-m", "parity", "-k", "ort", "--parity-require", "ort")
    assert (done.returncode, counts(done)) == (1, "2 failed, 10 deselected")


@pytest.mark.slow
def test_a_required_backend_is_looked_for_even_when_other_paths_are_named(repository):
    (repository / "test_own.py").write_text("def test_own(): assert True")
    done = run_pytest(repository, "test_own.py", "--parity-require", "ort")
    assert done.returncode == 1
    assert "3 failed" in counts(done)


@pytest.mark.parametrize("arguments", [[], ["-n", "2"]], ids=str)
@pytest.mark.slow
def test_a_matrix_that_is_skipped_whole_is_no_pass(tmp_path, arguments):
    table = '[tool.parity]\nbackends = ["ort:python=gone/python"]\nactivations = ["relu"]\n'
    (tmp_path / "pyproject.toml").write_text(table)
    done = run_pytest(tmp_path, "-m", "parity", *arguments)
    assert (done.returncode, "nothing was graded" in done.stdout) == (1, True)
    assert run_pytest(tmp_path, "-m", "parity", "-k", "forward").returncode == 1


@pytest.mark.parametrize("command", [["check"], ["report", "--out", "out"]], ids=str)
def test_no_output_replaces_the_tables_baseline(cli, repository, command):
    run = cli(*command, "--json", "known.txt")
    assert (run.status, (repository / "known.txt").read_text()) == (2, "")


def test_one_kernels_baseline_cannot_excuse_its_namesake(cli, repository):
    (repository / "new").mkdir()
    (repository / "new/k.py").write_text((repository / "k.py").read_text())
    table = repository / "pyproject.toml"
    table.write_text(table.read_text().replace('"k.py:relu" = "relu"', '"new/k.py:elu" = "elu"'))
    run = cli("check")
    assert run.status == 2
    assert "would call both" in run.err


def test_unconfigured_the_plug_in_collects_nothing_and_imports_nothing_heavy(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[project]\nname = "uses-activation-parity"\n')
    (tmp_path / "test_own.py").write_text(
        "import sys\n"
        "def test_own():\n"
        "    assert 'parity.pytest_plugin' in sys.modules\n"
        "    heavy = {'numpy', 'flint', 'msgspec', 'typer', 'jinja2', 'parity.api'}\n"
        "    assert not heavy & sys.modules.keys()\n"
    )
    assert counts(run_pytest(tmp_path, "-p", "no:hypothesispytest")) == "1 passed"


@pytest.mark.slow
def test_pytest_benchmarks_timings_stand_beside_the_errors(cli, repository):
    done = run_pytest(repository, "-m", "parity_speed", "--benchmark-json", "timings.json")
    assert counts(done) == "4 passed, 8 skipped, 12 deselected"
    results = cli("report", "--out", "out", "--timings", "timings.json", "--json", "-").json[
        "results"
    ]
    timed = {r["backend"]: r["ns_per_element"] for r in results if r["ns_per_element"]}
    assert timed.keys() == {"numpy", "k.py:relu", "k.py:elu"}
    (relu,) = (
        b
        for b in json.loads((repository / "timings.json").read_text())["benchmarks"]
        if "relu" in b["name"]
    )
    assert (
        timed["k.py:relu"] == 1e9 * relu["stats"]["min"] / relu["extra_info"]["parity"]["elements"]
    )


@pytest.mark.slow
def test_check_reads_the_table_unless_it_names_another_backend(cli, repository):
    cli("check", "--save-baseline", "known.txt")
    assert cli("check").status == 0
    assert cli("check", "k.py:elu").status == 0
    assert cli("check", "k.py:elu", "numpy", "-a", "elu").status == 1
    narrowed = cli("check", "-a", "relu", "--direction", "forward", "--json", "-").json["results"]
    assert [r["backend"] for r in narrowed] == ["numpy", "ort:python=gone/python", "k.py:relu"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('backend = ["numpy"]', "did you mean 'backends'"),
        ("strict = 1", "must be true or false"),
        ("backends = [1]", "a list of strings"),
        ('backends = ["nunpy"]', "did you mean 'numpy'"),
        ('kernels = ["k.py:f"]', "must be a table"),
        ('baseline = "gone.txt"', "cannot read the baseline"),
        ("backends = [", "pyproject.toml"),
    ],
)
@pytest.mark.slow
def test_a_mistake_in_the_table_is_named_and_fails(cli, tmp_path, line, message):
    (tmp_path / "pyproject.toml").write_text(f"[tool.parity]\n{line}\n")
    run, done = cli("check"), run_pytest(tmp_path, "-m", "parity")
    assert (run.status, message in run.err) == (2, True)
    assert done.returncode not in (0, 5)
    assert message in done.stdout + done.stderr
    assert "INTERNALERROR" not in done.stdout


def test_one_name_stands_for_a_list_and_numbers_stay_as_written(tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        '[tool.parity]\nbackends = "ort"\ndtypes = "float16"\nmax-ulp = 2\nrange = [-20, 0.5]\n'
        'kernels = { "k.py:f" = "elu", "k.py:g" = { activation = ["exp"], atol = "1/256" } }\n'
    )
    project = find_project(tmp_path)
    assert project.backends == ("ort",)
    assert project.options == {"dtype": ("float16",), "max_ulp": 2, "range": (-20, 0.5)}
    assert list(map(str, project.options["range"])) == ["-20", "0.5"]
    assert project.kernels == {"k.py:f": ("elu",), "k.py:g": ("exp",)}
    assert project.entries == {"k.py:g": {"atol": "1/256"}}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("parity = 1", "tool.parity must be a table"),
        ("parity.timeout = true", "tool.parity.timeout must be a number"),
        ("parity.range = [1, 2, 3]", "tool.parity.range must be a range"),
        ("parity.baseline = 2024-01-01", "tool.parity.baseline must be a string"),
        ("parity = { max_ulp = 1, max-ulp = 2 }", "max_ulp twice"),
        ("parity.kernels.f = [1]", 'kernels."f" must be a string or a list'),
        ("parity.kernels.f.dtype = 'float16'", "did you mean 'dtypes'"),
        ("parity.kernels.f.strict = true", "unknown key"),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused_by_its_key(tmp_path, line, message):
    (tmp_path / "pyproject.toml").write_text(f"[tool]\n{line}\n")
    with pytest.raises(UsageError, match=message):
        find_project(tmp_path)


FUSED = """
import torch
open("imported", "w").close()
def example(): return (torch.linspace(-2, 2, 8).reshape(2, 4).requires_grad_(),)
def plain(x): return 2 * x
def sound(x): return x + x
def wrong(x): return 3 * x
def known(x): return 3 * x
def detached(x): return 2 * x.detach()
"""


def write_fused(folder, entries, head=""):
    (folder / "k.py").write_text(FUSED)
    lines = [f'"k.py:{name}" = {{ {keys} }}' for name, keys in entries.items()]
    table = ["[tool.parity]", "quick = true", head, "[tool.parity.kernels]", *lines]
    (folder / "pyproject.toml").write_text("\n".join(table))


def test_collecting_fused_kernels_runs_nothing_of_theirs(tmp_path):
    reference = 'reference = "k.py:plain"'
    write_fused(tmp_path, {"sound": reference, "wrong": f'{reference}, dtypes = ["f16", "bf16"]'})
    (tmp_path / "conftest.py").write_text(
        "import sys\ndef pytest_collection_finish(): assert 'torch' not in sys.modules"
    )
    done = run_pytest(tmp_path, "-m", "parity", "--collect-only")
    ids = [line.partition("::")[2] for line in done.stdout.splitlines() if "::" in line]
    assert ids == [f"test_fused[k.py:{name}]" for name in ("sound", "wrong-f16", "wrong-bf16")]
    assert (done.returncode, (tmp_path / "imported").exists()) == (0, False)


def test_a_reference_does_not_run_for_the_test_of_another_kernel(tmp_path):
    head = 'backends = "numpy"\nactivations = "relu"\nconditions = false'
    write_fused(tmp_path, {"sound": 'reference = "k.py:plain", inputs = "k.py:example"'}, head)
    done = run_pytest(tmp_path, "-m", "parity", "-k", "numpy and forward")
    assert (counts(done), (tmp_path / "imported").exists()) == ("1 passed, 2 deselected", False)


@pytest.mark.slow
def test_a_fused_kernels_test_has_the_outcome_of_all_its_cells(cli, tmp_path):
    keys = 'reference = "k.py:plain", inputs = "k.py:example"'
    entries = dict.fromkeys(["sound", "wrong", "known", "detached"], keys)
    entries["plain"] = keys.replace("k.py:plain", "k.py:misspelt")
    write_fused(tmp_path, entries, 'baseline = "known.txt"\nconditions = false')
    cli("check", "k.py:known", "--save-baseline", "known.txt")
    done = run_pytest(tmp_path, "-m", "parity", "-rA", "-n", "2")
    lines = (
        line.partition(" pyproject.toml::test_fused[k.py:") for line in done.stdout.split("\n")
    )
    outcomes = {rest.partition("]")[0]: outcome for outcome, _, rest in lines if rest}
    failed = dict.fromkeys(["wrong", "detached", "plain"], "FAILED")
    assert outcomes == {"sound": "PASSED", "known": "XFAIL", **failed}
