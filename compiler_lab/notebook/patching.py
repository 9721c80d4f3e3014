"""Running a function as if its source had been edited, for a while."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType, FunctionType


def recompiled(code: CodeType, edit: Callable[[list[ast.stmt]], list[ast.stmt]]) -> CodeType:
    """`edit` is given the statements of the whole file, so that lines, closures and qualified names stay right."""
    return compiled_from(ast.Module(edit(ast.parse("".join(linecache.getlines(code.co_filename))).body), []), code)


def compiled_from(tree: ast.Module, code: CodeType) -> CodeType:
    """What `code` is in `tree`, which is its whole file after an edit."""
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    module = compile(ast.fix_missing_locations(tree), code.co_filename, "exec", flags, dont_inherit=True)
    namesakes = (inner for inner in nested(module) if inner.co_qualname == code.co_qualname)
    return min(namesakes, key=lambda inner: abs(inner.co_firstlineno - code.co_firstlineno))


@contextmanager
def running_as(functions: Sequence[FunctionType], code: CodeType) -> Iterator[None]:
    """Swapping the code reaches a function wherever it is held: in a class, or behind a decorator."""
    originals = [function.__code__ for function in functions]
    try:
        for function in functions:
            function.__code__ = code
        yield
    finally:
        for function, original in zip(functions, originals, strict=True):
            function.__code__ = original


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)
