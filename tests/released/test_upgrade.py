"""Against an older baseline, what it holds stays KNOWN, and what it lacks is NEW."""

import re
import shlex

import pytest

from parity.core import registry
from parity.core.scope import REVISION

OLD = "activation-parity baseline, format 1\n\nort relu graded float32/forward\n"


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    """The whole catalogue would take a minute. ort's log1p is Log(1 + x), which cancels."""
    few = {name: registry.activations()[name] for name in ("relu", "log1p")}
    monkeypatch.setattr(registry, "activations", lambda: few)
    (tmp_path / "known.txt").write_text(OLD)
    table = '[tool.parity]\nbackends = ["ort"]\nbaseline = "known.txt"'
    (tmp_path / "pyproject.toml").write_text(table)


@pytest.mark.slow
def test_an_op_that_the_baseline_lacks_fails_until_the_command_given_is_run(cli):
    run = cli("check", "--json", "-")
    assert (run.status, {f["standing"] for f in run.json["faults"]}) == (1, {"NEW"})
    (advice,) = re.findall("`parity (.+)`", " ".join(run.json["remarks"]))
    cli(*shlex.split(advice))
    assert cli("check").status == 0


def test_a_baseline_of_todays_checks_gives_no_such_advice(cli, tmp_path):
    (tmp_path / "known.txt").write_text(OLD.replace("forward", f"forward checks={REVISION}"))
    run = cli("check", "--json", "-")
    assert (run.status, run.json["remarks"]) == (1, [])
