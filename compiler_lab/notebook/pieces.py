"""A stretch of a cell as a function, compiled.

    y = model(**tokenizer(text))          def <module>(tokenizer_):
    z = y.softmax(-1)             --->        global y, z
                                              y = model(**tokenizer_)
                                              z = y.softmax(-1)

The function keeps the cell's filename, lines and columns, and its globals are the cell's namespace.
"""

from __future__ import annotations

import ast
import copy
import keyword
import os
import re
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch

from compiler_lab.capture.callables import program_of
from compiler_lab.explaining.engines import Engine
from compiler_lab.notebook.patching import nested
from compiler_lab.notebook.roles import Stretch


class Piece:
    """It outlives a run of its cell, so that an unchanged cell keeps its code and its guards.

    A cell that is run again builds its models anew, and any cell may redefine a function or a class. That is no
    recompile: the old code stays where its guards hold, and otherwise the piece starts afresh.
    """

    def __init__(
        self, stretch: Stretch, filename: str, namespace: dict[str, Any], engine: Engine, varying: frozenset[str]
    ) -> None:
        self.stretch, self.varying, self._engine = stretch, varying, engine
        self.function = function_of(stretch, filename, namespace)
        self._start_afresh()

    def _start_afresh(self) -> None:
        self.history = self._engine.history()
        self.fast: Callable[..., Any] = self._engine.compile(self.function, self.history, self.varying, private=True)
        self._objects: dict[str | int, _Built] = {}  # By name, or by position among its inputs.
        self._codes: dict[str, CodeType] = {}
        self._files: dict[str, object] = {}

    def begin_run(self, inputs: Sequence[Any], filenames: Collection[str], defined: Iterable[CodeType]) -> None:
        """Before its first call in a run of its cell, which has had these `filenames` and now holds this code."""
        program, namespace = program_of(self.fast), self.function.__globals__
        was_reset = program is not None and not program.starts
        if was_reset or any(_modified(file) != before for file, before in self._files.items()):
            self._start_afresh()
        now: dict[Any, Any] = dict([*namespace.items(), *enumerate(inputs)])
        current = set(map(id, [*defined, *nested(self.function.__code__)]))
        is_rebuilt = (
            any(not before.stands_for(now.get(name)) for name, before in self._objects.items())
            or any(getattr(now.get(name), "__code__", None) is not code for name, code in self._codes.items())
            or any(code.co_filename in filenames and id(code) not in current for code in self._inlined())
        )
        if is_rebuilt and (self.history.breaks or not self._guards_hold(inputs)):
            self._start_afresh()
        self.history.restart_counts()
        self._objects = _references(dict(enumerate(inputs)))

    def end_run(self) -> None:
        codes = [self.function.__code__, *self._inlined(), *(segment.original for segment in self.history.segments)]
        namespace = self.function.__globals__
        named = {name: namespace[name] for code in codes for name in code.co_names if name in namespace}
        self._codes = {name: value.__code__ for name, value in named.items() if isinstance(value, FunctionType)}
        self._objects |= _references(named)
        files = {code.co_filename for code in codes} - {self.function.__code__.co_filename}
        self._files = {file: _modified(file) for file in files}

    def _inlined(self) -> list[CodeType]:
        return [code for segment in self.history.segments for code in segment.inlined]

    def _guards_hold(self, inputs: Sequence[Any]) -> bool:
        program = program_of(self.fast)
        entries = (entry for start, _ in program.starts.values() for entry in start.entries) if program else ()
        own = (entry for entry in entries if entry.segment.original is self.function.__code__)
        return any(entry.check(self.function, *inputs) is not None for entry in own)


class _Built:
    """An object that is not kept alive. A model counts as the same if it is built again in the same way."""

    def __init__(self, value: Any) -> None:
        self._value, self._outline = weakref.ref(value), _outline(value)

    def stands_for(self, value: Any) -> bool:
        return value is not None and (value is self._value() or (_outline(value) or None) == self._outline)


def _outline(value: Any) -> list[object]:
    if not issubclass(type(value), torch.nn.Module):
        return []
    tensors = (x for x in value.parameters() if not torch.nn.parameter.is_lazy(x))
    return [*map(type, value.modules()), *((x.shape, x.dtype, x.device) for x in tensors)]


def _references(values: dict[Any, Any]) -> dict[Any, _Built]:
    """To what is built or defined. Data may change from run to run, and what that costs is a recompile."""
    built = {key: value for key, value in values.items() if callable(value) or _has_class_of_its_own(value)}
    return {key: _Built(value) for key, value in built.items() if type(value).__weakrefoffset__}


def _has_class_of_its_own(value: Any) -> bool:
    return issubclass(type(value), torch.optim.Optimizer) or type(value).__module__ == "__main__"


def replaced(node: ast.AST, replacements: dict[ast.AST, ast.AST]) -> Any:
    """A copy of `node` with some of the nodes inside it swapped for others, at the same places in the source."""
    return copy.deepcopy(node, {id(old): ast.copy_location(new, old) for old, new in replacements.items()})


def function_of(stretch: Stretch, filename: str, namespace: dict[str, Any]) -> FunctionType:
    parameters, body = parameter_names(stretch), body_of(stretch)
    if stored := sorted(set(stored_names(body))):
        body.insert(0, ast.Global(stored))
    definition: Any = ast.parse(f"def piece({', '.join(parameters)}): pass").body[0]
    for node in (definition, *definition.args.args):
        ast.copy_location(node, stretch.nodes[0])
    definition.body = body
    module = compile(ast.fix_missing_locations(ast.Module([definition], [])), filename, "exec", dont_inherit=True)
    code = next(constant for constant in module.co_consts if isinstance(constant, CodeType))
    code = code.replace(co_name="<module>", co_qualname="<module>")  # As a traceback names a cell's own code.
    return FunctionType(code, namespace)


def body_of(stretch: Stretch) -> list[Any]:
    """Its statements, which read what was hoisted from parameters and return the value of a last expression."""
    loads: dict[ast.AST, ast.AST] = {
        node: ast.Name(name, ast.Load()) for node, name in zip(stretch.hoisted, parameter_names(stretch), strict=True)
    }
    body = [_WithoutAnnotations().visit(replaced(node, loads)) for node in stretch.nodes]
    if isinstance(body[-1], ast.expr | ast.Expr):
        value = body[-1].value if isinstance(body[-1], ast.Expr) else body[-1]
        body[-1] = ast.copy_location(ast.Return(value), body[-1])
    return body


def parameter_names(stretch: Stretch) -> list[str]:
    """They show in graphs and kernels, so each is named after its expression: `Net().eval()` becomes `net`."""
    taken = {node.id for outer in stretch.nodes for node in ast.walk(outer) if isinstance(node, ast.Name)}
    names = []
    for node in stretch.hoisted:
        words = (word.lower() for word in re.findall(r"[^\W\d]\w*", ast.unparse(node)) if word not in ("torch", "nn"))
        name = next(words, "given")
        while name in taken or keyword.iskeyword(name):
            name += "_"
        taken.add(name)
        names.append(name)
    return names


def stored_names(nodes: Iterable[ast.AST]) -> Iterable[str]:
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id


class _WithoutAnnotations(ast.NodeTransformer):
    """A name that is declared global cannot be annotated."""

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        return ast.copy_location(ast.Assign([node.target], node.value) if node.value else ast.Pass(), node)


def _modified(filename: str) -> object:
    try:
        return os.stat(filename).st_mtime_ns
    except (OSError, ValueError):
        return None
