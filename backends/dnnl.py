"""oneDNN's C API through ctypes. The constants are those of the 3.x headers."""

from __future__ import annotations

import ctypes
import os
import re
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint, c_void_p
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np

from parity.backend import Absent, Array, Call, Failed, Unsupported
from parity.errors import unknown

OPTIONS = {
    "isa": "the widest instruction set to use, such as sse41, avx2 or avx512_core",
    "lib": "another libdnnl.so.3, or its folder",
}

DATA_TYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "float64": 7}
ISAS = {
    "sse41": 0x1,
    "avx": 0x3,
    "avx2": 0x7,
    "avx2_vnni": 0xF,
    "avx2_vnni_2": 0x1F,
    "avx512_core": 0x27,
    "avx512_core_vnni": 0x67,
    "avx512_core_bf16": 0xE7,
    "avx512_core_fp16": 0x1EF,
    "avx512_core_amx": 0xFEF,
    "avx512_core_amx_fp16": 0x1FEF,
    "avx10_2": 0x201FF,
    "avx10_2_amx_2": 0x22FFF,
}
_ISA_NAMES = {"avx512": "avx512_core", "sse4.1": "sse41"}
_ELTWISE = (
    "relu tanh elu square abs sqrt linear soft_relu hardsigmoid logistic exp gelu_tanh swish log "
    "clip clip_v2 pow gelu_erf round mish hardswish"
)
ALGORITHMS = {name: 0x20 + index for index, name in enumerate(_ELTWISE.split())}
ALGORITHMS_FROM_DST = {
    name: 0x100 + index
    for index, name in enumerate(["relu", "tanh", "elu", "sqrt", "logistic", "exp", "clip_v2"])
}
SRC, DST, WEIGHTS, DIFF_SRC, DIFF_DST, DIFF_WEIGHTS = 1, 17, 33, 129, 145, 161
FORWARD_TRAINING = 64
_CPU, _IN_ORDER, _QUERY_IMPL_INFO, _MAX_NDIMS = 1, 1, 8, 12
_FORMAT_ANY, _QUERY_EXEC_ARG_MD, _ALLOCATE = 1, 255, c_void_p(-1)
_INVALID_ARGUMENTS, _UNIMPLEMENTED = 2, 3


class _Version(ctypes.Structure):
    _fields_ = (("major", c_int), ("minor", c_int), ("patch", c_int))


class _Argument(ctypes.Structure):
    _fields_ = (("index", c_int), ("memory", c_void_p))


def find_library(options: Mapping[str, str]) -> Path:
    """The library that `lib=` names, or else onednn-cpu-gomp's."""
    if "lib" in options:
        given = Path(options["lib"]).expanduser().absolute()
        for path in (given, given / "libdnnl.so.3", given / "lib" / "libdnnl.so.3"):
            if path.is_file():
                return path
        raise Absent(f"there is no oneDNN library at lib={options['lib']}")
    try:
        files = metadata.files("onednn-cpu-gomp") or []
    except metadata.PackageNotFoundError:
        files = []
    for file in files:
        if file.name == "libdnnl.so.3" and (path := Path(file.locate())).is_file():
            return path.resolve()
    raise Absent(
        "oneDNN is not installed: on Linux x86-64 run `pip install onednn-cpu-gomp`, "
        "elsewhere name a library with lib="
    )


def named_isa(options: Mapping[str, str]) -> str | None:
    if "isa" not in options:
        return None
    isa = _ISA_NAMES.get(options["isa"].lower(), options["isa"].lower())
    if isa not in ISAS:
        raise unknown("instruction set", options["isa"], ISAS)
    return isa


def require_float32_params(call: Call) -> None:
    """oneDNN's alpha and beta, like ONNX's attributes, are float32."""
    for name, value in call.params.items():
        if value and not 0 < abs(c_float(value).value) < np.inf:
            raise Unsupported(f"its parameters are float32, which cannot hold {name}={value:g}")


def traced(run: Callable[[], object]) -> list[str]:
    """The implementations that oneDNN's verbose mode, once switched on, reports during `run`."""
    saved = os.dup(1)
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 1)
        try:
            run()
        finally:
            ctypes.CDLL(None).fflush(None)
            os.dup2(saved, 1)
            os.close(saved)
        log.seek(0)
        lines = re.findall(r",exec,cpu,(\w+),([^,]+),", log.read().decode(errors="replace"))
    return list(dict.fromkeys(name for primitive, name in lines if primitive != "reorder"))


Form = tuple[tuple[int, ...], tuple[int, ...]]
"""Dimensions and strides, in elements."""


