"""From what a user calls a backend to a runner for it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from parity.backend import Absent, Backend, Function, name_of, split_options
from parity.core import registry
from parity.core.op import Instance
from parity.errors import UsageError, require_known, unknown
from parity.io.tensors import Address
from parity.io.tensors.source import Source
from parity.recordings.outputs import OutputsFile
from parity.recordings.store import Replay, Store
from parity.runners.local_runner import LocalRunner
from parity.runners.runner import Runner
from parity.runners.worker_runner import WorkerRunner

from .naming import labels_of

BackendLike = str | Function | tuple[Function | None, ...]
"""A backend as on the command line, a function, or a function and its derivatives."""

# These say where a library is or which CPU it acts as, so one baseline serves all their values.
_NOT_IN_LABEL = {"python", "lib", "isa", "device"}


@dataclass(frozen=True)
class Spec:
    """A backend that has been named and understood, but not yet started."""

    text: str
    """What the user called it."""
    label: str
    """What a baseline calls it."""
    backend: type[Backend]
    options: Mapping[str, str]
    functions: tuple[Function | None, ...] | None = None
    """A function that was passed from Python, and its derivatives."""
    instances: frozenset[Instance] | None = None
    """The functions that it is to be graded on, if not all of the run's."""
    store: Store | None = None
    """Its saved outputs, if it is a file and no live backend."""
    promised: bool = False
    """It was named for each of its activations, so each must have a cell that is graded."""
    required: bool = False
    """Some cell of it must be graded."""
    typed: bool = False
    """Its own entry names its types, so each must have a cell that is graded."""
    named: bool = False
    """Its activations were named, and are not merely the catalogue's."""
    entry_options: Mapping[str, Any] | None = None
    """If it has an entry in `[tool.parity]`: the run's options, merged with the entry's."""
    aliases: tuple[str, ...] = ()
    """Other labels of the same kernel, under which a baseline may hold it."""
    former_labels: tuple[str, ...] = ()
    """What release 0.2.0 may have called it, such as `f` for a function passed from Python."""

    def start(self, timeout: float, *, briefly: bool = False, lazily: bool = False) -> Runner:
        """A runner for the backend. The timeout of its entry, if any, overrides `timeout`.

        `briefly` says that only a few calls will come, for which the built-in reference is not
        worth a worker. `lazily` puts off the worker's start until its first call.
        """
        if briefly and self.text in registry.entry_points("references"):
            return LocalRunner(self.text, self.backend({}), is_named=True)
        if self.entry_options:
            timeout = self.entry_options.get("timeout", timeout)
        if self.store:
            return Replay(self.text, self.store)
        if self.functions:
            try:
                wrapper: Any = self.backend
                backend = wrapper(self.options, *self.functions)
                return LocalRunner(self.text, backend, label=self.label)
            except Absent as error:
                raise UsageError(str(error)) from None
        return WorkerRunner(self.text, self.label, self.backend, self.options, timeout, lazily)


def backends() -> dict[str, type[Backend]]:
    """Every installed kind of backend, by name."""
    return {name: registry.load("backends", name) for name in registry.entry_points("backends")}


def references() -> list[str]:
    """The names of the backends that are marked as references.

    Of the built-in backends, only those that are registered as references need be imported.
    """
    registered = registry.entry_points("references")
    built_in_packages = {point.module.partition(".")[0] for point in registered.values()}
    candidates = [
        name
        for name, point in registry.entry_points("backends").items()
        if name in registered or point.module.partition(".")[0] not in built_in_packages
    ]
    return [name for name in candidates if registry.load("backends", name).reference]


def catalogued() -> list[str]:
    """The names of the backends that bring kernels of their own, as `parity list` shows them."""
    return sorted(name for name, backend in backends().items() if backend.catalogued)


def read_specs(
    backends: Sequence[BackendLike | Spec], function_options: Mapping[str, str]
) -> list[Spec]:
    """A Spec for each backend. A function from Python gets `function_options`, and a unique name.

    Two functions may have one name, as lambdas do, or one label, as one function's closures do.
    """
    specs = [read_spec(backend) for backend in backends]
    if function_options and not any(spec.functions for spec in specs):
        raise UsageError("arrays= and device= go with a function; a file has 'k.py:f,device=cuda'")
    for index, spec in enumerate(specs):
        if not spec.functions:
            continue
        spec = replace(spec, options=function_options)
        if any(earlier.text == spec.text for earlier in specs[:index]):
            name = f"{spec.text} #{index + 1}"
            spec = replace(spec, text=name, former_labels=(name,))
        others = (*specs[:index], *(later for later in specs[index:] if not later.functions))
        if any(other.label == spec.label for other in others):
            spec = replace(spec, label=f"{spec.label} #{index + 1}", aliases=())
        specs[index] = spec
    return specs


