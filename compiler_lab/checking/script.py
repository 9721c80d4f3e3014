"""A part of a captured graph as a script that checks it again. What the part reads from the rest becomes its input.

def program(x):
    log = torch.log(x)
    return [log]

found = lab.check(program)(tensor((4,), (1,), torch.float32, "cpu", values=[0.5, -1.0, 2.0, 3.0]))
"""

from __future__ import annotations

import base64
import math
import sys
import textwrap
import zlib
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, fx

from compiler_lab import internals
from compiler_lab.aten.modes import Modes
from compiler_lab.ir.boundary import memory_of
from compiler_lab.ir.names import Names
from compiler_lab.options import Options

MOST_BYTES = 16 << 20  # Of the values that one script holds.
_MOST_LISTED = 64  # A tensor with more elements is packed.
_RESERVED = ("torch", "lab", "tensor", "program", "float", "complex", "slice", "operator", "builtins", "math")

_TENSOR = '''\
def tensor(shape, strides, dtype, device, values=None):
    """`values` is the memory beneath it, listed or packed. Without them, floats are random and the rest are zero."""
    size = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides)) if all(shape) else 0
    if isinstance(values, str):
        memory = torch.frombuffer(bytearray(zlib.decompress(base64.b64decode(values))), dtype=dtype)
    elif values is None:
        memory = torch.randn(size, generator=generator) * dtype.is_floating_point
    else:
        memory = torch.tensor(values, dtype=dtype)
    return memory.to(device, dtype).as_strided(shape, strides).detach()
'''


class Unwritable(Exception):
    """The part holds something that a script cannot say, such as the user's own `autograd.Function`."""


