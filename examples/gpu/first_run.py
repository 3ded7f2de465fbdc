"""Grades torch on a GPU, offline and within ten minutes. Leaves a baseline, a recording and a log.

A step that errs, or outruns its share of the time, is logged, and the next one starts.
"""

import argparse
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).parent
TYPES = ("float32", "bfloat16", "float16", "float64")
COMPILED = ("gelu", "silu", "softmax")  # Each cell takes seconds to compile.


def steps(device, activations, out):
    """Each step's share of the time, and its arguments. What is not used passes to the rest."""
    eager = "torch" if device == "cpu" else f"torch-cuda:device={device.partition(':')[2] or 0}"
    eager = eager.removesuffix(":device=0")
    compiled = f"{eager}{',' if ':' in eager else ':'}compile=true"
    silu, norm = HERE / "triton_silu.py", HERE / "triton_add_norm.py"
    reference = [f"--reference={norm}:plain", f"--inputs={norm}:example"]
    asked, few = ([f"-a{name}" for name in names] for names in (activations, COMPILED))
    types, save = [f"-d{name}" for name in TYPES], ["--save-baseline", out / "baseline.txt"]
    forward, plain = "--direction=forward", "--no-conditions"
    slow, sweep = [], ["--resume", out / "sweep.txt"]
    if device == "cpu":  # A rehearsal, in which Triton is interpreted.
        slow, sweep, types = [plain, "--timeout=15"], [*sweep, "--range=1:2"], types[:2]
    return [
        (8, ["doctor", eager]),  # It pays for the first import of CUDA, from a cold disk.
        (1, ["record", eager, "-agelu", forward, "-o", out / "gelu.parity"]),
        (2, ["check", f"{silu}:silu,arrays=torch,device={device}", "-asilu", forward, *slow]),
        (3, ["check", f"{norm}:fused,device={device}", *reference, *slow]),
        *((4, ["check", eager, *asked, dtype, *save]) for dtype in types),
        (4, ["check", compiled, *(asked[:1] or few), *types, plain, *save]),
        (2, ["sweep", eager, "-asigmoid", forward, *sweep]),
    ]


def run(arguments, seconds, environment, log):
    """The exit status, or None if the time ran out. It prints straight into the log."""
    command = [sys.executable, "-P", "-u", "-m", "parity", *arguments]
    try:
        done = subprocess.run(command, env=environment, timeout=seconds, stdout=log, stderr=log)
    except subprocess.TimeoutExpired:
        return None
    return done.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu")
    parser.add_argument("--out", type=Path, default=Path("gpu-run"))
    parser.add_argument("--baseline", type=Path, help="a baseline to start from")
    parser.add_argument("--minutes", type=float, default=9)
    parser.add_argument("-a", action="append", default=[], help="only these activations")
    given = parser.parse_args()
    if given.device.partition(":")[0] not in ("cuda", "cpu"):
        parser.error(f"the device is cuda, cuda:N or cpu, not {given.device}")
    if not importlib.util.find_spec("parity_backends"):
        parser.error("activation-parity is not installed: run `make gpu-wheels` or `pip install .`")
    given.out.mkdir(parents=True, exist_ok=True)
    (given.out / "sweep.txt").unlink(missing_ok=True)
    if given.baseline:
        shutil.copy(given.baseline, given.out / "baseline.txt")
    environment = {**os.environ, "TRITON_INTERPRET": str(int(given.device == "cpu"))}
    left, unanswered = steps(given.device, given.a, given.out), 0
    deadline = time.monotonic() + 60 * given.minutes
    with open(given.out / "log.txt", "w", encoding="utf-8", buffering=1) as log:
        while left:
            began, shares = time.monotonic(), sum(share for share, _ in left)
            share, arguments = left.pop(0)
            line = f"$ parity {shlex.join(arguments := list(map(str, arguments)))}"
            print(line, file=log)
            status = run(arguments, (deadline - began) * share / shares, environment, log)
            ending = "out of time" if status is None else f"status {status}"
            ending = f"# {ending}, {time.monotonic() - began:.0f} s"
            print(line, ending, flush=True)
            print(ending, end="\n\n", file=log)
            unanswered += status not in (0, 1)
    print(f"{unanswered} steps went unanswered. The log, baseline and recording are in {given.out}")
    return 2 if unanswered else 0


if __name__ == "__main__":
    sys.exit(main())
