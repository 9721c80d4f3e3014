"""Tiles as C++. OpenMP's pragmas give loops to threads and to vector lanes."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from compiler_lab.codegen.cpp_helpers import HELPERS
from compiler_lab.ir.listing import Line
from compiler_lab.ir.loops import Buffer, stride_along
from compiler_lab.ir.sizes import Atom
from compiler_lab.ir.tiles import Check, For, Program, Statement, Store, Transpose, Value, Variable
from compiler_lab.prims.elementwise import HEAVY, ceil, floor, round_, where
from compiler_lab.prims.reductions import COMBINE
from compiler_lab.prims.spelling import Call, choose
from compiler_lab.tile.writer import ATOM, LOOSE, SUM, Text, Writer, spelled

TYPES = {
    torch.bool: "bool",
    torch.uint8: "uint8",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "int64",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float",
    torch.float64: "double",
}
_KEYWORDS = (
    "alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const consteval "
    "constexpr constinit const_cast continue co_await co_return co_yield decltype default delete do double "
    "dynamic_cast else enum explicit export extern false float for friend goto if inline int long mutable namespace "
    "new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires "
    "return short signed sizeof static static_assert static_cast struct switch template this thread_local throw true "
    "try typedef typeid typename typeof union unsigned using virtual void volatile wchar_t while xor xor_eq "
    "char8_t char16_t char32_t linux unix i386 HAVE_LIBMVEC threads failed zero"
)
_OPERATORS = {"sum": "+", "prod": "*", "max": "max", "min": "min", "any": "|"}
_PROMOTED = (torch.uint8, torch.int8, torch.int16)  # C++ computes these as int.
_FAR = 16  # Elements between one lane's load and the next lane's.


def print_cpp(name: str, program: Program, shared: Mapping[Buffer, Buffer]) -> tuple[list[str], list[Line]]:
    """The helpers that the kernel needs, and its own lines."""
    printer = _Printer(name, program, shared)
    return printer.used_helpers(HELPERS), printer.lines


class _Printer(Writer):
    comment, closing, quotes_source = "//", "}", True
    opens_if, opens_else = "if ({}) {{", "else {"

    def __init__(self, name: str, program: Program, shared: Mapping[Buffer, Buffer]) -> None:
        super().__init__(program, shared, [*_KEYWORDS.split(), *HELPERS, name])
        statements = list(program.statements())
        self.failures = ["reduction(| : failed)"] * any(isinstance(x, Check) for x in statements)
        self.collapsed: set[For] = set()
        self.of_data: set[Value] = set()  # Those that depend on what is in memory, and not on positions alone.
        self.reads_singly, self.needs_zero, self.may_branch = False, False, False
        self.in_lanes: For | None = None
        written = {self.pointers[x.buffer] for x in statements if isinstance(x, Store)}
        written |= {self.pointers[x.buffer] for x in statements if isinstance(x, Transpose) and x.writes}
        types = {self.pointers[buffer]: _stored_type(buffer.type.dtype) for buffer in self.parameters}
        declared = [f"{'const ' * (x not in written)}{type_}* __restrict {x}" for x, type_ in types.items()]
        declared += [f"int64 {size}" for size in (*self.size_names, "threads")]
        self.line(f'extern "C" int {name}(')
        for position, parameter in enumerate(declared, 1):
            self.line(f"    {parameter}{',' if position < len(declared) else ''}")
        with self.block(") {"):
            if self.failures:
                self.line("int failed = 0;")
            self.line("const int64 zero = hidden_zero();")
            declared_at = len(self.lines) - 1
            self.write(program.body)
            if not self.needs_zero:
                del self.lines[declared_at]
            self.line(f"return {'failed' if self.failures else 0};")

    # Statements.

    def ended(self, code: str) -> str:
        return f"{code};"

    def fits_inside(self, text: Text, reader: Statement) -> bool:
        """Inside `?:`, a call or another choice would be made in a branch, where GCC may find no vector form for it."""
        branches = " ? " in text.code or any(getattr(node.op, "cost", 0) >= HEAVY for node in text.nodes)
        return super().fits_inside(text, reader) and not (branches and getattr(reader, "detail", None) is where)

    def definition(self, name: str, value: Value, code: str) -> str:
        return f"const {TYPES[value.dtype]} {name} = {code};"

    def declaration(self, name: str, variable: Variable) -> str:
        start = f" = {self.operand(variable.initial).code}" if variable.initial else ""
        return f"{_stored_type(variable.dtype)} {name}{''.join(f'[{length}]' for length in variable.lengths)}{start};"

    def loop(self, statement: For) -> None:
        if statement.shared_by == "lanes":
            joined = [f"reduction({_OPERATORS[kind]} : {self.texts[x].code})" for kind, x in statement.reductions]
            self.line(" ".join(["#pragma omp simd", *joined, *self.failures]))
        elif statement.shared_by == "threads" and statement not in self.collapsed:
            nest = [statement]
            while isinstance(inner := nest[-1].body[0], For) and inner.shared_by == "threads":
                nest.append(inner)
            self.collapsed.update(nest)
            clauses = [f"collapse({len(nest)})"] * (len(nest) > 1) + self.failures
            clauses += [f"if({self.operand(statement.only_if).code})"] if statement.only_if else []
            self.line(" ".join(["#pragma omp parallel for num_threads(threads)", *clauses]))
        elif statement.unrolled > 1:
            self.line(f"#pragma GCC unroll {statement.unrolled}")
        name, (start, end) = self.counter(statement), (self.index(x).code for x in (statement.start, statement.end))
        step = f"{name}++" if statement.step == 1 else f"{name} += {statement.step}"
        outside = self.reads_singly, self.may_branch, self.in_lanes
        self.reads_singly, self.may_branch = _may_be_packed(statement), _may_stay_scalar(statement)
        self.in_lanes = statement if statement.shared_by == "lanes" else self.in_lanes
        self.write_loop(
            statement, f"for ({'int' if statement.is_narrow else 'int64'} {name} = {start}; {name} < {end}; {step}) {{"
        )
        self.reads_singly, self.may_branch, self.in_lanes = outside

    def store(self, statement: Store) -> None:
        value, dtype = self.operand(statement.value), statement.buffer.type.dtype
        code = value.code if dtype == statement.value.dtype else f"to_{TYPES[dtype]}({value.code})"
        place = f"{self.pointers[statement.buffer]}[{self.operand(statement.address).code}]"
        if statement.combine in ("max", "min"):
            code = f"{COMBINE[statement.combine].name}({place}, {code})"
        guard = f"if ({self.operand(statement.mask).code}) " if statement.mask else ""
        self.line(f"{guard}{place} {'+=' if statement.combine == 'sum' else '='} {code};", statement.node, *value.nodes)

    def check(self, statement: Check) -> None:
        value = self.operand(statement.value)
        self.line(f"failed |= !{value.within(ATOM)};", statement.node, *value.nodes)

    def transpose(self, statement: Transpose) -> None:
        corner = Text(f"&{self.pointers[statement.buffer]}[{self.index(statement.corner).code}]")
        given = [
            self.texts[statement.variable],
            corner,
            *map(self.index, (statement.stride, statement.height, statement.width)),
        ]
        self.line(f"{spelled(Call(statement.name), given).code};", statement.variable.node)

    # Expressions.

    def expression(self, value: Value) -> Text:
        if value.op == "read":
            self.of_data.add(value)
            return _fetched(self.place(value.detail, value.operands), value.detail.dtype)
        operands = [self.operand(x) for x in value.operands]
        if value.op == "load" or not self.of_data.isdisjoint(value.operands):
            self.of_data.add(value)
        nodes = operands[0].nodes if operands else ()
        match value.op:
            case "constant":
                return _literal(value.detail, value.dtype)
            case "clamp":
                self.needs_zero = True
                clamped = self.extreme(
                    "min", self.extreme("max", operands[0].code, "zero"), self.index(value.index).code
                )
                return Text(clamped, ATOM, nodes)
            case "load":
                place = f"{self.pointers[value.detail]}[{operands[0].code}{self._veil(value.operands[0])}]"
                place = f"singly({place})" if operands[1:] and self.reads_singly else place
                text = _fetched(place, value.detail.type.dtype)
                otherwise = operands[2].within(ATOM) if operands[2:] else "0"
                return Text(f"{operands[1].within(ATOM)} ? {text.code} : {otherwise}", LOOSE) if operands[1:] else text
            case "fma":
                return spelled(Call("multiply_add" if value.dtype == torch.float32 else "__builtin_fma"), operands)
            case "cast" if value.dtype == torch.int64 and value.operands[0].detail in (floor, ceil, round_):
                # Adding zero keeps GCC from joining the two into `lfloor`, which has no vector form.
                return _cast(Text(f"{operands[0].within(SUM)} + 0", SUM, nodes), value.dtype)
            case "cast" if value.dtype.is_floating_point and value.operands[0].dtype == torch.bool:
                return _cast(_cast(operands[0], torch.int32), value.dtype)  # In one step, GCC may find no vector form.
            case "cast":
                return _cast(operands[0], value.dtype)
            case "round":
                return Text(f"from_{TYPES[value.detail]}(to_{TYPES[value.detail]}({operands[0].code}))", ATOM, nodes)
            case "apply" if self._is_chosen_by_bits(value):
                return spelled(Call("choose"), operands)
            case "apply":
                text = spelled(choose(value.detail.cpp, value.operands[-1].dtype), operands)
                return _cast(text, value.dtype) if value.dtype in _PROMOTED else text
        return super().expression(value)

    def _is_chosen_by_bits(self, value: Value) -> bool:
        """Where a branch would be mispredicted, or `?:` would mask a load, which then streams at half the speed."""
        if value.detail is not where or value.dtype != torch.float32:
            return False
        condition, *sides = value.operands
        is_of_a_load = any(x.op == "load" and len(x.operands) == 1 and x not in condition.operands for x in sides)
        return is_of_a_load or (self.may_branch and condition in self.of_data)

    def _veil(self, address: Value) -> str:
        """A term that hides a long stride. If it saw a power of two, GCC would load and shuffle all that lies between
        the lanes, which can take minutes to compile.
        """
        if not self.in_lanes or address.op != "index":
            return ""
        stride = stride_along(address.index, _axis_of(self.in_lanes))
        if not isinstance(stride, int) or abs(stride) < _FAR or stride.bit_count() > 1:
            return ""
        self.needs_zero = True
        return f" + zero * {self.atoms[self.in_lanes.counter]}"

    def extreme(self, kind: str, a: str, b: str) -> str:
        return f"{kind}imum<int64>({a}, {b})"

    def operator(self, kind: str) -> str:
        return kind[0]


def _may_be_packed(loop: For) -> bool:
    """Whether the C++ compiler may fill a vector from several of its statements, and not from one in several turns."""
    if loop.shared_by != "lanes":
        return not any(isinstance(x, For) for x in loop.body)
    apart = [x.buffer for x in loop.body if isinstance(x, Store) and stride_along(x.address.index, _axis_of(loop)) != 1]
    return len(set(apart)) < len(apart)


def _may_stay_scalar(loop: For) -> bool:
    """Whether the C++ compiler may take its turns one at a time, and so make a branch of a choice."""
    if loop.shared_by != "lanes":
        return True
    addresses = (x.operands[0] for x in loop.body if isinstance(x, Value) and x.op == "load")
    return any(x.op != "index" or stride_along(x.index, _axis_of(loop)) not in (-1, 0, 1) for x in addresses)


def _axis_of(lanes: For) -> Atom:
    """The axis that a loop in lanes walks. Its counter may only be an offset along that."""
    return getattr(lanes.body[0], "binds", None) or lanes.counter


def _stored_type(dtype: torch.dtype) -> str:
    return "uint8" if dtype == torch.bool else TYPES[dtype]


def _fetched(place: str, dtype: torch.dtype) -> Text:
    """What memory holds, as kernels compute with it."""
    if dtype == torch.bool:
        return Text(f"{place} != 0", LOOSE)
    return Text(f"from_{TYPES[dtype]}({place})" if dtype in (torch.float16, torch.bfloat16) else place)


def _cast(x: Text, dtype: torch.dtype) -> Text:
    type_ = TYPES[dtype]
    return Text(f"static_cast<{type_}>({x.code})" if " " in type_ else f"{type_}({x.code})", ATOM, x.nodes)


def _literal(value: float, dtype: torch.dtype) -> Text:
    if dtype == torch.bool:
        return Text("true" if value else "false")
    if not dtype.is_floating_point:
        code = "-9223372036854775807LL - 1" if value == -(1 << 63) else f"{value}{'LL' if dtype == torch.int64 else ''}"
        text = Text(code, LOOSE if value < 0 else ATOM)
        return _cast(text, dtype) if dtype in _PROMOTED or value == -(1 << 31) else text
    suffix = "f" if dtype == torch.float32 else ""
    held = torch.tensor(value, dtype=torch.float64).to(dtype).item()
    if math.isnan(held):
        return Text(f'__builtin_nan{suffix}("")')
    digits = f"__builtin_inf{suffix}()" if math.isinf(held) else f"{abs(float(value) if held else 0.0)!r}{suffix}"
    return Text(f"-{digits}", LOOSE) if math.copysign(1, held) < 0 else Text(digits)
