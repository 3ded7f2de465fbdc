"""Whole commands, timed from start to exit as a user meets them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

BIN = Path(sys.executable).parent

# command: its exit status, and rounds
COMMANDS = {
    "parity --help": (0, 10),
    "parity compare numpy onednn": (1, 5),
    "pytest -m parity -q": (0, 1),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_command(benchmark, capsys, command):
    status, rounds = COMMANDS[command]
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
