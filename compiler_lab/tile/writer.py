"""Tiles as text. `Writer` prints the IR itself, and the Triton and C++ printers change its spellings.

It owns the names, the indentation, the parentheses, and the comments that quote the user's line.
"""

from __future__ import annotations

import linecache
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from compiler_lab.ir import sizes
from compiler_lab.ir.graph import Node
from compiler_lab.ir.listing import Line
from compiler_lab.ir.loops import Buffer
from compiler_lab.ir.names import Names, short_label
from compiler_lab.ir.printer import dtype_text
from compiler_lab.ir.sizes import Atom, Size
from compiler_lab.ir.symbolic import Condition
from compiler_lab.ir.tiles import (
    Check,
    For,
    If,
    Program,
    Statement,
    Store,
    Transpose,
    Update,
    Value,
    Variable,
    Wait,
    operands_of,
)
from compiler_lab.prims.spelling import Call, Infix, Spelling

ATOM, PRODUCT, SUM, LOOSE = range(4)  # How tightly an expression binds.
IN_PLACE = {"": "=", "sum": "+=", "prod": "*=", "any": "|="}
_BINDING = {"*": PRODUCT, "/": PRODUCT, "//": PRODUCT, "%": PRODUCT, "+": SUM, "-": SUM}
_LONGEST_INLINED = 56
_NAME = re.compile(r"(?<![\w.])\w+")
_NEVER_INLINED = ("load", "fetch", "descriptor", "read", "reduce", "scan", "dot", "across")


@dataclass(frozen=True)
class Text:
    code: str
    binding: int = ATOM
    nodes: tuple[Node, ...] = ()  # The prims that were inlined into it.

    def within(self, binding: int) -> str:
        return self.code if self.binding <= binding else f"({self.code})"


def spelled(spelling: Spelling, operands: Sequence[Text]) -> Text:
    nodes = tuple(node for operand in operands for node in operand.nodes)
    if isinstance(spelling, Call):
        return Text(f"{spelling.function}({', '.join(x.code for x in operands)})", ATOM, nodes)
    if isinstance(spelling, Infix):
        # The languages rank bitwise operators and comparisons differently, so those always get parentheses.
        binding = _BINDING.get(spelling.symbol, LOOSE)
        left, right = operands[0].within(min(binding, SUM)), operands[1].within(binding - 1)
        return Text(f"{left} {spelling.symbol} {right}", binding, nodes)
    return Text(spelling.text.format(*(x.within(ATOM) for x in operands)), LOOSE, nodes)


