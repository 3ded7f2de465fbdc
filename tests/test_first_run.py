"""`make gpu`, rehearsed on the CPU in a checkout that is not installed, without network."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SMALL = ("python-flint", "gmpy2", "msgspec", "filelock")


@pytest.fixture
def checkout(tmp_path):
    for name in ("parity", "backends", "cases", "reports", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "Makefile", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    return tmp_path


def rehearse(checkout, cli, python, *gathering):
    def make(*words, **variables):
        environment = {**os.environ, "PYTHONPATH": "", "MAKEFLAGS": "", **variables}
        return subprocess.run(["make", *words], cwd=checkout, env=environment).returncode

    assert make("gpu-wheels", f"PYTHON={sys.executable}", *gathering) == 0
    given = "ARGS=--device=cpu -arelu --minutes=30"
    status = make("gpu", f"PYTHON={python}", given, PIP_NO_INDEX="1")
    log = (checkout / "gpu-run/log.txt").read_text()
    assert status == 0, log
    in_triton = [step for step in log.split("$ parity ") if "/triton_" in step]
    assert ["# status 0" in step for step in in_triton] == [True, True], log
    assert all(words in log for words in ("Triton's interpreter", "compile=true: 4 cells accurate"))
    assert cli("check", "gpu-run/gelu.parity", "--json=-").json["results"][0]["inputs"] > 10_000
    assert "torch:compile=true" in (checkout / "gpu-run/baseline.txt").read_text()


@pytest.mark.slow
def test_a_machine_that_has_most_dependencies_needs_only_the_rest(checkout, need, cli):
    need("liger", present=(ROOT / ".tools/liger").exists())
    venv.create(checkout / "machine", symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": checkout / "machine"}))
    lacking = ("parity", ".pth", "__pycache__", "onnxruntime", "flint", *SMALL)
    for path in (
        *Path(sysconfig.get_path("purelib")).iterdir(),
        *ROOT.glob(".tools/liger/triton*"),
    ):
        if not any(word in path.name for word in lacking):
            (site / path.name).symlink_to(path)
    python, version = checkout / "machine/bin/python", sysconfig.get_python_version()
    rehearse(checkout, cli, python, f"FOR={version}", f"ONLY={' '.join(SMALL)}")


@pytest.mark.platforms
def test_a_machine_with_only_python_3_12_and_torch2_11(checkout, need, cli):
    need("torch2.11", present=(python := ROOT / ".tools/torch2.11/bin/python").exists())
    rehearse(checkout, cli, python, "FOR=3.12")


@pytest.mark.slow
def test_a_step_that_runs_out_of_time_keeps_its_output_and_the_next_one_starts(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, time\nif '-P' in sys.orig_argv: print('so far'); time.sleep(60)"
    )
    command = [sys.executable, ROOT / "examples/gpu/first_run.py", "--minutes=0.05"]
    environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
    assert subprocess.run(command, cwd=tmp_path, env=environment).returncode == 2
    log = (tmp_path / "gpu-run/log.txt").read_text()
    assert ("so far\n# out of time" in log, log.count("out of time")) == (True, 10)
