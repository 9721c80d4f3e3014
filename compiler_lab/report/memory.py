"""Memory over one call of a graph and of its backward, read off their launch plans."""

from __future__ import annotations

from compiler_lab.compiled import CompiledGraph
from compiler_lab.fuse.steps import Call
from compiler_lab.report.document import MemoryStep
from compiler_lab.runtime.plan import Allocate, Launch, Release, writes_to_our_memory


def memory_steps(compiled: CompiledGraph) -> list[MemoryStep]:
    held, steps = 0, []
    for instruction in (step for executable in compiled.executables for step in executable.plan.instructions):
        match instruction:
            case Allocate(buffer, None):
                held += buffer.type.bytes
            case Release(buffers):
                held = max(held - sum(buffer.type.bytes for buffer in buffers), 0)
            case Launch(group):
                steps.append(MemoryStep(group.id, held))
            case Call():
                held += 0 if writes_to_our_memory(instruction) else sum(b.type.bytes for b in instruction.writes)
                steps.append(MemoryStep(instruction.id, held))
    return steps
