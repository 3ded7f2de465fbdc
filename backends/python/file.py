"""A Python kernel: `file.py:function` or `package.module:name`, with `grad=` and `second=`."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import re
import sys
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from parity.backend import (
    Call,
    Function,
    Launch,
    Provenance,
    Script,
    loaded_libraries,
    module_labels,
    split_options,
)
from parity.errors import UsageError, require_known, unknown
from parity.layout import Layout

from ..host import SHARED_GPU, cpu_target, launch_python, most_on_device
from . import exports, scripts
from .function import FunctionBackend

_FORM = re.compile(r"(?P<file>.+?\.py)(?::(?P<rest>[^/]*(?:,\s*python\s*=.*)?))?", re.DOTALL)
_IMPORT_PATH = re.compile(
    r"(?P<file>[A-Za-z_]\w*(?:\.\w+)*):(?P<rest>\s*[\w.]+\s*(?:,.*)?)", re.DOTALL
)
_FUNCTION = re.compile(r"\s*(?P<name>[\w.]+)\s*(?:,(?P<options>.*))?", re.DOTALL)
_FIND = """\
def find(names, path, keeps_classes=False):  # Otherwise a class is made with its defaults.
    for name in path.split("."):
        names = names[name] if hasattr(names, "keys") and name in names else getattr(names, name)
    return names() if isinstance(names, type) and not keeps_classes else names
"""
KEEPS_CLASSES = "keeps_classes"
"""With this among its options, a function that is a class is loaded as that class."""
_OPTIONS = ("grad", "second", "arrays", "device", "python")


class PythonFile(FunctionBackend):
    summary = "your own function of an array; add ,grad=g for a gradient g(x, y, dy)"
    scripts_tensor_ops = True

    @classmethod
    def claim(cls, text: str, folder: Path) -> tuple[str, dict[str, str]] | None:
        form = _FORM.fullmatch(text) or _importable(text, folder)
        if form is None:
            return None
        function = _FUNCTION.fullmatch(form["rest"] or "")
        if function is None or (function["options"] is not None and "=" not in function["options"]):
            raise UsageError(f"write {text!r} as file.py:function or file.py:function,grad=g")
        name, options = function["name"], split_options(function["options"] or "", text)
        require_known("option of a file", options, _OPTIONS)
        path = folder / Path(form["file"]).expanduser()
        if "/" in options.get("python", ""):
            options["python"] = str(folder.absolute() / Path(options["python"]).expanduser())
        if form.re is _IMPORT_PATH:
            options |= {"module": form["file"], "folder": str(folder.absolute()), "function": name}
        elif path.is_file():
            options |= {"file": str(path.absolute()), "function": name}
        else:
            raise UsageError(f"there is no file {path}")
        return _labels(options)[0], options

    @classmethod
    def aliases(cls, options: Mapping[str, str]) -> list[str]:
        file = _source(options)
        origins = exports.origins(file, options["function"]) if file else ()
        return [*_labels(options)[1:], *origins]

    @classmethod
    def launch(cls, options: Mapping[str, str]) -> Launch:
        environment = {name: os.environ.get(name, default) for name, default in SHARED_GPU.items()}
        return Launch(launch_python(options).command, environment)

    @classmethod
    def most_workers(cls, options: Mapping[str, str]) -> int | None:
        return most_on_device(options.get("device", "cpu"))

    @classmethod
    def script(
        cls, call: Call, options: Mapping[str, str], layout: Layout, ran: Provenance
    ) -> Script:
        framework = ran.library.rpartition(" ")[2].lower()  # as in "a Python function on JAX"
        derivative = options.get("second" if call.direction == "second" else "grad")
        lines = [] if framework == "numpy" else [f"import {framework}"]
        lines += loading_lines(options, derivative)
        lines += scripts.device_lines(call, framework, options)
        lines += scripts.run_lines(call, framework, has_derivative=derivative is not None)
        return Script("\n".join(lines), "torch" if framework == "torch" else "numpy")

    def __init__(self, options: Mapping[str, str]) -> None:
        functions, digest = load_kernel(options)
        super().__init__(options, *functions)
        self.provenance = replace(self.provenance, target=cpu_target(), source=digest)


def load_kernel(
    options: Mapping[str, str],
) -> tuple[tuple[Function, Function | None, Function | None], str]:
    """The function that these options name and its two derivatives; and a digest of its code."""
    where, module = _module(options)
    gradient, second = (
        _function(module, options[key], where) if key in options else None
        for key in ("grad", "second")
    )
    function = _function(module, options["function"], where, KEEPS_CLASSES in options)
    file = getattr(module, "__file__", None)
    digest = _digest(Path(file), is_users_file="file" in options) if file else ""
    return (function, gradient, second), digest


def loading_lines(options: Mapping[str, str], derivative: str | None) -> list[str]:
    """The lines of a reproducer that load the function as f, and `derivative` as g."""
    file = options.get("file")
    folder = str(Path(file).parent) if file else options["folder"]
    lines = [f"import {'runpy' if file else 'importlib'}, sys", "", "", _FIND, ""]
    lines.append(f"sys.path.insert(0, {folder!r})")
    if file:
        lines.append(f"kernels = runpy.run_path({file!r})")
    else:
        lines.append(f"kernels = importlib.import_module({options['module']!r})")
    lines.append(f"f = find(kernels, {options['function']!r}, {KEEPS_CLASSES in options})")
    return [*lines, f"g = find(kernels, {derivative!r})"] if derivative else lines


def loaded(options: Mapping[str, str]) -> Function:
    """The function that these options name. They come from `PythonFile.claim`."""
    where, module = _module(options)
    return _function(module, options["function"], where, KEEPS_CLASSES in options)


def _module(options: Mapping[str, str]) -> tuple[str, ModuleType]:
    """The name of the kernel's file or module, for messages; and the module, imported."""
    if "file" in options:
        return Path(options["file"]).name, _import(Path(options["file"]))
    return options["module"], _import_module(options["module"], options["folder"])


