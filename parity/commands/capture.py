"""Saves what reaches a live module's activations, as a file that `--inputs` takes."""

from __future__ import annotations

import os
import zipfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from parity.backend import Array
from parity.core import registry
from parity.errors import UsageError
from parity.io import files


def capture(module: Any, inputs: Any, path: str | os.PathLike[str]) -> dict[str, tuple[int, ...]]:
    """Run a PyTorch module once, and save each activation's input in an .npz file.

    `inputs` is a tensor, a tuple of arguments, or keyword arguments. Returns each saved tensor's
    shape, by its name: `activation@module.path`.
    """
    shapes: dict[str, tuple[int, ...]] = {}
    counts = Counter[str]()
    kwargs = inputs if isinstance(inputs, Mapping) else {}
    args = inputs if isinstance(inputs, tuple) else () if kwargs is inputs else (inputs,)
    files.require_writable(Path(path))
    with files.replacing(Path(path)) as file, zipfile.ZipFile(file, "w") as archive:

        def save(activation: str, place: str, x: Array) -> None:
            counts[name := f"{activation}@{place}"] += 1
            name += f"#{counts[name]}" * (counts[name] > 1)
            shapes[name] = x.shape
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, x)

        registry.load("watchers", "torch")(module, args, kwargs, save)
        if not shapes:
            raise UsageError("the module called no element-wise activation, so nothing was saved")
    return shapes
