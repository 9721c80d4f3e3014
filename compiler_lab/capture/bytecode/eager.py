"""Handing saved frames back to CPython, which then runs the rest of the call.

Each frame becomes a copy of its own code with a prologue in front, which restores its variables and its
stack and jumps to where it was. A frame that was waiting for a callee first calls that callee's copy. So
`with` and `try` blocks, and tracebacks, are just as they would have been.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any

from compiler_lab.capture.breaks import is_hidden
from compiler_lab.capture.bytecode.decode import NULL_ABOVE_CALLABLE, VERSION, Decoded, takes_a_bool
from compiler_lab.capture.bytecode.liveness import is_live
from compiler_lab.capture.interpreting import operations
from compiler_lab.capture.interpreting.frames import STAND_IN, is_stand_in, parameter_count
from compiler_lab.capture.interpreting.values import NULL

if TYPE_CHECKING:
    from compiler_lab.capture.points import Place, Point

Op = tuple[str] | tuple[str, int]


def continuation(point: Point, state: Sequence[Any]) -> Callable[[], Any]:
    """A function that runs the rest of the call from `point`."""
    action, operand = "go on", list[Any]()
    if point.throwing:
        action, operand = "raise", [_without_our_frames(state[-1])]
    for place, frame in zip(reversed(point.places), reversed(point.frames(state)), strict=True):
        action, operand = "call", [_revive(place, frame.slots, [*frame.stack, *operand], action)]
    return partial(while_handling, state[-1 - point.throwing], operand[0]) if point.handling else operand[0]


def while_handling(error: BaseException, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` as from inside an `except` block for `error`."""
    traceback, context = error.__traceback__, error.__context__
    try:
        raise error
    except BaseException:
        error.__traceback__, error.__context__ = traceback, context
        return function(*args, **kwargs)


def suspended_generator(place: Place, slots: list[Any], stack: list[Any]) -> Any:
    generator = _revive(place, slots, [*stack, None], "yield")()
    next(generator)
    return generator


def finished_generator() -> Iterator[Any]:
    yield from ()


def advanced(iterator: Iterator[Any], count: int) -> Iterator[Any]:
    for _ in range(count):
        next(iterator)
    return iterator


def release_frame(error: BaseException, rewritten: CodeType) -> None:
    """This code has caught `error` and returned. Its frame must not keep alive what the program's would drop."""
    if (top := error.__traceback__) and top.tb_frame.f_code is rewritten:
        error.__traceback__ = top.tb_next
        top.tb_frame.clear()
        # What made the call for the program goes too. The program's own frame is added where the error is taken up.
        entry = top.tb_next
        while entry and is_hidden(entry.tb_frame.f_code):
            entry = entry.tb_next
        if entry and ".function" in entry.tb_frame.f_code.co_varnames:
            error.__traceback__ = entry.tb_next


def _without_our_frames(error: BaseException) -> BaseException:
    while (top := error.__traceback__) and (is_stand_in(top.tb_frame.f_code) or top.tb_frame.f_globals is globals()):
        error.__traceback__ = top.tb_next
    return error


def _revive(place: Place, slots: list[Any], stack: list[Any], action: str) -> Callable[[], Any]:
    own = len(slots) - len(place.decoded.code.co_freevars)
    values = [*slots[:own], *stack]
    code = _with_prologue(place.decoded, place.position, tuple(value is NULL for value in values), action)
    # Each value is a constant of the code, inside an iterator that lets go of it once the prologue has taken it.
    constants = (*code.co_consts, *(iter([value]) for value in values), STAND_IN)
    function = FunctionType(code.replace(co_consts=constants), place.globals, closure=tuple(slots[own:]))
    keywords = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    return partial(function, *[None] * code.co_argcount, **dict.fromkeys(keywords))


@lru_cache(maxsize=256)
def _with_prologue(decoded: Decoded, position: int, empty: tuple[bool, ...], action: str) -> CodeType:
    code, instructions = decoded.code, decoded.instructions
    own = len(decoded.names) - len(code.co_freevars)
    restore: list[Op] = [("COPY_FREE_VARS", len(code.co_freevars)) if code.co_freevars else ("NOP",)]
    restore += [("RETURN_GENERATOR",), ("POP_TOP",)] if action == "yield" else [("NOP",), ("NOP",)]
    restore.append(("RESUME", 0))
    # The copy keeps the signature, for `super()` and for tracebacks. A parameter that is no longer needed stays None.
    needed = [slot for slot in range(parameter_count(code)) if is_live(decoded, position - (action != "go on"), slot)]
    restore += [("DELETE_FAST", slot) for slot in needed if empty[slot]]
    for slot, is_empty in enumerate(empty):
        if not is_empty:
            if slot < own and decoded.names[slot] in code.co_cellvars:  # Or else `f_locals` would show the cell itself.
                restore.append(("MAKE_CELL", slot))
            restore += [("LOAD_CONST", len(code.co_consts) + slot), ("UNPACK_SEQUENCE", 1)]
            restore += [("STORE_FAST", slot)] if slot < own else []
        elif slot >= own:
            restore.append(("PUSH_NULL",))
    at = instructions[position if action == "go on" else position - 1]
    act: list[Op] = [("RAISE_VARARGS", 1)] if action == "raise" else []
    if action == "call":
        act = [("PUSH_NULL",), *([] if NULL_ABOVE_CALLABLE else [("SWAP", 2)])]
        act += [*([("PRECALL", 0)] if VERSION == (3, 11) else []), ("CALL", 0)]
        act += [("POP_TOP",)] if operations.OPERATIONS[at.op].finish is operations.discard else []
    target = at if action in ("yield", "raise") else instructions[position]
    if action in ("go on", "call") and takes_a_bool(target.opname):
        act.append(("TO_BOOL",))
    return _assemble(decoded, restore, act, at, target.offset or 0)


def _assemble(decoded: Decoded, restore: list[Op], act: list[Op], at: Any, offset: int) -> CodeType:
    """`act` stands for the instruction `at`: it has its place in the source, and its exception handler."""
    from bytecode import ConcreteBytecode, ConcreteInstr
    from bytecode.concrete import ExceptionTableEntry
    from bytecode.instr import InstrLocation

    span, code = at.span, decoded.code
    location = InstrLocation(span.line, span.end_line or span.line, span.column, span.end_column)
    prologue: list[Any] = []
    ends = []
    for part in (restore, act, [("JUMP_FORWARD", offset // 2)]):
        for op in part:
            instruction = ConcreteInstr(*op, location=location)
            prologue += [
                instruction,
                *(ConcreteInstr("CACHE", 0, location=location) for _ in range(instruction.use_cache_opcodes())),
            ]
        ends.append(sum(instruction.size for instruction in prologue) // 2)
    listing, shift = ConcreteBytecode.from_code(code, extended_arg=True), ends[-1]
    listing[:0] = prologue
    table = [
        (e.start_offset + shift, e.stop_offset + shift, e.target + shift, e.stack_depth, e.push_lasti)
        for e in listing.exception_table
    ]
    if act and at.handler:
        table.insert(
            0, (ends[0], ends[1] - 1, at.handler.offset // 2 + shift, at.handler.depth, at.handler.pushes_offset)
        )
    listing.exception_table = [ExceptionTableEntry(*entry) for entry in table]
    made = listing.to_code(stacksize=code.co_stacksize + 4, compute_exception_stack_depths=False)
    return code.replace(
        co_code=made.co_code,
        co_linetable=made.co_linetable,
        co_exceptiontable=made.co_exceptiontable,
        co_stacksize=made.co_stacksize,
    )