def _source(options: Mapping[str, str]) -> Path | None:
    """The kernel's source file, if it can be found from this process."""
    if "file" in options:
        return Path(options["file"])
    return exports.source_of(options["module"], Path(options["folder"]))


def _labels(options: Mapping[str, str]) -> list[str]:
    """The kernel's label, and then those that other spellings of its module give."""
    file = _source(options)
    modules = module_labels(file, options.get("module", "")) if file else []
    if "module" in options:
        modules.append(options["module"])
    elif file and file.is_relative_to(Path.cwd()):  # Its folders may be namespace packages.
        modules.append(".".join(file.relative_to(Path.cwd()).with_suffix("").parts))
    return [f"{module}:{options['function']}" for module in dict.fromkeys(modules)]


def _importable(text: str, folder: Path) -> re.Match[str] | None:
    """The match of `package.module:name`, if such a package can be found. Nothing is imported.

    `outputs.npz:y` has the same form, so a file of that name wins. With `python=`, the package may
    be in that interpreter alone.
    """
    form = _IMPORT_PATH.fullmatch(text)
    if form is None or (folder / form["file"]).is_file():
        return None
    package = form["file"].partition(".")[0]
    is_here = PathFinder.find_spec(package, [str(folder.absolute())]) or importlib.util.find_spec(
        package
    )
    return form if is_here or re.search(r",\s*python\s*=", text) else None


@cache
def _import(path: Path) -> ModuleType:
    """Runs a file as a module, under its own name unless that is taken."""
    sys.path.insert(0, str(path.parent))
    sys.dont_write_bytecode = True  # Cached bytecode misses an edit made within the same second.
    name = "_parity_kernel" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None  # the name ends in .py
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _import_module(name: str, folder: str) -> ModuleType:
    sys.path.insert(0, folder)
    sys.dont_write_bytecode = True
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UsageError(f"cannot import {name}: {error}") from None


def _digest(path: Path, *, is_users_file: bool) -> str:
    """A digest of the file, and of the modules and libraries that it has loaded from its folder.

    Installed packages below that folder are left out. A user's file may itself lie among them, and
    its neighbours then count.
    """
    modules = list(sys.modules.values())
    loaded_files = [getattr(module, "__dict__", {}).get("__file__") for module in modules]
    loaded_files += loaded_libraries()
    folder = path.resolve().parent
    installed = [Path(prefix).resolve() for prefix in {sys.prefix, sys.base_prefix, "/usr"}]
    if is_users_file:
        installed = [prefix for prefix in installed if not folder.is_relative_to(prefix)]
    by_folder = defaultdict(set)  # A framework has thousands of files, in far fewer folders.
    for name in loaded_files:
        if isinstance(name, str):
            by_folder[os.path.dirname(name)].add(name)
    neighbours = []
    for parent, names in by_folder.items():
        real = Path(parent).resolve()
        if real.is_relative_to(folder) and not any(map(real.is_relative_to, installed)):
            neighbours += [Path(name).resolve() for name in names]
    files = [file for file in (path, *sorted(neighbours)) if file.is_file()]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _function(module: ModuleType, name: str, where: str, keeps_classes: bool = False) -> Function:
    """The callable at the dotted `name` in a module, which messages call `where`."""
    names: dict[str, Any] = {}
    exec(_FIND, names)
    try:
        function: Function | None = names["find"](module, name, keeps_classes)
    except AttributeError:
        function = None
    except TypeError as error:
        raise UsageError(f"{name} is a class that cannot be made as it is: {error}") from None
    if not callable(function):
        known = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise unknown(f"function in {where}", name, known)
    return function
