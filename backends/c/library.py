"""A C kernel: `library.so:symbol`, with its form in `args=` or `lanes=` where that is unusual."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import re
import struct
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from parity.backend import (
    Absent,
    Array,
    Backend,
    Call,
    Failed,
    Kernel,
    Provenance,
    Script,
    Unsupported,
    split_options,
)
from parity.errors import UsageError, require_known
from parity.layout import Layout

from .. import source
from ..host import choice, cpu_target
from . import calls, forms, registers, trials
from .forms import Form

_FORM = re.compile(r"(?P<file>.+\.(?:so(?:\.\d+)*|dylib))(?::(?P<rest>[^/]*))?", re.DOTALL)
_SYMBOL = re.compile(r"\s*([A-Za-z_][\w.$]*)\s*(?:,(.*))?", re.DOTALL)
_OPTIONS = ("args", "lanes", "grad", "grad_args", "second", "kind")
_KINDS = ("auto", "scalar", "array")
_RTLD_DI_LINKMAP = 2


class CLibrary(Backend):
    summary = "a C function; add ,args=n+y+x for its order or ,lanes=8 for a SIMD register"
    catalogued = False
    second_derivatives = converts = has_lanes = True

    @classmethod
    def claim(cls, text: str, folder: Path) -> tuple[str, dict[str, str]] | None:
        if (form := _FORM.fullmatch(text)) is None:
            return None
        if (symbol := _SYMBOL.fullmatch(form["rest"] or "")) is None:
            raise UsageError(f"write {text!r} as library.so:symbol or library.so:symbol,grad=g")
        options = split_options(symbol[2] or "", text)
        require_known("option of a library", options, _OPTIONS)
        path = folder / Path(form["file"]).expanduser()
        if "/" in form["file"] and not path.is_file():
            raise UsageError(f"there is no file {path}")
        # A bare name that is not here is left to the dynamic linker, as libm.so.6 is.
        file = str(path.absolute()) if path.is_file() else form["file"]
        options = {"file": file, "symbol": symbol[1], **options}
        _declared(options)
        return f"{path.name}:{symbol[1]}", options

    @classmethod
    def script(
        cls, call: Call, options: Mapping[str, str], layout: Layout, ran: Provenance
    ) -> Script | None:
        if ran.lanes > 1 or call.converts:  # ctypes cannot pass a register.
            return None
        declared, real = _declared(options), {"float32": "f", "float64": "d"}.get(call.dtype, "H")
        size = struct.calcsize(real)

        def called(direction: str, *tensors: str) -> str:
            symbol, form, _ = declared[direction]
            is_array, derivative = "array" in ran.details, direction != "forward"
            form = form or Form(forms.usual(array=is_array, derivative=derivative))
            own = calls.parameters(form, call).items()
            named = [f"{k}=ctypes.{type(v).__name__}({v.value!r})" for k, v in own]
            function = "on_arrays" if form.is_array else "on_numbers"
            return f"{function}({symbol!r}, {str(form)!r}, {', '.join([*tensors, *named])})"

        setup = _SCRIPT.format(
            file=options["file"],
            start=1024 + layout.offset * size,
            size=size,
            real=real,
            c_type="float" if real == "f" else "double",
        )
        if call.direction == "forward":
            return Script(f"{setup}def run(x):\n    return {called('forward', 'x=x')}", "bytes")
        y = [f"y={called('forward', 'x=x')}"] if "forward" in declared else []
        body = called(call.direction, "x=x", *y, "dy=dy")
        return Script(f"{setup}def run(x, dy):\n    return {body}", "bytes")

    def __init__(self, options: Mapping[str, str]) -> None:
        try:
            library = ctypes.CDLL(options["file"])
        except OSError as error:
            raise UsageError(f"cannot load the library: {error}") from None
        flushes = np.ones(1, np.uint32).view(np.float32) * np.float32(2) == 0
        self._is_declared = "args" in options
        self._functions: dict[str, tuple[str, int, Form | Failed]] = {}
        # The trials fork, which is safe only before a kernel has started any threads.
        for direction, (symbol, form, lanes) in _declared(options).items():
            address = _address(library, symbol)
            if (needed := forms.feature_of(symbol)) and not registers.features().get(needed):
                raise Absent(f"{symbol} needs {needed.upper()}, which this CPU lacks")
            found: Form | Failed
            try:
                found = trials.found(address, form, lanes, derivative=direction != "forward")
            except Failed as error:
                found = Failed(f"{symbol}: {error}")
            if choice(options, "kind", _KINDS) != "auto" and form:
                found = replace(form, lanes=lanes or 1, width=None)
            self._functions[direction] = symbol, address, found
        # macOS keeps its own libraries in a cache, and not in files.
        file = Path(_file_at(address))
        digest = hashlib.sha256(
            file.read_bytes() if file.is_file() else platform.version().encode()
        ).hexdigest()
        self.provenance = Provenance(
            os.path.basename(options["file"]),
            target=cpu_target(),
            details=("loading it made the process flush subnormals",) if flushes[0] else (),
            source=digest,
        )

    def kernel(self, call: Call) -> Kernel:
        if call.direction not in self._functions:
            raise Unsupported(_NOT_GIVEN[call.direction])
        if (call.inputs or call.converts) and not self._is_declared:
            example = "x+y+rows+cols" if call.inputs else "x+y+n+scale+zero"
            raise Unsupported(f"for {call.name} in {call.dtype}, give its form, as args={example}")
        if "w_hh" in call.inputs:
            raise Unsupported("a recurrent cell needs a Python function around it")
        forward = None
        if "forward" in self._functions:  # It also says which type a gradient takes.
            forward = self._function("forward", call)[0]
        own, form = self._function(call.direction, call)
        wants_y = form.is_derivative and "y" in form.names
        if wants_y and not forward:
            raise Failed(f"args={form} takes y: name the forward function, and this one as grad=")

        def run(**given: Any) -> Array:
            tensors = {k: v for k, v in given.items() if k not in call.passed}
            if wants_y and forward:
                copies = {k: np.array(v) for k, v in tensors.items() if k != "dy"}
                copies["x"] = Layout.dense(*copies["x"].shape).place(copies["x"])
                tensors["y"] = forward.run(**copies)
            return own.run(**tensors)

        details = (form.kind, *self.provenance.details)
        symbol = self._functions[call.direction][0]
        ran = replace(self.provenance, kernel=symbol, details=details, lanes=form.lanes)
        return Kernel(source.along_last_axis(run, call, "a C function"), ran)

    def _function(self, direction: str, call: Call) -> tuple[calls.Function, Form]:
        symbol, address, form = self._functions[direction]
        if isinstance(form, Failed):
            raise form
        if direction != "forward" and "forward" in self._functions:
            form = replace(form, width=None)
        return calls.Function(symbol, address, form, replace(call, direction=direction)), form


_NOT_GIVEN = {
    "forward": "its args= are those of a gradient",
    "gradient": "no gradient was given: add grad=g, a function of x, y and dy",
    "second": "no second derivative was given: add second=g, a function of x, y and dy",
}
_SCRIPT = """\
import ctypes

