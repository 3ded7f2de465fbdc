"""What is asked of the worker that holds a user's reference and example."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import Any

import numpy as np

from parity.backend import Array
from parity.core.dtypes import find_format
from parity.core.format import Floats, Format
from parity.errors import UsageError
from parity.runners.runner import LocalRunner, WorkerRunner

Hosting = LocalRunner | WorkerRunner
_FEWEST_EACH = 4


class Invalid(UsageError):
    """The example or the reference raised, as it may at a size that makes no sense."""


@dataclass(frozen=True, eq=False)
class Value:
    """An argument, or one of a module's tensors. A type that numpy lacks is held as its bits."""

    name: str
    array: Array | None = None
    dtype: str = ""
    grad: bool = False
    strides: Sequence[int] | None = None
    value: Any = None
    """If it is no tensor."""
    attribute: str = ""
    """The module's own name for it."""
    device: str = ""
    """Where the example has it, if not on the CPU."""

    @property
    def fmt(self) -> Format | None:
        return find_format(self.dtype) if "float" in self.dtype else None

    @property
    def floats(self) -> Floats:
        return find_format(self.dtype).unpack(np.asarray(self.array))

    def holding(self, floats: Floats) -> Value:
        """What is finite stays so."""
        assert self.fmt
        kept = np.clip(floats, -self.fmt.largest, self.fmt.largest)
        return replace(
            self, array=np.asarray(self.fmt.cast(np.where(np.isinf(floats), floats, kept)))
        )


@dataclass(frozen=True, eq=False)
class Case:
    """One call of the reference."""

    name: str
    about: str
    values: Sequence[Value]
    may_be_refused: bool = False
    """A kernel that raises at it has only left it out."""
    is_alike: bool = False
    """Many of its values are equal."""
    is_masked: bool = False
    """It was given -inf, and counts only where that leaves the outputs finite."""
    changes_state: bool = False
    has_constant_dy: bool = False
    sizes: Mapping[str, int] = field(default_factory=dict)
    trace: Mapping[str, Any] = field(default_factory=dict)
    """What the reference gave: see `Tracer`."""
    cotangents: Sequence[Array] = ()


class Host:
    """`another` starts one more worker for the same reference."""

    def __init__(self, runner: Hosting, another: Callable[[], Hosting] | None, most: int) -> None:
        self._runners, self._another, self._most = [runner], another, most
        self._idle = SimpleQueue[Hosting]()
        self._idle.put(runner)

    def each(self, work: Callable[[Case], object], cases: Sequence[Case]) -> None:
        """On as many workers as it may have. `work` may ask them."""
        while self._another and len(self._runners) < min(self._most, len(cases) // _FEWEST_EACH):
            self._runners.append(runner := self._another())
            self._idle.put(runner)
        if len(self._runners) > 1:
            with ThreadPoolExecutor(len(self._runners)) as pool:
                list(pool.map(work, cases))

    def close(self) -> None:
        for runner in self._runners:
            runner.close()

    def ask(
        self, what: str, arrays: Sequence[Array] = (), **header: Any
    ) -> tuple[Any, list[Array]]:
        runner = self._idle.get()
        try:
            reply, got = runner.request({"ask": what, **header}, arrays)
        finally:
            self._idle.put(runner)
        if "error" in reply:
            whose = "the example" if what == "example_at" else "the reference"
            raise (
                UsageError(reply["error"])
                if "refused" in reply
                else Invalid(f"{whose} fails: {reply['error']}")
            )
        return reply, got

    def values(self, what: str, **header: Any) -> tuple[Any, list[Value]]:
        """They have no names yet."""
        reply, arrays = self.ask(what, **header)
        rest = iter(arrays)
        return reply, [
            Value("", next(rest) if "dtype" in own else None, **own) for own in reply["values"]
        ]

    def traced(self, case: Case, *, exact: bool = False) -> Case:
        """With `exact`, its cost counts the steps inside each operator."""
        trace, cotangents = self.run("trace", case, exact=exact)
        return replace(case, trace=trace, cotangents=cotangents)

    def run(self, what: str, case: Case, **more: Any) -> tuple[Any, list[Array]]:
        values = [
            {"dtype": v.dtype, "grad": v.grad, "strides": v.strides}
            if v.dtype
            else {"value": v.value}
            for v in case.values
        ]
        return self.ask(
            what,
            [value.array for value in case.values if value.array is not None],
            values=values,
            state=[value.attribute for value in case.values if value.attribute],
            seed=zlib.crc32(case.name.encode()),
            constant_dy=case.has_constant_dy,
            alike=case.is_alike,
            **more,
        )
