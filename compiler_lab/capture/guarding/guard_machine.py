"""Guards as a program for a small machine in C, which checks them several times as fast as Python does.

    self.training == False   ->   ATTRIBUTE(v0, "__dict__"); ITEM(v1, "training"); IS(v2, False)

An instruction that fetches adds a value, and one that tests ends the run if it fails. What the machine has no
instruction for is a call to a Python function. `guard_program` turns the instructions into numbers.
"""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch

from compiler_lab.capture.guarding import guards
from compiler_lab.capture.guarding.guard_program import Instruction, Op, assemble
from compiler_lab.capture.guarding.guards import Guard, Guards
from compiler_lab.capture.guarding.sources import Source, as_function
from compiler_lab.capture.interpreting.values import same
from compiler_lab.capture.recording.inputs import is_lazy
from compiler_lab.runtime import extensions, libtorch

_CPU, _CUDA = 0, 1  # PyTorch's numbering.
_QUESTIONS = ("dim", "sizes", "strides", "layout", "device_type", "device_index", "dtype", "data_ptr", "numel")
# These have no C interface, and go by the names that C++ compilers on Linux and macOS give them.
_FLAGS = {
    Op.REQUIRES_GRAD: "_ZNK3c1010TensorImpl13requires_gradEv",
    Op.IS_LAZY: "_ZN2at6native6is_negERKNS_6TensorE",
}
_COMPARED = {"shape": Op.SAME_SIZES, "stride": Op.SAME_STRIDES}
_TESTS = {guards.IS: Op.IS, guards.TYPE: Op.TYPE, guards.LACKS: Op.LACKS}


def executor(checks: Guards, inputs: Sequence[Source], wanted: Iterable[Source]) -> Callable[..., Any]:
    """As `Guards.executor`, which also stands in where the machine cannot be built."""
    if isinstance(machine := load(), str):
        return checks.executor(inputs, wanted)
    writer = _Writer(inputs)
    for guard in checks:
        writer.test(guard)
    writer.emit(Op.RETURN, *map(writer.operand, wanted))
    room = len(writer.values) + max(len(instruction.operands) for instruction in writer.program)
    return partial(
        machine.check, assemble(writer.program, len(inputs), writer.constants), tuple(writer.constants), room
    )


@cache
def start_loading() -> Callable[[], Any]:
    """The first time, the C compiler can work while a graph is compiled."""
    return extensions.load_in_the_background("guard_machine", Path(__file__).with_suffix(".c"))


@cache
def load() -> Any:
    """The machine, or the reason why there is none."""
    if isinstance(machine := start_loading()(), str):
        return f"the guard machine {machine}"
    try:
        functions = [libtorch.address_of(f"aoti_torch_get_{name}") for name in _QUESTIONS]
        flags = [libtorch.address_of(name) if hasattr(libtorch.library(), name) else 0 for name in _FLAGS.values()]
        machine.connect_to_torch((*functions, *flags, libtorch.handle_offset()))
    except (OSError, AttributeError, ValueError) as error:
        return f"the guard machine cannot call into this build of PyTorch ({error})."
    return machine


def why_slow() -> str | None:
    """Why guards are checked in Python, if they are."""
    return machine if isinstance(machine := load(), str) else None


@cache
def _number_of(dtype: torch.dtype) -> int | None:
    function = getattr(libtorch.library(), f"aoti_torch_dtype_{str(dtype).removeprefix('torch.')}", None)
    return function and function()


