"""Which variables a frame may still read. At a break, the graph need not compute the others."""

from __future__ import annotations

import re
from functools import lru_cache
from itertools import takewhile

from compiler_lab.capture.breaks import is_library
from compiler_lab.capture.bytecode.decode import Decoded

_READS = ("load", "take", "delete", "make_cell", "load_cell", "store_cell", "delete_cell")
_NO_FALL_THROUGH = ("jump", "return", "raise", "reraise")
_SEE_ALL_VARIABLES = frozenset(["locals", "vars", "dir", "eval", "exec", "breakpoint", "set_trace", "f_locals"])


def is_live(decoded: Decoded, index: int, slot: int) -> bool:
    """Whether `slot` may be read from instruction `index` on, before it is written."""
    return bool(_live_sets(decoded)[index] >> slot & 1)


def named_in(decoded: Decoded, text: str) -> int:
    """The slots whose names are words of `text`. A library may look those up, as `DataFrame.query("a > @low")` does."""
    found = set(re.findall(r"\w+", text))
    return sum(1 << slot for slot, name in enumerate(decoded.names) if name in found)


def loop_variables(decoded: Decoded, index: int) -> set[int]:
    """The slots that the `for` loops around instruction `index` assign to."""
    instructions, slots = decoded.instructions, set()
    for start, instruction in enumerate(instructions[:index]):
        if instruction.op == "next" and index < (instruction.target or 0):
            targets = takewhile(lambda following: following.op in ("store", "unpack"), instructions[start + 1 :])
            slots |= {target.arg for target in targets if target.op == "store"}
    return slots


@lru_cache(maxsize=512)
def _live_sets(decoded: Decoded) -> list[int]:
    """For each instruction, a set of slots as the bits of an integer."""
    code, instructions = decoded.code, decoded.instructions
    if _SEE_ALL_VARIABLES.intersection(code.co_names) or any(i.op == "unknown" for i in instructions):
        return [-1] * len(instructions)
    always = sum(1 << slot for slot, name in enumerate(decoded.names) if name in code.co_freevars)
    always |= "__class__" in code.co_freevars  # `super()` reads the first argument.
    strings = (
        [] if is_library(code.co_filename) else [i for i in instructions if i.op == "const" and type(i.arg) is str]
    )
    named = {instruction: named_in(decoded, instruction.arg) for instruction in strings}
    live, changed = [always] * (len(instructions) + 1), True
    while changed:
        changed = False
        for index in reversed(range(len(instructions))):
            instruction = instructions[index]
            bits = 0 if instruction.op in _NO_FALL_THROUGH else live[index + 1]
            if instruction.target is not None:
                bits |= live[instruction.target]
            if instruction.op == "store":
                bits &= ~(1 << instruction.arg)
            elif instruction.op in _READS:
                bits |= 1 << instruction.arg
            bits |= named.get(instruction, 0)
            if instruction.handler:
                bits |= live[decoded.index_at[instruction.handler.offset]]
            if bits | always != live[index]:
                live[index], changed = bits | always, True
    return live
