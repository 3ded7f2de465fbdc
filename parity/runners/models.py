"""Whole ONNX models in a worker: the worker's side of each request."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from parity.backend import Array, Backend, LoadedModel

_NOISE = re.compile(r"\[ONNXRuntimeError\] : \d+ : \w+ : |\S*/onnxruntime/\S+ |Exception from \S+")


class Models:
    """Each slot holds one, until another is loaded into it."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._slots = backend, dict[str, LoadedModel]()

    def answer(self, header: Mapping[str, Any], arrays: Iterator[Array]) -> tuple[Any, list[Array]]:
        slot = header["slot"]
        try:
            self._backend.use_threads(header["threads"])
            if "folder" in header:
                self._slots.pop(slot, None)
                os.chdir(header["folder"])
                model = self._backend.model(header["file"] or next(arrays).tobytes())
                self._slots[slot] = model
                return {"narrowing": model.narrowing and asdict(model.narrowing)}, []
            if "names" in header:
                got = self._slots[slot].run(dict(zip(header["names"], arrays)))  # noqa: B905
                return {"names": list(got)}, list(map(as_array, got.values()))
            if "drop" in header:
                self._slots.pop(slot, None)
                return {}, []
            return {"provenance": asdict(self._slots[slot].provenance())}, []
        except Exception as error:  # A runtime's exceptions share no base of their own.
            return {"error": in_brief(error)}, []
        finally:
            self._backend.use_threads(1)


def in_brief(error: Exception) -> str:
    return " ".join(_NOISE.sub("", str(error)).split())[:500]


def as_array(value: Any) -> Array:
    """A sequence, or a map as ZipMap makes, is laid end to end."""
    if isinstance(value, (list, dict)):
        items = value.values() if isinstance(value, dict) else value
        return np.concatenate([as_array(item).ravel() for item in items] or [np.zeros(0)])
    array = np.asarray([] if value is None else value)
    return array.astype(str) if array.dtype == object else array
