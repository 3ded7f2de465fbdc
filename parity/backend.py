"""What a backend implements. This module is public, and workers import it: numpy only."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from parity.core.call import Array as Array
from parity.core.call import Call as Call
from parity.core.libraries import loaded_libraries as loaded_libraries
from parity.errors import UsageError
from parity.layout import Layout

Function = Callable[..., Any]


class Absent(Exception):
    """The backend is not on this machine. The message says why, and how to get it."""


class Unsupported(Exception):
    """The backend has no such kernel. The message says what is missing."""


class Failed(Exception):
    """The backend is here but did not do as asked. The message is shown as it stands."""


@dataclass(frozen=True)
class Provenance:
    """What really ran, as read back from the library."""

    library: str = ""
    version: str = ""
    kernel: str = ""
    target: str = ""
    """The family of instruction sets or devices. A baseline entry can be limited to it."""
    stack: str = ""
    """What else it ran on that has a version: a host framework, a device and its driver."""
    details: tuple[str, ...] = ()
    """Inserted casts, a graph that stands in for a missing operator."""
    portable: bool = True
    """False if the library has this kernel on some targets only."""
    in_process: bool = False
    """It ran in the caller's process, so no command line can repeat it."""
    source: str = ""
    """A digest of a user's own code, which has no version."""
    stored: bool = False
    """Its outputs were read from a file."""
    lanes: int = 1
    """How many values a function of one SIMD register takes. Each input is tried in every lane."""

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> Provenance:
        """The provenance that `asdict` gave these fields for, after a trip through JSON."""
        return cls(**{**fields, "details": tuple(fields["details"])})

    @property
    def repeatable(self) -> bool:
        """Whether another process can run the kernel on an input of its choice."""
        return not (self.in_process or self.stored)

    @property
    def in_brief(self) -> str:
        """The library, its version and the target."""
        return ", ".join(filter(None, (f"{self.library} {self.version}", self.target)))

    def __str__(self) -> str:
        target = "" if self.target in self.kernel else self.target
        library = f"{self.library} {self.version}".strip()
        parts = (library, self.kernel, target, self.stack, *self.details)
        return ", ".join(part for part in parts if part)


@dataclass(frozen=True)
class Kernel:
    """A kernel ready to call: `run(x)` forward, `run(x, dy)` for the gradient.

    `run` gets its tensors, and `Call.passed`, by name. It returns a tuple if there are several
    outputs, and raises Unsupported for a call that it lacks.
    """

    run: Callable[..., Any]
    provenance: Provenance
    latest: Callable[[], Provenance] | None = None
    """What served the last call, if that depends on the tensors' shapes."""


@dataclass(frozen=True)
class Narrowing:
    """A runtime's own choice to compute a float32 model in fewer bits."""

    dtype: str
    nodes: Sequence[str]
    """The names of the nodes that run in `dtype`."""
    option: tuple[str, str]
    """The backend's key and value that prevent it."""
    setting: str
    """How to prevent it in the runtime's own terms."""


@dataclass(frozen=True)
class LoadedModel:
    """An ONNX model ready to run: `run(inputs)` gives its outputs, both by name."""

    run: Callable[[Mapping[str, Array]], Mapping[str, Any]]
    provenance: Callable[[], Provenance]
    """Says what ran. It is called after the first run."""
    narrowing: Narrowing | None = None


@dataclass(frozen=True)
class Script:
    """Python source that runs a kernel with its framework alone, for a reproducer.

    `setup` defines `run(x)`, or `run(x, dy)` for a gradient. A tensor op's other inputs follow x.
    """

    setup: str
    arrays: str = "numpy"
    """What `run` takes and returns: `numpy` or `torch` arrays, or the `bytes` that they lie in."""
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Launch:
    """The interpreter that hosts a worker, and what it adds to the environment."""

    command: tuple[str, ...] = (sys.executable,)
    environment: Mapping[str, str] = field(default_factory=dict)


