"""Each generated kernel on its own: it is given the prims' values of its operands, so no earlier error reaches it."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from compiler_lab.checking.rounding import Tolerance
from compiler_lab.checking.stages import snapshot
from compiler_lab.ir import sizes
from compiler_lab.ir.boundary import INPUT, memory_of
from compiler_lab.ir.data_dependent import FINDS, measure
from compiler_lab.ir.evaluate import symbol_sources
from compiler_lab.ir.graph import Node, map_arguments
from compiler_lab.ir.loops import Buffer
from compiler_lab.pipeline.compiled import CompiledGraph
from compiler_lab.plan.instructions import Allocate, Launch, Release
from compiler_lab.runtime.executor import Executable

Wrong = tuple[Launch, Node, str]  # A launch, the value that it gets wrong, and how.


def first_wrong(
    compiled: CompiledGraph, nodes: Sequence[Node], values: Mapping[str, Any], tolerance: Tolerance
) -> Wrong | None:
    """`values` are those of `nodes`, the last graph of prims."""
    symbols = {node.kwargs[FINDS]: measure(values[node.id]) for node in nodes if FINDS in node.kwargs}
    inputs = [node for node in nodes if node.op is INPUT]
    for atom, (position, kind, dim) in symbol_sources(inputs).items():
        value = values[inputs[position].id]
        symbols[atom] = value if kind == "value" else getattr(value, kind)(dim)
    found = (wrong for executable in compiled.executables for wrong in _wrong(executable, values, symbols, tolerance))
    return next(found, None)


def computing(compiled: CompiledGraph, ids: Container[str], in_backward: bool) -> str | None:
    """The first kernel that computes any of these prims."""
    for executable in compiled.executables[in_backward:]:
        for step in executable.plan.instructions:
            if isinstance(step, Launch) and any(node.id in ids for node in step.group.nodes):
                return step.kernel.name
    return None


def _wrong(executable: Executable, values: Mapping[str, Any], symbols: Any, tolerance: Tolerance) -> Iterator[Wrong]:
    def concrete(value: Any) -> Any:
        return map_arguments(lambda size: sizes.substitute(size, symbols), value)

    def tensor(buffer: Buffer) -> Tensor:
        if buffer not in memory:
            memory[buffer] = snapshot(values[buffer.node.id], concrete(buffer.strides))
        return memory[buffer]

    memory: dict[Buffer, Tensor] = {}
    instructions = executable.plan.instructions
    # A scatter updates what an earlier kernel has written, so a buffer is complete only after its last writer.
    finishers = {buffer: step for step in instructions if isinstance(step, Launch) for buffer in step.group.stored}
    for step in instructions:
        if isinstance(step, Allocate):
            type_ = step.buffer.type
            shape, strides = concrete((type_.shape, type_.strides))
            if step.reusing:
                memory[step.buffer] = memory_of(tensor(step.reusing)).as_strided(shape, strides)
            elif step.buffer in finishers:
                memory[step.buffer] = torch.empty_strided(shape, strides, dtype=type_.dtype, device=type_.device)
            if step.buffer not in finishers:  # A library's, and libraries are not run again.
                memory.pop(step.buffer, None)
        elif isinstance(step, Release):
            for buffer in step.buffers:
                memory.pop(buffer, None)
        elif isinstance(step, Launch):
            kernel = step.kernel
            numbers = concrete(step.numbers)
            try:
                with executable.context():
                    executable.program.namespace[kernel.name](*(tensor(b).data_ptr() for b in step.buffers), *numbers)
            except RuntimeError as error:
                yield step, step.group.members[-1].node, f"fails a check: {error}"
            for buffer in (buffer for buffer in step.group.stored if finishers[buffer] is step):
                if words := tolerance.difference(buffer.node.id, memory.pop(buffer), values[buffer.node.id]):
                    yield step, buffer.node, words
