"""CPython's bytecode, decoded into instructions of our own that are the same on every Python version.

    LOAD_FAST x; LOAD_CONST 1; BINARY_OP +    ->    load 0; const 1; apply (operator.add, 2)

The stack keeps CPython's exact layout, so a frame can be handed back to CPython before any instruction
that has an `offset`. All that differs between versions is in this file.
"""

from __future__ import annotations

import builtins
import dis
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from compiler_lab.capture.interpreting import polyfills
from compiler_lab.capture.interpreting.values import NULL
from compiler_lab.ir.origin import Span

VERSION = sys.version_info[:2]
SUPPORTED = ((3, 11), (3, 12), (3, 13), (3, 14))
NULL_ABOVE_CALLABLE = VERSION >= (3, 13)


class Handler(NamedTuple):
    """A row of the exception table."""

    offset: int
    depth: int
    pushes_offset: bool


@dataclass(slots=True, eq=False)
class Instruction:
    op: str
    arg: Any
    target: int | None  # The index that it may jump to.
    offset: int | None  # None for all but the first of several that stand for one of CPython's.
    opname: str
    span: Span
    handler: Handler | None


@dataclass(eq=False)
class Decoded:
    code: CodeType
    names: tuple[str, ...]  # Of the frame's slots: variables, then cells, then free variables.
    instructions: list[Instruction] = field(default_factory=list)
    index_at: dict[int, int] = field(default_factory=dict)  # CPython's offset -> our index.


Rule = Callable[[dis.Instruction], "tuple[Any, ...] | list[tuple[Any, ...]]"]

_BINARY = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow", "@": "matmul"}
_BINARY |= {"&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift"}
OPERATORS: dict[str, Any] = {
    **{symbol: getattr(operator, f"__{name}__") for symbol, name in _BINARY.items()},
    **{f"{symbol}=": getattr(operator, f"__i{name}__") for symbol, name in _BINARY.items()},
    **{"<": operator.lt, "<=": operator.le, "==": operator.eq, "!=": operator.ne, ">": operator.gt, ">=": operator.ge},
    "[]": operator.getitem,
}
_CONVERSIONS = (None, str, repr, ascii)
_FUNCTION_PARTS = {1: "__defaults__", 2: "__kwdefaults__", 4: "__annotations__", 8: "__closure__", 16: "__annotate__"}
_INTRINSICS: dict[str, tuple[Any, ...]] = {
    "INTRINSIC_STOPITERATION_ERROR": ("leave_generator",),
    "INTRINSIC_UNARY_POSITIVE": ("apply", (operator.pos, 1)),
    "INTRINSIC_LIST_TO_TUPLE": ("apply", (tuple, 1)),
}

# These do nothing that we model. A prefix belongs to the instruction that follows it.
_PREFIXES = ("EXTENDED_ARG", "KW_NAMES", "PRECALL")
_IGNORED = (*_PREFIXES, "NOP", "RESUME", "NOT_TAKEN", "COPY_FREE_VARS")


def _apply(function: Any, count: int) -> Rule:
    return lambda i: ("apply", (function, count))


def _plain(op: str, arg: Any = None) -> Rule:
    return lambda i: (op, i.arg if arg is None else arg)


def _with_null(step: tuple[Any, ...], wanted: Any) -> list[tuple[Any, ...]]:
    if not wanted:
        return [step]
    return [step, ("const", NULL)] if NULL_ABOVE_CALLABLE else [("const", NULL), step]


def _pair(first: str, second: str) -> Rule:
    return lambda i: [(first, (i.arg or 0) >> 4), (second, (i.arg or 0) & 15)]


def takes_a_bool(opname: str) -> bool:
    """From Python 3.13 these rely on an earlier instruction to find their operand's truth. Ours find it themselves."""
    return VERSION >= (3, 13) and opname in ("POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE", "UNARY_NOT")


