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
COMMAND = r"^    ((?:parity|pytest|python|cc|dask) .+)$|^\| .+ \| `(parity eval .+)` \|$"
MODEL = """<ir_version: 9, opset_import: ["" : 17]>
    net (float[batch, 4] x) => (float[batch, 4] y) { y = Softplus(x) }"""


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.+?)^```", text, re.MULTILINE | re.DOTALL)


def steps(page):
    """Its Python snippets, then its commands. Plug-ins and walk-throughs have other tests."""
    snippets = [[sys.executable, "-c", code] for code in blocks(PAGES[page], "python")]
    lines = ["".join(groups) for groups in re.findall(COMMAND, PAGES[page], re.MULTILINE)]
    return (
        []
        if "plugins" in page or "start-" in page
        else snippets + [["bash", "-c", line] for line in lines]
    )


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


def test_the_readme_shows_real_output(cli, need):
    need("onednn")
    shown = re.search(
        r"^    \$ parity (.+?)\n(.+?)\n\n[A-Z]", PAGES["README.md"], re.MULTILINE | re.DOTALL
    )
    printed = cli(*shown[1].split(), ONEDNN_MAX_CPU_ISA="AVX2").out.splitlines()
    words = [{tuple(line.split()) for line in lines} for lines in (shown[2].splitlines(), printed)]
    assert words[0] <= words[1]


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
def test_a_pages_commands_answer(page, folder):
    """Status 1 is a verdict, and so an answer, but only from `parity`."""
    if "gate" not in page:
        (folder / "known.txt").touch()
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    where = {"cwd": folder, "env": {**os.environ, "PATH": path}, "text": True}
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
            verdict = step[-1].startswith("parity") and done.stdout
            assert done.returncode in ((0, 1) if verdict else (0,)), (
                step,
                done.stdout,
                done.stderr,
            )
            assert "Traceback" not in done.stderr
