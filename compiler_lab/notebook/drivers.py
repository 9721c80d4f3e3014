"""Functions such as a script's `main()`, which both build things and run them.

Compiling one whole would capture the building of every layer. So it runs as plain Python, and each call in
it is judged as it happens: a model is compiled, another driver is treated in the same way, and the rest is
left alone.

    y = model(x)      --->      y = cell.drivers.judged(model)(x)

A library's trainer or pipeline is a driver too. It is not rewritten: the model that it holds is diverted.
"""

from __future__ import annotations

import ast
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch

from compiler_lab import alerts
from compiler_lab.capture.breaks import is_library
from compiler_lab.explaining.engines import Engine
from compiler_lab.notebook.calls import Purpose, model_behind, unwrapped
from compiler_lab.notebook.patching import recompiled, running_as
from compiler_lab.notebook.reading import purpose_of_call
from compiler_lab.notebook.rewriting import RUNNER
from compiler_lab.report.journal import Call


class Drivers:
    """`recorded(call, compiled)` makes a call, and counts its time as that of compiled code."""

    def __init__(self, engine: Engine, recorded: Callable[[Call, Any], Any], strings_hidden: Callable[[], Any]) -> None:
        self.history = engine.history()
        self._engine, self._recorded, self._strings_hidden = engine, recorded, strings_hidden
        self._chosen: dict[Any, Callable[..., Any]] = {}

    def judged(self, callee: Any) -> Any:
        if not isinstance(callee, FunctionType | MethodType | torch.nn.Module) and model_behind(callee) is None:
            return callee  # `super`, `locals` and their kin must be called from the driver's own frame.
        return partial(self._call, callee)

    def _call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        # What is chosen holds on to the callee, so these addresses stay taken.
        key = (id(callee.__func__), id(callee.__self__)) if isinstance(callee, MethodType) else id(callee)
        if key not in self._chosen:
            try:
                self._chosen[key] = self._choose(callee, purpose_of_call(callee, args, kwargs))
            except Exception as error:  # A fault of ours must not cost the user their result.
                self._chosen[key] = callee
                self.history.errors.append(f"A call ran eagerly, as judging it raised {error!r}.")
                with self._strings_hidden():
                    alerts.warn(f"Compiler Lab: {self.history.errors[-1]}", stacklevel=2)
        return self._chosen[key](*args, **kwargs)

    def _choose(self, callee: Any, purpose: Purpose) -> Callable[..., Any]:
        if purpose in (Purpose.MODEL, Purpose.TRAINING):
            return partial(self._run, callee, self._engine.compile(callee, self.history))
        inner = unwrapped(callee)
        if purpose is not Purpose.DRIVER or inspect.isgeneratorfunction(inner):
            return callee
        if hasattr(inner, "__code__") and not is_library(inner.__code__.co_filename):
            return self._driven(callee, getattr(inner, "__func__", inner))
        return self._diverted(callee, model_behind(inner))

    def _run(self, callee: Any, fast: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._recorded(Call(self.history, callee, args, kwargs), fast)

    def _driven(self, callee: Any, function: FunctionType) -> Callable[..., Any]:
        code = recompiled(function.__code__, partial(_with_calls_judged, function.__code__))
        self.history.notes.append(
            f"{code.co_qualname}() sets things up, so it ran as plain Python. The models that it calls were compiled."
        )

        def run(*args: Any, **kwargs: Any) -> Any:
            with running_as([function], code):
                return callee(*args, **kwargs)

        return run

    def _diverted(self, callee: Any, model: Any) -> Callable[..., Any]:
        """A module calls its `_compiled_call_impl` if it has one, and leaves that out when it is saved or copied."""
        if torch.cuda.device_count() > 1:
            self.history.notes.append("A library's trainer may copy its model to each GPU, so it ran as plain Python.")
            return callee
        fast, before = self._engine.compile(model, self.history), model._compiled_call_impl
        self.history.notes.append(f"Only the {type(model).__name__} was compiled. The library around it ran eagerly.")

        def call_model(*args: Any, **kwargs: Any) -> Any:
            with _calling(model, before):
                return self._run(model, fast, *args, **kwargs)

        def run(*args: Any, **kwargs: Any) -> Any:
            with _calling(model, call_model):
                return callee(*args, **kwargs)

        return run


@contextmanager
def _calling(model: Any, function: Callable[..., Any] | None) -> Iterator[None]:
    before, model._compiled_call_impl = model._compiled_call_impl, function
    try:
        yield
    finally:
        model._compiled_call_impl = before


def judged(callee: ast.expr) -> ast.expr:
    drivers = ast.Attribute(ast.Name(RUNNER, ast.Load()), "drivers", ast.Load())
    return ast.copy_location(ast.Call(ast.Attribute(drivers, "judged", ast.Load()), [callee], []), callee)


def _with_calls_judged(code: CodeType, statements: list[ast.stmt]) -> list[ast.stmt]:
    nodes = (node for statement in statements for node in ast.walk(statement))
    for definition in [node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == code.co_name]:
        if min([definition.lineno, *(node.lineno for node in definition.decorator_list)]) == code.co_firstlineno:
            definition.body = [_Judging().visit(statement) for statement in definition.body]
    return statements


class _Judging(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef | ast.GeneratorExp):
            return node  # These may be compiled themselves, or outlive the cell.
        self.generic_visit(node)
        if isinstance(node, ast.Call):
            node.func = judged(node.func)
        return node