class Writer:
    comment: ClassVar[str] = "#"
    closing: ClassVar[str] = ""  # What ends a body.
    quotes_source: ClassVar[bool] = False
    opens_if: ClassVar[str] = "if {}:"
    opens_else: ClassVar[str] = "else:"
    waits: ClassVar[str] = "wait_for_the_kernel_before()"

    def __init__(self, program: Program, shared: Mapping[Buffer, Buffer], reserved: Iterable[str]) -> None:
        """`shared` maps a buffer to another whose memory it takes, and which then has the only pointer to it."""
        self.program, self.lines, self.names = program, list[Line](), Names(reserved)
        self.atoms = {x: self.names.fresh(x.name or "size") for x in program.size_parameters()}
        self.size_names = list(self.atoms.values())
        self.parameters = [buffer for buffer in program.buffers if buffer not in shared]
        self.pointers = {buffer: self.names.fresh(f"{short_label(buffer.node)}_ptr") for buffer in self.parameters}
        self.pointers |= {buffer: self.pointers[owner] for buffer, owner in shared.items()}
        self.texts: dict[Value | Variable, Text] = {}
        self._readers = _readers(program)
        self._depth = 0
        self._quoted = ("", 0)  # The source line that the latest comment quotes.

    @classmethod
    def text(cls, program: Program) -> list[Line]:
        writer = cls(program, {}, ())
        with writer.block(f"    grid({sizes.to_text(program.grid)}):" if program.grid != 1 else "    once:"):
            writer._depth += 1
            writer.write(program.body)
        return writer.lines

    # Lines.

    def line(self, code: str, *nodes: Node | None) -> None:
        distinct = dict.fromkeys(filter(None, nodes))
        first = next(iter(distinct), None)  # A saved value is an input, but it has the line that computed it.
        if self.quotes_source and first and (first.origin.operation or first.op.name not in ("input", "constant")):
            self._quote(first)
        origins = tuple(dict.fromkeys(node.origin for node in distinct))
        self.lines.append(Line("    " * self._depth + code, "", (), tuple(n.id for n in distinct), origins))

    def _quote(self, node: Node) -> None:
        """A comment holds until the next, so a source line is quoted again whenever the code comes back to it."""
        if (where := _users_line(node)) != self._quoted and (source := _harmless(linecache.getline(*where))):
            self._quoted = where
            self.line(f"{self.comment} {source}")

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        """The names that are made inside can be used again after it."""
        self.line(opening)
        outside, self.names, self.atoms = (self._depth, self.names, self.atoms), self.names.copy(), dict(self.atoms)
        self._depth += 1
        yield
        self._depth, self.names, self.atoms = outside
        if self.closing:
            self.line(self.closing)

    def used_helpers(self, helpers: dict[str, str]) -> list[str]:
        """Those that the kernel names, directly or through each other, in the order of the table."""
        code = "\n".join(line.text for line in self.lines if not line.text.lstrip().startswith(self.comment))
        used, named = [], set(_NAME.findall(code))
        for name, source in reversed(helpers.items()):
            if name in named:
                used.append(source)
                named.update(_NAME.findall(source))
        return used[::-1]

    # Statements.

    def write(self, body: Sequence[Statement]) -> None:
        writers: dict[type, Any] = {For: self.loop, If: self.branch, Update: self.update, Store: self.store}
        writers |= {Check: self.check, Transpose: self.transpose, Variable: self._declare}
        writers[Wait] = lambda _: self.line(self.waits)
        stretches, updates = {}, 0
        for statement in body:
            stretches[statement] = updates
            updates += isinstance(statement, Update | For | If)
        for statement in body:
            if isinstance(statement, Value):
                self._define(statement, stretches)
            else:
                writers[type(statement)](statement)

    def _define(self, value: Value, stretches: dict[Statement, int]) -> None:
        """What is short and read once goes inside its reader, unless a variable may change on the way."""
        text, readers = self.expression(value), self._readers[value]
        is_free = len(readers) == 1 and stretches.get(readers[0]) == stretches[value] and not value.binds
        inlined = Text(text.code, text.binding, (*text.nodes, *filter(None, [value.node])))
        if is_free and _reads_well_inside(value, readers[0]) and self.fits_inside(inlined, readers[0]):
            self.texts[value] = inlined
            return
        name = self.names.fresh(value.label or short_label(value.node))
        reached = [_node_of(readers[0])] if value.op in ("load", "fetch") and readers else []
        self.line(self.definition(name, value, text.code), *reached, value.node, *text.nodes)
        self.texts[value] = Text(name)
        if value.binds:
            self.atoms[value.binds] = name

    def _declare(self, variable: Variable) -> None:
        self.texts[variable] = Text(self.names.fresh(variable.label))
        self.line(self.declaration(self.texts[variable].code, variable), variable.node)

    def counter(self, statement: For) -> str:
        """Called before the loop's block, in which `write_loop` binds it."""
        return self.names.copy().fresh(statement.counter.name)

    def write_loop(self, statement: For, head: str) -> None:
        with self.block(head):
            self.atoms[statement.counter] = self.names.fresh(statement.counter.name)
            self.write(statement.body)

    def place(self, variable: Variable, at: Sequence[Value]) -> str:
        return self.texts[variable].code + "".join(f"[{self.operand(x).code}]" for x in at)

    def operand(self, value: Value) -> Text:
        if value in self.texts:
            return self.texts[value]
        text = self.expression(value)
        return Text(text.code, text.binding, (*text.nodes, value.node)) if value.node else text

    # Indices.

    def index(self, size: Size) -> Text:
        if isinstance(size, int) or size.atom:
            return Text(sizes.operand_text(size, self._spell))
        return Text(
            sizes.to_text(size, self._spell), SUM if len(size.terms) > 1 or min(size.terms.values()) < 0 else PRODUCT
        )

    def test(self, size: Size) -> Text:
        """`size >= 0`, turned round if it is an upper limit."""
        falls = all(
            c < 0 for m, c in sizes.terms_of(size).items() if any(x.high is not None for a in m for x in a.symbols)
        )
        return Text((Condition(-size - 1, "<") if falls else Condition(size, ">=")).text(self._spell), LOOSE)

    def _spell(self, atom: Atom) -> str | None:
        if atom in self.atoms or atom.kind == "symbol":
            return self.atoms.get(atom)
        a, b = map(self.index, atom.args)
        if atom.kind in ("min", "max"):
            return self.extreme(atom.kind, a.code, b.code)
        # Triton and C++ round a quotient towards zero, which is the floor only if it is not negative.
        if sizes.surely_nonnegative(atom.args[0]):
            return f"({a.within(ATOM)} {self.operator(atom.kind)} {b.within(ATOM)})"
        return f"{'floor_div' if atom.kind == '//' else 'floor_mod'}({a.code}, {b.code})"

    # What each language spells in its own way. These are the IR's own spellings.

    def fits_inside(self, text: Text, reader: Statement) -> bool:
        return len(text.code) <= _LONGEST_INLINED

    def definition(self, name: str, value: Value, code: str) -> str:
        return f"{name}: {_type_text(value)} = {code}"

    def declaration(self, name: str, variable: Variable) -> str:
        start = self.operand(variable.initial).code if variable.initial else f"array{list(variable.lengths)}"
        return f"{name}: {_type_text(variable)} = {start}  # Carried."

    def update(self, statement: Update) -> None:
        value, place = self.operand(statement.value), self.place(statement.variable, statement.at)
        self.line(
            self.ended(f"{place} {IN_PLACE[statement.combine]} {value.code}"), statement.variable.node, *value.nodes
        )

    def ended(self, code: str) -> str:
        return code

    def loop(self, statement: For) -> None:
        bounds = [self.index(x).code for x in (statement.start, statement.end)] + [str(statement.step)] * (
            statement.step > 1
        )
        bounds += [f"{name}={x}" for name in ("stages", "unrolled") if (x := getattr(statement, name)) > 1]
        bounds += [f"only_if={self.operand(statement.only_if).code}"] if statement.only_if else []
        self.write_loop(
            statement, f"for {self.counter(statement)} in {statement.shared_by or 'range'}({', '.join(bounds)}):"
        )

    def branch(self, statement: If) -> None:
        for head, body in (
            (self.opens_if.format(self.operand(statement.condition).code), statement.body),
            (self.opens_else, statement.otherwise),
        ):
            if body:
                with self.block(head):
                    self.write(body)

    def store(self, statement: Store) -> None:
        given = [self.operand(x) for x in operands_of(statement)]
        how = [Text(repr(statement.combine))] * bool(statement.combine)
        text = spelled(Call("store"), [Text(self.pointers[statement.buffer]), *given, *how])
        self.line(text.code, statement.node, *text.nodes)

    def check(self, statement: Check) -> None:
        self.line(f"check({self.operand(statement.value).code})", statement.node)

    def transpose(self, statement: Transpose) -> None:
        numbers = (statement.corner, statement.stride, statement.height, statement.width)
        given = [self.texts[statement.variable], Text(self.pointers[statement.buffer]), *map(self.index, numbers)]
        self.line(
            spelled(Call(statement.name), given).code,
            statement.variable.node,
        )

    def expression(self, value: Value) -> Text:
        operands = [self.operand(x) for x in value.operands]
        match value.op:
            case "constant":
                return Text(repr(value.detail), LOOSE if value.detail < 0 else ATOM)
            case "index" | "test":
                return (self.index if value.op == "index" else self.test)(value.index)
            case "read":
                return Text(self.place(value.detail, value.operands))
            case "descriptor":
                buffer, *geometry = value.detail
                return Text(f"descriptor({self.pointers[buffer]}, {', '.join(map(str, geometry))})")
            case "across":
                return Text(f"{value.detail}_of_lanes({self.texts[value.operands[0].detail].code})")
            case "apply":
                infix = [x for x in [value.detail.cpp] if isinstance(x, Infix)]
                return spelled(infix[0] if infix else Call(value.detail.name), operands)
        before = [self.pointers[value.detail]] if value.op == "load" else []
        after = {
            "fetch": ["transposed=True"] * (value.detail is True),
            "lanes": [str(list(value.shape))],
            "broadcast": [str(list(value.shape))],
            "extreme": [repr(value.detail)],
            "clamp": [self.index(value.index).code],
            "cast": [dtype_text(value.dtype)],
            "round": [dtype_text(value.detail)] if value.op == "round" else [],
            **dict.fromkeys(("repeat", "reduce", "scan"), (repr(value.detail), f"dim={value.index}")),
        }.get(value.op, ())
        return spelled(Call(value.op), [*map(Text, before), *operands, *map(Text, after)])

    def extreme(self, kind: str, a: str, b: str) -> str:
        return f"{kind}({a}, {b})"

    def operator(self, kind: str) -> str:
        return kind


