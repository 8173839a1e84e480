"""Describes a function's code, alike on every Python, and lists the names that it uses."""

import ast
import copy
import dis
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

from evalbook.binding.fingerprints.parts import is_credential

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_INCIDENTAL_FIELDS = ("ctx", "kind", "type_comment")


class Import(NamedTuple):
    module: str
    level: int
    names: tuple[str, ...]


class Uses(NamedTuple):
    paths: list[tuple[str, ...]]
    """Each global that is read, with the attributes that are then taken of it."""
    imports: list[Import]
    names: frozenset[str]
    """Of all globals and attributes."""
    texts: frozenset[str]


class Source(NamedTuple):
    text: str
    """Without comments, formatting, and the function's own name, docstring and annotations."""
    passed: frozenset[str]
    """The names that it does more with than call."""


def source_of(code: CodeType) -> Source | None:
    """`None` when the loaded code has no source left."""
    return _source_of(code, code.co_filename)


# Loaded code keeps its description when its file is edited. Code of two files can be equal.
@functools.lru_cache(maxsize=4096)
def _source_of(code: CodeType, filename: str) -> Source | None:
    linecache.checkcache(filename)
    definition = _find_definition(code, "".join(linecache.getlines(filename)))
    return _from_source(definition) if definition else None


@functools.lru_cache(maxsize=4096)
def uses_of(code: CodeType) -> Uses:
    paths: list[list[str]] = []
    imports, names, texts = set(), set[str](), set[str]()
    for part in nested_code(code):
        names.update(part.co_names)
        texts.update(each for each in part.co_consts if isinstance(each, str))
        steps = [each for each in dis.get_instructions(part) if each.opname != "EXTENDED_ARG"]
        path: list[str] = []
        for at, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                paths.append(path := [step.argval])
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                path.append(step.argval)
            else:
                path = []
            if step.opname == "IMPORT_NAME":
                imports.add(Import(step.argval, steps[at - 2].argval, steps[at - 1].argval or ()))
    ordered = sorted(set(map(tuple, paths)))
    return Uses(ordered, sorted(imports), frozenset(names), frozenset(texts))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _find_definition(code: CodeType, source: str) -> _Definition | None:
    definitions, compiled = _parse(source, False)
    if code not in compiled and code not in _parse(source, True)[1]:
        return None  # The file was edited after it was loaded.
    spans = [
        ((line, column or 0), (end_line, end_column or 0))
        for line, end_line, column, end_column in code.co_positions()
        if line and end_line and (column or end_column)
    ]
    fitting = [
        node
        for node in definitions.get((code.co_name, code.co_firstlineno), [])
        if not isinstance(node, ast.Lambda) or all(_holds(node, *span) for span in spans)
    ]
    return fitting[-1] if fitting else None


def _holds(node: ast.Lambda, start: tuple[int, int], end: tuple[int, int]) -> bool:
    node_end = (node.end_lineno or 0, node.end_col_offset or 0)
    return (node.lineno, node.col_offset) <= start and end <= node_end


@functools.lru_cache(maxsize=16)
def _parse(
    source: str, by_statement: bool
) -> tuple[dict[tuple[str, int], list[_Definition]], set[CodeType]]:
    """A file's definitions by name and first line, outermost first, and their compiled code."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            # A notebook compiles each statement alone, which can give other instructions.
            units = [ast.Module([each], []) for each in tree.body] if by_statement else [tree]
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            modules = [compile(unit, "", "exec", flags, dont_inherit=True) for unit in units]
    except (SyntaxError, ValueError):
        return {}, set()
    definitions: dict[tuple[str, int], list[_Definition]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            definitions.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = min(part.lineno for part in (node, *node.decorator_list))
            definitions.setdefault((node.name, first_line), []).append(node)
    return definitions, {code for module in modules for code in nested_code(module)}


def _from_source(definition: _Definition) -> Source:
    definition = copy.deepcopy(definition)
    if not isinstance(definition, ast.Lambda):
        # A decorator's effect is found by following the objects that it made.
        definition.name, definition.decorator_list, definition.returns = "_", [], None
        definition.body = definition.body[ast.get_docstring(definition) is not None :]
    for node in ast.walk(definition.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    # Defaults count by their values, which may be credentials.
    definition.args.defaults, definition.args.kw_defaults = [], []
    nodes = list(ast.walk(definition))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    passed = frozenset(
        node.id if isinstance(node, ast.Name) else node.attr
        for node in nodes
        if isinstance(node, ast.Name | ast.Attribute) and node not in called
    )
    return Source(_spelled(definition), passed)


def _spelled(node: object, name: str = "") -> str:
    """`ast.dump` and `ast.unparse` differ between versions of Python."""
    if isinstance(node, list):
        return f"[{','.join(map(_spelled, node))}]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    if isinstance(node, ast.Constant):
        is_hidden = isinstance(node.value, str) and is_credential(name, node.value)
        return "credential" if is_hidden else ascii(node.value)
    if isinstance(node, ast.JoinedStr):  # Some versions add empty pieces.
        node.values = [each for each in node.values if getattr(each, "value", None) != ""]
    name = node.arg or "" if isinstance(node, ast.keyword) else ""
    fields = (
        f"{field}={_spelled(value, name)}"
        for field, value in sorted(ast.iter_fields(node))
        if field not in _INCIDENTAL_FIELDS and value not in (None, [])
    )
    return f"{type(node).__name__}({','.join(fields)})"


@functools.lru_cache(maxsize=4096)
def instructions_of(code: CodeType) -> str:
    lines = []
    for part in nested_code(code):
        lines.append(repr(part.co_varnames[: part.co_argcount + part.co_kwonlyargcount]))
        instructions = [each for each in dis.get_instructions(part) if each.opname != "NOP"]
        offsets = [each.offset for each in instructions]
        for each in instructions:
            operand = each.argval
            if each.opcode in dis.hasjrel:
                operand = sum(offset < operand for offset in offsets)
            elif isinstance(operand, CodeType):
                operand = None
            elif isinstance(operand, frozenset):
                operand = sorted(map(repr, operand))
            lines.append(f"{each.opname} {operand!r}")
    return "\n".join(lines)