_COMMON: dict[str, Rule] = {
    "POP_TOP": _plain("pop"),
    "PUSH_NULL": _plain("const", NULL),
    "COPY": _plain("copy"),
    "SWAP": _plain("swap"),
    "LOAD_CONST": lambda i: ("const", i.argval),
    "LOAD_FAST": _plain("load"),
    "LOAD_CLOSURE": _plain("load"),
    "STORE_FAST": _plain("store"),
    "DELETE_FAST": _plain("delete"),
    "MAKE_CELL": _plain("make_cell"),
    "LOAD_DEREF": _plain("load_cell"),
    "STORE_DEREF": _plain("store_cell"),
    "DELETE_DEREF": _plain("delete_cell"),
    "LOAD_GLOBAL": lambda i: _with_null(("load_global", i.argval), (i.arg or 0) & 1),
    "STORE_GLOBAL": lambda i: ("store_global", i.argval),
    "DELETE_GLOBAL": lambda i: ("delete_global", i.argval),
    "LOAD_ASSERTION_ERROR": _plain("const", AssertionError),
    "LOAD_BUILD_CLASS": _plain("const", builtins.__build_class__),
    "LOAD_ATTR": lambda i: ("load_method" if VERSION >= (3, 12) and (i.arg or 0) & 1 else "load_attribute", i.argval),
    "STORE_ATTR": lambda i: ("store_attribute", i.argval),
    "DELETE_ATTR": lambda i: ("delete_attribute", i.argval),
    "BINARY_SUBSCR": _apply(operator.getitem, 2),
    "STORE_SUBSCR": _plain("store_item", False),
    "DELETE_SUBSCR": _plain("delete_item"),
    "UNARY_NEGATIVE": _apply(operator.neg, 1),
    "UNARY_INVERT": _apply(operator.invert, 1),
    "UNARY_NOT": _apply(operator.not_, 1),
    "BINARY_OP": lambda i: ("apply", (OPERATORS[i.argrepr], 2)),
    "COMPARE_OP": lambda i: ("apply", (OPERATORS[i.argval], 2)),
    "IS_OP": lambda i: ("apply", (operator.is_not if i.arg else operator.is_, 2)),
    "CONTAINS_OP": lambda i: ("apply", (polyfills.not_in if i.arg else polyfills.is_in, 2)),
    "BUILD_TUPLE": lambda i: ("build", (tuple, i.arg)),
    "BUILD_LIST": lambda i: ("build", (list, i.arg)),
    "BUILD_SLICE": lambda i: ("build", (lambda parts: slice(*parts), i.arg)),
    "BUILD_SET": lambda i: ("apply", (polyfills.make_set, i.arg)),
    "BUILD_MAP": lambda i: ("apply", (polyfills.make_dict, 2 * (i.arg or 0))),
    "BUILD_CONST_KEY_MAP": _plain("build_keyed"),
    "BUILD_STRING": lambda i: ("apply", (polyfills.concatenate, i.arg)),
    "FORMAT_VALUE": lambda i: ("format", (_CONVERSIONS[(i.arg or 0) & 3], bool((i.arg or 0) & 4))),
    "LIST_APPEND": lambda i: ("add_to", (list.append, i.arg, 1)),
    "LIST_EXTEND": lambda i: ("add_to", (list.extend, i.arg, 1)),
    "SET_ADD": lambda i: ("add_to", (set.add, i.arg, 1)),
    "SET_UPDATE": lambda i: ("add_to", (set.update, i.arg, 1)),
    "MAP_ADD": lambda i: ("add_to", (dict.__setitem__, i.arg, 2)),
    "DICT_UPDATE": lambda i: ("add_to", (polyfills.spread, i.arg, 1)),
    "DICT_MERGE": lambda i: ("add_to", (polyfills.spread_keywords, i.arg, 1)),
    "UNPACK_SEQUENCE": lambda i: ("unpack", (i.arg, None)),
    "UNPACK_EX": lambda i: ("unpack", ((i.arg or 0) & 255, (i.arg or 0) >> 8)),
    "GET_ITER": _apply(iter, 1),
    "GET_YIELD_FROM_ITER": _apply(iter, 1),
    "FOR_ITER": _plain("next"),
    "JUMP_FORWARD": _plain("jump"),
    "JUMP_BACKWARD": _plain("jump"),
    "JUMP_BACKWARD_NO_INTERRUPT": _plain("jump"),
    "POP_JUMP_IF_TRUE": _plain("branch", (True, False)),
    "POP_JUMP_IF_FALSE": _plain("branch", (False, False)),
    "POP_JUMP_IF_NONE": _plain("branch_on_none", True),
    "POP_JUMP_IF_NOT_NONE": _plain("branch_on_none", False),
    "CALL_FUNCTION_EX": lambda i: ("call_unpacked", VERSION >= (3, 14) or bool(i.arg)),
    "MAKE_FUNCTION": lambda i: ("make_function", [name for bit, name in _FUNCTION_PARTS.items() if (i.arg or 0) & bit]),
    "RETURN_VALUE": _plain("return"),
    "RETURN_GENERATOR": _plain("make_generator"),
    "YIELD_VALUE": _plain("yield"),
    "SEND": _plain("send", VERSION == (3, 11)),
    "BEFORE_WITH": _plain("enter"),
    "WITH_EXCEPT_START": _plain("exit_with_error", 5 if VERSION >= (3, 14) else 4),
    "RAISE_VARARGS": _plain("raise"),
    "RERAISE": _plain("reraise"),
    "PUSH_EXC_INFO": _plain("begin_handler"),
    "POP_EXCEPT": _plain("end_handler"),
    "CHECK_EXC_MATCH": _plain("exception_matches"),
    "IMPORT_NAME": lambda i: ("import", i.argval),
    "IMPORT_FROM": lambda i: ("peek", (polyfills.import_from, 1, i.argval)),
    "GET_LEN": _plain("peek", (len, 1)),
    "MATCH_MAPPING": _plain("peek", (polyfills.has_type_flag, 1, 1 << 6)),
    "MATCH_SEQUENCE": _plain("peek", (polyfills.has_type_flag, 1, 1 << 5)),
    "MATCH_KEYS": _plain("peek", (polyfills.match_keys, 2)),
    "MATCH_CLASS": lambda i: ("apply", (polyfills.match_class, 3, i.arg)),
}

