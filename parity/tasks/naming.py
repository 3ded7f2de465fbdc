"""What a baseline calls a function, class or module that was passed from Python.

It gets the label that the command line would give it: that of the module which holds it, and its
name there. What no module holds is described by how it was made, as in `k.py:norm(eps=0.001)`, so
that one kernel's known faults do not excuse another's.
"""

from __future__ import annotations

import ast
import hashlib
import inspect
import linecache
import sys
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from parity.backend import module_labels, name_of

Namespace = Mapping[str, Any]
"""The globals of a module."""

_DIGEST_LENGTH = 8  # hex digits, which is plenty for the lambdas of one function
_SETTING = (float, bool, str)
_MAX_DEPTH = 4  # of callables within callables, which may hold each other
_LONGEST_ARGUMENT = 60  # characters


def labels_of(function: object, depth: int = 0) -> list[str]:
    """A callable's label, and then any others that a command line may give the same one."""
    if depth > _MAX_DEPTH:
        return [type(function).__name__]
    home = _home(function)
    labels: list[str] = []
    of_a_script: list[str] = []  # A script's variable says less than the class it imported.
    for namespace, name in _bindings(function, home):
        is_borrowed = namespace["__name__"] == "__main__" and namespace is not home
        names = (f"{module}:{name}" for module in _labels_of_module(namespace))
        (of_a_script if is_borrowed else labels).extend(names)
    labels += _descriptions(function, home, depth + 1, is_held=bool(labels))
    return list(dict.fromkeys([*labels, *of_a_script]))


def _home(function: Any) -> Namespace:
    """The globals of the module that defines a function, a class, or an object's class."""
    if isinstance(function, FunctionType):
        function = inspect.unwrap(function)
    if isinstance(function, FunctionType):
        return function.__globals__
    name = getattr(function, "__module__", None) or type(function).__module__
    kind = function if isinstance(function, type) else type(function)
    for method in vars(kind).values():  # A file that was loaded by its path is in no sys.modules.
        if isinstance(method, FunctionType) and method.__globals__.get("__name__") == name:
            return method.__globals__
    return vars(sys.modules[name]) if name in sys.modules else {"__name__": name}


def _labels_of_module(namespace: Namespace) -> list[str]:
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    is_source = isinstance(file, str) and file.endswith(".py")
    return module_labels(Path(str(file)), name) if is_source else [name]


def _bindings(function: object, home: Namespace) -> list[tuple[Namespace, str]]:
    """Each module that holds this very object, with its name there. Its definition comes first."""
    # A module's dict is read directly, since a lazy module imports on any attribute's use.
    namespaces = [
        object.__getattribute__(module, "__dict__")
        for module in list(sys.modules.values())
        if issubclass(type(module), ModuleType)
    ]
    bindings = [
        (namespace, name)
        for namespace in (home, *namespaces)
        for name, value in list(namespace.items())
        if value is function and _is_settled(namespace, name)
    ]
    defined_as = getattr(function, "__name__", None)

    def rank(binding: tuple[Namespace, str]) -> tuple[bool, ...]:
        namespace, name = binding
        is_private = any(part.startswith("_") for part in str(namespace["__name__"]).split("."))
        is_definition = namespace is home and "__file__" in home
        return not is_definition, is_private, name != defined_as

    # Among equals the first stays first: a module enters sys.modules anew once it has run, and so
    # stands before those that import from it.
    return sorted(bindings, key=rank)


def _is_settled(namespace: Namespace, name: str) -> bool:
    """Whether a global has the value that the command line would find under that name.

    The program that is running may give one name to several kernels in turn, as a loop does.
    """
    if "__name__" not in namespace or name == "_":
        return False
    if namespace["__name__"] != "__main__":
        return True
    tree = _parsed(namespace.get("__file__", ""))
    is_assigned = any(
        isinstance(statement, ast.Assign | ast.AnnAssign) and _stores(statement, name)
        for statement in tree.body
    )
    outside_functions = (s for s in tree.body if not isinstance(s, ast.FunctionDef | ast.ClassDef))
    stores = sum(_stores(statement, name) for statement in outside_functions)
    is_defined = any(getattr(statement, "name", None) == name for statement in tree.body)
    return (is_assigned and stores == 1) or (is_defined and stores == 0)


def _stores(statement: ast.stmt, name: str) -> int:
    """How many places in a statement assign to `name`."""
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return sum(node.id == name and isinstance(node.ctx, ast.Store) for node in names)


def _parsed(file: str) -> ast.Module:
    """A file's syntax tree, which is empty if its source is not at hand."""
    linecache.checkcache(file)
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return ast.Module([], [])


