"""The user's example, as named tensors and plain values.

An example is a tree of arguments, or a function that makes one. Each integer default of that
function is a size. Its random numbers are the same in every run and on every CPU.
"""

from __future__ import annotations

import enum
import inspect
import math
import random
import re
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import numpy as np
import torch

from parity.errors import UsageError
from parity.references.messages import MOST_VALUES, Sizes, Tree

from ..python.signatures import parameters_of
from .closures import module_of, state_of
from .task_file import TaskFile
from .torch_caller import built
from .trees import CLASS, OBJECT, filled, object_at


@dataclass
class NamedCall:
    """One call of the reference, in which every tensor and plain value has a name."""

    arguments: Tree = ()
    keywords: Tree = field(default_factory=dict)
    constructor: Tree = None
    """If the reference is a class, the arguments that it is made with."""
    is_of_a_task: bool = False
    """Whether the reference's file is in KernelBench's form."""
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    plain: dict[str, Any] = field(default_factory=dict)
    state: dict[str, str] = field(default_factory=dict)
    """The tensors that are a module's own, each with its attribute."""
    parameters: list[str] = field(default_factory=list)
    """Those of them that are no buffers."""

    @property
    def passed(self) -> dict[str, torch.Tensor]:
        """The tensors that are arguments."""
        return {name: tensor for name, tensor in self.tensors.items() if name not in self.state}

    @property
    def largest(self) -> int:
        """The number of values in its largest tensor."""
        return max(map(torch.numel, self.tensors.values()), default=0)

    def add(self, name: str, value: Any) -> Tree:
        """Takes in a value and its branches, and returns the tree of their names."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value)
        if isinstance(value, torch.Tensor):
            self.tensors[name := self._unique(name)] = value
            return name
        if _is_plain(value):
            self.plain[name := self._unique(name)] = _without_subclasses(value)
            return name
        if (parts := _parts_of(value)) is not None:
            return {CLASS: _path_of(type(value)), **self.add(name, parts)}
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {key: self.add(f"{name}_{key}", branch) for key, branch in value.items()}
        if isinstance(value, (tuple, list)):
            branches = [self.add(f"{name}{at}", branch) for at, branch in enumerate(value)]
            return tuple(branches) if isinstance(value, tuple) else branches
        return {OBJECT: _path_to_pass(name, value)}

    def _unique(self, name: str) -> str:
        return unique_name(re.sub(r"\W|^(?=\d)", "_", name), taken={*self.tensors, *self.plain})


def unique_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


class ExampleSource:
    """Makes the user's example.

    `source` is the user's function, or the values themselves, or None if the reference's file has
    its own. `keywords` are added to each call, and `dtype` is what its floats are cast to, if any.
    """

    def __init__(
        self, source: Any, reference: Any, keywords: Mapping[str, Any], dtype: str
    ) -> None:
        self.task = TaskFile.of(reference)
        if source is None and self.task is None:
            raise UsageError(
                "a reference needs an example: say --inputs k.py:example, or name a file of tensors"
            )
        self._source = self.task.get_inputs if source is None and self.task else source
        self._reference, self._keywords, self._dtype = reference, keywords, dtype
        self._cast_from: torch.dtype | None = None
        parameters = parameters_of(self._source) if callable(self._source) else []
        self.sizes = {p.name: p.default for p in parameters if _is_size(p.default)}

    def at(self, sizes: Sizes) -> NamedCall:
        """Any size that is not given has its default."""
        with seeded(), _PortableValues():
            values = self._source(**sizes) if callable(self._source) else self._source
            made_with = self.task.get_init_inputs() if self.task else None
        return self.with_state(self.named(values, made_with))

    def named(self, values: Any, made_with: Any) -> NamedCall:
        """The call with these arguments, and those of a constructor. It has no state yet."""
        positional, keywords = self._split(values)
        call = NamedCall(is_of_a_task=self.task is not None)
        call.arguments = _added(call, positional, positional_names(self._reference))
        keywords = {**keywords, **self._keywords}
        call.keywords = {name: call.add(name, value) for name, value in keywords.items()}
        if made_with is not None:
            names = list(inspect.signature(self._reference).parameters)
            call.constructor = _added(call, made_with, names)
        elif isinstance(self._reference, type):
            call.constructor = ()
        return call

    def with_state(self, call: NamedCall) -> NamedCall:
        """The same call, with the parameters and buffers that the reference has for it."""
        call = replace(call, tensors=call.passed, state={}, parameters=[])
        reference = self._reference
        if call.constructor is not None:
            with _PortableValues():
                reference = built(reference, filled(call.constructor, call.plain))
        for attribute, tensor in state_of(module_of(reference)).items():
            call.state[name := call.add(attribute, tensor)] = attribute
            if isinstance(tensor, torch.nn.Parameter):
                call.parameters.append(name)
        return self._cast(call) if self._dtype else call

    def _cast(self, call: NamedCall) -> NamedCall:
        """Casts the floats that have the first one's type. A scale in another type stays in it."""
        types = (t.dtype for t in call.tensors.values() if t.is_floating_point() and t.itemsize > 1)
        old = self._cast_from = self._cast_from or next(types, None)
        new = getattr(torch, self._dtype)
        tensors = {
            name: tensor.detach().to(new).requires_grad_(tensor.requires_grad)
            for name, tensor in call.tensors.items()
            if tensor.dtype == old
        }

        def retyped(tree: Tree) -> Tree:
            if isinstance(tree, (tuple, list)):
                return type(tree)(map(retyped, tree))
            if not isinstance(tree, dict):
                return tree
            if tree == {OBJECT: _path_of(old)}:
                return {OBJECT: _path_of(new)}
            return {key: retyped(branch) for key, branch in tree.items()}

        arguments, keywords = retyped(call.arguments), retyped(call.keywords)
        return replace(call, arguments=arguments, keywords=keywords, tensors=call.tensors | tensors)

    def _split(self, values: Any) -> tuple[Any, Mapping[str, Any]]:
        """The arguments by position, and those by keyword."""
        if isinstance(values, dict):
            return (), values
        if not isinstance(values, (tuple, list)):
            return [values], {}
        if len(values) == 2 and type(values[0]) in (tuple, list) and isinstance(values[1], dict):
            positional, keywords = values
            with suppress(TypeError):  # It may rather take a list and a dict.
                signature = inspect.Signature(_parameters_of_a_call(self._reference))
                if signature.parameters:
                    signature.bind(*positional, **(keywords | dict(self._keywords)))
                return positional, keywords
        return values, {}


