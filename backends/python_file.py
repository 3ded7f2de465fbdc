"""A user's own kernel: `file.py:function[,grad=function]`."""

from __future__ import annotations

import hashlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from parity.backend import Call, Function, Launch, Provenance, Script, split_options
from parity.errors import UsageError, require_known, unknown
from parity.layout import Layout

from . import source
from .function import FunctionBackend, own_names
from .host import cpu_target, launch_python, loaded_libraries

_FORM = re.compile(r"(?P<file>.+?\.py)(?::(?P<rest>[^/]*(?:,\s*python\s*=.*)?))?", re.DOTALL)
_FUNCTION = re.compile(r"\s*(\w+)\s*(?:,(.*))?", re.DOTALL)
_OPTIONS = ("grad", "arrays", "device", "python")
_NAMED = """\
def named(function):  # the parameters, as it calls them
    names, takes_any = own_names(function)
    taken = [name for name in {values!r} if name in names or (takes_any and name in {passed!r})]
    return {{names.get(name, name): {values!r}[name] for name in taken}}
"""


class PythonFile(FunctionBackend):
    summary = "your own function of an array; add ,grad=g for a gradient g(x, y, dy)"
    scripts_tensor_ops = True

    @classmethod
    def claim(cls, text: str, folder: Path) -> tuple[str, dict[str, str]] | None:
        form = _FORM.fullmatch(text)
        if form is None:
            return None
        name = _FUNCTION.fullmatch(form["rest"] or "")
        if name is None or (name[2] is not None and "=" not in name[2]):
            raise UsageError(f"write {text!r} as file.py:function or file.py:function,grad=g")
        options = split_options(name[2] or "", text)
        require_known("option of a file", options, _OPTIONS)
        path = folder / Path(form["file"]).expanduser()
        if not path.is_file():
            raise UsageError(f"there is no file {path}")
        if "/" in options.get("python", ""):
            options["python"] = str(folder.absolute() / Path(options["python"]).expanduser())
        options |= {"file": str(path.absolute()), "function": name[1]}
        return f"{path.name}:{name[1]}", options

    @classmethod
    def launch(cls, options: Mapping[str, str]) -> Launch:
        return Launch(launch_python(options).command)

    @classmethod
    def script(
        cls, call: Call, options: Mapping[str, str], layout: Layout, ran: Provenance
    ) -> Script:
        file, kind = options["file"], ran.library.rpartition(" ")[2].lower()
        lines = ["import runpy, sys", *([] if kind == "numpy" else [f"import {kind}"]), ""]
        lines.append(f"sys.path.insert(0, {str(Path(file).parent)!r})")
        lines.append(f"kernels = runpy.run_path({file!r})")
        lines.append(f"f, g = map(kernels.get, {options['function'], options.get('grad')})")
        if kind == "torch" and "device" in options:
            lines.append(f"torch.set_default_device({options['device']!r})")
        if kind == "jax":
            platform = options.get("device", "cpu").partition(":")[0]
            lines.append(f'jax.config.update("jax_enable_x64", {call.dtype == "float64"})')
            lines.append(f"device = jax.devices({platform!r})[0]")
        tensors, f, g = source.fields(call)["arguments"], "f({})", "g(x, {}, dy)"
        if call.inputs:
            text = inspect.getsource(own_names).replace(": Function", "")
            named = _NAMED.format(values=call.values, passed=list(call.passed))
            lines += ["\nimport inspect\n\n", text, "", named.rstrip()]
            others = f"*(a for a in [{', '.join(call.inputs[1:])}] if a is not None)"
            f, g = f"f({{}}, {others}, **named(f))", f"g(x, {others}, {{}}, dy, **named(g))"
        lines += ["", "", f"def run({tensors}):"]
        if kind == "jax":
            lines.append(f"    ({tensors},) = jax.device_put(({tensors},), device)")
        if call.direction == "forward":
            result = f.format("x")
        elif "grad" in options:
            copy = {"numpy": "x.copy('K')", "torch": "x.clone()", "jax": "x"}[kind]
            result = g.format(f.format(copy))
        elif kind == "torch":
            result = f"torch.autograd.grad({f.format('x.requires_grad_().clone()')}, x, dy)[0]"
        else:
            result = f"jax.vjp(lambda x: {f.format('x')}, x)[1](dy)[0]"
        arrays = "torch" if kind == "torch" else "numpy"
        return Script("\n".join([*lines, f"    return {result}"]), arrays)

    def __init__(self, options: Mapping[str, str]) -> None:
        path = Path(options["file"])
        module = _import(path)
        gradient = _function(module, options["grad"], path) if "grad" in options else None
        super().__init__(options, _function(module, options["function"], path), gradient)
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
    names = [getattr(one, "__dict__", {}).get("__file__") for one in list(sys.modules.values())]
    names += loaded_libraries().values()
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
