"""Whole commands, timed from start to exit as a user meets them."""

import os
import statistics
import subprocess
import sys
import timeit
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

BIN, ROOT = Path(sys.executable).parent, Path(__file__).parents[1]
RELEASED = "ac5fb57"

# command: its exit status, and rounds
COMMANDS = {
    "parity --help": (0, 10),
    "parity compare numpy onednn": (1, 5),
    "pytest -m parity -q": (0, 1),
}


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The bin folder of an environment that has the released commit."""
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    subprocess.run(["git", "checkout", "--quiet", RELEASED], cwd=folder, check=True)
    subprocess.run(["make", "install", f"PYTHON={sys.executable}"], cwd=folder, check=True)
    return folder / ".venv/bin"


@pytest.mark.parametrize("command", COMMANDS)
def test_command(benchmark, capsys, command):
    measure(benchmark, capsys, command, *COMMANDS[command])


def test_one_activation_against_the_release(benchmark, capsys, released):
    """The checks added since should take under twice the time, and under 1 GB."""
    command = "parity check onednn -a softplus"
    before = statistics.median(timeit.repeat(lambda: run(released, command), number=1, repeat=6))
    measure(benchmark, capsys, command, 1, 6)
    benchmark.extra_info["of_released"] = ratio = benchmark.stats["median"] / before
    with capsys.disabled():
        print(f"it takes {ratio:.2f} times the released {before:.2f} s")


@pytest.mark.parametrize("rows", [8, 32, 128])
def test_minilm(benchmark, capsys, tmp_path, rows):
    """It is downloaded. Memory should not grow with the rows."""
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 30000, (rows, 128))
    np.savez(tmp_path / "in.npz", input_ids=ids, attention_mask=0 * ids + 1, token_type_ids=0 * ids)
    measure(benchmark, capsys, f"parity model {model} --inputs {tmp_path / 'in.npz'}", 1, 1)


@pytest.mark.parametrize("count", [10**7, 10**8])
@pytest.mark.parametrize("name", ["x.npy", "x.txt"])
def test_large_inputs(benchmark, capsys, tmp_path, name, count):
    """Time should grow tenfold, and memory not at all."""
    part = np.random.default_rng(0).normal(0, 3, 10**6).astype("f4")
    with (tmp_path / name).open("wb") as file:
        data = "".join(f"{value:.9g}\n" for value in part.tolist()).encode()
        if name == "x.npy":
            header = {"descr": "<f4", "fortran_order": False, "shape": (count,)}
            np.lib.format.write_array_header_1_0(file, header)
            data = part.tobytes()
        file.writelines([data] * (count // part.size))
    command = f"parity check onednn -a softplus --direction forward --inputs {tmp_path / name}"
    measure(benchmark, capsys, command, 1, 1)
    (tmp_path / name).unlink()


def run(folder, command):
    """Its exit status, and the peak of its largest process in MB."""
    program, *arguments = command.split()
    process = subprocess.Popen([folder / program, *arguments], cwd=ROOT, stdout=subprocess.DEVNULL)
    _, waited, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(waited)
    return process.returncode, usage.ru_maxrss >> 10


def measure(benchmark, capsys, command, status, rounds):
    runs = []
    benchmark.pedantic(lambda: runs.append(run(BIN, command)), rounds=rounds)
    statuses, peaks = zip(*runs, strict=True)
    assert set(statuses) == {status}
    benchmark.extra_info["largest_process_mb"] = max(peaks)
    with capsys.disabled():
        print(f"\n{command}: its largest process peaked at {max(peaks)} MB")