def positional_names(reference: Any) -> list[str]:
    """The reference's names for the arguments that it takes by position."""
    parameters = _parameters_of_a_call(reference)
    return [p.name for p in parameters if p.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]


def _parameters_of_a_call(reference: Any) -> list[inspect.Parameter]:
    parameters = parameters_of(reference)
    return parameters[1:] if isinstance(reference, type) else parameters


def _added(call: NamedCall, values: Any, names: list[str]) -> Tree:
    return tuple(
        call.add(names[at] if at < len(names) else f"x{at}", value)
        for at, value in enumerate(values)
    )


def _is_size(default: object) -> bool:
    return type(default) is int and default > 0


def _is_plain(value: Any) -> bool:
    if isinstance(value, enum.Enum) or hasattr(value, "_fields"):
        return False
    if isinstance(value, (tuple, list)):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, (int, float, str))


def _without_subclasses(value: Any) -> Any:
    """A `torch.Size` becomes a tuple."""
    if isinstance(value, (tuple, list)):
        items = map(_without_subclasses, value)
        return tuple(items) if isinstance(value, tuple) else list(items)
    return value


def _parts_of(value: Any) -> dict[str, Any] | None:
    """The keywords that make a dataclass, a named tuple or a device again. None for all else."""
    if isinstance(value, type):
        return None
    if isinstance(value, torch.device):
        return {"type": str(value)}
    if is_dataclass(value):
        return {part.name: getattr(value, part.name) for part in fields(value) if part.init}
    return dict(value._asdict()) if hasattr(value, "_asdict") else None


def _path_of(value: Any) -> str:
    """As `trees.object_at` takes it."""
    if isinstance(value, (torch.dtype, torch.memory_format)):
        return str(value).replace(".", ":")
    if isinstance(value, enum.Enum):
        return f"{_path_of(type(value))}.{value.name}"
    name = "__name__" if inspect.isbuiltin(value) else "__qualname__"
    return f"{getattr(value, '__module__', '')}:{getattr(value, name, '')}"


def _path_to_pass(name: str, value: Any) -> str:
    """The path by which another process finds an argument that is no data."""
    with suppress(LookupError, ValueError):
        if isinstance(value, enum.Enum) or object_at(_path_of(value)) is value:
            return _path_of(value)
    raise UsageError(
        f"an example cannot hold {name}, of the type {type(value).__name__}: bind it to the kernel "
        "and to the reference with functools.partial"
    )


@contextmanager
def seeded() -> Iterator[None]:
    """Every worker then draws the same weights and examples. The caller's own draws go on after."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)  # type: ignore[no-untyped-call]
    with torch.random.fork_rng(devices=gpus):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


class _PortableValues(torch.overrides.TorchFunctionMode):
    """Takes normal numbers from numpy, since torch's own depend on the CPU. Fresh memory gets
    zeros, in place of whatever it held."""

    # A larger tensor repeats so many numbers. It is a prime, so that its rows still all differ.
    _PERIOD = 1_048_573

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in (torch.randn, torch.randn_like):
            tensor = function(*args, **kwargs)
            if function in (torch.empty, torch.empty_like, torch.Tensor.new_empty):
                tensor.data.zero_()
            return tensor
        empty: Any = torch.empty if function is torch.randn else torch.empty_like
        tensor = empty(*args, **{key: v for key, v in kwargs.items() if key != "generator"})
        if tensor.numel() <= MOST_VALUES or not tensor.is_contiguous():
            tensor.data.copy_(self._normals(tensor.shape))
            return tensor
        period = self._normals([self._PERIOD]).to(tensor)
        for part in tensor.data.view(-1).split(self._PERIOD):
            part.copy_(period[: part.numel()])
        return tensor

    def _normals(self, shape: Any) -> torch.Tensor:
        return torch.from_numpy(self._generator.standard_normal(math.prod(shape))).view(*[shape])