def read_spec(backend: BackendLike | Spec, folder: Path = Path()) -> Spec:
    """Understands what a user calls a backend. Its paths are relative to `folder`."""
    if isinstance(backend, Spec):
        return backend
    if isinstance(backend, str):
        return _spec_of_text(backend, folder)
    function, *derivatives = backend if isinstance(backend, tuple) else (backend, None)
    if not callable(function) or not all(d is None or callable(d) for d in derivatives):
        raise UsageError(f"a backend is a name or a function, not {backend!r}")
    name = name_of(function)
    label, *aliases = labels_of(function)
    host, functions = registry.load("functions", "python"), (function, *derivatives)
    return Spec(name, label, host, {}, functions, aliases=tuple(aliases), former_labels=(name,))


def _spec_of_text(text: str, folder: Path) -> Spec:
    """Reads `name:key=value,...`, or what a backend claims (`file.py:f`), or else a file's name."""
    head, _, tail = text.partition(":")
    name = head.strip().lower().replace("_", "-")
    backend = _catalogued_backend(name)
    # `torch:tanh` is a function of the package, and `torch:compile` a slip for `compile=true`.
    word = tail.partition(",")[0].strip()
    if backend is None or (word and "=" not in word and word not in backend.options):
        for claimant in backends().values():
            if claimed := claimant.claim(text, folder):
                return _claimed_spec(text, claimant, *claimed)
    if backend is None:
        return _spec_of_store(text, folder)

    options = split_options(tail, text)
    require_known(f"option of {name}", options, backend.options)
    for key, path in options.items():
        if key == "lib" or (key == "python" and "/" in path):
            options[key] = str(folder.absolute() / Path(path).expanduser())
    in_label = ",".join(f"{key}={options[key]}" for key in sorted(options.keys() - _NOT_IN_LABEL))
    return Spec(text, f"{name}:{in_label}" if in_label else name, backend, options)


def _claimed_spec(text: str, backend: type[Backend], label: str, options: dict[str, str]) -> Spec:
    former = []
    if issubclass(backend, registry.load("functions", "python")) and "function" in options:
        former.append(options["function"].rpartition(".")[2])
        if "file" in options:  # A file went by its name alone, even inside a package.
            former.append(f"{Path(options['file']).name}:{options['function']}")
    aliases = tuple(backend.aliases(options))
    return Spec(text, label, backend, options, aliases=aliases, former_labels=tuple(former))


def _catalogued_backend(name: str) -> type[Backend] | None:
    if name not in registry.entry_points("backends"):
        return None
    backend: type[Backend] = registry.load("backends", name)
    return backend if backend.catalogued else None


def _spec_of_store(text: str, folder: Path) -> Spec:
    """The Spec of a recording, or of a file of outputs."""
    from parity.recordings.recording import Recording, is_recording

    address = Address.of(text, folder)
    if not os.path.exists(address.path):
        head, colon, _ = text.partition(":")
        if "." in head or "/" in head:
            nor = ", nor such a module" if colon and "/" not in head else ""
            raise UsageError(f"there is no file {folder / head}{nor}")
        raise unknown("backend", head, sorted(backends()))
    store: Store = OutputsFile(address)
    if address.path.is_file():
        source = Source.open(address.path)
        if is_recording(source):
            if address.name or address.options:
                raise UsageError(f"{address.path} is a recording, which takes no options")
            store = Recording(source)
    return Spec(text, store.label, Backend, {"file": str(address.path)}, store=store)


def require_distinct_labels(specs: list[Spec]) -> None:
    """Refuses two user's kernels with one label, since a baseline could not tell them apart.

    One kernel's faults, saved under another's label, would excuse the other's.
    """
    text_by_label: dict[str, str] = {}
    for spec in specs:
        if spec.backend.catalogued:
            continue
        first_text = text_by_label.setdefault(spec.label, spec.text)
        if first_text != spec.text:
            raise UsageError(
                f"a baseline would call both {first_text} and {spec.text} {spec.label}: "
                "rename a file or a function"
            )