def form_of(array: Array) -> Form:
    """To oneDNN, no dimensions mean no tensor; so a scalar has one."""
    if array.size <= 1 and array.ndim <= 1:
        return (array.size,), (1,)
    return array.shape, tuple(stride // array.itemsize for stride in array.strides)


class Library:
    """One loaded libdnnl."""

    def __init__(self, path: str, mode: int = ctypes.DEFAULT_MODE) -> None:
        try:
            self._dll = ctypes.CDLL(path, mode)
            self._dll.dnnl_version.restype = ctypes.POINTER(_Version)
        except (OSError, AttributeError) as error:
            raise Absent(f"cannot load oneDNN: {error}") from None
        version = self._dll.dnnl_version().contents
        self.version = f"{version.major}.{version.minor}.{version.patch}"
        if version.major != 3:
            raise Absent(f"this is oneDNN {self.version}; only the C API of 3.x is supported")

    @property
    def isa(self) -> str:
        """The widest instruction set that the library will use."""
        code = self._dll.dnnl_get_effective_cpu_isa()
        return next((name for name, value in ISAS.items() if value == code), hex(code))

    def cap(self, options: Mapping[str, str]) -> None:
        """Keep to the instruction set that `isa=` names, if any."""
        if isa := named_isa(options):
            self.call("set_max_cpu_isa", ISAS[isa])
            if self.isa != isa:
                raise Failed(f"isa={options['isa']} did not take effect: this CPU gives {self.isa}")

    def use_threads(self, count: int) -> None:
        """Through the OpenMP runtime that the library is linked to."""
        if hasattr(self._dll, "omp_set_num_threads"):
            self._dll.omp_set_num_threads(count)
        elif count > 1:
            raise Unsupported("this oneDNN was built without OpenMP")

    def call(self, name: str, *arguments: Any) -> None:
        status = getattr(self._dll, f"dnnl_{name}")(*arguments)
        if status in (_UNIMPLEMENTED, _INVALID_ARGUMENTS) and "primitive_desc_create" in name:
            why = "has no such kernel" if status == _UNIMPLEMENTED else "refuses these parameters"
            raise Unsupported(f"oneDNN {self.version} {why} on {self.isa}")
        if status:
            raise Failed(f"dnnl_{name} failed with status {status}")

    def layout_of(self, descriptor: c_void_p, index: int) -> c_void_p:
        """The memory descriptor of an argument. It belongs to `descriptor`."""
        query = self._dll.dnnl_primitive_desc_query_md
        query.restype = c_void_p
        return c_void_p(query(descriptor, _QUERY_EXEC_ARG_MD, index))

    def create(self, owner: ExitStack, kind: str, constructor: str, *arguments: Any) -> c_void_p:
        """A new object of `kind`, which is destroyed when `owner` closes."""
        handle = c_void_p()
        self.call(constructor, byref(handle), *arguments)
        owner.callback(self.call, f"{kind}_destroy", handle)
        return handle


class Workspace(ExitStack):
    """A CPU engine and stream, and the descriptors and primitives made on them."""

    def __init__(self, library: Library, dtype: str) -> None:
        super().__init__()
        self._library, self._data_type = library, DATA_TYPES[dtype]
        self.layout, self._memory = cache(self._layout), cache(self._new_memory)
        self._engine = library.create(self, "engine", "engine_create", _CPU, c_size_t(0))
        self._stream = library.create(
            self, "stream", "stream_create", self._engine, c_uint(_IN_ORDER)
        )

    def _layout(self, form: Form, float32: bool = False) -> c_void_p:
        """A memory descriptor."""
        dims, strides = ((c_int64 * _MAX_NDIMS)(*numbers) for numbers in form)
        data_type = DATA_TYPES["float32"] if float32 else self._data_type
        arguments = len(form[0]), dims, data_type, strides
        return self._library.create(
            self, "memory_desc", "memory_desc_create_with_strides", *arguments
        )

    def any_layout(self, shape: tuple[int, ...]) -> c_void_p:
        """A memory descriptor that leaves the layout to the primitive."""
        arguments = len(shape), (c_int64 * _MAX_NDIMS)(*shape), self._data_type, _FORMAT_ANY
        return self._library.create(self, "memory_desc", "memory_desc_create_with_tag", *arguments)

    def reordered(self, array: Array, descriptor: c_void_p, index: int) -> c_void_p:
        """Memory that holds `array` in the layout that the primitive chose for an argument."""
        library, engine = self._library, self._engine
        chosen = library.layout_of(descriptor, index)
        memory = library.create(self, "memory", "memory_create", chosen, engine, _ALLOCATE)
        ends = self.layout(form_of(array)), engine, chosen, engine, None
        reorder = library.create(self, "primitive_desc", "reorder_primitive_desc_create", *ends)
        self.execute(self.primitive(reorder), {SRC: array}, {DST: memory})
        return memory

    def descriptor(self, primitive: str, *arguments: Any) -> c_void_p:
        """A primitive descriptor without attributes, such as `eltwise_forward`'s."""
        constructor = f"{primitive}_primitive_desc_create"
        return self._library.create(
            self, "primitive_desc", constructor, self._engine, *arguments, None
        )

    def implementation(self, descriptor: c_void_p) -> str:
        name = c_char_p()
        self._library.call("primitive_desc_query", descriptor, _QUERY_IMPL_INFO, 0, byref(name))
        return (name.value or b"").decode()

    def primitive(self, descriptor: c_void_p) -> c_void_p:
        return self._library.create(self, "primitive", "primitive_create", descriptor)

    def execute(
        self,
        primitive: c_void_p,
        arrays: Mapping[int, Array],
        held: Mapping[int, c_void_p] | None = None,
    ) -> None:
        """Its arguments are `arrays`, and memory that is `held` by oneDNN."""
        library, memories = self._library, dict(held or {})
        for index, array in arrays.items():
            memories[index] = self._memory(index, form_of(array), array.dtype == np.float32)
            library.call("memory_set_data_handle", memories[index], c_void_p(array.ctypes.data))
        arguments = (_Argument * len(memories))(*(_Argument(*pair) for pair in memories.items()))
        library.call("primitive_execute", primitive, self._stream, len(memories), arguments)
        library.call("stream_wait", self._stream)

    def _new_memory(self, index: int, form: Form, float32: bool) -> c_void_p:
        """For the argument `index`, as yet without a buffer: a null handle is DNNL_MEMORY_NONE."""
        layout = self.layout(form, float32)
        return self._library.create(self, "memory", "memory_create", layout, self._engine, None)
