"""Puts a stand-in for each comparison in its module, as soon as that is imported.

Whatever a test then imports, binds or wraps is the stand-in. No module is imported for this, so a
suite still sets up its environment before torch sees it.
"""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import FrameType, MethodType, ModuleType
from typing import Any

BUILT_IN = (
    "torch.testing:assert_close",
    "torch:allclose",
    "torch:Tensor.allclose",
    "numpy.testing:assert_allclose",
    "numpy:allclose",
)


@dataclass(frozen=True)
class Passed:
    """A call of a comparison that has passed."""

    function: Callable[..., Any]
    is_built_in: bool
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    caller: FrameType


def says_no(answer: Any) -> bool:
    """Whether a comparison that did not raise has failed all the same."""
    is_a_flag = isinstance(answer, bool) or str(getattr(answer, "dtype", "")).endswith("bool")
    return is_a_flag and getattr(answer, "ndim", 0) == 0 and not answer


class _Depth(threading.local):
    is_in_a_comparison = False


class _StandIn:
    """Calls a comparison, and tells `on_pass` of it. One within another is not told.

    It equals the comparison, since a tensor's subclass may look its overrides up by that.
    """

    _depth = _Depth()

    def __init__(
        self, function: Any, on_pass: Callable[[Passed], None], *, is_built_in: bool
    ) -> None:
        functools.update_wrapper(self, function)
        self._function, self._on_pass, self._is_built_in = function, on_pass, is_built_in

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True  # for pytest
        if _is_compiling() or self._depth.is_in_a_comparison:
            return self._function(*args, **kwargs)
        self._depth.is_in_a_comparison = True
        try:
            answer = self._function(*args, **kwargs)
            if not says_no(answer):
                caller = sys._getframe(1)
                self._on_pass(Passed(self._function, self._is_built_in, args, kwargs, caller))
            return answer
        finally:
            self._depth.is_in_a_comparison = False

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = inspect.isfunction(self._function) or inspect.ismethoddescriptor(self._function)
        is_numpys = hasattr(self._function, "_implementation")
        return (
            MethodType(self, instance) if instance is not None and binds and not is_numpys else self
        )

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._function

    def __hash__(self) -> int:
        return hash(self._function)

    def __reduce__(self) -> str:
        return str(self._function.__name__)


def _is_compiling() -> bool:
    compiler = sys.modules.get("torch.compiler")
    return compiler is not None and compiler.is_compiling()


class Watcher(MetaPathFinder):
    """Watches the built-in comparisons and the `helpers`, which are named as `module:function`."""

    def __init__(self, helpers: Sequence[str], on_pass: Callable[[Passed], None]) -> None:
        self._waiting = list(dict.fromkeys([*BUILT_IN, *helpers]))
        self._on_pass, self._is_finding = on_pass, False
        self._replaced: list[tuple[Any, str, Any]] = []

    @property
    def never_found(self) -> list[str]:
        """The helpers whose module was not imported, or has no such function."""
        return [name for name in self._waiting if name not in BUILT_IN]

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        self.watch_what_is_loaded()

    def stop(self) -> None:
        sys.meta_path.remove(self)
        for owner, attribute, function in reversed(self._replaced):
            setattr(owner, attribute, function)

    def watch_what_is_loaded(self) -> None:
        for name in list(self._waiting):
            if module := sys.modules.get(name.partition(":")[0]):
                self.watch(module)

    def watch(self, module: ModuleType) -> None:
        for name in list(self._waiting):
            module_name, _, path = name.partition(":")
            *owners, attribute = path.split(".")
            owner: Any = module
            for part in owners:
                owner = getattr(owner, part, None)
            if module_name == module.__name__ and callable(getattr(owner, attribute, None)):
                original = inspect.getattr_static(owner, attribute, getattr(owner, attribute))
                function = getattr(owner, attribute)
                stand_in: Any = _StandIn(function, self._on_pass, is_built_in=name in BUILT_IN)
                is_static = isinstance(original, staticmethod | classmethod)
                setattr(owner, attribute, staticmethod(stand_in) if is_static else stand_in)
                self._replaced.append((owner, attribute, original))
                self._waiting.remove(name)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Leaves the search to the other finders, and only wraps the loader that they give."""
        if self._is_finding or not any(name.startswith(f"{fullname}:") for name in self._waiting):
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._is_finding = False
        if spec is not None and spec.loader is not None:
            spec.loader = _ThenWatch(spec.loader, self)
        return spec


class _ThenWatch(Loader):
    """The module sees only its own loader."""

    def __init__(self, loader: Loader, watcher: Watcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self._loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._watcher.watch(module)
