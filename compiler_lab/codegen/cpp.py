"""The loop IR as C++: OpenMP threads share the outer loops, and the innermost loop is vectorised.

The innermost loop is the one that walks memory. In a reduction along rows that is the reduced axis. In
one along columns it is an outer axis, a block of which advances together as lanes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch

from compiler_lab.codegen.cpp_helpers import HELPERS
from compiler_lab.codegen.writer import ATOM, LOOSE, SUM, Text, Writer, spelled
from compiler_lab.ir.graph import Node
from compiler_lab.ir.listing import Line
from compiler_lab.ir.loops import COLUMNS, Buffer, Loop, Scalar, Store, dot, extent, stride_along, volume
from compiler_lab.ir.sizes import Atom, Size, hint, split, surely_nonnegative, surely_within
from compiler_lab.ir.strides import row_major
from compiler_lab.prims.elementwise import HEAVY, ceil, floor, round_
from compiler_lab.prims.reductions import COMBINE, identity
from compiler_lab.prims.spelling import choose
from compiler_lab.tile.access import reduces_columns, transposed_axis
from compiler_lab.tile.phases import Phase, Phases, used_by, varying_along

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
    "char8_t char16_t char32_t linux unix i386 HAVE_LIBMVEC threads failed lane zero"
)

_WORTH_THREADS = 100_000  # Operations. Below this, waking the threads takes longer than the work.
_TILE, _LANES, _STRETCH, _MOST_STAGED = (32, 256), 256, 4096, 4
_PADDING = 16  # After each row of a tile, so that rows do not evict each other from the cache.
_LONGEST_FLOAT_SUM = {False: 8192, True: 256}  # Along rows, and along columns. Longer ones add up in double.
_LONGEST_PART = 1024  # Of a sum over several axes, whose innermost loop adds up in float and the rest in double.
_MOST_KEPT = 32768  # Elements of a row that are remembered from one sweep to the next.


def print_cpp(name: str, loop: Loop, shared: Mapping[Buffer, Buffer]) -> tuple[list[str], list[Line]]:
    """The helpers that the kernel needs, and its own lines. `shared` maps a buffer to another whose memory it takes."""
    printer = _Printer(name, loop, shared)
    return printer.used_helpers(HELPERS), printer.lines


class _Printer(Writer):
    comment = "//"

    def __init__(self, name: str, loop: Loop, shared: Mapping[Buffer, Buffer]) -> None:
        parameters = [buffer for buffer in loop.buffers() if buffer not in shared]
        super().__init__(loop, parameters, [*_KEYWORDS.split(), *HELPERS, name])
        self.pointers |= {buffer: self.pointers[owner] for buffer, owner in shared.items()}
        self.phases, self.columns = Phases(loop), reduces_columns(loop)
        self.checks = any(store.buffer is None for store in loop.stores)
        self.ordered = _ordered_axes(loop)
        self.blocks: dict[Atom, tuple[str, int]] = {}  # An axis cut into blocks -> where the block starts, its size.
        self.along_lanes = varying_along(loop, loop.outer[-1:])
        self.per_lane: set[Scalar] = set()
        self.staged: dict[Scalar, str] = {}

        written = {self.pointers[store.buffer] for store in loop.stores if store.buffer}
        declared = [
            f"{'' if self.pointers[b] in written else 'const '}{_stored_type(b)}* __restrict {self.pointers[b]}"
            for b in parameters
        ]
        declared += [f"int64 {size}" for size in (*self.size_names, "threads")]
        with self.block(f'extern "C" int {name}('):
            for position, parameter in enumerate(declared, 1):
                self.line(parameter + ("," if position < len(declared) else ""))
        with self.block(") {", "}"):
            if self.checks:
                self.line("int failed = 0;")
            if any(scalar.kind == "position" for scalar in loop.scalars):
                self.line("const int64 zero = hidden_zero();")
            self._reduction() if loop.reduced else self._pointwise()
            self.line(f"return {'failed' if self.checks else 0};")

    # Loops.

    def _pointwise(self) -> None:
        outer = self.loop.outer
        tiled = None if self.ordered else transposed_axis(self.loop)
        if tiled:
            self._cut({tiled: _TILE[0], outer[-1]: _TILE[1]})
        elif outer and hint(volume(outer[:-1])) < 64 and hint(extent(outer[-1])) > _STRETCH and not self.ordered:
            self._cut({outer[-1]: _STRETCH})
        within = [axis for axis in (tiled, *outer[-1:]) if axis]
        with self._shared_loops([axis for axis in outer if axis not in within]):
            if tiled:
                self._stage(tiled, outer[-1])
            varying = self.along_lanes
            with self._loops(within[:-1], vectorised=False):
                self.define([x for x in self.loop.scalars if x not in varying])
                with self._loops(within[-1:], vectorised=self.ordered.isdisjoint(within)):
                    self.define([x for x in self.loop.scalars if x in varying])
                    self._stores(self.loop.stores)

    def _stage(self, down: Atom, across: Atom) -> None:
        """Copy the tiles that lie the other way round to the stack, turned, so that the loops read them in order."""
        loads = [x for x in self.loop.scalars if x.kind == "load" and not x.uses and stride_along(x.index, down) == 1]
        turned = {x: step for x in loads if (step := stride_along(x.index, across)) and hint(step) > 2}
        starts = {axis: self.blocks[axis][0] for axis in (down, across)}
        lengths = [
            str(size) if extent(axis) % size == 0 else f"{start}_end - {start}"
            for axis, (start, size) in self.blocks.items()
        ]
        for load, step in list(turned.items())[:_MOST_STAGED]:
            tile = self.names.fresh(f"{self.variable(load)}_tile")
            corner = f"&{self.pointers[load.detail]}[{self.index(load.index, starts)}]"
            self.line(f"{_stored_type(load.detail)} {tile}[{_TILE[0]}][{_TILE[1] + _PADDING}];")
            self.line(f"load_turned({', '.join([tile, corner, self.index(step), *lengths])});", load.node)
            self.staged[load] = tile + "".join(f"[{axis.name} - {start}]" for axis, start in starts.items())

    def _reduction(self) -> None:
        outer, phases = self.loop.outer, self.phases
        if self.columns:
            rest = hint(volume(outer[:-1]))
            self._cut({outer[-1]: _LANES if rest * hint(extent(outer[-1])) >= 8 * _LANES else _LANES // 4})
        with self._shared_loops(outer[:-1] if self.columns else outer):
            kept: list[Scalar] = []
            for position, phase in enumerate(phases.phases):
                self._once_a_row(
                    phase.before, phases.row_stores if phase is phases.phases[-1] and not phase.stores else []
                )
                if phase.reductions or phase.stores:
                    kept += self._sweep(phase, kept, phases.phases[position + 1 :])
            if phases.phases[-1].stores:
                self._once_a_row([], phases.row_stores)

    def _cut(self, sizes: dict[Atom, int]) -> None:
        self.blocks = {axis: (self.names.fresh(f"{axis.name}_block"), size) for axis, size in sizes.items()}

    @contextmanager
    def _shared_loops(self, axes: Sequence[Atom]) -> Iterator[None]:
        """The loops that threads share: over `axes`, then over the blocks."""
        heads = [self._head(axis) for axis in axes]
        for axis, (start, size) in self.blocks.items():
            heads.append(f"for (int64 {start} = 0; {start} < {self.index(extent(axis))}; {start} += {size}) {{")
        points = volume((*self.loop.outer, *self.loop.reduced))
        cost = sum(x.detail.cost if x.kind == "apply" else 1 for x in self.loop.scalars)
        shared = next((position for position, axis in enumerate(axes) if axis in self.ordered), len(heads))
        if shared and (not isinstance(points, int) or points * cost > _WORTH_THREADS):
            clauses = [f"collapse({shared})"] * (shared > 1) + ["reduction(| : failed)"] * self.checks
            if not isinstance(points, int):
                clauses.append(f"if({self.index(points)} > {_WORTH_THREADS // cost})")
            self.line(" ".join(["#pragma omp parallel for num_threads(threads)", *clauses]))
        with ExitStack() as stack:
            for head in heads:
                stack.enter_context(self.block(head, "}"))
            for axis, (start, size) in self.blocks.items():
                if extent(axis) % size != 0:
                    end = self.extreme("min", f"{start} + {size}", self.index(extent(axis)))
                    self.line(f"const int64 {start}_end = {end};")
            yield

    def _head(self, axis: Atom) -> str:
        start, end = "0", self.index(extent(axis))
        if axis in self.blocks:
            start, size = self.blocks[axis]
            end = f"{start} + {size}" if extent(axis) % size == 0 else f"{start}_end"
        return f"for (int64 {axis.name} = {start}; {axis.name} < {end}; {axis.name}++) {{"

    @contextmanager
    def _loops(
        self, axes: Sequence[Atom], vectorised: bool = True, clauses: Sequence[str] = (), before: Sequence[Scalar] = ()
    ) -> Iterator[None]:
        """`before` are defined just outside the innermost loop."""
        with ExitStack() as stack:
            for axis in axes:
                if axis is axes[-1]:
                    self.define(before)
                if vectorised and axis is axes[-1]:
                    self.line(" ".join(["#pragma omp simd", *clauses, *["reduction(| : failed)"] * self.checks]))
                stack.enter_context(self.block(self._head(axis), "}"))
            if self.columns:
                self.line(f"const int64 lane = {axes[-1].name} - {self.blocks[axes[-1]][0]};")
            yield

    def _once_a_row(self, scalars: list[Scalar], stores: list[Store]) -> None:
        if not self.columns:
            self.define(scalars)
            self._stores(stores)
            return
        self.define([x for x in scalars if x not in self.along_lanes])
        scalars = [x for x in scalars if x in self.along_lanes]
        later = {x for item in self.loop.indexed() if item not in (*scalars, *stores) for x in item.uses}
        for scalar in scalars:
            if scalar in later:
                self._declare_lanes(scalar, TYPES[scalar.dtype])
        if stores or scalars:
            with self._loops(self.loop.outer[-1:]):
                self.define(scalars)
                self._stores(stores)

    def _declare_lanes(self, scalar: Scalar, type_: str) -> None:
        self.per_lane.add(scalar)
        self.line(f"{type_} {self.variable(scalar)}[{self.blocks[self.loop.outer[-1]][1]}];")

    def _sweep(self, phase: Phase, kept: list[Scalar], later: list[Phase]) -> list[Scalar]:
        """One pass over the reduced axes. Returns what it remembers for later ones."""
        body = self.phases.sweep(phase, kept)
        running = [*phase.reductions, *(scalar for scalar in body if scalar.kind == "scan")]
        remembered = self._worth_keeping(body, kept, later)
        arrays = {scalar: self.names.fresh(f"{self.variable(scalar)}_row") for scalar in remembered}
        for scalar, array in arrays.items():
            self.line(f"{TYPES[scalar.dtype]} {array}[{volume(self.loop.reduced)}];")
        flags = self._start(running)
        parts = {x: self.names.fresh(f"{self.variable(x)}_part") for x in phase.reductions if self._has_parts(x)}

        clauses = [f"reduction({_OPERATORS[x.detail]} : {parts.get(x, self.variable(x))})" for x in phase.reductions]
        clauses += [f"reduction(| : {flag})" for flag in flags.values()]
        clauses = [] if self.columns else clauses
        row = self.loop.reduced
        place = self.index(dot([x.expr for x in row], row_major([extent(x) for x in row])))
        axes = [*self.loop.reduced, *self.loop.outer[-1:] * self.columns]
        alike = [x for x in body if self.columns and x not in self.along_lanes]
        vectorised = self.columns or running == phase.reductions
        with self._in_parts(axes, parts) as inner, self._loops(inner, vectorised, clauses, alike):
            self.define([x for x in body if x not in alike])
            for scalar in phase.reductions:
                self._accumulate(scalar, flags.get(scalar), parts.get(scalar))
            for scalar, array in arrays.items():
                self.line(f"{array}[{place}] = {self.texts[scalar].code};", scalar.node)
            self._stores(phase.stores)

        for scalar, flag in flags.items():
            self.line(f"if ({flag}) {self.variable(scalar)} = {_literal(math.nan, scalar.dtype).code};", scalar.node)
        self.texts |= {scalar: self._accumulated(scalar) for scalar in phase.reductions}
        self.texts |= {scalar: Text(f"{array}[{place}]") for scalar, array in arrays.items()}
        return remembered

    def _worth_keeping(self, body: list[Scalar], kept: list[Scalar], later: list[Phase]) -> list[Scalar]:
        """The costly values of this sweep that a later one would compute again."""
        length = volume(self.loop.reduced)
        if self.columns or not isinstance(length, int) or length > _MOST_KEPT:
            return []
        costly = [x for x in body if x.kind == "apply" and x.detail.cost >= HEAVY]
        again = {x for phase in later for x in used_by([*self.phases.sweep(phase, kept + costly), *phase.stores])}
        chosen = [x for x in costly if x in again][: max(4 - len(kept), 0)]
        self.keep_named(chosen)
        return chosen

    # Accumulators.

    def _accumulator_dtype(self, scalar: Scalar) -> torch.dtype:
        length = volume(self.loop.reduced)
        is_long = not isinstance(length, int) or length > _LONGEST_FLOAT_SUM[self.columns]
        is_serial = scalar.kind == "scan" or self._has_many_rows()
        return torch.float64 if _is_float_sum(scalar) and (is_long or is_serial) else scalar.dtype

    def _has_many_rows(self) -> bool:
        """After each row its lanes join the total one by one, which in float would round as a serial sum does."""
        return not self.columns and len(self.loop.reduced) > 1

    def _has_parts(self, scalar: Scalar) -> bool:
        length = extent(self.loop.reduced[-1])
        return _is_float_sum(scalar) and self._has_many_rows() and isinstance(length, int) and length <= _LONGEST_PART

    @contextmanager
    def _in_parts(self, axes: Sequence[Atom], parts: Mapping[Scalar, str]) -> Iterator[Sequence[Atom]]:
        """The loops that add up `parts`, if there are any. Yields the axes that are left to loop over."""
        if not parts:
            yield axes
            return
        with self._loops(axes[:-1], vectorised=False):
            for scalar, part in parts.items():
                self.line(f"float {part} = 0.0f;", scalar.node)
            yield axes[-1:]
            for scalar, part in parts.items():
                self.line(f"{self.variable(scalar)} += {part};", scalar.node)

    def _start(self, running: list[Scalar]) -> dict[Scalar, str]:
        """Declare the accumulators. OpenMP's maximum ignores NaN, so each of those gets a flag beside it."""
        starts = {x: _literal(identity(x.detail, x.dtype), self._accumulator_dtype(x)).code for x in running}
        for scalar in running:
            self.rename(scalar)
        if self.columns and running:
            for scalar in running:
                self._declare_lanes(scalar, TYPES[self._accumulator_dtype(scalar)])
            with self.block(f"for (int lane = 0; lane < {self.blocks[self.loop.outer[-1]][1]}; lane++) {{", "}"):
                for scalar in running:
                    self.line(f"{self.variable(scalar)}[lane] = {starts[scalar]};", scalar.node)
            return {}
        flags = {}
        for scalar in running:
            self.line(
                f"{TYPES[self._accumulator_dtype(scalar)]} {self.variable(scalar)} = {starts[scalar]};", scalar.node
            )
            if scalar.kind == "reduce" and scalar.detail in ("max", "min") and scalar.dtype.is_floating_point:
                flags[scalar] = self.names.fresh("saw_nan")
                self.line(f"int {flags[scalar]} = 0;", scalar.node)
        return flags

    def _place(self, scalar: Scalar) -> str:
        return self.variable(scalar) + ("[lane]" if scalar in self.per_lane else "")

    def _accumulated(self, scalar: Scalar) -> Text:
        return Text(
            self._place(scalar) if self._accumulator_dtype(scalar) == scalar.dtype else f"float({self._place(scalar)})"
        )

    def _accumulate(self, scalar: Scalar, flag: str | None = None, part: str | None = None) -> None:
        target, term = part or self._place(scalar), self.texts[scalar.operands[0]]
        if scalar.detail in ("sum", "prod"):
            self.line(f"{target} {_OPERATORS[scalar.detail]}= {term.code};", scalar.node, *term.nodes)
        elif self.columns or scalar.kind == "scan":
            self.line(f"{target} = {COMBINE[scalar.detail].name}({target}, {term.code});", scalar.node, *term.nodes)
        else:
            value, sign = term.within(ATOM), ">" if scalar.detail == "max" else "<"
            self.line(f"{target} = {value} {sign} {target} ? {value} : {target};", scalar.node, *term.nodes)
            if flag:
                self.line(f"{flag} |= {value} != {value};", scalar.node)

    # Statements and expressions.

    def _stores(self, stores: Sequence[Store]) -> None:
        for store in stores:
            value = self.texts[store.value]
            if store.buffer is None:
                self.line(f"failed |= !{value.within(ATOM)};", store.node, *value.nodes)
                continue
            dtype = store.buffer.type.dtype
            code = value.code if dtype == store.value.dtype else f"to_{TYPES[dtype]}({value.code})"
            place = f"{self.pointers[store.buffer]}[{self.index(store.index)}]"
            if store.combine in ("max", "min"):
                code = f"{COMBINE[store.combine].name}({place}, {code})"
            elif store.combine == COLUMNS:
                code = (
                    f"({' + '.join(axis.name for axis in self.loop.chunk_axes())} ? {place} : 0) + {value.within(ATOM)}"
                )
            self.line(f"{place} {'+=' if store.combine == 'sum' else '='} {code};", store.node, *value.nodes)

    def assign(self, scalar: Scalar, text: Text, nodes: tuple[Node, ...]) -> str:
        if scalar.kind == "scan":
            return text.code
        declaration = "" if scalar in self.per_lane else f"const {TYPES[scalar.dtype]} "
        self.line(f"{declaration}{self._place(scalar)} = {text.code};", *nodes)
        return self._place(scalar)

    def expression(self, scalar: Scalar) -> Text:
        operands = [self.texts[x] for x in scalar.operands]
        nodes = operands[0].nodes if operands else ()
        match scalar.kind:
            case "constant":
                return _literal(scalar.detail, scalar.dtype)
            case "index":
                return Text(self.index(scalar.index), SUM)
            case "test":
                return Text(self.test(scalar.index), LOOSE)
            case "position":
                (symbol,) = scalar.index.symbols  # type: ignore[union-attr]
                last = self.index(extent(symbol) - 1)
                return Text(self.extreme("min", self.extreme("max", operands[0].code, "zero"), last), ATOM, nodes)
            case "load":
                return self._load(scalar)
            case "cast" if scalar.dtype == torch.int64 and scalar.operands[0].detail in (floor, ceil, round_):
                # Adding zero keeps GCC from joining the two into `lfloor`, which has no vector form.
                return _cast(Text(f"{operands[0].within(SUM)} + 0", SUM, nodes), scalar.dtype)
            case "cast":
                return _cast(operands[0], scalar.dtype)
            case "round":
                return Text(f"from_{TYPES[scalar.detail]}(to_{TYPES[scalar.detail]}({operands[0].code}))", ATOM, nodes)
            case "scan":
                self._accumulate(scalar)
                return self._accumulated(scalar)
        text = spelled(choose(scalar.detail.cpp, scalar.operands[-1].dtype), operands)
        return _cast(text, scalar.dtype) if scalar.dtype in _PROMOTED else text

    def _load(self, scalar: Scalar) -> Text:
        dtype = scalar.detail.type.dtype
        code = self.staged.get(scalar) or f"{self.pointers[scalar.detail]}[{self.index(scalar.index)}]"
        code = (
            f"{code} != 0" if dtype == torch.bool else code if dtype == scalar.dtype else f"from_{TYPES[dtype]}({code})"
        )
        if scalar.mask:
            return Text(f"{self.texts[scalar.mask].within(ATOM)} ? {code} : 0", LOOSE)
        return Text(code, LOOSE)

    def extreme(self, kind: str, a: str, b: str) -> str:
        return f"{kind}imum<int64>({a}, {b})"

    def operator(self, kind: str) -> str:
        return kind[0]


_OPERATORS = {"sum": "+", "prod": "*", "max": "max", "min": "min"}
_PROMOTED = (torch.uint8, torch.int8, torch.int16)  # C++ computes these as int.


def _ordered_axes(loop: Loop) -> set[Atom]:
    """Those along which two points of a scatter may write to one address, and so must take turns."""

    def keeps_apart(address: Size, along: Atom) -> bool:
        if not (stride := stride_along(address, along)) or not surely_nonnegative(stride):
            return False
        _, inner = split(address - stride * along.expr, stride * extent(along))
        return surely_within(inner, stride)

    scatters = [store.index for store in loop.stores if store.positions or store.combine]
    return {axis for axis in loop.outer if not all(keeps_apart(address, axis) for address in scatters)}


def _is_float_sum(scalar: Scalar) -> bool:
    return scalar.dtype == torch.float32 and scalar.detail == "sum"


def _stored_type(buffer: Buffer) -> str:
    return "uint8" if buffer.type.dtype == torch.bool else TYPES[buffer.type.dtype]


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
