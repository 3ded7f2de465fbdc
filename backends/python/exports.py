"""Finds a module's file, and where a name in it was imported from, without importing anything."""

from __future__ import annotations

import ast
import importlib.util
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from parity.backend import module_labels

_MAX_IMPORTS = 8  # that are followed from one name, since imports may form a circle


def source_of(module: str, folder: Path) -> Path | None:
    """The source file of a dotted module, which is looked for in `folder` first."""
    package, *parts = module.split(".")
    spec = PathFinder.find_spec(package, [str(folder.absolute())])
    if spec is None and getattr(sys.modules.get(package), "__spec__", True):
        spec = importlib.util.find_spec(package)
    if spec is None:
        return None
    if not parts:
        return Path(spec.origin) if spec.origin and spec.origin.endswith(".py") else None
    files = (_file_at(Path(root, *parts)) for root in spec.submodule_search_locations or ())
    return next(filter(None, files), None)


def origins(file: Path, name: str) -> Iterator[str]:
    """The labels that a file's `name` has in the modules that it is imported from."""
    for _ in range(_MAX_IMPORTS):
        head, dot, attributes = name.partition(".")
        if (imported := _import_of(file, head)) is None:
            return
        statement, head = imported
        name, module = head + dot + attributes, statement.module or ""
        if statement.level:
            package = file.joinpath(*[".."] * statement.level, *module.split("."))
            source, module = _file_at(package.resolve()), ""
        else:
            source = source_of(module, file.parent)
        labels = module_labels(source, module) if source else filter(None, [module])
        yield from (f"{label}:{name}" for label in labels)
        if source is None:
            return
        file = source


def _file_at(stem: Path) -> Path | None:
    """The source of the package or module that has this path, but for a suffix."""
    return next(filter(Path.is_file, (stem / "__init__.py", Path(f"{stem}.py"))), None)


def _import_of(file: Path, name: str) -> tuple[ast.ImportFrom, str] | None:
    """The `from` statement that alone gives a file `name`, and the name that it imports."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # The worker says what is wrong with the file.
        return None
    imports = [
        (statement, alias.name)
        for statement in tree.body
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
        if (alias.asname or alias.name) == name
    ]
    is_alone = len(imports) == 1 and sum(_binds(node, name) for node in ast.walk(tree)) == 1
    return imports[0] if is_alone else None


def _binds(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Name):
        return node.id == name and isinstance(node.ctx, ast.Store)
    if isinstance(node, ast.alias):
        return (node.asname or node.name) == name
    return isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name
