"""The built wheel works outside the checkout, also without torch and onnxruntime."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from functools import partial
from pathlib import Path

import onnx
import pytest

ROOT = Path(__file__).parents[1]
# A file to save, or a command with some of what it prints.
STEP = r"`([\w.]+)`:\n\n```\w+\n((?s:.+?))^```|^    \$ (.+)\n((?:\n?    [^$].*\n)*)"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in ("parity", "backends", "cases", "reports"):
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source]
    subprocess.run(command, check=True, capture_output=True)
    return next((source / "dist").glob("*.whl"))


def environment_with(source, home, without=()):
    """Runs commands where `source` is installed beside our dependencies."""
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": home}))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(word in path.name for word in (*without, "parity", ".pth", "__pycache__")):
            (site / path.name).symlink_to(path)
    for library in Path(sys.prefix, "lib").glob("libdnnl*"):
        (home / "lib" / library.name).symlink_to(library)
    python = home / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index"]
    subprocess.run([*pip, "--no-build-isolation", source], check=True, capture_output=True)
    (home / "bin/pytest").write_text(f'#!/bin/sh\nexec "{python}" -m pytest "$@"\n')
    (home / "bin/pytest").chmod(0o755)
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    return lambda program, *arguments, cwd=home, **variables: subprocess.run(
        [home / "bin" / program, *arguments],
        cwd=cwd,
        env=environment | variables,
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    return environment_with(wheel, tmp_path_factory.mktemp("environment"))


@pytest.fixture(scope="module")
def from_git(tmp_path_factory):
    return environment_with(f"git+{ROOT.as_uri()}", tmp_path_factory.mktemp("environment"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    home = tmp_path_factory.mktemp("environment")
    return partial(environment_with(wheel, home, ("torch", "onnxruntime")), "parity")


@pytest.mark.slow
@pytest.mark.parametrize("section", [1, 2, 3])
def test_a_tutorial_goes_as_it_says(from_wheel, need, tmp_path, section):
    need("onednn")
    follow(from_wheel, (ROOT / "docs/start.md").read_text().split("\n## ")[section], tmp_path, 3)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["from_wheel", "from_git"])
def test_the_readmes_examples_print_what_it_shows(request, need, tmp_path, source):
    need("onednn")
    shutil.copy(ROOT / "examples/fused/loss.py", tmp_path)
    run = partial(request.getfixturevalue(source), ONEDNN_MAX_CPU_ISA="AVX2")
    follow(run, (ROOT / "README.md").read_text(), tmp_path, 2)


def follow(run, text, tmp_path, fewest):
    steps = re.findall(STEP, text, re.MULTILINE)
    assert sum(bool(command) for _, _, command, _ in steps) >= fewest
    for name, content, command, shown in steps:
        if name:
            (tmp_path / name).write_text(content)
            continue
        done = run(*shlex.split(command), cwd=tmp_path)
        assert done.returncode == (shown.split()[:1] in (["FAIL"], ["MISMATCH"])), done
        printed = " ".join(done.stdout.split())
        assert all(" ".join(line.split()) in printed for line in shown.splitlines()), done.stdout


def test_the_wheel_has_only_prefixed_packages_and_carries_its_data(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    packages = {name.partition("/")[0] for name in names if ".dist-info" not in name}
    assert packages == {"parity", "parity_backends", "parity_cases", "parity_reports"}
    assert {"parity_cases/baseline.txt", "parity_cases/tables/gelu.csv"} <= set(names)


def test_the_wheel_finds_the_softrelu_fault(installed, need):
    need("onednn")
    done = installed("compare", "numpy", "onednn", "-a", "softrelu")
    assert (done.returncode, done.stderr) == (1, "")
    assert "negative, which softrelu never is" in done.stdout


def test_the_wheel_writes_the_page(installed, tmp_path):
    done = installed("report", "--out", tmp_path, "-a", "tanh", "-b", "numpy")
    assert (done.returncode, done.stderr) == (0, "")
    assert "function plot(" in (tmp_path / "index.html").read_text()


def test_without_torch_the_message_has_the_command_that_installs_it(installed):
    done = installed("check", "torch", "-a", "relu")
    assert done.returncode == 2
    assert "pip install torch==2.13.0" in done.stdout


def test_onnxruntime_is_an_extra_and_what_needs_it_says_so(wheel, installed, tmp_path):
    with zipfile.ZipFile(wheel) as files:
        about = files.read(next(n for n in files.namelist() if n.endswith("METADATA"))).decode()
    lines = re.findall(r"^Requires-Dist: onnxruntime.*", about, re.MULTILINE)
    assert {"extra ==" in line for line in lines} == {True}
    text = '<ir_version: 9, opset_import: ["" : 17]> g (float[4] x) => (float[4] y) { y = Tanh(x) }'
    onnx.save(onnx.parser.parse_model(text), model := tmp_path / "m.onnx")
    for words in (("check", "ort", "-arelu"), ("model", model), ("blame", model, model)):
        done = installed(*words)
        assert done.returncode == 2
        assert "pip install onnxruntime" in " ".join((done.stdout + done.stderr).split())
