"""The sweep's speed, as ratios to other ways of doing the work, each pair timed side by side."""

import json
import os
import re
import runpy
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import special

from parity.core import registry
from parity.core.cell import Cell
from parity.core.contract import Contract
from parity.core.format import FLOAT32
from parity.core.rule import Rule
from parity.runners.heap import keep_heap
from parity.runners.stream import CALL_LENGTH, CHUNK
from parity.sweeps import fast, spans

FILE = Path(__file__).with_name("kernels.py")
KERNELS = runpy.run_path(str(FILE))
CASES = ["softplus", "sigmoid", "tanh", "gelu", "spoilt"]  # the last is a softplus
IN_NUMPY = {
    "softplus": lambda x: np.logaddexp(0, x),
    "sigmoid": special.expit,
    "tanh": np.tanh,
    "gelu": lambda x: x * special.ndtr(x),
}
PLAIN_LENGTH = 1 << 15  # the plain ways' float64 temporaries then stay in the cache
PLAIN_SHARE = 64  # the plain ways are timed on one input in so many


def numpy_way(name, x, got):
    with np.errstate(all="ignore"):
        truth = IN_NUMPY[name](x.astype(np.float64))
        ulps = np.abs(got - truth) / np.abs(np.spacing(truth.astype(np.float32)))
        return np.count_nonzero(ulps > 4), ulps.argmax()


def torch_way(name, x, got):
    truth = getattr(torch.nn.functional, name)(torch.from_numpy(x).double())
    return torch.isclose(torch.from_numpy(got).double(), truth, 1e-6, 0, True).count_nonzero()


@pytest.fixture
def figures(benchmark, capsys, request):
    yield benchmark.extra_info
    with capsys.disabled():
        words = ", ".join(f"{name} {value:.3g}" for name, value in benchmark.extra_info.items())
        print(f"\n{request.node.name}: {words}")


@pytest.mark.parametrize("case", CASES)
def test_grading(benchmark, figures, case):
    """torch's outputs for all 2**32 inputs, a shard a round."""
    name = "softplus" if case == "spoilt" else case
    run = KERNELS["torch_spoilt"] if case == "spoilt" else KERNELS["kernel"]("torch", name)
    rule = Rule(Cell(registry.find_instance(name), FLOAT32, "forward"), Contract())
    shards = spans.shards(FLOAT32, spans.covered(FLOAT32, None))
    waiting, got = list(shards), np.empty(len(shards[0]), np.float32)
    seconds, failing = {numpy_way: 0.0, torch_way: 0.0}, []

    def prepare():
        shard = waiting.pop()
        for start in range(0, got.size, CALL_LENGTH):
            x = (np.arange(start, start + CALL_LENGTH, dtype=np.uint32) + shard.start).view(
                np.float32
            )
            got[start : start + CALL_LENGTH] = y = run(x)
            if start % (PLAIN_SHARE * PLAIN_LENGTH):
                continue
            for way in seconds:
                began = time.perf_counter()
                way(name, x[:PLAIN_LENGTH], y[:PLAIN_LENGTH])
                seconds[way] += PLAIN_SHARE * (time.perf_counter() - began)
        return (shard,), {}

    def grade(shard):
        summary = fast.summarise(rule, shard, lambda _: got[: len(shard)].reshape(-1, CHUNK))
        failing.append(summary.failing["count"].sum())

    keep_heap()
    fast.summarise(rule, range(1), lambda _: [got[:1]])  # compiles
    benchmark.pedantic(grade, setup=prepare, rounds=len(shards))
    ours = benchmark.stats["total"]
    figures["ns"] = ours / 2**32 * 1e9
    for way, theirs in seconds.items():
        figures[f"{way.__name__} ns"] = theirs / 2**32 * 1e9
        figures[f"{way.__name__} / ours"] = theirs / ours
    assert case != "spoilt" or sum(failing) > 1e9


def timed(command, cores):
    """The seconds from start to exit, the output, and each process's peak memory in MB."""
    allowed = sorted(os.sched_getaffinity(0))[:cores]
    began, peaks = time.perf_counter(), {}
    process = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        preexec_fn=lambda: os.sched_setaffinity(0, allowed),
    )
    while True:
        try:
            out, _ = process.communicate(timeout=0.5)
            return time.perf_counter() - began, out, list(peaks.values())
        except subprocess.TimeoutExpired:
            peaks |= peaks_under(process.pid)


def peaks_under(pid):
    """The peak memory in MB of a process and of each of its children, by pid."""
    try:
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        pids = [pid, *(int(child) for path in lists for child in path.read_text().split())]
        texts = {pid: Path(f"/proc/{pid}/status").read_text() for pid in pids}
        return {pid: int(re.search(r"VmHWM:\s*(\d+)", t)[1]) >> 10 for pid, t in texts.items()}
    except (OSError, TypeError):  # one has just ended
        return {}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("backend", ["onednn", "torch"])
def test_whole_sweep(benchmark, figures, backend, case):
    """Whole processes, start-up included: the kernel alone, and the sweep on one core and two."""
    subject = (
        [f"{FILE}:{backend}_spoilt", "-asoftplus"] if case == "spoilt" else [backend, "-a", case]
    )
    command = [Path(sys.executable).with_name("parity"), "sweep", *subject, "--direction=forward"]
    timed([*command, "--range=1:1"], 2)  # compiles
    alone, loop, (framework,) = timed([sys.executable, FILE, backend, case], 1)
    one_core, _, _ = timed(command, 1)
    two_cores, out, (grader, *workers) = benchmark.pedantic(timed, ([*command, "--json=-"], 2))
    (result,) = json.loads(out)["results"]
    assert result["inputs"] == 2**32
    assert case != "spoilt" or sum(finding["count"] for finding in result["findings"]) > 1e9
    figures |= {
        "alone s": alone,
        "one core s": one_core,
        "two cores s": two_cores,
        "one core / alone": one_core / alone,
        "one core / its loop alone": one_core / float(loop),
        "one core / two cores": one_core / two_cores,
        "grader MB": grader,
        "worker MB above alone": max(workers) - framework,
    }
