"""What a run against a user's reference takes beyond torch's import."""

import subprocess
import sys
import time
from pathlib import Path

FILE = Path(__file__).parents[1] / "examples/fused/attention.py"


def seconds(*words, **options):
    began = time.perf_counter()
    subprocess.run([sys.executable, *words], check=True, capture_output=True, **options)
    return time.perf_counter() - began


def test_attention_against_its_reference(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PARITY_CACHE", str(tmp_path / "cache"))
    words = [
        "-m",
        "parity",
        "check",
        f"{FILE}:flash",
        f"--reference={FILE}:plain",
        f"--inputs={FILE}:example",
    ]
    imported = min(seconds("-c", "import torch") for _ in range(3))
    first, later = (seconds(*words) - imported for _ in range(2))
    with capsys.disabled():
        print(
            f"\nimport {imported:.1f} s; beyond it, {first:.1f} s at first and {later:.1f} s later"
        )
    assert later < first
