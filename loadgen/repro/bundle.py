"""Copies functions and classes out of loadgen's source into a script, together with everything that they use.

So a script runs the very code that found its bug, and holds nothing that its bug does not need.
"""

import ast
import symtable
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from graphlib import TopologicalSorter
from importlib import import_module
from inspect import getsource
from typing import Any, NamedTuple

# The only packages that a script may import, with what `pip install` calls them.
_PACKAGES = {
    "jsonschema": "jsonschema>=4.18",
    "referencing": "jsonschema>=4.18",
    "grpclib": "grpclib",
    "google": "protobuf",
}


class Import(NamedTuple):
    module: str
    name: str = ""  # empty for `import module`

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]


class Bundle(NamedTuple):
    standard_imports: set[Import]
    package_imports: set[Import]
    source: str

    @property
    def packages(self) -> list[str]:
        """What must be installed, as arguments for `pip install`."""
        return sorted({_PACKAGES[each.package] for each in self.package_imports})


class _Definition(NamedTuple):
    module: str
    line: int
    source: str  # with the comment above it
    uses: tuple[Import, ...]


def bundle(wanted: Iterable[Any]) -> Bundle:
    """Return the source of these functions and classes, and of every top-level definition that they lead to."""
    definitions: dict[str, _Definition] = {}
    imports: set[Import] = set()
    origins: dict[str, str] = {}
    pending = [Import(each.__module__, each.__name__) for each in wanted]
    while pending:
        used = pending.pop()
        if used.name and origins.setdefault(used.name, used.module) != used.module:
            raise ValueError(f"A script cannot hold `{used.name}` of both {used.module} and {origins[used.name]}.")
        if used.package == "loadgen" and used.name not in definitions:
            definitions[used.name] = _definition(used.module, used.name)
            pending += definitions[used.name].uses
        elif used.package != "loadgen":
            imports.add(used)
    standard = {each for each in imports if each.package in sys.stdlib_module_names}
    if foreign := {each.package for each in imports - standard} - _PACKAGES.keys():
        raise ValueError(f"A script must not need {', '.join(sorted(foreign))}.")
    return Bundle(standard, imports - standard, _joined(definitions.values()))


def import_lines(imports: Iterable[Import]) -> list[str]:
    names: dict[str, list[str]] = defaultdict(list)
    lines = []
    for module, name in sorted(imports):
        if name:
            names[module].append(name)
        else:
            lines.append(f"import {module}")
    return lines + [f"from {module} import {', '.join(listed)}" for module, listed in names.items()]


def _joined(definitions: Iterable[_Definition]) -> str:
    """Keep each module's definitions together and in their order, after the modules that they use."""
    by_module: dict[str, list[_Definition]] = defaultdict(list)
    order = TopologicalSorter[str]()
    for definition in sorted(definitions):
        by_module[definition.module].append(definition)
        order.add(definition.module, *(used.module for used in definition.uses if used.module != definition.module))
    text = ""
    for module in order.static_order():
        was_block = True
        for place, definition in enumerate(by_module.get(module, ())):
            is_block = "\n    " in definition.source
            text += "" if place else f"\n\n\n# From {module.replace('.', '/')}.py"
            text += ("\n\n\n" if is_block or was_block else "\n") + definition.source
            was_block = is_block
    return text.strip()


@cache
def _definition(module: str, name: str) -> _Definition:
    lines, statements, imports = _parsed(module)
    statement = statements[name]
    first = min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ()))) - 1
    while lines[first - 1].startswith("#"):
        first -= 1
    source = "\n".join(lines[first : statement.end_lineno])
    uses = [each for _, each in _imports_in(ast.walk(statement))]
    for used in sorted(set(_global_names(symtable.symtable(source, module, "exec")))):
        if used in statements:
            uses.append(Import(module, used))
        elif used in imports:
            uses.append(_origin(imports[used]))
    return _Definition(module, first, source, tuple(uses))


def _origin(imported: Import) -> Import:
    """Follow a name to the module that defines it."""
    if imported.package != "loadgen":
        return imported
    _, statements, imports = _parsed(imported.module)
    return imported if imported.name in statements else _origin(imports[imported.name])


@cache
def _parsed(module: str) -> tuple[list[str], dict[str, ast.stmt], dict[str, Import]]:
    """Return a module's lines, and its top-level definitions and imports by the name that each binds."""
    source = getsource(import_module(module))
    body = ast.parse(source).body
    statements: dict[str, ast.stmt] = {}
    for statement in body:
        match statement:
            case (
                ast.FunctionDef(name=name)
                | ast.AsyncFunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.AnnAssign(target=ast.Name(id=name))
            ):
                statements[name] = statement
            case ast.Assign(targets=[ast.Name(id=name)]):
                statements[name] = statement
    return source.split("\n"), statements, dict(_imports_in(body))


def _imports_in(nodes: Iterable[ast.AST]) -> Iterator[tuple[str, Import]]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((alias.name.partition(".")[0], Import(alias.name)) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((alias.name, Import(node.module or "", alias.name)) for alias in node.names)


def _global_names(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced())
    for child in table.get_children():
        yield from _global_names(child)
