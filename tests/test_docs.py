"""The pages hold together, and their commands and snippets run as they are written."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors.numpy import save_file

import parity

ROOT = Path(__file__).parents[1]
PAGES = {
    str(p.relative_to(ROOT)): p.read_text() for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}
COMMAND = r"^    ((?:parity|pytest|python|cc|dask) .+)$"
MODEL = """<ir_version: 9, opset_import: ["" : 17]>
    net (float[batch, 4] x) => (float[batch, 4] y) { y = Softplus(x) }"""


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.+?)^```", text, re.MULTILINE | re.DOTALL)


def steps(page):
    """Its Python snippets, then its commands. Plug-ins and walk-throughs have other tests."""
    snippets = [[sys.executable, "-c", code] for code in blocks(PAGES[page], "python")]
    commands = [["bash", "-c", line] for line in re.findall(COMMAND, PAGES[page], re.MULTILINE)]
    return [] if page in ("docs/plugins.md", "docs/start.md") else snippets + commands


@pytest.mark.parametrize("page", PAGES)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / (file or Path(page).name)
        assert target.exists()
        headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_the_page_of_the_api_lists_the_public_names():
    table = PAGES["docs/python.md"].partition("## Results")[0]
    assert sorted(re.findall(r"^\| `(\w+)", table, re.MULTILINE)) == sorted(parity.__all__)


@pytest.fixture
def folder(tmp_path):
    """With the files that the pages take a reader to have."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copytree(ROOT / "examples/kernels", tmp_path, dirs_exist_ok=True)
    shutil.copytree(ROOT / "examples/fused", tmp_path, dirs_exist_ok=True)
    (tmp_path / "pyproject.toml").write_text(blocks(PAGES["docs/gate.md"], "toml")[0])
    x = np.linspace(-20, 20, 40, dtype=np.float32).reshape(10, 4)
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "net.onnx")
    np.savez(tmp_path / "batch.npz", x=x)
    save_file({"layer3.gelu": x}, tmp_path / "dump.safetensors")
    return tmp_path


@pytest.mark.docs
@pytest.mark.parametrize("page", [page for page in sorted(PAGES) if steps(page)])
def test_a_pages_commands_give_the_verdicts_that_it_shows(page, folder):
    """A command that fails says so in its comment."""
    if "gate" not in page:
        (folder / "known.txt").touch()
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    where = {"cwd": folder, "env": {**os.environ, "PATH": path}, "text": True}
    wrong = []
    with ExitStack() as running:
        for step in steps(page):
            if step[-1].endswith("&"):
                server = subprocess.Popen(
                    [*step[:2], step[-1][:-1]], start_new_session=True, **where
                )
                running.enter_context(server)
                running.callback(os.killpg, server.pid, signal.SIGKILL)
                continue
            done = subprocess.run(step, capture_output=True, timeout=1200, **where)
            shown = re.search(r"# (FAIL|MISMATCH)\b", step[-1])
            if done.returncode != bool(shown) or not done.stdout.startswith(
                shown[1] if shown else ""
            ):
                wrong.append((step[-1], done.returncode, done.stdout[:300], done.stderr[-300:]))
            assert "Traceback" not in done.stderr
    assert wrong == []