class Script:
    """`values` holds each captured node's value by its id. Those of the inputs are written out if `with_values`."""

    def __init__(
        self, part: Collection[fx.Node], values: Mapping[str, Any], with_values: bool, modes: Modes, options: Options
    ) -> None:
        self.values, self.with_values, self.modes, self.options = values, with_values, modes, options
        self.imports, self.names, self.bytes = {"base64", "zlib"}, Names(_RESERVED), 0
        self.variables: dict[Any, str] = {}
        self.inputs: dict[str, str] = {}
        self.is_dynamic = False
        self.body = [self._statement(node) for node in part]
        ends = [node for node in part if not node.users or any(user not in part for user in node.users)]
        self.returned = [self.variables[node] for node in ends if isinstance(values[f"fx:{node.name}"], Tensor)]

    def definitions(self) -> str:
        """`program` and `inputs`."""
        imports = [f"import {name}" for name in sorted(self.imports - {"torch"})]
        program = [f"def program({', '.join(self.inputs)}):", *self.body, f"return [{', '.join(self.returned)}]"]
        inputs = "".join(f"    {each},\n" for each in self.inputs.values())
        return "\n".join(
            [
                *imports,
                "\nimport torch\n\nimport compiler_lab as lab\n\n",
                "\n    ".join(program) + "\n\n",
                _TENSOR + "\n",
                f"generator = torch.Generator().manual_seed(0)\ninputs = [\n{inputs}]\n",
            ]
        )

    def text(self, title: str) -> str:
        contexts = [] if self.modes.grad else ["torch.no_grad()"]
        for device, (enabled, dtype) in zip(("cpu", "cuda"), self.modes.autocast, strict=True):
            contexts += [f"torch.autocast({device!r}, {dtype})"] * enabled
        arguments = ["program", *(f"{name}={value!r}" for name, value in self.settings().items())]
        call = f"found = lab.check({', '.join(arguments)})(*inputs)\n"
        call = f"with {', '.join(contexts)}:\n    {call}" if contexts else call
        comment = "".join(f"# {line}\n" for line in textwrap.wrap(" ".join(title.split()), 110))
        return f"{comment}\n{self.definitions()}{call}print(found)\nraise SystemExit(0 if found.ok else 1)\n"

    def settings(self) -> dict[str, Any]:
        """The arguments of `check` that differ from its defaults."""
        options, plain = self.options, Options()
        if callable(options.backend):
            raise Unwritable("its back end is a function. Give that a name with register_backend")
        settings = {name: getattr(options, name) for name in ("mode", "backend")}
        settings = {name: value for name, value in settings.items() if value != getattr(plain, name)}
        extra: dict[str, Any] = {"off": sorted(options.off)} if options.off else {}
        extra |= {"memory_budget": options.memory_budget} if options.memory_budget != plain.memory_budget else {}
        extra |= {"freeze": True} if options.freeze else {}
        return settings | ({"dynamic": True} if self.is_dynamic else {}) | ({"options": extra} if extra else {})

    def _statement(self, node: fx.Node) -> str:
        arguments = [*map(self._value, node.args), *(f"{key}={self._value(x)}" for key, x in node.kwargs.items())]
        callee = f"{arguments.pop(0)}.{node.target}" if node.op == "call_method" else self._path(node.target)
        self.variables[node] = self.names.fresh(_name(node))
        result = "" if self.values[f"fx:{node.name}"] is None else f"{self.variables[node]} = "
        return f"{result}{callee}({', '.join(arguments)})"

    def _value(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            if value not in self.variables:
                example = value.meta.get("example_value")
                numbers = example.shape if isinstance(example, Tensor) else [example]
                self.is_dynamic |= any(isinstance(number, torch.SymInt) for number in numbers)
                self.variables[value] = self._input(_name(value), self.values[f"fx:{value.name}"])
            return self.variables[value]
        if isinstance(value, Tensor):
            return self._input("constant", value)
        return self._literal(value, self._value)

    def _literal(self, value: Any, inner: Any) -> str:
        if isinstance(value, list | tuple):
            items = ", ".join(map(inner, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
        if isinstance(value, slice):
            return f"slice{inner((value.start, value.stop, value.step))}"
        if isinstance(value, complex):
            return f"complex{inner((value.real, value.imag))}"
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        if value is None or value is ... or type(value) in (bool, int, float, str):
            return "..." if value is ... else repr(value)
        if isinstance(value, torch.device):
            return f"torch.device({str(value)!r})"
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        return self._path(value)

    def _input(self, name: str, value: Any) -> str:
        name = self.names.fresh(name)
        self.inputs[name] = self._example(value)
        return name

    def _example(self, x: Any) -> str:
        if not isinstance(x, Tensor):
            return self._literal(x, self._example)
        arguments = [str(tuple(x.shape)), str(x.stride()), str(x.dtype), repr(str(x.device))]
        if self.with_values:
            arguments.append(f"values={self._memory(memory_of(x.detach()).cpu())}")
        history = ".requires_grad_()" * x.requires_grad
        return f"tensor({', '.join(arguments)}){history}{'.clone()' * (not x.is_leaf)}"

    def _memory(self, memory: Tensor) -> str:
        if memory.numel() <= _MOST_LISTED:
            return self._literal(memory.tolist(), self._example)
        self.bytes += memory.nbytes
        if self.bytes > MOST_BYTES:
            raise Unwritable(f"it needs the values of its inputs, and those pass the limit of {MOST_BYTES >> 20} MiB")
        return repr(base64.b64encode(zlib.compress(memory.view(torch.uint8).numpy().tobytes(), 1)).decode())

    def _path(self, target: Any) -> str:
        """The name by which a script reaches a function."""
        if isinstance(target, internals.OpOverload | internals.OpOverloadPacket):
            return f"torch.ops.{target}"
        name, own = getattr(target, "__name__", "?"), getattr(target, "__module__", None) or ""
        for module in ("torch", "torch.nn.functional", "operator", "torch.Tensor", "torch._C._nn", "torch._C", own):
            home = torch.Tensor if module == "torch.Tensor" else sys.modules.get(module)
            is_ours = module.partition(".")[0] in ("torch", "operator", "builtins", "math", "compiler_lab")
            short = name.removeprefix("special_").removeprefix("linalg_").removeprefix("fft_")
            if is_ours and (found := next((x for x in (name, short) if getattr(home, x, None) == target), None)):
                self.imports.add(module if isinstance(home, ModuleType) and not module.startswith("torch") else "torch")
                return f"{module}.{found}"
        raise Unwritable(f"it calls {name}, which is not PyTorch's")


def _name(node: fx.Node) -> str:
    """The user's own, where there is one."""
    return str(node.meta["origin"].variable or node.name)
