"""Runs a reproducer as its reader would, without this package."""

import os
import subprocess
import sys

# Runs a script in which importing the modules named after it fails.
WITHOUT = (
    "import runpy, sys; sys.modules.update(dict.fromkeys(sys.argv[2:])); "
    "runpy.run_path(sys.argv[1], run_name='__main__')"
)


def run(script, *absent, launch=None):
    command = [*(launch.command if launch else [sys.executable]), "-c", WITHOUT, script]
    return subprocess.run(
        [*command, "parity", "onnx", *absent],
        env={**os.environ, **(launch.environment if launch else {})},
        capture_output=True,
        text=True,
        timeout=300,
    )
