"""Arguments and results as trees: of tuples, lists, dicts and dataclasses.

A tree of arguments travels to the kernel's process with a name in place of each tensor and plain
value. Anything else in it travels as the path to its class or to itself. A reproducer holds this
text too.
"""

from __future__ import annotations

import importlib
from collections import namedtuple
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache, reduce
from typing import Any

CLASS = "__class__"
"""A dict with this key stands for an instance. Its other items are what that is made of."""
OBJECT = "__object__"
"""A dict with this key stands for something that has a name, such as a dtype or a function."""


def leaves(tree: Any) -> list[Any]:
    """What a tree holds, without its Nones. A dict goes by its sorted keys."""
    if is_dataclass(tree) and not isinstance(tree, type):
        tree = [getattr(tree, field.name) for field in fields(tree)]
    if isinstance(tree, Mapping):
        tree = [tree[key] for key in sorted(tree) if key != CLASS]
    if isinstance(tree, (tuple, list)):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [] if tree is None else [tree]


def filled(tree: Any, values: Mapping[str, Any]) -> Any:
    """A tree of names, with each name's value in its place."""
    if isinstance(tree, (tuple, list)):
        return type(tree)(filled(branch, values) for branch in tree)
    if not isinstance(tree, dict):
        return values[tree]
    if OBJECT in tree:
        return object_at(tree[OBJECT])
    branches = {key: filled(branch, values) for key, branch in tree.items() if key != CLASS}
    if CLASS not in tree:
        return branches
    try:
        kind = object_at(tree[CLASS])
    except LookupError:  # The kernel does not import that class, and so can only read its fields.
        return namedtuple("Record", branches)(**branches)
    return kind(**branches)


@cache
def object_at(path: str) -> Any:
    """What `module:qualified.name` names. Raises LookupError if this process has no such thing."""
    module, _, name = path.partition(":")
    with suppress(ImportError, AttributeError):
        return reduce(getattr, name.split("."), importlib.import_module(module))
    # A class that a test defines, or that a file has under another module's name, has no path.
    owner, _, member = name.rpartition(".")
    classes = sorted(_subclasses(object), key=lambda kind: kind.__module__ == module)
    for kind in reversed(classes):
        if kind.__qualname__ == name:
            return kind
        if kind.__qualname__ == owner and hasattr(kind, member):
            return getattr(kind, member)
    raise LookupError(f"the example holds {name}, which the kernel's file does not import")


def _subclasses(kind: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)
