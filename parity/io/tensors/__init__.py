"""Reads and writes users' numbers: .npy, .npz, .safetensors, raw binary, CSV and plain text."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from parity.backend import split_options
from parity.core.format import Format
from parity.errors import UsageError, require_known, unknown

from .source import Source
from .tensor import MOST_VALUES, Tensor

__all__ = ["MOST_VALUES", "Address", "Tensor", "read_tensors"]


@dataclass(frozen=True)
class Address:
    """`FILE`, or `FILE:NAME` for one tensor or column; either may end in `key=value` options."""

    path: Path
    name: str = ""
    options: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, given: str, folder: Path = Path()) -> Address:
        """The longest start of `given` that names a file is the file."""
        for end in [len(given), *(i for i in reversed(range(len(given))) if given[i] == ":")]:
            path, rest = folder / Path(given[:end]).expanduser(), given[end + 1 :]
            if end and _exists(path):
                first = re.search(r"(?:^|,)\s*\w+\s*=", rest)
                at = first.start() if first else len(rest)
                name, options = rest[:at], rest[at:]
                return cls(path, name.strip(), split_options(options.lstrip(","), given))
        return cls(folder / Path(given).expanduser())


def read_tensors(
    address: Address, raw_type: Format | None, *, booleans: bool = False
) -> tuple[list[Tensor], list[str]]:
    """A file's tensors, and remarks on how it was read. `raw_type` is that of bare bytes."""
    from . import binary, text  # slow to import

    require_known(f"option of {address.path}", address.options, ["decimal", "type"])
    source = Source.open(address.path)
    remarks: list[str] = []
    tensors = binary.read(source, raw_type, remarks, booleans=booleans)
    if tensors is None:
        tensors = [text.read(source, address.name, address.options.get("decimal"), remarks)]
    elif address.name:
        names = [tensor.name for tensor in tensors]
        if address.name not in names:
            raise unknown(f"tensor in {address.path}", address.name, filter(None, names[:50]))
        tensors = [tensors[names.index(address.name)]]
    if (count := sum(tensor.size for tensor in tensors)) > MOST_VALUES:
        raise UsageError(f"{address.path} has {count:,} values; the limit is {MOST_VALUES:,}")
    if not count:
        raise UsageError(f"{address.path} holds no numbers")
    for at, tensor in enumerate(tensors):
        kind = _float8(address, raw_type) if tensor.type == binary.UNNAMED_FLOAT8 else tensor.type
        tensors[at] = replace(tensor, type=kind, file=str(address.path))
    if "type" in address.options and not any("float8" in tensor.type for tensor in tensors):
        raise UsageError(f"{address.path} holds no float8, which is all that type= names")
    return tensors, remarks


def _float8(address: Address, given: Format | None) -> str:
    import ml_dtypes  # slow to import

    known = [name for name in ml_dtypes.__all__ if name.startswith("float8")]
    name = address.options.get("type") or (given.name if given else "")
    if name not in known:
        raise UsageError(
            f"{address.path} holds one-byte values, as ml_dtypes saves float8, and not their type: "
            f"name it as in {address.path}:type=float8_e4m3fn, or with -d if it is the type graded "
            f"(known: {', '.join(known)})"
        )
    return name


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except (OSError, ValueError):  # a name that is too long, or holds a NUL
        return False
