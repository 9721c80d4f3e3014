"""The code that runs in place of a segment. For `y = x.sin(); log.append(y); if y.sum() > 0: ...` it is

    def f(x, log):
        (y, gt) = compiled_graph(x)
        append(log, y)
        try:
            result = eagerly(bool, gt)
        except BaseException as error:
            return raise_at_line_3, (y, error)
        if result:
            return resume_at_line_4, (y,)
        return resume_at_line_6, (y,)

It returns the next point and its state, or None and the function's result. Returning the point rather than
calling it keeps a loop with a break in it from growing the stack.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture.breaks import Unsupported, is_library
from compiler_lab.capture.bytecode import eager
from compiler_lab.capture.bytecode.liveness import is_live, loop_variables, named_in
from compiler_lab.capture.bytecode.rebuild import Builder, Expression
from compiler_lab.capture.history import Break
from compiler_lab.capture.interpreting import operations
from compiler_lab.capture.interpreting.frames import STAND_IN, Frame, parameter_count
from compiler_lab.capture.interpreting.generators import Generator
from compiler_lab.capture.interpreting.outside import VARIES, peek
from compiler_lab.capture.interpreting.values import (
    BUILTINS,
    C_METHODS,
    DONE,
    NULL,
    SYMBOLIC,
    Later,
    Raised,
    Unread,
    Varying,
    is_constant,
    is_static,
)
from compiler_lab.capture.points import Place, Point
from compiler_lab.capture.semantics import caches
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter
    from compiler_lab.capture.program import Program

GRAPH = "compiled_graph"
_RESULT = Expression("result")
_CONTENTS = CellType.__dict__["cell_contents"]
# C code that imports a module uses its caller's `__import__`, and PyTorch's crashes if there is none.
_BUILTINS = {"BaseException": BaseException, "__import__": __import__}


class Rewriter:
    def __init__(self, vm: Interpreter, program: Program) -> None:
        self.vm, self.program = vm, program
        self.build = Builder(vm, [GRAPH, "result", "error", "BaseException"])
        self.exits: list[tuple[Point, list[Any]]] = []
        self._ending: list[str] = []

    def end_by_returning(self, value: Any) -> None:
        if transforms := self.vm.graph.mode.transforms:
            transforms.refuse_to_stop(None)
        self._replay_effects()
        self._ending = [f"return None, {self.build(value)}"]
        self._check_loose_ends()

    def end_at_break(self, why: Unsupported) -> None:
        vm = self.vm
        if transforms := vm.graph.mode.transforms:
            transforms.refuse_to_stop(why)
        call = None if why.kind in ("eager", "raises", "pause") else self._operands()
        self._replay_effects()
        if call is None:
            throwing = [vm.thrown] if not why.step and vm.point.throwing else []
            self._ending = [self._exit(vm.frames, throwing, eager=why.kind != "pause")]
        else:
            self._ending = self._make_call(*call)
        self._check_loose_ends()

    def _operands(self) -> tuple[Frame, operations.Call] | None:
        """The innermost frame as it is during the next instruction, and the call that the instruction makes."""
        frame = self.vm.frames[-1].copy()
        frame.index += 1
        if (operation := operations.OPERATIONS.get(frame.current.op)) is None:
            return None
        try:
            return frame, operation.operands(self.vm, frame, frame.current)
        except (Unsupported, Raised):
            return None

    def _replay_effects(self) -> None:
        build = self.build
        self.vm.outside.effects = caches.with_first_calls(self.vm.outside)
        self.vm.ambient.finish()
        if self.vm.outside.undoes_writes:
            self.vm.outside.drop_undone_writes()
        self.vm.outside.effects += self.vm.graph.scopes.values()
        for function, args, kwargs, site in self.vm.outside.effects:
            if site is not None:
                function, args = (
                    Expression(build.constant(site.caller(), f"from_line_{site.span.line}")),
                    (function, *args),
                )
            build.lines.append(build.call(function, args, kwargs))

    def _make_call(self, frame: Frame, call: operations.Call) -> list[str]:
        vm, build, outer = self.vm, self.build, self.vm.frames[:-1]
        function, args, kwargs = call
        variables = self._variables_for(frame, call)
        hooked = not _calls_no_python(function, args, kwargs)
        runner = self.program.caller(vm.site([*outer, frame]), hooked, tuple(variables))
        prefix = [eager.while_handling, vm.handling] if vm.handling is not None else []
        eagerly = Expression(build.constant(runner, "eagerly"))
        statement = build.call(eagerly, (*variables.values(), *prefix, function, *args), kwargs)
        is_caught = any(each.current.handler for each in (*outer, frame))
        failure = self._exit([*outer, frame], [Expression("error")], eager=not is_caught)
        lines = ["try:", f" result = {statement}", "except BaseException as error:", f" {failure}"]
        finish = operations.OPERATIONS[frame.current.op].finish
        for condition, result in self._outcomes(frame, finish):
            after = frame.copy()
            finish(after, frame.current, result)
            lines.append(f"{condition}{self._exit([*outer, after], [])}")
        return lines

    def _variables_for(self, frame: Frame, call: operations.Call) -> dict[str, Any]:
        """Those that the callee may look up in its caller's frame: any that a string names, or all if it is seen to."""
        function, args, kwargs = call
        if frame.hidden or is_library(frame.decoded.code.co_filename) or type(function) in (*BUILTINS, *C_METHODS):
            return {}
        given = [each.value if type(each) is Varying else each for each in (*args, *kwargs.values())]
        wanted = -1 if self._is_seen_whole() else named_in(frame.decoded, " ".join(x for x in given if type(x) is str))
        variables = {}
        for slot, (name, value) in enumerate(zip(frame.decoded.names, frame.slots, strict=True)):
            real = value.value if type(value) is Unread else value
            if wanted >> slot & 1 and real is not NULL:
                is_cell = type(real) is CellType
                variables[name] = Expression(self.build.call(peek, (_CONTENTS, value))) if is_cell else value
        return variables

    def _is_seen_whole(self) -> bool:
        return self.vm.stop is not None and self.vm.stop.sees_frames

    def _outcomes(self, frame: Frame, finish: operations.Finish) -> list[tuple[str, Any]]:
        """The results that send the frame different ways, each with the test that picks it."""
        if finish is operations.jump_if:
            return [("if result: ", True), ("", False)]
        if finish is operations.loop:
            return [(f"if result is {self.build(DONE)}: ", DONE), ("", _RESULT)]
        if finish is operations.push_each:
            before, after = frame.current.arg
            return [("", [Expression(f"result[{i}]") for i in range(before + (0 if after is None else after + 1))])]
        return [("", _RESULT)]

    def _exit(self, frames: list[Frame], thrown: list[Any], eager: bool = False) -> str:
        vm, innermost = self.vm, frames[-1]
        handling = [] if vm.handling is None else [vm.handling]
        state = [
            value
            for frame in frames
            for value in (*self._slots(frame, bool(thrown) or frame is not innermost, bool(thrown)), *frame.stack)
        ]
        state += [*handling, *thrown]
        point = self.program.point(Point(tuple(map(Place.of, frames)), False, bool(handling), bool(thrown), eager))
        self.exits.append((point, state))
        span = innermost.current.span if thrown else innermost.decoded.instructions[innermost.index].span
        verb = "raise" if thrown else "run_eagerly" if eager else "resume"
        return f"return {self.build.constant(point, f'{verb}_at_line_{span.line}')}, ({self.build.all(state)})"

    def _slots(self, frame: Frame, is_waiting: bool, is_raising: bool) -> list[Any]:
        """Its variables, less those that it will never read and that would cost something to keep."""
        if self._is_seen_whole() and self.vm.stop and self.vm.stop.kind == "eager":
            return frame.slots
        index, parameters = frame.index - is_waiting, parameter_count(frame.decoded.code)
        if self.vm.stop and self.vm.stop.kind in ("raises", "fails")[: 1 + is_raising]:  # For the traceback.
            return [
                value if is_live(frame.decoded, index, slot) else self.build.if_possible(value)
                for slot, value in enumerate(frame.slots)
            ]
        return [
            value if is_live(frame.decoded, index, slot) else self._when_dead(value, slot < parameters)
            for slot, value in enumerate(frame.slots)
        ]

    def _when_dead(self, value: Any, is_parameter: bool) -> Any:
        """An outside object stays alive for as long as eager would keep it, unless it is a temporary tensor."""
        if type(value) is not Unread and self.vm.outside.records.get(id(value)) is None:
            return CellType() if type(value) is CellType else value if type(value) is Generator else NULL
        real = value.value if type(value) is Unread else value
        return NULL if issubclass(type(real), torch.Tensor) and not is_parameter else value

    def _check_loose_ends(self) -> None:
        self.vm.graph.check_unchanged()
        if transforms := self.vm.graph.mode.transforms:
            transforms.check_outputs(self.build.outputs.values())
        for still_held in filter(None, self.vm.locks.values()):
            raise still_held[0]
        for generator in self.vm.generators:
            if generator.needs_closing and not self.build.has(generator):
                raise generator.left_to_python()

    def link(self, ends_in: Break | None) -> None:
        """Tell the points that come next which break they resume, and which of their values keep changing."""
        for point, state in self.exits:
            point.resumes = point.resumes or ends_in or self.vm.point.resumes
            labels = point.labels()
            for frame in point.frames(labels):
                point.seen.update((frame.slots[slot], VARIES) for slot in loop_variables(frame.decoded, frame.index))
            for label, value in zip(labels, state, strict=True):
                if type(value) in (Expression, Later, *SYMBOLIC) or (
                    type(value) is Unread and self.vm.point.seen.get(value.source.label) is VARIES
                ):
                    point.seen[label] = VARIES
                elif type(value) is Proxy and not is_constant(value.shape):
                    point.seen[f"{label}.shape"] = [size if type(size) is int else None for size in value.shape]

    def assemble(self, graph: Callable[..., Any] | None) -> FunctionType:
        """Our own names and the reprs of plain constants are all the text there is. Every other value is a global."""
        build, first = self.build, self.vm.point.places[0].decoded.code
        body = [*build.lines, *self._ending]
        if graph is not None:
            inputs = ", ".join(build.fetch(given.source) for given in self.vm.graph.placeholders)
            body.insert(0, f"({''.join(f'{name}, ' for name in build.outputs)}) = {GRAPH}({inputs})")
        body[:0] = [build.call(effect.function, effect.args) for effect in self.vm.outside.before_graph]
        tree = ast.parse("\n ".join([f"def rewritten({', '.join(build.parameters.values())}):", *body]))
        line = self.vm.frames[0].current.span.line if self.vm.frames else self.vm.point.spans()[0].line
        for node in ast.walk(tree):
            if hasattr(node, "lineno"):
                vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
        code = next(c for c in compile(tree, first.co_filename, "exec").co_consts if hasattr(c, "co_code"))
        code = code.replace(co_name=first.co_name, co_qualname=first.co_qualname, co_consts=(*code.co_consts, STAND_IN))
        return FunctionType(code, build.scope | {GRAPH: graph, "__builtins__": _BUILTINS})


def _calls_no_python(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this is a built-in on tensors and constants, so that the frame hook would catch nothing."""
    if type(function) is MethodType:
        function, args = function.__func__, (function.__self__, *args)
    is_builtin = type(function) in C_METHODS or (
        is_static(function) and (function is bool or not isinstance(function, type))
    )
    return is_builtin and all(
        type(arg) is Proxy or (is_constant(arg) and not callable(arg)) for arg in (*args, *kwargs.values())
    )