class _Writer:
    def __init__(self, inputs: Sequence[Source]) -> None:
        self.program: list[Instruction] = []
        self.values = {source: position for position, source in enumerate(inputs)}
        self.constants: list[Any] = []
        self._constants: dict[int, int] = {}
        self._tensors: set[Source] = set()  # Those that a guard has shown to be tensors.

    def emit(self, op: Op, *operands: int, numbers: Sequence[int] = (), makes: int | None = None) -> None:
        if op in (Op.ITEM, Op.LACKS) and operands[0] < 0 and type(self.constants[~operands[0]]) is MappingProxyType:
            # A class's namespace. The dictionary behind it can be watched, so that it is seldom looked into.
            operands = (self.operand(gc.get_referents(self.constants[~operands[0]])[0]), *operands[1:])
        self.program.append(Instruction(op, operands, tuple(numbers), makes))

    def operand(self, value: Any) -> int:
        if type(value) is not Source:
            if id(value) not in self._constants:
                self._constants[id(value)] = ~len(self.constants)
                self.constants.append(value)
            return self._constants[id(value)]
        if value.is_constant:
            return self.operand(value.operands[0])
        if value not in self.values:
            op, *operands = _fetch(value)
            numbered = list(map(self.operand, operands))
            self.emit(op, *numbered, makes=self.values.setdefault(value, len(self.values)))
        return self.values[value]

    def test(self, guard: Guard) -> None:
        check, source, expected = guard
        if check is guards.TYPE and issubclass(expected, torch.Tensor):
            self._tensors.add(source)
        tensor = next(iter(source.arguments_of(is_lazy) or source.operands), None)
        is_mirrored = type(expected) is Source and (expected.kind, expected.name) == (source.kind, source.name)
        if is_mirrored and source.name in _COMPARED and self._tensors.issuperset((tensor, expected.operands[0])):
            self.emit(_COMPARED[source.name], self.operand(tensor), self.operand(expected.operands[0]))
        elif type(tensor) is Source and tensor in self._tensors and (layout := _of_a_tensor(guard)):
            self.emit(layout[0], self.operand(tensor), numbers=layout[1:])
        elif check in _TESTS:
            self.emit(_TESTS[check], self.operand(source), self.operand(expected))
        elif check is guards.LENGTH:
            self.emit(Op.LENGTH, self.operand(source), numbers=[expected])
        elif check is guards.EMPTY:
            for name in expected:
                self.emit(Op.EMPTY, self.operand(source.operands[0].item(name)))
        elif check is guards.DISTINCT:
            self.emit(Op.DISTINCT, *map(self.operand, source.operands))
        elif check is guards.EQUALS:
            self.emit(Op.EQUALS, self.operand(source), self.operand(expected), self.operand(same))
        else:
            self.emit(Op.HOLDS, *map(self.operand, (as_function(check.test, 2), source, expected)))


def _of_a_tensor(guard: Guard) -> tuple[Any, ...] | None:
    """The instruction for a guard on a tensor's layout. It asks PyTorch's C++, and so makes no Python object."""
    check, source, expected = guard
    match source.kind, source.name, check:
        case "attribute", "shape", guards.SHAPE:
            return Op.SIZES, *expected
        case "method", "stride", guards.MATCHES:
            return Op.STRIDES, *expected
        case "attribute", "dtype", guards.IS if (number := _number_of(expected)) is not None:
            return Op.DTYPE, number
        case "attribute", "is_cpu", guards.IS if expected:
            return Op.DEVICE, _CPU, -1
        case "attribute", "device", guards.MATCHES if expected.type == "cuda":
            return Op.DEVICE, _CUDA, expected.index
        case "attribute", "requires_grad", guards.IS if hasattr(libtorch.library(), _FLAGS[Op.REQUIRES_GRAD]):
            return Op.REQUIRES_GRAD, expected
        case "call", _, guards.IS if source.arguments_of(is_lazy) and hasattr(libtorch.library(), _FLAGS[Op.IS_LAZY]):
            return Op.IS_LAZY, expected
    return None


def _fetch(source: Source) -> tuple[Any, ...]:
    """The operation that gets its value, and that operation's operands."""
    match source.kind:
        case "item":
            return Op.ITEM, *source.operands
        case "attribute" | "method":
            return Op.METHOD if source.kind == "method" else Op.ATTRIBUTE, *source.operands, sys.intern(source.name)
        case "call":
            return Op.CALL, *source.operands
    return Op.CALL, as_function(source.name, len(source.operands)), *source.operands
