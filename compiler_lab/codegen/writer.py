"""What the two printers share: names, indentation, parentheses, and comments that quote the user's line."""

from __future__ import annotations

import linecache
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

from compiler_lab.ir import sizes
from compiler_lab.ir.graph import Node
from compiler_lab.ir.listing import Line
from compiler_lab.ir.loops import Buffer, Loop, Scalar, extent
from compiler_lab.ir.names import Names, identifier
from compiler_lab.ir.sizes import Atom, Size
from compiler_lab.ir.symbolic import Condition
from compiler_lab.prims.spelling import Call, Infix, Spelling

ATOM, PRODUCT, SUM, LOOSE = range(4)  # How tightly an expression binds.
_BINDING = {"*": PRODUCT, "/": PRODUCT, "//": PRODUCT, "%": PRODUCT, "+": SUM, "-": SUM}
_LONGEST_INLINED = 56
_NAME = re.compile(r"(?<![\w.])\w+")
_NEVER_INLINED = ("load", "reduce", "scan", "position")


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


def size_parameters(loop: Loop) -> list[Atom]:
    """The atoms that depend only on sizes. The caller works them out, and the kernel takes them as arguments."""
    found: dict[Atom, None] = {}

    def visit(size: Size) -> None:
        for atom in (atom for monomial in sizes.terms_of(size) for atom in monomial):
            if all(symbol.high is None for symbol in atom.symbols):
                found[atom] = None
            else:
                for part in atom.args or (extent(atom),):
                    visit(part)

    for size in (*map(extent, (*loop.outer, *loop.reduced)), *(item.index for item in loop.indexed())):
        visit(size)
    return list(found)


