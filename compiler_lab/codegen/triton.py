"""Tiles as Triton. A block of values is one of Triton's tensors, and the grid is its own."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from compiler_lab.ir.listing import Line
from compiler_lab.ir.loops import Buffer
from compiler_lab.ir.tiles import Check, For, Program, Store, Value, Variable
from compiler_lab.prims import elementwise as e
from compiler_lab.prims import quick
from compiler_lab.prims.reductions import COMBINE
from compiler_lab.prims.spelling import Call, Infix, choose
from compiler_lab.tile.writer import ATOM, LOOSE, PRODUCT, SUM, Text, Writer, spelled

IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice"
HELPERS = {
    "maximum": "@triton.jit\ndef maximum(a, b):\n    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "@triton.jit\ndef minimum(a, b):\n    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)",
    "multiply": "@triton.jit\ndef multiply(a, b):\n    return a * b",
    # It converts a pair, of which the zero becomes the low half. So the result is a float32 with no more work.
    "as_bfloat16": "@triton.jit\ndef as_bfloat16(x):\n"
    '    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0.0;", "=r,f", [x], tl.float32, True, 1)',
    # Unlike a broadcast, this keeps the copies of an element in its own thread.
    "doubled": "@triton.jit\ndef doubled(x, times: tl.constexpr):\n"
    "    for _ in tl.static_range(times):\n        x = tl.interleave(x, x)\n    return x",
    # From 2^23 on, a float's last bits count in ones. The GPU's own conversion of a byte runs at an eighth of the rate.
    "from_a_byte": "@triton.jit\ndef from_a_byte(x):\n"
    "    return (x.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - 12582912.0",
    **quick.TRITON,
    "floor_mod": "@triton.jit\ndef floor_mod(a, b):\n    return (a % b + b) % b",
    "floor_div": "@triton.jit\ndef floor_div(a, b):\n    return (a - floor_mod(a, b)) // b",
}
_RESERVED = ["tl", "triton", "libdevice", "range", "float"]
_SMALLEST_NORMAL = 1.2e-38  # Triton takes a smaller literal for a float64.
_TAKE_LITERALS = (e.where, e.maximum, e.minimum, e.div)
_KEPT_DIMENSION = ("[None, :]", "[:, None]")


def print_triton(
    name: str, program: Program, shared: Mapping[Buffer, Buffer], has_bfloat16: bool
) -> tuple[list[str], list[Line]]:
    """The helpers that the kernel needs, and its own lines."""
    printer = _Printer(name, program, shared, has_bfloat16)
    return [IMPORTS, *printer.used_helpers(HELPERS)], printer.lines


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


class _Printer(Writer):
    quotes_source = True
    waits = "tl.extra.cuda.gdc_wait()  # For the kernel before, which may still be running."

    def __init__(self, name: str, program: Program, shared: Mapping[Buffer, Buffer], has_bfloat16: bool) -> None:
        super().__init__(program, shared, [*_RESERVED, *HELPERS, name])
        self.has_bfloat16 = has_bfloat16
        self.line("@triton.jit")
        with self.block(f"def {name}({', '.join([*(self.pointers[b] for b in self.parameters), *self.size_names])}):"):
            for size in self.size_names if program.index_dtype != torch.int64 else ():
                self.line(f"{size} = {size}.to({type_name(program.index_dtype)})")
            self.write(program.body)

    # Statements.

    def definition(self, name: str, value: Value, code: str) -> str:
        return f"{name} = {code}"

    def declaration(self, name: str, variable: Variable) -> str:
        assert variable.initial is not None
        return f"{name} = {self._typed(variable.initial).code}"

    def loop(self, statement: For) -> None:
        hints = {"num_stages": statement.stages, "loop_unroll_factor": statement.unrolled}
        given = "".join(f", {name}={value}" for name, value in hints.items() if value > 1)
        given += ", flatten=True" * statement.is_flat
        bounds = ", ".join(self.index(x).code for x in (statement.start, statement.end, statement.step))
        self.write_loop(statement, f"for {self.counter(statement)} in {'tl.' * bool(given)}range({bounds}{given}):")

    def store(self, statement: Store) -> None:
        value = self._typed(statement.value)
        value = (
            Text(f"{value.within(ATOM)}.to(tl.uint8)", ATOM, value.nodes)
            if statement.value.dtype == torch.bool
            else value
        )
        arguments = [self._pointer(statement.buffer, statement.address), value]
        arguments += [self.operand(statement.mask)] if statement.mask else []
        function = f"tl.atomic_{statement.combine.replace('sum', 'add')}" if statement.combine else "tl.store"
        text = spelled(Call(function), arguments + [Text('sem="relaxed"')] * bool(statement.combine))
        self.line(text.code, statement.node, *text.nodes)

    def check(self, statement: Check) -> None:
        value = self._typed(statement.value)
        self.line(f"tl.device_assert({value.code}, {statement.message!r})", statement.node, *value.nodes)

    def _pointer(self, buffer: Buffer, address: Value) -> Text:
        """An index is summed before it meets a pointer, since a part of it may be negative or out of range."""
        if address.op == "constant" and not address.shape and address.detail == 0:
            return Text(self.pointers[buffer])
        return Text(f"{self.pointers[buffer]} + {self.operand(address).within(PRODUCT)}", SUM)

    # Expressions.

    def expression(self, value: Value) -> Text:
        if value.op == "apply":
            return self._apply(value)
        if value.op == "load":
            return self._load(value)
        x = self._typed(value.operands[0]) if value.operands else Text("")
        match value.op:
            case "constant":
                return self._full(value) if value.shape else self._literal(value.detail, value.dtype)
            case "program":
                return Text("tl.program_id(0)")
            case "lanes":
                placed = _KEPT_DIMENSION[1 - value.detail] if len(value.shape) > 1 else ""
                return Text(f"tl.arange(0, {value.shape[value.detail]}){placed}")
            case "descriptor":
                buffer, start, shape, strides = value.detail
                first = self.pointers[buffer] + f" + {start}" * bool(start)
                return Text(f"tl.make_tensor_descriptor({first}, {list(shape)}, {list(strides)}, {list(value.shape)})")
            case "fetch":
                descriptor, *corner = value.operands
                flattened = f".reshape{descriptor.shape[-2:]}" * (len(corner) > 2)
                at = ", ".join(self.operand(place).code for place in corner)
                return Text(f"{x.code}.load([{at}]){flattened}{'.T' * value.detail}")
            case "clamp":
                clamped = self.extreme("min", self.extreme("max", x.code, "0"), self.index(value.index).code)
                return Text(
                    clamped + f".to({type_name(value.dtype)})" * (value.dtype != value.operands[0].dtype), ATOM, x.nodes
                )
            case "fma":
                return spelled(
                    Call("tl.fma"),
                    [self._typed(y) if value.dtype != torch.float32 else self.operand(y) for y in value.operands],
                )
            case "extreme":
                return spelled(Call(f"tl.{value.detail}"), [x])
            case "dot":
                precision = "tf32x3" if value.detail else "ieee"
                in_full = [Text(f'input_precision="{precision}"')] * (value.operands[0].dtype == torch.float32)
                return spelled(Call("tl.dot"), [*map(self._typed, value.operands), *in_full])
            case "cast" if value.dtype == torch.bool:
                return Text(f"{x.within(SUM)} != 0", LOOSE, x.nodes)
            case "cast" if value.detail == "by bits":
                return spelled(Call("from_a_byte"), [x])
            case "cast":
                return Text(f"{x.within(ATOM)}.to({type_name(value.dtype)})", ATOM, x.nodes)
            case "round" if value.detail == torch.bfloat16 and self.has_bfloat16:
                return Text(f"as_bfloat16({x.code})", ATOM, x.nodes)
            case "round":
                return Text(f"{x.within(ATOM)}.to({type_name(value.detail)}).to(tl.float32)", ATOM, x.nodes)
            case "broadcast" if value.operands[0].shape:
                return Text(f"tl.broadcast_to({x.code}, {list(value.shape)})", ATOM, x.nodes)
            case "broadcast":  # Triton's interpreter broadcasts only blocks.
                return Text(f"tl.full({list(value.shape)}, {x.code}, {type_name(value.dtype)})", ATOM, x.nodes)
            case "repeat":
                turned = ".T" * (value.index == 0)
                return Text(
                    f"doubled({x.within(ATOM)}{turned}, {value.detail.bit_length() - 1}){turned}", ATOM, x.nodes
                )
            case "reduce" if value.detail == "sum":
                return Text(f"tl.sum({x.code}, {value.index}){_KEPT_DIMENSION[value.index]}", ATOM, x.nodes)  # type: ignore[index]
            case "reduce":
                function = "multiply" if value.detail == "prod" else COMBINE[value.detail].name
                kept = _KEPT_DIMENSION[value.index]  # type: ignore[index]
                return Text(f"tl.reduce({x.code}, {value.index}, {function}){kept}", ATOM, x.nodes)
            case "scan" if value.detail in ("max", "min"):
                return Text(
                    f"tl.associative_scan({x.code}, {value.index}, {COMBINE[value.detail].name})", ATOM, x.nodes
                )
            case "scan":
                return Text(f"tl.cum{value.detail}({x.code}, {value.index})", ATOM, x.nodes)
        return super().expression(value)

    def _load(self, value: Value) -> Text:
        (address, *mask), dtype = value.operands, value.detail.type.dtype
        once = [Text('eviction_policy="evict_first"')] * bool(value.index)
        text = spelled(Call("tl.load"), [self._pointer(value.detail, address), *map(self.operand, mask), *once])
        return Text(text.code + (" != 0" if dtype == torch.bool else "" if dtype == value.dtype else ".to(tl.float32)"))

    def _apply(self, value: Value) -> Text:
        """A bare literal takes its type from the other operand of an operator, but not from that of a function."""
        dtype = value.operands[-1].dtype
        spelling = choose(value.detail.triton, dtype)
        adapts = isinstance(spelling, Infix) or (dtype == torch.float32 and value.detail in _TAKE_LITERALS)
        adapts &= any(x.op != "constant" and x.dtype == dtype for x in value.operands)
        return spelled(spelling, [self.operand(x) if adapts else self._typed(x) for x in value.operands])

    def _typed(self, value: Value) -> Text:
        text = self.operand(value)
        return self._full(value) if value.op == "constant" and not text.code.startswith("tl.") else text

    def _full(self, value: Value) -> Text:
        return Text(f"tl.full({list(value.shape)}, {_number(value.detail)}, {type_name(value.dtype)})")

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
            return Text(_number(value), LOOSE if value < 0 and math.isfinite(value) else ATOM)
        return Text(f"tl.full([], {_number(value)}, {type_name(dtype)})")

    def extreme(self, kind: str, a: str, b: str) -> str:
        return f"tl.{kind}imum({a}, {b})"


def _number(value: float) -> str:
    return repr(value + 0) if abs(value) < math.inf else f'float("{value}")'
