"""Memory over one call of a graph and of its backward if that ran, read off their launch plans."""

from __future__ import annotations

from compiler_lab.fuse.steps import Call
from compiler_lab.fuse.work import Symbols, bytes_of
from compiler_lab.pipeline.compiled import CompiledGraph
from compiler_lab.plan.instructions import Allocate, Launch, Release, writes_to_our_memory
from compiler_lab.report.document import MemoryStep


def memory_steps(compiled: CompiledGraph, symbols: Symbols, backward: bool) -> list[MemoryStep]:
    held, steps, plans = 0, [], [executable.plan for executable in compiled.executables[: 1 + backward]]
    for instruction in (step for plan in plans for step in plan.instructions):
        match instruction:
            case Allocate(buffer, None):
                held += bytes_of(buffer, symbols)
            case Release(buffers):
                held = max(held - sum(bytes_of(buffer, symbols) for buffer in buffers), 0)
            case Launch(group):
                steps.append(MemoryStep(group.id, held))
            case Call():
                made = [] if writes_to_our_memory(instruction) else instruction.writes
                held += sum(bytes_of(buffer, symbols) for buffer in made)
                steps.append(MemoryStep(instruction.id, held))
    return steps