class Writer:
    comment: ClassVar[str]
    indent: ClassVar[str] = "    "

    def __init__(self, loop: Loop, parameters: Sequence[Buffer], reserved: Iterable[str]) -> None:
        self.loop, self.lines = loop, list[Line]()
        self.texts: dict[Scalar, Text] = {}
        self.names = Names([*reserved, *(x.name for x in (*loop.outer, *loop.reduced))])
        self.atoms = {x: self.names.fresh(x.name or "size") for x in size_parameters(loop)}
        self.size_names = list(self.atoms.values())
        self.labels = {buffer: _short_label(buffer.node) for buffer in parameters}
        self.pointers = {buffer: self.names.fresh(f"{label}_ptr") for buffer, label in self.labels.items()}
        self._variables: dict[Scalar, str] = {}
        self._readers = Counter(x for item in loop.indexed() for x in item.uses)
        self._reader = {x: item for item in reversed(loop.indexed()) for x in item.uses}  # The first.
        self._depth = 0
        self._quoted = ("", 0)  # The source line that the latest comment quotes.

    # Lines.

    def line(self, code: str, *nodes: Node) -> None:
        if nodes and nodes[0].op.name not in ("input", "constant"):
            self._quote(nodes[0])
        distinct = dict.fromkeys(nodes)
        origins = tuple(dict.fromkeys(node.origin for node in distinct))
        self.lines.append(Line(self.indent * self._depth + code, "", (), tuple(n.id for n in distinct), origins))

    def _quote(self, node: Node) -> None:
        """A comment holds until the next, so a source line is quoted again whenever the code comes back to it."""
        if (where := _users_line(node)) != self._quoted and (source := _harmless(linecache.getline(*where))):
            self._quoted = where
            self.line(f"{self.comment} {source}")

    @contextmanager
    def block(self, opening: str, closing: str = "") -> Iterator[None]:
        self.line(opening)
        self._depth += 1
        yield
        self._depth -= 1
        if closing:
            self.line(closing)

    # Scalars.

    def variable(self, scalar: Scalar) -> str:
        if scalar not in self._variables:
            wanted = _short_label(scalar.node) if scalar.kind != "reduce" else _reduction_label(scalar)
            self._variables[scalar] = self.names.fresh({"test": "inside", "position": "at"}.get(scalar.kind, wanted))
        return self._variables[scalar]

    def rename(self, scalar: Scalar) -> None:
        """Give `scalar` a new variable, as it is about to be declared again in the same scope."""
        self._variables.pop(scalar, None)

    def keep_named(self, scalars: Iterable[Scalar]) -> None:
        self._readers.update(scalars)

    def define(self, scalars: Sequence[Scalar]) -> None:
        """Write the statements that compute `scalars`. What is short and read once goes inside its reader."""
        here, readers = set(scalars), {x: reader for reader in reversed(scalars) for x in reader.uses}
        for scalar in scalars:
            text = self.expression(scalar)
            if scalar.kind == "constant" or self._is_inlined(scalar, text, here):
                self.texts[scalar] = Text(text.code, text.binding, (*text.nodes, scalar.node))
                continue
            reached = [readers.get(scalar, self._reader[scalar]).node] if scalar.kind == "load" else []
            self.texts[scalar] = Text(self.assign(scalar, text, (*reached, scalar.node, *text.nodes)))
            if scalar.kind == "position":
                (symbol,) = sizes.symbols_of(scalar.index)
                self.atoms[symbol] = self.texts[scalar].code

    def _is_inlined(self, scalar: Scalar, text: Text, here: set[Scalar]) -> bool:
        reader = self._reader[scalar]
        if scalar.kind in _NEVER_INLINED or self._readers[scalar] > 1 or len(text.code) > _LONGEST_INLINED:
            return False
        if reader not in here or reader.kind == "scan":  # type: ignore[union-attr]
            return False
        is_named = scalar.node.label == scalar.node.origin.variable and reader.node is not scalar.node
        return not is_named and _users_line(scalar.node) == _users_line(reader.node)

    def index(self, size: Size, renamed: Mapping[Atom, str] | None = None) -> str:
        return sizes.to_text(size, lambda atom: (renamed or {}).get(atom) or self._spell(atom))

    def index_operand(self, size: Size) -> str:
        return sizes.operand_text(size, self._spell)

    def test(self, size: Size) -> str:
        """`size >= 0`, turned round if it is an upper limit."""
        falls = all(
            c < 0 for m, c in sizes.terms_of(size).items() if any(x.high is not None for a in m for x in a.symbols)
        )
        return (Condition(-size - 1, "<") if falls else Condition(size, ">=")).text(self._spell)

    def _spell(self, atom: Atom) -> str | None:
        if atom in self.atoms or atom.kind == "symbol":
            return self.atoms.get(atom)
        a, b = atom.args
        if atom.kind in ("min", "max"):
            return self.extreme(atom.kind, self.index(a), self.index(b))
        # Both languages round a quotient towards zero, which is the floor only if it is not negative.
        if sizes.surely_nonnegative(a):
            return f"({self.index_operand(a)} {self.operator(atom.kind)} {self.index_operand(b)})"
        return f"{'floor_div' if atom.kind == '//' else 'floor_mod'}({self.index(a)}, {self.index(b)})"

    def used_helpers(self, helpers: dict[str, str]) -> list[str]:
        """Those that the kernel names, directly or through each other, in the order of the table."""
        code = "\n".join(line.text for line in self.lines if not line.text.lstrip().startswith(self.comment))
        used, named = [], set(_NAME.findall(code))
        for name, source in reversed(helpers.items()):
            if name in named:
                used.append(source)
                named.update(_NAME.findall(source))
        return used[::-1]

    # What each language supplies.

    def expression(self, scalar: Scalar) -> Text:
        raise NotImplementedError

    def assign(self, scalar: Scalar, text: Text, nodes: tuple[Node, ...]) -> str:
        """Write the statement that defines `scalar`, and return how to refer to it."""
        raise NotImplementedError

    def extreme(self, kind: str, a: str, b: str) -> str:
        raise NotImplementedError

    def operator(self, kind: str) -> str:
        return kind


def _users_line(node: Node) -> tuple[str, int]:
    """The innermost line that is not PyTorch's own, since `F.relu(input)` says little."""
    outside = [span for span in node.origin.stack if "/torch/" not in span.filename.replace("\\", "/")]
    span = (outside or node.origin.stack)[-1]
    return span.filename, span.line


def _short_label(node: Node) -> str:
    """`model_layer1_0_bn1_weight` is `weight`, so that a kernel reads the same for every layer that it serves."""
    label = identifier(node.label)
    if node.op.name == "input" and len(label) > 16:
        return next((word for word in reversed(label.split("_")) if word.isalpha()), label)
    return label.removeprefix("scaled_dot_product_")


def _reduction_label(scalar: Scalar) -> str:
    if scalar.node.label != "reduce":
        return scalar.node.label
    return {"sum": "total", "prod": "product", "max": "largest", "min": "smallest"}[scalar.detail]


def _harmless(source: str) -> str:
    """One line of the user's text that cannot end a comment or carry it on to the next line."""
    printable = "".join(c if c.isprintable() else " " for c in source.strip())[:100]
    return printable.replace("??", "? ?").rstrip("\\ ")
