"""The built wheel works outside the checkout, without torch."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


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


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """Runs `parity` from the wheel, in an environment with our dependencies but torch."""
    home = tmp_path_factory.mktemp("environment")
    venv.create(home, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": home}))
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(word in path.name for word in ("torch", "parity", ".pth", "__pycache__")):
            (site / path.name).symlink_to(path)
    for library in Path(sys.prefix, "lib").glob("libdnnl*"):
        (home / "lib" / library.name).symlink_to(library)
    python = home / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index"]
    subprocess.run([*pip, wheel], check=True, capture_output=True)
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    return lambda *arguments: subprocess.run(
        [home / "bin" / "parity", *arguments],
        cwd=home,
        env=environment,
        capture_output=True,
        text=True,
    )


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
