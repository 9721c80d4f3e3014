"""A captured FX graph as a listing: one line of Python for each node, with its type.

cos: f32[8] = torch.cos(x)
"""

from __future__ import annotations

import operator
from enum import Enum
from numbers import Number
from typing import Any

import torch
from torch import fx

from compiler_lab.ir.listing import Line, Listing
from compiler_lab.ir.printer import dtype_text

_BINARY = {
    operator.add: "+",
    operator.sub: "-",
    operator.mul: "*",
    operator.truediv: "/",
    operator.floordiv: "//",
    operator.mod: "%",
    operator.pow: "**",
    operator.matmul: "@",
    operator.and_: "&",
    operator.or_: "|",
    operator.xor: "^",
    operator.eq: "==",
    operator.ne: "!=",
    operator.lt: "<",
    operator.le: "<=",
    operator.gt: ">",
    operator.ge: ">=",
}
_MODULE_NAMES = {"torch._C._nn": "F", "torch.nn.functional": "F", "_operator": "operator", "builtins": ""}


def fx_listing(module: fx.GraphModule) -> Listing:
    lines = []
    for node in module.graph.nodes:
        inputs = tuple(f"fx:{source.name}" for source in node.all_input_nodes)
        origins = (node.meta["origin"],) if node.meta.get("origin") else ()
        lines.append(Line(statement(node), f"fx:{node.name}", inputs, (), origins, operator_of(node)))
    return Listing("python", tuple(lines))


def operator_of(node: fx.Node) -> str:
    if not node.op.startswith("call"):
        return "input" if node.op == "placeholder" else ""
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0] if node.op != "call_module" else "call"


def statement(node: fx.Node) -> str:
    if node.op == "output":
        return f"return {_value(node.args[0])}"
    kind = type_text(node.meta.get("example_value", node.meta.get("val")))
    return f"{node.name}{f': {kind}' if kind else ''} = {_expression(node)}"


def _expression(node: fx.Node) -> str:
    if node.op == "placeholder":
        return "input()"
    if node.op == "get_attr":
        return f"self.{node.target}"
    arguments = [*map(_value, node.args), *(f"{name}={_value(value)}" for name, value in node.kwargs.items())]
    if node.op == "call_method":
        return f"{arguments[0]}.{node.target}({', '.join(arguments[1:])})"
    if node.target in _BINARY:
        return f" {_BINARY[node.target]} ".join(arguments)  # type: ignore[index]
    if node.target is getattr and len(node.args) == 2:
        return f"{arguments[0]}.{node.args[1]}"
    if node.target is operator.getitem:
        index = node.args[1]
        parts = ", ".join(map(_value, index)) if isinstance(index, tuple) and len(index) > 1 else arguments[1]
        return f"{arguments[0]}[{parts}]"
    return f"{_function(node.target)}({', '.join(arguments)})"


def _function(target: Any) -> str:
    module = getattr(target, "__module__", None) or ""
    module = _MODULE_NAMES.get(module, module).replace("._ops.", ".ops.").replace("._C._", ".")
    name = getattr(target, "__name__", None) or (target if isinstance(target, str) else type(target).__name__)
    return f"{module}.{name}" if module.startswith(("torch", "F", "operator", "math")) else name


def _value(value: Any) -> str:
    if isinstance(value, fx.Node):
        return value.name
    if isinstance(value, tuple):
        return f"({', '.join(map(_value, value))}{',' * (len(value) == 1)})"
    if isinstance(value, list):
        return f"[{', '.join(map(_value, value))}]"
    if isinstance(value, slice):
        parts = [value.start, value.stop] + ([] if value.step is None else [value.step])
        return ":".join("" if part is None else _value(part) for part in parts)
    if isinstance(value, torch.Tensor):
        return f"<{type_text(value)}>"
    if isinstance(value, torch.device):
        return repr(str(value))
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_value(key)}: {_value(item)}' for key, item in value.items())}}}"
    if isinstance(value, Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, str):
        return str.__repr__(value)
    if isinstance(value, Number | torch.SymInt | torch.SymFloat | torch.dtype | torch.layout | torch.memory_format):
        return repr(value)
    if value is None or value is ...:
        return "None" if value is None else "..."
    return _function(value) if callable(value) else f"<{type(value).__name__}>"  # Its own `repr` may hold data.


def type_text(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{dtype_text(value.dtype)}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, tuple | list):
        return f"({', '.join(type_text(item) or '_' for item in value)})"
    return "int" if isinstance(value, torch.SymInt) else ""
