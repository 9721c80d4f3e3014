"""The bytecode pane: a function's own instructions against those that run in their place.

      LOAD_GLOBAL   torch      removed: the graph does this now
      LOAD_CONST    <graph>    added
      RETURN_VALUE             the same in both

The functions that capture inlined follow, marked as absorbed into the graph.
"""

from __future__ import annotations

import dis
import re
from collections.abc import Iterator
from difflib import SequenceMatcher
from types import CodeType

from compiler_lab.capture.guarding.sources import spell
from compiler_lab.ir.origin import Origin, Span
from compiler_lab.report.colours import colour_instruction
from compiler_lab.report.document import Line
from compiler_lab.report.sources import Sources

_NAME_WIDTH = 18
_MOST_ITEMS = 8
_SHORTEST_MATCH = 4  # Any two calls share an instruction or three, which would only shuffle the two sides together.


def diff(original: CodeType, rewritten: CodeType, sources: Sources) -> list[Line]:
    before, after = _disassemble(original, sources), _disassemble(rewritten, sources)
    matcher = SequenceMatcher(None, [line.text for line in before], [line.text for line in after], autojunk=False)
    lines: list[Line] = []
    old_from = new_from = 0
    for old, new, size in matcher.get_matching_blocks():  # The last is empty, and lies at the end of both.
        at_an_end = old == new == 0 or (old + size, new + size) == (len(before), len(after))
        if size >= _SHORTEST_MATCH or at_an_end:
            lines += [*_marked(before[old_from:old], "removed"), *_marked(after[new_from:new], "added")]
            lines += before[old : old + size]
            old_from, new_from = old + size, new + size
    return lines


def absorbed(code: CodeType, sources: Sources) -> list[Line]:
    heading = Line(f"{code.co_qualname}: absorbed into the graph", mark="heading")
    return [heading, *_marked(_disassemble(code, sources), "absorbed")]


def _marked(lines: list[Line], mark: str) -> Iterator[Line]:
    for line in lines:
        line.mark = mark
        yield line


def _disassemble(code: CodeType, sources: Sources) -> list[Line]:
    lines = []
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, _argument(instruction)
        label = f"  (at {instruction.offset})" if instruction.is_jump_target else ""
        text = f"{name:<{_NAME_WIDTH - 1}} {argument}".rstrip()
        number = instruction.positions.lineno if instruction.positions else None
        origins = [Origin((Span(code.co_filename, number, code.co_name),))] if number else []
        colours = colour_instruction(text + label)
        lines.append(Line(text + label, origins=sources.origin_indices(origins), colours=colours))
    return lines


def _argument(instruction: dis.Instruction) -> str:
    if instruction.opcode in dis.hasconst and instruction.opname != "KW_NAMES":
        return _constant(instruction.argval)
    if instruction.opname.endswith("_ATTR") and not instruction.argval.isidentifier():  # As `getattr` allows.
        return spell(instruction.argval)
    return instruction.argrepr or ("" if instruction.arg is None else str(instruction.arg))


def _constant(value: object) -> str:
    """Rewritten code holds live objects as constants. They are named, since a `repr` could show a tensor's values."""
    if isinstance(value, tuple):
        items = [*map(_constant, value[:_MOST_ITEMS]), *["..."] * (len(value) > _MOST_ITEMS)]
        return f"({', '.join(items)}{',' * (len(value) == 1)})"
    if value is None or value is ... or type(value) in (bool, int, float, complex, str, bytes):
        return spell(value)
    if isinstance(value, CodeType):
        return f"<code {value.co_name}>"
    name = getattr(value, "__name__", None) if callable(value) else None
    return f"<{re.sub('[<>]', '', name) if isinstance(name, str) else type(value).__name__}>"