class Backend:
    """A library whose kernels are graded.

    Class methods run in the grading process, and an instance lives in a worker. So import the
    framework in `__init__`, never at the top of the module.
    """

    summary: ClassVar[str] = ""
    options: ClassVar[Mapping[str, str]] = {}
    """Each option's name and meaning."""
    variables: ClassVar[tuple[str, ...]] = ()
    """The environment variables that change its numerics, for `parity doctor`."""
    reference: ClassVar[bool] = False
    """Whether `parity eval` uses it when no backend is named."""
    runs_models: ClassVar[bool] = False
    """Whether `parity model` uses it when no backend is named."""
    catalogued: ClassVar[bool] = True
    """False for a user's own kernel, which must be told its activation and is not listed."""
    scripts_tensor_ops: ClassVar[bool] = False
    """Whether `script` is asked for tensor ops too."""
    second_derivatives: ClassVar[bool] = False
    """Whether it is asked for the direction `second`: `run(x, dy)` gives dy * f''(x)."""
    has_lanes: ClassVar[bool] = False
    """Whether its kernels may set `Provenance.lanes`."""
    converts: ClassVar[bool] = False
    """Whether it is asked for the calls that have `Call.converts`."""
    mixes_types: ClassVar[bool] = False
    """Whether its 16-bit kernels are also given float32 weights. They may then return float32."""
    varies_params: ClassVar[bool] = False
    """Whether it is also asked for each parameter at other values: see `Call.must_take`."""
    takes_far_rows: ClassVar[bool] = False
    """Whether it is also given views that span 2^31 elements. It must not copy their gaps."""
    is_interpreted = False
    """Set once its kernel has run under Triton's interpreter. It then gets no long calls."""
    interleaves = False
    """While this is set, each forward pass should be followed by one on other values."""

    @classmethod
    def claim(cls, text: str, folder: Path) -> tuple[str, dict[str, str]] | None:
        """The stable label and the options, if this backend knows a name such as `file.py:f`.

        A path in `text` is relative to `folder`.
        """
        return None

    @classmethod
    def aliases(cls, options: Mapping[str, str]) -> Sequence[str]:
        """Other labels that a baseline may have for the kernel that `claim` gave these options."""
        return ()

    @classmethod
    def launch(cls, options: Mapping[str, str]) -> Launch:
        """How to start the worker. Raises Absent if that is plainly impossible."""
        return Launch()

    @classmethod
    def most_workers(cls, options: Mapping[str, str]) -> int | None:
        """How many workers may run at once, or None for one on each core.

        On a GPU each has its own context.
        """
        return None

    @classmethod
    def cautions(cls) -> list[str]:
        """What is amiss with its installation, and the cure, for `parity doctor`."""
        return []

    @classmethod
    def prepare(cls, call: Call) -> Any:
        """Anything JSON can carry that the worker needs and cannot make itself."""
        return None

    @classmethod
    def script(
        cls, call: Call, options: Mapping[str, str], layout: Layout, ran: Provenance
    ) -> Script | None:
        """How a reproducer calls the kernel that `ran`. Without one, it calls this class."""
        return None

    @classmethod
    def set_up(cls) -> Path | None:
        """Fetch what the backend needs and return its folder; None if it needs nothing."""
        return None

    def __init__(self, options: Mapping[str, str]) -> None:
        self.provenance = Provenance()

    def kernel(self, call: Call) -> Kernel:
        """The kernel for `call`. Raises Unsupported if there is none."""
        raise NotImplementedError

    def model(self, source: str | bytes) -> LoadedModel:
        """Loads an ONNX model, from a file's path or from bytes.

        Bytes are a part of a model, whose external weights are in the working folder.
        """
        raise Unsupported("it runs single kernels, and no whole model")

    @classmethod
    def running_a_reference(cls, options: Mapping[str, str]) -> dict[str, str]:
        """The options of a Python function that runs a user's reference as this backend would."""
        raise UsageError("it cannot run a reference: name torch, or your own kernel")

    def answer(self, header: Mapping[str, Any], arrays: Iterator[Array]) -> tuple[Any, list[Array]]:
        """Replies to one request, in a backend that hosts a user's reference or fused kernel."""
        raise NotImplementedError

    def is_fatal(self, error: BaseException) -> bool:
        """Whether every later call would fail after this. It then counts as a crash."""
        return False

    def use_threads(self, count: int) -> None:
        """Let kernels use so many threads from now on. A backend begins with one."""


def split_options(options: str, whole: str) -> dict[str, str]:
    """`key=value,...` as a dict. `whole` is the text that they come from, for messages.

    A comma that no `key=` follows belongs to the value.
    """
    pairs: dict[str, str] = {}
    if not options.strip():
        return pairs
    for option in re.split(r",(?=\s*\w+\s*=)", options):
        key, _, value = (part.strip() for part in option.partition("="))
        if not key or not value:
            raise UsageError(f"in {whole!r}, write {option!r} as key=value")
        if key in pairs:
            raise UsageError(f"{whole!r} gives {key} twice")
        pairs[key] = value
    return pairs


def module_labels(file: Path, imported_as: str = "") -> list[str]:
    """What a label calls the module in a source file, and then its other spellings.

    A module of a package is `package.module`, and any other is `file.py`.
    """
    file = file.absolute()
    parts = [] if file.stem == "__init__" else [file.stem]
    for folder in file.parents:
        # A repository's folder is no package, since each checkout may call it something else.
        is_root = (folder / "pyproject.toml").exists() or (folder / ".git").exists()
        if is_root or not (folder / "__init__.py").is_file():
            break
        parts.insert(0, folder.name)
    dotted = ".".join(parts)
    if imported_as.endswith(f".{dotted}"):  # It lies in a namespace package.
        return [imported_as, *module_labels(file)]
    return [dotted] if dotted not in ("", file.stem) else [file.name, file.stem]


def name_of(function: Function) -> str:
    """A function's name for messages; for a callable object, that of its class."""
    return str(getattr(function, "__name__", type(function).__name__))
