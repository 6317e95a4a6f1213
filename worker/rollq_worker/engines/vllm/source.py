"""The definitions in vLLM's source, read without running it."""

import ast
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple


class Definition(NamedTuple):
    module: str
    node: ast.AST


class Source:
    def __init__(self, root: Path | zipfile.Path) -> None:
        """`root` holds the `vllm` package. It is a folder or a wheel."""
        self._root = root
        self._module = cache(self._read_module)
        self.members = cache(self._find_members)

    def find(self, module: str, name: str) -> Definition | None:
        """It follows re-exports."""
        if (found := self._module(module)) is None:
            return None
        tree, package = found
        for node in _top_level(tree.body):
            if name in _names(node):
                return Definition(module, node)
            if isinstance(node, ast.ImportFrom):
                base = package.rsplit(".", node.level - 1)[0] if node.level else ""
                origin = ".".join(filter(None, [base, node.module]))
                for alias in node.names:
                    if (alias.asname or alias.name) == name and origin != module:
                        return self.find(origin, alias.name)
        submodule = self._module(f"{module}.{name}")
        return submodule and Definition(f"{module}.{name}", submodule[0])

    def _read_module(self, name: str) -> tuple[ast.Module, str] | None:
        """Its tree, and the package that its relative imports start from."""
        path = name.replace(".", "/")
        for file, package in ((f"{path}/__init__.py", name), (f"{path}.py", name.rpartition(".")[0])):
            if (self._root / file).exists():
                return ast.parse((self._root / file).read_bytes()), package
        return None

    def _find_members(self, definition: Definition) -> dict[str, ast.AST]:
        """The names of a module, or those of a class with its bases and what its methods assign to `self`."""
        module, node = definition
        members: dict[str, ast.AST] = {}
        body = list(_top_level(getattr(node, "body", [])))
        for statement in body:
            for alias in statement.names if isinstance(statement, ast.ImportFrom) else ():
                members[alias.asname or alias.name] = statement
        for base in getattr(node, "bases", ()):
            base = base.value if isinstance(base, ast.Subscript) else base
            if isinstance(base, ast.Name) and (parent := self.find(module, base.id)):
                members |= self.members(parent)
        for item in ast.walk(node) if isinstance(node, ast.ClassDef) else ():
            match item:
                case ast.Attribute(ast.Name("self"), name, ast.Store()):
                    members.setdefault(name, item)
        return members | {name: statement for statement in body for name in _names(statement)}


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        yield from _top_level(node.body + node.orelse) if isinstance(node, ast.If | ast.Try) else [node]


def _names(node: ast.AST) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    targets = [node.target] if isinstance(node, ast.AnnAssign) else getattr(node, "targets", [])
    return [target.id for target in targets if isinstance(target, ast.Name)]
