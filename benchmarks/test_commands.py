"""Whole commands, timed from start to exit as a user meets them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

BIN = Path(sys.executable).parent

# command: its exit status, and rounds
COMMANDS = {
    "parity --help": (0, 10),
    "parity compare numpy onednn": (1, 5),
    "pytest -m parity -q": (0, 1),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_command(benchmark, capsys, command):
    measure(benchmark, capsys, command, *COMMANDS[command])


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


def measure(benchmark, capsys, command, status, rounds):
    program, *arguments = command.split()
    peaks = []

    def run():
        process = subprocess.Popen(
            [BIN / program, *arguments], cwd=Path(__file__).parents[1], stdout=subprocess.DEVNULL
        )
        _, waited, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(waited)
        peaks.append(usage.ru_maxrss >> 10)
        return process.returncode

    assert benchmark.pedantic(run, rounds=rounds) == status
    benchmark.extra_info["largest_process_mb"] = max(peaks)
    with capsys.disabled():
        print(f"\n{command}: its largest process peaked at {max(peaks)} MB")