def _descriptions(function: Any, home: Namespace, depth: int, *, is_held: bool) -> list[str]:
    """Labels that say how a callable was made. `is_held` says that it has a module's name too."""
    if isinstance(function, partial):
        arguments = [_described(value, depth) for value in function.args]
        arguments += [f"{k}={_described(v, depth)}" for k, v in sorted(function.keywords.items())]
        return [label + _listed(arguments) for label in labels_of(function.func, depth)]
    if isinstance(function, MethodType):
        return [f"{label}.{name_of(function)}" for label in labels_of(function.__self__, depth)]
    if (compiled := getattr(function, "_orig_mod", None)) is not None:  # by torch.compile
        return [f"{label}@compile" for label in labels_of(compiled, depth)]
    if not hasattr(function, "__qualname__") and not hasattr(function, "__name__"):
        arguments = list(_arguments_of(function, depth))
        return [label + _listed(arguments) for label in labels_of(type(function), depth)]
    if is_held:
        return []
    if wrapped := getattr(function, "__wrapped__", None):
        is_plain = isinstance(function, FunctionType)
        wrapper = function.__code__.co_qualname if is_plain else type(function).__name__
        return [f"{label}@{wrapper.partition('.')[0]}" for label in labels_of(wrapped, depth)]
    name = getattr(function, "__qualname__", name_of(function))
    if name.endswith("<lambda>"):
        name += f"-{_digest_of_lambda(function.__code__)}"
    return [f"{module}:{name}" for module in _labels_of_module(home)]


def _listed(arguments: list[str]) -> str:
    return f"({','.join(arguments)})" if arguments else ""


def _arguments_of(instance: Any, depth: int) -> Iterator[str]:
    """What an object was made with beyond the defaults, as far as its attributes say.

    Sizes without a default and tensors are left out: a check varies both.
    """
    parameters = list(inspect.signature(type(instance).__init__).parameters.values())[1:]
    for parameter in parameters:
        value = getattr(instance, parameter.name, parameter.default)
        if value is parameter.default or hasattr(value, "shape"):
            continue
        if parameter.default is parameter.empty:
            if not _is_a_size(value):
                yield f"{parameter.name}={_described(value, depth)}"
        elif (text := _described(value, depth)) != _described(parameter.default, depth):
            yield f"{parameter.name}={text}"
    if any(_is_kept_under_another_name(parameter, instance) for parameter in parameters):
        yield from _other_settings(instance, {parameter.name for parameter in parameters})
    # A container such as torch's Sequential keeps its arguments as its children.
    is_container = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    is_torchs = type(instance).__module__.startswith("torch.")
    if is_container and is_torchs and hasattr(instance, "children"):
        yield from (_described(child, depth) for child in instance.children())


def _is_kept_under_another_name(parameter: inspect.Parameter, instance: object) -> bool:
    """Whether an object may have been given this argument, though no attribute has its name."""
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    if is_variadic or hasattr(instance, parameter.name):
        return False
    if parameter.default is parameter.empty:
        return True
    settings = _settings(instance).values()
    return isinstance(parameter.default, _SETTING) and parameter.default not in settings


def _settings(instance: object) -> dict[str, object]:
    """An object's floats, flags and strings, but for the state that torch keeps in each module."""
    attributes = getattr(instance, "__dict__", {}).items()
    return {
        name: value
        for name, value in attributes
        if isinstance(value, _SETTING) and name != "training"
    }


def _other_settings(instance: object, parameters: set[str]) -> Iterator[str]:
    """The settings that are named after no parameter, and are no constant of the constructor."""
    code = getattr(type(instance).__init__, "__code__", None)
    for name, value in sorted(_settings(instance).items()):
        if name not in parameters and (code is None or value not in code.co_consts):
            yield f"{name}={value!r}"


def _is_a_size(value: object) -> bool:
    return type(value) is int or (isinstance(value, tuple | list) and all(map(_is_a_size, value)))


def _described(value: object, depth: int) -> str:
    """An argument in words that are the same in every run."""
    if isinstance(value, tuple | list):
        return f"[{','.join(_described(item, depth) for item in value)}]"
    if callable(value):
        return labels_of(value, depth)[0]
    if isinstance(value, set | frozenset):
        return _described(sorted(value, key=repr), depth)
    is_array = bool(getattr(value, "shape", ()))
    kind, text = type(value).__name__, repr(value)
    if is_array or " at 0x" in text:
        return kind
    is_long = len(text) > _LONGEST_ARGUMENT  # as a model's whole configuration is
    return f"{kind}-{hashlib.sha256(text.encode()).hexdigest()[:8]}" if is_long else text


def _digest_of_lambda(code: CodeType) -> str:
    """A digest of a lambda's source, which outlasts a move to another line or Python."""
    # An instruction that stands for no source has a span of no width.
    ends = [
        (last_line, end)
        for line, last_line, start, end in code.co_positions()
        if last_line is not None and end is not None and (line, start) != (last_line, end)
    ]
    starts = [(line, start) for line, _, start, end in code.co_positions() if line and start]
    around = [
        node
        for node in ast.walk(_parsed(code.co_filename))
        if isinstance(node, ast.Lambda)
        and node.lineno == code.co_firstlineno
        and any((node.body.lineno, node.body.col_offset) <= start for start in starts)
        and any(end == (node.body.end_lineno, node.body.end_col_offset) for end in ends)
    ]
    constants = [value for value in code.co_consts if not isinstance(value, CodeType)]
    text = ast.unparse(around[-1]) if around else repr((code.co_code, code.co_names, constants))
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH]
