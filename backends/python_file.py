"""A user's own kernel: `file.py:function[,grad=function]`."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from parity.backend import Call, Provenance, Script
from parity.errors import UsageError, unknown
from parity.layout import Layout
from parity.running.function import Function, FunctionBackend

from .host import cpu_target

_FORM = re.compile(r"(?P<file>.+\.py)(?::(?P<rest>[^/]*))?", re.DOTALL)
_FUNCTIONS = re.compile(r"\s*(?P<function>\w+)\s*(?:,\s*grad\s*=\s*(?P<grad>\w+)\s*)?")


class PythonFile(FunctionBackend):
    summary = "your own function of a numpy array; add ,grad=g for a gradient g(x, y, dy)"

    @classmethod
    def claim(cls, text: str, folder: Path) -> tuple[str, dict[str, str]] | None:
        form = _FORM.fullmatch(text)
        if form is None:
            return None
        names = _FUNCTIONS.fullmatch(form["rest"] or "")
        if names is None:
            raise UsageError(f"write {text!r} as file.py:function or file.py:function,grad=g")
        path = folder / Path(form["file"]).expanduser()
        if not path.is_file():
            raise UsageError(f"there is no file {path}")
        options = {key: name for key, name in names.groupdict().items() if name}
        return f"{path.name}:{names['function']}", {"file": str(path.absolute()), **options}

    @classmethod
    def script(
        cls, call: Call, options: Mapping[str, str], layout: Layout, ran: Provenance
    ) -> Script:
        file, function = options["file"], f"kernels[{options['function']!r}]"
        setup = f"import runpy, sys\n\nsys.path.insert(0, {str(Path(file).parent)!r})\n"
        setup += f"kernels = runpy.run_path({file!r})\n"
        if call.direction == "forward":
            return Script(f"{setup}run = {function}")
        gradient = f"kernels[{options['grad']!r}]"
        return Script(
            f"{setup}\n\ndef run(x, dy):\n    return {gradient}(x, {function}(x.copy('K')), dy)"
        )

    def __init__(self, options: Mapping[str, str]) -> None:
        path = Path(options["file"])
        module = _import(path)
        gradient = _function(module, options["grad"], path) if "grad" in options else None
        super().__init__(_function(module, options["function"], path), gradient)
        self.provenance = replace(self.provenance, target=cpu_target(), source=_digest(path))


def _import(path: Path) -> ModuleType:
    sys.path.insert(0, str(path.parent))
    sys.dont_write_bytecode = True  # Cached bytecode misses an edit made within the same second.
    name = "_parity_kernel" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None  # the name ends in .py
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _digest(path: Path) -> str:
    """Of the file, and of the modules and libraries that it has loaded from its own folder."""
    names = [
        getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())
    ]
    with contextlib.suppress(OSError):
        maps = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_text().splitlines())
        names += [fields[5] for fields in maps if fields[5:] and "x" in fields[1]]
    folder, installed = path.resolve().parent, {sys.prefix, sys.base_prefix, "/usr"}
    others = [Path(p).resolve() for p in installed if not folder.is_relative_to(Path(p).resolve())]
    loaded = {Path(name).resolve() for name in names if isinstance(name, str)}
    own = [
        file
        for file in sorted(loaded)
        if file.is_relative_to(folder) and not any(map(file.is_relative_to, others))
    ]
    return hashlib.sha256(b"".join(f.read_bytes() for f in (path, *own) if f.is_file())).hexdigest()


def _function(module: ModuleType, name: str, path: Path) -> Function:
    function: Function | None = getattr(module, name, None)
    if not callable(function):
        known = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise unknown(f"function in {path.name}", name, known)
    return function
