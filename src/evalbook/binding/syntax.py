"""Describes a function's code in a form that comments and formatting do not change."""

import ast
import copy
import dis
import functools
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


@functools.lru_cache(maxsize=4096)  # Loaded code keeps its description when its file is edited.
def describe(code: CodeType) -> str:
    """The normalised source, or the instructions when the loaded code has no source left."""
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename))
    definition = _find_definition(code, source)
    return _from_source(definition) if definition else instructions_of(code)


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


def _from_source(definition: _Definition) -> str:
    definition = copy.deepcopy(definition)
    if not isinstance(definition, ast.Lambda):
        # A decorator's effect is found by following the objects that it made.
        definition.name, definition.decorator_list = "_", []
    for node in ast.walk(definition):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            node.returns = None
            node.body = node.body[ast.get_docstring(node) is not None :]
    return ast.unparse(definition)


def instructions_of(code: CodeType) -> str:
    lines = []
    for part in nested_code(code):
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
