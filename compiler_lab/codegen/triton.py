"""The loop IR as Triton. One program works on one tile, and each scalar becomes a block of values.

A row that fits in one tile stays in registers, so it is read once however many reductions follow.
A longer one is swept by a loop for each phase. A kernel that also sums columns loops over a chunk of rows.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch

from compiler_lab.codegen.writer import ATOM, LOOSE, SUM, Text, Writer, spelled
from compiler_lab.ir import sizes
from compiler_lab.ir.graph import Node
from compiler_lab.ir.listing import Line
from compiler_lab.ir.loops import COLUMNS, Buffer, Loop, Scalar, Store, axis, extent, unflatten
from compiler_lab.ir.sizes import Atom, Expr, Size
from compiler_lab.ir.target import Target
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import quick
from compiler_lab.prims.reductions import COMBINE, identity
from compiler_lab.prims.spelling import Infix, choose
from compiler_lab.tile.odd_rows import GROUP, is_a_stream
from compiler_lab.tile.phases import Phase, Phases
from compiler_lab.tile.tiling import Side, Tiling

IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice"
HELPERS = {
    "maximum": "@triton.jit\ndef maximum(a, b):\n    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "@triton.jit\ndef minimum(a, b):\n    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "multiply": "@triton.jit\ndef multiply(a, b):\n    return a * b",
    # It converts a pair, of which the zero becomes the low half. So the result is a float32 with no more work.
    "as_bfloat16": "@triton.jit\ndef as_bfloat16(x):\n"
    '    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0.0;", "=r,f", [x], tl.float32, True, 1)',
    **quick.TRITON,
    "floor_mod": "@triton.jit\ndef floor_mod(a, b):\n    return (a % b + b) % b",
    "floor_div": "@triton.jit\ndef floor_div(a, b):\n    return (a - floor_mod(a, b)) // b",
}
_RESERVED = ["tl", "triton", "libdevice", "program", "start", "range", "float", "X_BLOCK", "Y_BLOCK", "R_BLOCK"]
_SMALLEST_NORMAL = 1.2e-38  # Triton takes a smaller literal for a float64.


def print_triton(
    name: str, loop: Loop, shared: Mapping[Buffer, Buffer], tiling: Tiling, wide: bool, target: Target
) -> tuple[list[str], list[Line]]:
    """The helpers that the kernel needs, and its own lines. Indices are 64-bit if `wide`."""
    printer = _Printer(name, loop, shared, tiling, wide, target)
    return [IMPORTS, *printer.used_helpers(HELPERS)], printer.lines


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


class _Printer(Writer):
    comment = "#"

    def __init__(
        self, name: str, loop: Loop, shared: Mapping[Buffer, Buffer], tiling: Tiling, wide: bool, target: Target
    ) -> None:
        parameters = [buffer for buffer in loop.buffers() if buffer not in shared]
        super().__init__(loop, parameters, [*_RESERVED, *HELPERS, name, "i", "j", "r"])
        self.pointers |= {buffer: self.pointers[owner] for buffer, owner in shared.items()}
        self.tiling, self.wide, self.target = tiling, wide, target
        self.counter_names = dict(zip(tiling.outer[::-1], "ij", strict=False))
        if tiling.reduced:
            self.counter_names[tiling.reduced] = "r"
        self.counters = {side: axis(f"_{side.name}", side.size) for side in tiling.sides}
        self.masks = {side: self.names.fresh(f"{self.counter_names[side]}_ok") for side in tiling.sides if side.ragged}
        # Each axis in terms of its side's counter. An address that walks memory in order is then that counter.
        self.axes: dict[Atom, Size] = {}
        for side, counter in self.counters.items():
            self.atoms[counter] = self.counter_names[side]
            self.axes.update(zip(side.axes, unflatten(counter.expr, [extent(x) for x in side.axes]), strict=True))
        self.spans: dict[Scalar, frozenset[Side]] = {}
        for scalar in loop.scalars:
            spanned = self._span(scalar.index, scalar.uses) if scalar.kind != "position" else self._span(0, scalar.uses)
            if scalar.kind in ("reduce", "scan") and tiling.reduced:
                spanned = frozenset(tiling.sides if scalar.kind == "scan" else tiling.outer)
            self.spans[scalar] = spanned
        self.carries: dict[Scalar, str] = {}
        self.skewed = tiling.sides[-1] if tiling.sides[-1].slack else None
        wanted = ("row", "skew", "aligned", "near", "is_inside") if self.skewed else ()
        self.skew_names = {name: self.names.fresh(name) for name in wanted}

        self.line("@triton.jit")
        with self.block(f"def {name}({', '.join([*(self.pointers[b] for b in parameters), *self.size_names])}):"):
            self._counters()
            if tiling.reduced and tiling.reduced.tiles != 1:
                self._sweeps(tiling.reduced)
            elif tiling.outer[0].chunk:
                self._chunk(*tiling.sides)
            else:
                self.define(loop.scalars)
                self._stores(loop.stores)

    # The tile.

    def _counters(self) -> None:
        tiling = self.tiling
        for side in tiling.sides:
            self.line(f"{_block(side)}: tl.constexpr = {side.block}")
        for size in self.size_names if not self.wide else ():
            self.line(f"{size} = {size}.to(tl.int32)")
        program = "tl.program_id(0)" + (".to(tl.int64)" if self.wide else "")
        if tiling.outer[0].chunk:
            self.line(f"program = {program}")
        elif self.skewed:
            self._skewed_row(self.skewed, program)
        elif len(tiling.outer) == 1:
            self._counter(tiling.outer[0], f"{program} * X_BLOCK + ")
        else:
            across = tiling.outer[1]
            tiles = (
                str(across.tiles) if isinstance(across.tiles, int) else f"tl.cdiv({self.index(across.size)}, X_BLOCK)"
            )
            self.line(f"program = {program}")
            self._counter(tiling.outer[0], f"program // {tiles} * Y_BLOCK + ")
            self._counter(across, f"program % {tiles} * X_BLOCK + ")
        if tiling.reduced and tiling.reduced.tiles == 1:
            self._counter(tiling.reduced, "")

    def _skewed_row(self, side: Side, program: str) -> None:
        rows, row, skew = self.tiling.outer[0], self.skew_names["row"], self.skew_names["skew"]
        self.line(f"{row} = {program}" + ("" if self.tiling.reduced else f" // {side.tiles}"))
        self.line(f"{skew} = {side.size} * {row} % {GROUP}")
        if self.tiling.reduced:
            self._counter(rows, f"{row} + ")
            return
        # As a number, and not a block, it makes each thread load what belongs to the row only once.
        self.line(f"{self.counter_names[rows]} = {row}")
        self._name_axes(rows)
        self.line(f"start = {program} % {side.tiles} * X_BLOCK")
        self._counter(side, "start + ")

    def _counter(self, side: Side, start: str) -> None:
        sides, name = self.tiling.sides, self.counter_names[side]
        shape = "" if len(sides) == 1 else "[:, None]" if side is sides[0] else "[None, :]"
        places = f"{start}tl.arange(0, {_block(side)}){shape}{'.to(tl.int64)' if self.wide else ''}"
        if side is self.skewed:
            row, skew, aligned, near, is_inside = self.skew_names.values()
            self.line(f"{name} = {places} - {skew}")
            self.line(f"{self.masks[side]} = ({name} >= 0) & ({name} < {side.size})")
            self.line(f"{aligned} = {side.size} * {row} // {GROUP} * {GROUP} + {places}")
            self.line(f"{near} = {aligned} < tl.cdiv({side.size} * ({row} + 1), {GROUP}) * {GROUP}")
            self.line(f"{is_inside} = (start > 0) & (start + {_block(side)} <= {side.size})")
        else:
            self.line(f"{name} = {places}")
            if side.ragged:
                end = f"(program + 1) * {side.chunk}" if side.chunk else self.index(side.size)
                self.line(f"{self.masks[side]} = {name} < {end}")
        self._name_axes(side)

    def _name_axes(self, side: Side) -> None:
        indexed = (item for item in self.loop.indexed() if not (isinstance(item, Store) and item.combine == COLUMNS))
        used = {atom for item in indexed for atom in sizes.atoms_in(self._flat(item.index))}
        for old in side.axes if len(side.axes) > 1 else ():
            value = self.axes[old]
            if isinstance(value, Expr) and value.atom in used:
                self.atoms.pop(value.atom, None)  # type: ignore[arg-type]
                text = self.index(value)
                self.line(f"{old.name} = {text[1:-1] if text.startswith('(') else text}")
                self.atoms[value.atom] = old.name  # type: ignore[index]

    def _for(self, end: str, step: str) -> str:
        hints = {"num_stages": self.tiling.stages, "loop_unroll_factor": self.tiling.unrolled}
        given = "".join(f", {name}={value}" for name, value in hints.items() if value > 1)
        return f"for start in {'tl.' * bool(given)}range(0, {end}, {step}{given}):"

    def _span(self, index: Size, scalars: Sequence[Scalar]) -> frozenset[Side]:
        """The sides of the tile along which a value varies."""
        symbols = sizes.symbols_of(index)
        own = frozenset(side for side in self.tiling.sides if not symbols.isdisjoint(side.axes))
        return own.union(*(self.spans[scalar] for scalar in scalars))

    def _flat(self, index: Size) -> Size:
        return sizes.substitute(index, self.axes)

    def _mask(self, span: frozenset[Side], extra: Scalar | None = None) -> str:
        parts = [name for side, name in self.masks.items() if side in span]
        return " & ".join(parts + ([self.texts[extra].within(ATOM)] if extra else []))

    def _pointer(self, buffer: Buffer, index: Size, has: frozenset[Side], needs: frozenset[Side]) -> str:
        terms = [self.pointers[buffer]] + ([self.index_sum(self._flat(index))] if index != 0 else [])
        return " + ".join(
            terms + [f"0 * {self.counter_names[side]}" for side in self.tiling.sides if side in needs - has]
        )

    def index_sum(self, index: Size) -> str:
        """Summed before it meets a pointer, since a part of it may be negative or out of range."""
        return self.index(index) if len(sizes.terms_of(index)) == 1 else f"({self.index(index)})"

    # Reductions.

    def _tile_of(self, scalar: Scalar) -> str:
        """The operand of a reduction as a whole tile, with the identity past the end of the row."""
        assert self.tiling.reduced
        operand = scalar.operands[0]
        code, span = self._typed(operand).code, self.spans[operand]
        if mask := self.masks.get(self.tiling.reduced):
            code = (
                f"tl.where({mask}, {code}, {self._literal(identity(scalar.detail, scalar.dtype), scalar.dtype).code})"
            )
            span |= {self.tiling.reduced}
        return (
            code
            if len(span) == 2
            else f"tl.broadcast_to({code} + tl.zeros([1, 1], {type_name(scalar.dtype)}), [X_BLOCK, R_BLOCK])"
        )

    def _collapse(self, kind: str, tile: str) -> str:
        if kind == "sum":
            return f"tl.sum({tile}, 1)[:, None]"
        return f"tl.reduce({tile}, 1, {'multiply' if kind == 'prod' else COMBINE[kind].name})[:, None]"

    def _combine(self, scalar: Scalar, a: str, b: str) -> str:
        return spelled(choose(COMBINE[scalar.detail].triton, scalar.dtype), [Text(a), Text(b)]).code

    def _sweeps(self, side: Side) -> None:
        phases = Phases(self.loop, online=True)
        for phase in phases.phases:
            self.define(phase.before)
            if phase.reductions or phase.stores:
                self._sweep(side, phase, phases.sweep(phase), phases.online)
        self._stores(phases.row_stores)

    def _sweep(self, side: Side, phase: Phase, body: list[Scalar], online: Mapping[Scalar, Scalar]) -> None:
        self.carries = {x: self.names.fresh("carry") for x in body if x.kind == "scan"}
        partials = {x: self.names.fresh(f"{self.variable(x)}_so_far") for x in phase.reductions}
        for scalar, name in (partials | self.carries).items():
            start = self._number(identity(scalar.detail, scalar.dtype))
            width = "R_BLOCK" if scalar in partials else "1"
            self.line(f"{name} = tl.full([X_BLOCK, {width}], {start}, {type_name(scalar.dtype)})", scalar.node)
        with self.block(self._for(self.index(side.size + side.slack), "R_BLOCK")):
            self._counter(side, "start + ")
            self.define(body)
            for scalar in (x for x in partials if x in online):
                self._add_online(scalar, partials[scalar], online[scalar], partials[online[scalar]])
            for scalar, name in partials.items():
                if scalar not in online:
                    self.line(f"{name} = {self._combine(scalar, name, self._tile_of(scalar))}", scalar.node)
            for scalar, name in self.carries.items():
                whole = self._collapse(scalar.detail, self._tile_of(scalar))
                self.line(f"{name} = {self._combine(scalar, name, whole)}", scalar.node)
            self._stores(phase.stores)
        for scalar, name in partials.items():
            if largest := online.get(scalar):
                name += f" * {self._exp_like(scalar, f'{partials[largest]} - {self.texts[largest].code}')}"
            self.texts[scalar] = Text(self.assign(scalar, Text(self._collapse(scalar.detail, name)), (scalar.node,)))

    def _add_online(self, total: Scalar, total_so_far: str, largest: Scalar, largest_so_far: str) -> None:
        """Of the sum so far and the new term, the one with the smaller maximum is rescaled."""
        value, ratio, nodes = self.names.fresh("value"), self.names.fresh("ratio"), (total.node, total.operands[0].node)
        self.line(f"{value} = {self._tile_of(largest)}", largest.node)
        apart = self._exp_like(total, f"-tl.abs({value} - {largest_so_far})")
        self.line(f'{ratio} = tl.where({value} == float("-inf"), 0.0, {apart})', *nodes)
        rescaled, added = f"tl.fma({total_so_far}, {ratio}, 1.0)", f"{total_so_far} + {ratio}"
        self.line(f"{total_so_far} = tl.where({value} > {largest_so_far}, {rescaled}, {added})", *nodes)

    def _exp_like(self, total: Scalar, operand: str) -> str:
        return spelled(choose(total.operands[0].detail.triton, total.dtype), [Text(operand)]).code

    def _chunk(self, rows: Side, row: Side) -> None:
        summed = [store for store in self.loop.stores if store.combine == COLUMNS]
        sums = {store: self.names.fresh("column_sums") for store in summed}
        self.define([x for x in self.loop.scalars if rows not in self.spans[x]])
        for store, name in sums.items():
            self.line(f"{name} = tl.zeros([X_BLOCK, R_BLOCK], {type_name(store.value.dtype)})", store.node)
        with self.block(self._for(str(rows.chunk), "X_BLOCK")):
            self._counter(rows, f"program * {rows.chunk} + start + ")
            # Few programs run at once, so all loads are under way before a reduction makes the warps wait.
            body = [x for x in self.loop.scalars if rows in self.spans[x]]
            self.define(sorted(body, key=lambda x: x.kind != "load" or bool(x.uses)))
            for store, name in sums.items():
                term = self._typed(store.value)
                code = f"tl.where({self.masks[rows]}, {term.code}, 0)" if rows.ragged else term.code
                self.line(f"{name} += {code}", store.node, *term.nodes)
            self._stores([store for store in self.loop.stores if store not in sums])
        program = axis("_program", rows.tiles)
        self.atoms[program] = "program"
        for store, name in sums.items():
            address = sizes.substitute(self._flat(store.index), {self.counters[rows]: program.expr * rows.chunk})
            assert store.buffer is not None
            pointer, mask = self.pointers[store.buffer], f", {self.masks[row]}" if row.ragged else ""
            self.line(f"tl.store({pointer} + {self.index_sum(address)}, tl.sum({name}, 0)[None, :]{mask})", store.node)

    # Statements and expressions.

    def _stores(self, stores: Sequence[Store]) -> None:
        for store in stores:
            has = self._span(store.index, store.positions)
            span = has | self.spans[store.value] | frozenset(self.tiling.outer)
            value, mask = self._typed(store.value), self._mask(span)
            if store.buffer is None:
                condition = f"{value.within(ATOM)} | ~({mask})" if mask else value.code
                self.line(f"tl.device_assert({condition}, {store.node.args[1]!r})", store.node, *value.nodes)
                continue
            code = f"{value.within(ATOM)}.to(tl.uint8)" if store.value.dtype == torch.bool else value.code
            if self.skewed and is_a_stream(store, self.loop):
                self._store_aligned(
                    store, f"{self.pointers[store.buffer]} + {self.skew_names['aligned']}, {code}", mask
                )
                continue
            arguments = ", ".join([self._pointer(store.buffer, store.index, has, span), code] + [mask] * bool(mask))
            atomic = f'tl.atomic_{store.combine.replace("sum", "add")}({arguments}, sem="relaxed")'
            statement = atomic if store.combine else f"tl.store({arguments})"
            self.line(statement, store.node, *value.nodes)

    def _store_aligned(self, store: Store, arguments: str, mask: str) -> None:
        """A mask that may change within a group makes a store narrow, so only a row's end tiles have one."""
        nodes = (store.node, *self.texts[store.value].nodes)
        with self.block(f"if {self.skew_names['is_inside']}:"):
            self.line(f"tl.store({arguments})", *nodes)
        with self.block("else:"):
            self.line(f"tl.store({arguments}, {mask})", *nodes)

    def assign(self, scalar: Scalar, text: Text, nodes: tuple[Node, ...]) -> str:
        self.line(f"{self.variable(scalar)} = {text.code}", *nodes)
        return self.variable(scalar)

    def expression(self, scalar: Scalar) -> Text:
        if scalar.kind == "apply":
            return self._apply(scalar)
        x = self._typed(scalar.operands[0]) if scalar.operands else Text("")
        match scalar.kind:
            case "constant":
                return self._literal(scalar.detail, scalar.dtype)
            case "index" if isinstance(flat := self._flat(scalar.index), Expr):
                return Text(f"{self.index_operand(flat)}.to(tl.int64)")
            case "test":
                return Text(self.test(self._flat(scalar.index)), LOOSE)
            case "position":
                (symbol,) = sizes.symbols_of(scalar.index)
                clamped = self.extreme("min", self.extreme("max", x.code, "0"), self.index(extent(symbol) - 1))
                return Text(clamped + ("" if self.wide else ".to(tl.int32)"), ATOM, x.nodes)
            case "load":
                return self._load(scalar)
            case "cast" if scalar.dtype == torch.bool:
                return Text(f"{x.within(SUM)} != 0", LOOSE, x.nodes)
            case "cast":
                return Text(f"{x.within(ATOM)}.to({type_name(scalar.dtype)})", ATOM, x.nodes)
            case "round" if scalar.detail == torch.bfloat16 and self.target.has_bfloat16:
                return Text(f"as_bfloat16({x.code})", ATOM, x.nodes)
            case "round":
                return Text(f"{x.within(ATOM)}.to({type_name(scalar.detail)}).to(tl.float32)", ATOM, x.nodes)
            case "reduce":
                return Text(self._collapse(scalar.detail, self._tile_of(scalar)), ATOM, x.nodes)
            case "scan":
                code = f"tl.cum{scalar.detail}({self._tile_of(scalar)}, 1)"
                if scalar.detail in ("max", "min"):
                    code = f"tl.associative_scan({self._tile_of(scalar)}, 1, {COMBINE[scalar.detail].name})"
                return Text(self._combine(scalar, self.carries[scalar], code) if self.carries else code, LOOSE, x.nodes)
        raise AssertionError(f"cannot print the {scalar.kind} {scalar.node}")

    def _load(self, scalar: Scalar) -> Text:
        span, dtype = self.spans[scalar], scalar.detail.type.dtype
        pointer = self._pointer(scalar.detail, scalar.index, self._span(scalar.index, scalar.operands), span)
        mask = self._mask(span, scalar.mask)
        if self.skewed and is_a_stream(scalar, self.loop):
            pointer, mask = f"{self.pointers[scalar.detail]} + {self.skew_names['aligned']}", self.skew_names["near"]
        code = f"tl.load({pointer}, {mask})" if mask else f"tl.load({pointer})"
        return Text(code + (" != 0" if dtype == torch.bool else "" if dtype == scalar.dtype else ".to(tl.float32)"))

    def _apply(self, scalar: Scalar) -> Text:
        """A bare literal takes its type from the other operand of an operator, but not from that of a function."""
        dtype = scalar.operands[-1].dtype
        spelling = choose(scalar.detail.triton, dtype)
        adapts = isinstance(spelling, Infix) or (dtype == torch.float32 and scalar.detail in _TAKE_LITERALS)
        adapts &= any(x.kind != "constant" and x.dtype == dtype for x in scalar.operands)
        return spelled(spelling, [self.texts[x] if adapts else self._typed(x) for x in scalar.operands])

    def _typed(self, scalar: Scalar) -> Text:
        if scalar.kind == "constant" and not self.texts[scalar].code.startswith("tl."):
            return Text(f"tl.full([], {self._number(scalar.detail)}, {type_name(scalar.dtype)})")
        return self.texts[scalar]

    def _literal(self, value: float, dtype: torch.dtype) -> Text:
        if dtype == torch.float32:
            held = torch.tensor(value, dtype=torch.float64).to(dtype).item()
            value = value if held and math.isfinite(held) else held
        if isinstance(value, float) and value == 0 and math.copysign(1, value) < 0:  # Triton drops the sign.
            integer = f"tl.full([], {-(1 << dtype.itemsize * 8 - 1)}, tl.int{dtype.itemsize * 8})"
            return Text(f"{integer}.to({type_name(dtype)}, bitcast=True)")
        is_plain = (
            dtype == torch.float32 and not 0 < abs(value) < _SMALLEST_NORMAL and not 3.4e38 < abs(value) < math.inf
        )
        if is_plain or (dtype in (torch.int32, torch.int64) and abs(value) < 1 << 31):
            return Text(self._number(value), LOOSE if value < 0 and math.isfinite(value) else ATOM)
        return Text(f"tl.full([], {self._number(value)}, {type_name(dtype)})")

    def _number(self, value: float) -> str:
        return repr(value + 0) if abs(value) < math.inf else f'float("{value}")'

    def extreme(self, kind: str, a: str, b: str) -> str:
        return f"tl.{kind}imum({a}, {b})"


_TAKE_LITERALS = (e.where, e.maximum, e.minimum, e.div)


def _block(side: Side) -> str:
    return f"{side.name.upper()}_BLOCK"
