import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest


class Started(subprocess.Popen):
    """The installed command, running."""

    def __init__(self, *arguments, cwd, **options):
        command = [Path(sys.executable).with_name("parity"), *map(str, arguments)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        super().__init__(command, cwd=cwd, text=True, **options)

    def family(self):
        return psutil.Process(self.pid).children(recursive=True)


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*arguments, **options):
            process = stack.enter_context(Started(*arguments, cwd=tmp_path, **options))
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def until():
    def until(holds, seconds=120):
        deadline = time.monotonic() + seconds
        while not holds():
            assert time.monotonic() < deadline, "it never came to hold"
            time.sleep(0.02)

    return until


@pytest.fixture
def gone(until):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return lambda processes: until(lambda: not any(map(alive, processes)), 10)


@pytest.fixture
def gated(kernel_file, tmp_path):
    """A faulty elu. It waits at x = -1.5 while the file `hold` exists, and logs each long call."""
    kernel_file("""
        import os, time
        here = os.path.dirname(__file__)
        def elu(x):
            if x.size > 10_000:
                with open(here + "/calls", "a") as log:
                    log.write(f"{os.getppid()} {x[0]}\\n")
                while x[0] == -1.5 and os.path.exists(here + "/hold"):
                    with open(here + "/held", "a") as note:
                        note.write(f"{os.getppid()} ")
                    time.sleep(0.05)
            y = np.where(x > 0, x, np.exp(x) - 1)
            return np.where(x == -0.75, 0, y) * np.float32(os.environ.get("FACTOR", 1))
    """)
    (tmp_path / "hold").touch()
    return ["sweep", "k.py:elu", "-a", "elu", "--direction", "forward", "--range=-2:-0.1"]
