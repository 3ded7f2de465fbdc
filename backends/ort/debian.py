"""Debian 13's onnxruntime, which has the DNNL provider, unpacked into a folder without root."""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from parity.backend import Absent, Launch

from ..host import home

_SUITE, _PYTHON = "trixie", "usr/bin/python3.13"
_PACKAGES = "python3-onnxruntime,python3-numpy"
_LIBRARIES = "usr/lib/x86_64-linux-gnu"
_KEYRING = "usr/share/keyrings/debian-archive-keyring.gpg"
_STEP_SECONDS = 900


def folder() -> Path:
    return home() / f"onnxruntime-{_SUITE}"


def is_unpacked() -> bool:
    return (folder() / _PYTHON).is_file()


def launch(base: Launch, also_search: Path) -> Launch:
    """The tree's Python under the tree's own loader, which needs no chroot."""
    tree = folder()
    libraries = tree / _LIBRARIES
    search = (libraries, libraries / "blas", libraries / "lapack", also_search)
    loader = (str(libraries / "ld-linux-x86-64.so.2"), "--library-path", ":".join(map(str, search)))
    environment = {"PYTHONHOME": str(tree / "usr"), "PYTHONPATH": "", "LD_PRELOAD": ""}
    return Launch((*loader, str(tree / _PYTHON), "-s"), {**base.environment, **environment})


def unpack() -> Path:
    """Fetch and unpack the tree, unless it is there. It appears whole or not at all."""
    from filelock import FileLock  # Debian's interpreter imports this module, and lacks it.

    tree = folder()
    if is_unpacked():
        return tree
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise Absent("Debian's build is unpacked only on Linux x86-64")
    if missing := [tool for tool in ("apt-get", "dpkg-deb", "perl") if not shutil.which(tool)]:
        raise Absent(f"it takes a Debian-like system, and this one has no {', '.join(missing)}")
    try:
        tree.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(tree.parent / "lock"), tempfile.TemporaryDirectory(dir=tree.parent) as draft:
            if not is_unpacked():
                _bootstrap(Path(draft)).rename(tree)
    except OSError as error:
        raise Absent(f"cannot write to {tree.parent}: {error.strerror}; set PARITY_HOME") from None
    return tree


def _bootstrap(scratch: Path) -> Path:
    # The system's own sources supply mmdebstrap and Debian's keys, through package lists of ours.
    (scratch / "lists" / "partial").mkdir(parents=True)
    settings = scratch / "apt.conf"
    settings.write_text(
        "#clear APT::Update;\n"  # the system's hooks, which would touch the system's caches
        f'Dir::State::Lists "{scratch}/lists";\n'
        f'Dir::Cache "{scratch}";\n'
        'Acquire::Languages "none";\n'
    )
    apt = ("apt-get", "--quiet", "--config-file", str(settings))
    _run(scratch, *apt, "update", must_succeed=False)  # A third-party source may be broken.
    _run(scratch, *apt, "download", "mmdebstrap", "debian-archive-keyring")
    for package in scratch.glob("*.deb"):
        _run(scratch, "dpkg-deb", "--extract", package.name, "tools")

    # On Debian, keep to the mirror in use. Elsewhere mmdebstrap knows one.
    mirrors = _run(scratch, *apt, "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
    mode = ("--mode=chrootless", "--variant=extract", "--skip=check/chrootless,check/signed-by")
    wanted = (f"--keyring={scratch / 'tools' / _KEYRING}", f"--include={_PACKAGES}", _SUITE, "tree")
    _run(scratch, "perl", "tools/usr/bin/mmdebstrap", *mode, *wanted, *mirrors.split()[:1])
    if not (scratch / "tree" / _PYTHON).is_file():
        raise Absent(f"Debian's packages no longer hold {_PYTHON}")
    return scratch / "tree"


def _run(scratch: Path, *command: str, must_succeed: bool = True) -> str:
    try:
        done = subprocess.run(
            command,
            cwd=scratch,
            env={**os.environ, "TMPDIR": str(scratch)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="backslashreplace",
            timeout=_STEP_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Absent(f"{command[0]} did not finish in {_STEP_SECONDS} s") from None
    if done.returncode and must_succeed:
        lines = done.stderr.strip().splitlines() or [f"{command[0]} gave status {done.returncode}"]
        cause = next((line for line in lines if line.startswith("E:")), lines[-1])
        raise Absent(f"Debian's packages could not be fetched ({cause})")
    return done.stdout