def _readers(program: Program) -> dict[Value, list[Statement]]:
    """For each value in a body, the statements that use it, once for each use."""
    listed = {statement for statement in program.statements() if isinstance(statement, Value)}
    readers: dict[Value, list[Statement]] = defaultdict(list)
    for statement in program.statements():
        pending = list(operands_of(statement))
        while pending:
            if (operand := pending.pop()) in listed:
                readers[operand].append(statement)
            else:
                pending += operand.operands
    return readers


def _reads_well_inside(value: Value, reader: Statement) -> bool:
    """What the user has named keeps its line, and so does the last step of one of the user's lines."""
    if value.op in _NEVER_INLINED or not isinstance(reader, Value) or not (value.node and reader.node):
        return False
    is_named = value.node.label == value.node.origin.variable and reader.node is not value.node
    return not is_named and _users_line(value.node) == _users_line(reader.node)


def _node_of(statement: Statement) -> Node | None:
    return statement.variable.node if isinstance(statement, Update) else getattr(statement, "node", None)


def _type_text(value: Value | Variable) -> str:
    return dtype_text(value.dtype) + (str(list(value.shape)) if value.shape else "")


def _users_line(node: Node) -> tuple[str, int]:
    """The innermost line that is not PyTorch's own, since `F.relu(input)` says little."""
    outside = [span for span in node.origin.stack if "/torch/" not in span.filename.replace("\\", "/")]
    span = (outside or node.origin.stack)[-1]
    return span.filename, span.line


def _harmless(source: str) -> str:
    """One line of the user's text that cannot end a comment or carry it on to the next line."""
    printable = "".join(c if c.isprintable() else " " for c in source.strip())[:100]
    return printable.replace("??", "? ?").rstrip("\\ ")