_ONLY_3_11: dict[str, Rule] = {
    "LOAD_METHOD": lambda i: ("load_method", i.argval),
    "UNARY_POSITIVE": _apply(operator.pos, 1),
    "LIST_TO_TUPLE": _apply(tuple, 1),
    "JUMP_IF_TRUE_OR_POP": _plain("branch", (True, True)),
    "JUMP_IF_FALSE_OR_POP": _plain("branch", (False, True)),
    **{
        f"POP_JUMP_{direction}_IF_{test}": _COMMON[f"POP_JUMP_IF_{test}"]
        for direction in ("FORWARD", "BACKWARD")
        for test in ("TRUE", "FALSE", "NONE", "NOT_NONE")
    },
}

_FROM_3_12: dict[str, Rule] = {
    "RETURN_CONST": lambda i: [("const", i.argval), ("return",)],
    "LOAD_FAST_CHECK": _plain("load"),
    "LOAD_FAST_AND_CLEAR": _plain("take"),
    "BINARY_SLICE": _plain("load_slice"),
    "STORE_SLICE": _plain("store_item", True),
    "LOAD_SUPER_ATTR": lambda i: ("load_super_method" if (i.arg or 0) & 1 else "load_super_attribute", i.argval),
    "END_FOR": _plain("pop"),
    "END_SEND": lambda i: [("swap", 2), ("pop",)],
    "CLEANUP_THROW": _plain("end_delegation"),
    "CALL_INTRINSIC_1": lambda i: _INTRINSICS.get(i.argrepr, ("unknown",)),
}

_FROM_3_13: dict[str, Rule] = {
    "CALL_KW": lambda i: ("call", (i.arg, None)),
    "LOAD_FAST_LOAD_FAST": _pair("load", "load"),
    "STORE_FAST_LOAD_FAST": _pair("store", "load"),
    "STORE_FAST_STORE_FAST": _pair("store", "store"),
    "CONVERT_VALUE": lambda i: ("apply", (_CONVERSIONS[i.arg or 0], 1)),
    "FORMAT_SIMPLE": _plain("format", (None, False)),
    "FORMAT_WITH_SPEC": _plain("format", (None, True)),
    "SET_FUNCTION_ATTRIBUTE": lambda i: ("set_function_part", _FUNCTION_PARTS[i.arg or 0]),
}