library = ctypes.CDLL({file!r})


def on_numbers(symbol, args, **given):
    function, real, out = library[symbol], ctypes.c_{c_type}, bytearray(len(given["x"]))
    function.restype, values = real, memoryview(out).cast("{real}")
    for index in range(len(values)):
        row = (given[arg.partition(":")[0]] for arg in args.split("+"))
        own = (real(a.cast("{real}")[index]) if isinstance(a, memoryview) else a for a in row)
        values[index] = function(*own)
    return memoryview(out)


def on_arrays(symbol, args, **given):
    size, start = len(given["x"]), {start}
    memory = placed(b"\\xff" * (size + 2 * start))  # NaNs, until it writes
    out = given["dx" if "dy" in given else "y"] = given["xy"] = memory[start : start + size]
    if "xy" in args:
        out[:] = given["x"]
    counts = dict(n=size // {size}, cols=size // {size}, bytes=size, rows=1, null=0)
    given.update({{name: ctypes.c_size_t(count) for name, count in counts.items()}})
    row = [given[arg.partition(":")[0]] for arg in args.split("+")]
    pointer = (ctypes.c_char * 0).from_buffer
    library[symbol](*(pointer(a) if isinstance(a, memoryview) else a for a in row))
    assert {{*memory[:start], *memory[start + size :]}} == {{0xFF}}, "out of bounds"
    return out


"""


def _declared(options: Mapping[str, str]) -> dict[str, tuple[str, Form | None, int | None]]:
    """For each direction: its symbol, and its form and lanes as far as the options give them."""
    given = {
        k: Form(forms.read_args(k, options[k])) for k in _OPTIONS if "args" in k and k in options
    }
    own, backward = given.get("args"), given.get("grad_args")
    symbols = {"forward": options["symbol"], "gradient": options.get("grad")}
    if backward and not (backward.is_derivative and options.keys() & {"grad", "second"}):
        raise UsageError("grad_args= is the form of the function in grad=, and has dy")
    if own and own.is_derivative and not backward:
        own, backward = None, own
        if "grad" not in options:
            symbols = {"gradient": options["symbol"]}
    found, kind = {}, choice(options, "kind", _KINDS)
    for direction, symbol in {**symbols, "second": options.get("second")}.items():
        if symbol:
            form = own if direction == "forward" else backward
            if kind != "auto" and not form:
                form = Form(forms.usual(array=kind == "array", derivative=direction != "forward"))
            lanes = forms.read_lanes(options.get("lanes"), symbol)
            if form and form.is_array and (lanes or 1) > 1:
                raise UsageError(f"lanes= is for a function of registers, and {form} takes arrays")
            found[direction] = symbol, form, lanes
    return found


class _Place(ctypes.Structure):
    """dladdr's Dl_info."""

    _fields_ = (("file", ctypes.c_char_p), ("others", ctypes.c_void_p * 3))


def _file_at(address: int) -> str:
    place = _Place()
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(place))
    return os.path.realpath(os.fsdecode(place.file))


def _address(library: ctypes.CDLL, symbol: str) -> int:
    """The dynamic linker also searches the libraries that this one links to."""
    name = os.path.basename(library._name)
    try:
        address = int(ctypes.cast(library[symbol], ctypes.c_void_p).value or 0)
    except AttributeError:
        raise UsageError(f'{name} has no symbol {symbol}; in C++, make it extern "C"') from None
    if dlinfo := getattr(ctypes.CDLL(None), "dlinfo", None):  # macOS has none.
        link_map = ctypes.POINTER(ctypes.c_char_p)()  # Its second field is the library's path.
        dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map))
        if os.path.realpath(os.fsdecode(link_map[1])) != (found := _file_at(address)):
            raise UsageError(f"{name} does not define {symbol}, which comes from {found}")
    return address
