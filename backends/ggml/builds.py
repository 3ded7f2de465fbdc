"""Where ggml's CPU backend comes from, and which of its builds runs."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from pathlib import Path

from parity.backend import Absent, Launch

from .. import debian
from ..host import home, launch_python
from . import conda

# Debian's has a variant for each family of CPUs. conda-forge's has no vector code.
DEBIANS = debian.Tree("ggml", "libggml-dev", backports=True)
_FROM_CONDA = ("llama.cpp=9222=cpu*", "libgcc", "libstdcxx", "llvm-openmp", "_openmp_mutex")
_IN_DEBIAN = "ggml/backends*"
_FOLDERS = ("", "lib", "bin", "build/bin", _IN_DEBIAN)


def fetched() -> Path:
    if DEBIANS.is_unpacked or not debian.obstacle():
        return DEBIANS.unpack()
    if not (home() / "ggml/lib/libggml-cpu.so").is_file():
        conda.create(home() / "ggml", *_FROM_CONDA)
    return home() / "ggml"


def launch(options: Mapping[str, str]) -> Launch:
    """Debian's build needs Debian's C library."""
    is_debians = candidates(options)[0].is_relative_to(DEBIANS.folder)
    return DEBIANS.launch(launch_python({})) if is_debians else launch_python({})


def candidates(options: Mapping[str, str]) -> list[Path]:
    own = DEBIANS.folder / debian.LIBRARIES if DEBIANS.is_unpacked else home() / "ggml"
    if (given := Path(options.get("lib", own))).is_file():
        return [given]
    for folder in _FOLDERS:
        if found := sorted(given.glob(str(Path(folder, "libggml-cpu*.so")))):
            return found
    if "lib" in options:
        raise Absent(f"there is no libggml-cpu.so or libggml-cpu-*.so at lib={given}")
    raise Absent("run `parity setup ggml`, or name your own build with ggml:lib=PATH")


def chosen(paths: list[Path]) -> Path:
    """As ggml_backend_load_best: the variant that scores highest on this CPU, or the plain one."""
    scores, reason = {}, "this CPU lacks their instruction sets"
    for path in paths:
        try:
            ctypes.CDLL(base_of(path))
            score = getattr(ctypes.CDLL(str(path)), "ggml_backend_score", None)
        except OSError as error:
            reason = str(error)
        else:
            scores[path] = score() if score else 0.5  # A variant scores 0, or 1 and up.
    if not any(scores.values()):
        raise Absent(f"no build of ggml's CPU backend in {paths[0].parent} can run: {reason}")
    return max(scores, key=scores.__getitem__)


def base_of(path: Path) -> str | None:
    """The library that it needs, which the dynamic linker may not find by itself."""
    folder = path.parents[2] if path.parent.match(_IN_DEBIAN) else path.parent
    return min(map(str, folder.glob("libggml-base.so*")), default=None)
