"""Tracebacks for exceptions that are raised in captured code, whose frames never really exist.

Each entry has a frame of its own, with the program's file, function, line and globals. Its variables are filled in
only if the traceback outlives the segment, as they are by then.
"""

from __future__ import annotations

from functools import lru_cache
from types import CellType, CodeType, FrameType, FunctionType, TracebackType
from typing import TYPE_CHECKING, Any

from compiler_lab.capture.interpreting.outside import peek
from compiler_lab.capture.interpreting.values import MISSING

if TYPE_CHECKING:
    from compiler_lab.capture.bytecode.decode import Decoded
    from compiler_lab.capture.interpreting.frames import Frame
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_NO_INSTRUCTION = -1
_FIELD = BaseException.__dict__["__traceback__"]
_CONTENTS = CellType.__dict__["cell_contents"]


def _blank() -> Any:
    yield  # A generator's frame has no caller, and so keeps none of ours alive.


def forget_ours(exception: BaseException) -> None:
    """A built-in that capture called for the program has given it the interpreter's own frames."""
    while (entry := exception.__traceback__) is not None and entry.tb_lasti != _NO_INSTRUCTION:
        exception.__traceback__ = entry.tb_next


def extend(vm: Interpreter, exception: BaseException, frame: Frame) -> None:
    """Note that `exception` has reached `frame`."""
    if not frame.hidden:
        line = frame.current.span.line
        stand_in = blank_frame(_code_at(frame.decoded, line), frame.globals)
        vm.traceback_frames[id(stand_in)] = stand_in, frame, exception
        entry = TracebackType(vm.outside.field(exception, _FIELD), stand_in, _NO_INSTRUCTION, line)
        vm.outside.set_field(exception, _FIELD, entry)


def blank_frame(code: CodeType, namespace: dict[str, Any]) -> FrameType:
    return FunctionType(code, namespace)().gi_frame  # type: ignore[no-any-return]


def fill(stand_in: FrameType, cells: tuple[str, ...], /, **variables: Any) -> None:
    for name, value in variables.items():
        if (value := peek(_CONTENTS, value) if name in cells and type(value) is CellType else value) is not MISSING:
            stand_in.f_locals[name] = value


@lru_cache(maxsize=512)
def _code_at(decoded: Decoded, line: int) -> CodeType:
    code = decoded.code
    names = {"co_filename": code.co_filename, "co_name": code.co_name, "co_qualname": code.co_qualname}
    return _blank.__code__.replace(co_firstlineno=line, **names)  # type: ignore[arg-type]
