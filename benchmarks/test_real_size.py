"""What a check at a real size takes, beyond the time and the working memory of the kernel."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

BIN, CALLS = Path(sys.executable).parent, Path(__file__).parent / "fused/real_size.py"
TARGETS = {"norm": 15, "loss": 60, "matmul": 30, "attention": 60}  # in seconds


def measured(words):
    """A command's output and seconds, and the most memory that its processes held at once."""
    began, peak = time.perf_counter(), 0
    process = psutil.Popen(words, stdout=subprocess.PIPE, text=True)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.02)
    output, _ = process.communicate()
    assert process.returncode == 0, output
    return output, time.perf_counter() - began, peak


@pytest.mark.parametrize("name", TARGETS)
def test_a_check_beyond_its_kernel(name, capsys):
    flags = [f"--reference={CALLS}:{name}_plain", f"--inputs={CALLS}:{name}_example"]
    _, seconds, peak = measured([BIN / "parity", "check", f"{CALLS}:{name}", *flags])
    output, _, kernels_peak = measured([BIN / "python", CALLS, name])
    kernels_seconds, tensors = map(float, output.split())
    with capsys.disabled():
        print(
            f"\n{name}: {seconds - kernels_seconds:.0f} s beyond the kernel's "
            f"{kernels_seconds:.0f} (target {TARGETS[name]}); {peak / 1e9:.1f} GB in all, where "
            f"the kernel alone takes {kernels_peak / 1e9:.1f} (target {3 * tensors / 1e9 + 1:.1f})"
        )