_FROM_3_14: dict[str, Rule] = {
    "LOAD_FAST_BORROW": _plain("load"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": _pair("load", "load"),
    "LOAD_SMALL_INT": _plain("const"),
    "LOAD_COMMON_CONSTANT": lambda i: ("const", (AssertionError, NotImplementedError, tuple, all, any)[i.arg or 0]),
    "LOAD_SPECIAL": lambda i: ("load_special", i.argrepr),
    "POP_ITER": _plain("pop"),
}

_RULES = _COMMON | (_ONLY_3_11 if VERSION == (3, 11) else _FROM_3_12)
_RULES |= (_FROM_3_13 if VERSION >= (3, 13) else {}) | (_FROM_3_14 if VERSION >= (3, 14) else {})

# An exhausted loop jumps over the instructions that would pop its iterator and a placeholder.
_LOOP_EPILOGUE = 0 if VERSION == (3, 11) else 2 if VERSION == (3, 12) else 4
_JUMPS = frozenset(dis.hasjrel)

_decoded: dict[int, Decoded] = {}  # By the code's id, which `Decoded.code` keeps in use.
_MOST_REMEMBERED = 8192


def decode(code: CodeType) -> Decoded:
    if (found := _decoded.get(id(code))) is None:
        if len(_decoded) >= _MOST_REMEMBERED:
            _decoded.clear()
        found = _decoded[id(code)] = _decode(code)
    return found


def _decode(code: CodeType) -> Decoded:
    cells = tuple(name for name in code.co_cellvars if name not in code.co_varnames)
    decoded = Decoded(code, code.co_varnames + cells + code.co_freevars)
    listing, handlers = dis.Bytecode(code), dict[int, Handler]()
    for entry in listing.exception_entries:  # type: ignore[attr-defined]
        handlers |= dict.fromkeys(range(entry.start, entry.end, 2), Handler(entry.target, entry.depth, entry.lasti))
    start: int | None = None
    keywords: tuple[str, ...] = ()
    span = Span(code.co_filename, code.co_firstlineno, code.co_name)
    raws = list(listing)
    for position, raw in enumerate(raws):
        decoded.index_at[raw.offset] = len(decoded.instructions)
        start = raw.offset if start is None else start
        if raw.opname in _IGNORED:
            keywords = code.co_consts[raw.arg or 0] if raw.opname == "KW_NAMES" else keywords
            start = start if raw.opname in _PREFIXES else None
            continue
        if (where := raw.positions) and where.lineno:
            span = Span(span.filename, where.lineno, span.function, *where[1:])
        for step in _translate(raw, keywords, raws[position + 1 : position + 4]):
            target = raw.argval + _LOOP_EPILOGUE * (step[0] == "next") if raw.opcode in _JUMPS else None
            arg = step[1] if len(step) > 1 else None
            decoded.instructions.append(
                Instruction(step[0], arg, target, start, raw.opname, span, handlers.get(raw.offset))
            )
            start = None
        start, keywords = None, ()
    for instruction in decoded.instructions:
        if instruction.target is not None:
            instruction.target = decoded.index_at[instruction.target]
    return decoded


def _translate(
    raw: dis.Instruction, keywords: tuple[str, ...], following: list[dis.Instruction]
) -> list[tuple[Any, ...]]:
    if raw.opname == "TO_BOOL" or (raw.opname == "COMPARE_OP" and VERSION >= (3, 13) and (raw.arg or 0) & 16):
        if not takes_a_bool(next(other.opname for other in following if other.opname not in _IGNORED)):
            return [("apply", (bool, 1)) if raw.opname == "TO_BOOL" else ("compare_and_test", OPERATORS[raw.argval])]
        if raw.opname == "TO_BOOL":
            return []
    if raw.opname == "CALL":
        return [("call", (raw.arg, keywords))]
    steps = _RULES[raw.opname](raw) if raw.opname in _RULES else ("unknown",)
    return steps if isinstance(steps, list) else [steps]
