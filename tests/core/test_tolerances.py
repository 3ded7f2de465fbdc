"""`pytest --parity-tolerances`, run as a process on a small suite."""

import json
import subprocess
import sys

import pytest

CONFTEST = """
import os, sys
from functools import partial

assert "torch" not in sys.modules
from torch.testing import assert_close

loose = partial(assert_close, atol=1e-2, rtol=0)
"""
HELPERS = """
import logging, random, warnings
import torch

def by_norm(label, ref, tri, ratio):
    print("asked", random.random(), torch.rand(1))
    logging.warning("asked")
    error = (ref - tri).norm() / ref.norm()
    tri.add_(0)
    if not error < ratio:
        raise ValueError(label)

def through(a, b):
    torch.testing.assert_close(a, b, atol=1e-2, rtol=0)

def only_once(a, b, calls=[]):
    calls.append(1 / (1 - len(calls)))
"""
TESTS = """
import random
import numpy as np, pytest, torch
from numpy.testing import assert_allclose as close
from conftest import loose
from helpers import by_norm, only_once, through

small = torch.linspace(-1.3e-3, 1.3e-3, 5000)
ones, big = torch.ones(4), torch.linspace(-3, 3, 5000)

def test_all(capsys):
    loose(small * 1.01, small)  # bound
    through(small, small)  # through
    assert torch.allclose(small.bfloat16(), small.bfloat16(), atol=1e-2)  # allclose
    assert small.allclose(small, atol=1e-2)  # method
    close(small.numpy(), small.numpy(), atol=1e-2)  # numpy
    assert np.allclose([1.3e-3, 0], [1.3e-3, 0], atol=1e-2)  # lists
    loose({"y": big, "dx": small}, {"y": big, "dx": small})  # tree
    torch.testing.assert_close(big * (1 + 1e-6), big, rtol=1.5e-3, atol=0)  # tight
    torch.testing.assert_close(big, big, rtol=0.3, atol=0)  # a third
    out = expected = ones
    torch.testing.assert_close(out, expected, rtol=1.5, atol=0)  # expected second
    torch.testing.assert_close(expected, out, rtol=1.5, atol=0)  # expected first
    masked = torch.cat([small, torch.tensor([-torch.inf])])
    loose(masked, masked)  # infinity
    loose(small * 1e-3, small * 0)  # zero
    loose(small * 1e-5, -small * 1e-5)  # noise
    torch.testing.assert_close(ones.long(), ones.long(), atol=5, rtol=0)  # integers
    assert not torch.allclose(big, -big)  # unequal
    only_once(ones, ones)  # once

@pytest.mark.parametrize("ratio", [0.03, 1.5, 3])
def test_a_helper(ratio, capsys, caplog):
    random.seed(0), torch.manual_seed(0)
    by_norm("y", big, big.clone(), ratio)  # helper
    drawn = random.random(), torch.rand(1)
    random.seed(0), torch.manual_seed(0), random.random(), torch.rand(1)
    assert drawn == (random.random(), torch.rand(1))
    assert (capsys.readouterr().out.count("asked"), len(caplog.records)) == (1, 1)

def test_a_failure_stays_one():
    loose(ones, 2 * ones)
"""
HELPER_FLAGS = [f"--parity-comparison=helpers:{name}" for name in ("by_norm", "only_once", "typo")]


def run(folder, *flags):
    for name, text in (("conftest", CONFTEST), ("helpers", HELPERS), ("test_k", TESTS)):
        (folder / f"{name}.py").write_text(text)
    words = [sys.executable, "-m", "pytest", "-q", "--tb=line", *flags]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    done = run(folder, "--parity-tolerances=audit.json", *HELPER_FLAGS)
    return done, json.loads((folder / "audit.json").read_text())


def by_comment(written):
    lines = TESTS.split("\n")
    return {lines[site["line"] - 1].partition("  # ")[2]: site for site in written["sites"]}


def test_each_site_has_what_would_pass_there(audit):
    fields = ("calls", "weak", "zeros_pass", "opposite_sign_passes", "catches")
    sites = {name: tuple(map(site.get, fields)) for name, site in by_comment(audit[1]).items()}
    # An atol of 1e-2 is nearly eight times the largest of the small values.
    blind = (1, 1, 1, 1, 10)
    assert sites == {
        **dict.fromkeys(["bound", "through", "allclose", "method", "numpy", "lists"], blind),
        "tree": (2, 1, 1, 1, 10),
        "tight": (1, 0, 0, 0, 0.002),
        "a third": (1, 1, 0, 0, 0.5),
        "expected second": (1, 1, 1, 0, 2),
        "expected first": (1, 1, 0, 0, None),
        "infinity": (1, 1, 0, 0, 10),
        "helper": (3, 2, 2, 1, 5),
    }
    assert audit[1]["not_asked"] == 1


def test_a_site_has_its_dtype_and_the_kernels_real_error(audit):
    sites = by_comment(audit[1])
    assert sites["bound"]["error"] == pytest.approx(0.01, rel=1e-3)
    assert (sites["allclose"]["dtype"], sites["allclose"]["file"]) == ("bfloat16", "test_k.py")


def test_the_summary_has_a_line_for_each_weak_site_and_changes_no_outcome(audit):
    done, written = audit
    assert (done.returncode, "1 failed, 4 passed" in done.stdout) == (1, True)
    summary = done.stdout.partition("= tolerances =")[2]
    rows = [line for line in summary.splitlines() if line.startswith("test_k.py:")]
    weak = [site for site in written["sites"] if site["weak"]]
    assert [row.split()[0] for row in rows] == [f"test_k.py:{site['line']}" for site in weak]
    assert ["zeros" in row for row in rows] == [bool(site["zeros_pass"]) for site in weak]
    assert "zeros" in rows[0]
    assert "helpers:typo" in summary
    assert "parity.assert_accurate(" in summary


@pytest.mark.slow
def test_workers_add_up_and_a_path_after_the_option_is_a_test(tmp_path, audit):
    done = run(tmp_path, "-n2", *HELPER_FLAGS, "--parity-tolerances", "test_k.py")
    assert (tmp_path / "test_k.py").read_text() == TESTS

    def summary(output):
        return output.partition("= tolerances =")[2].partition("short test summary")[0]

    assert summary(done.stdout) == summary(audit[0].stdout)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--parity-comparison=a:b"], "goes with --parity-tolerances"),
        (["--parity-tolerances", "--parity-comparison=tests/utils.py"], "MODULE:NAME"),
        (["--parity-tolerances=no/such/folder.json"], "no/such"),
    ],
)
def test_bad_usage_gets_a_message(tmp_path, flags, words):
    done = run(tmp_path, *flags)
    assert (done.returncode, words in done.stderr) == (pytest.ExitCode.USAGE_ERROR, True)
