"""Memory over one call of a graph and of its backward if that ran, read off their launch plans."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cache, partial

from compiler_lab.fuse.steps import Call
from compiler_lab.fuse.work import Symbols, bytes_of
from compiler_lab.ir.loops import Buffer
from compiler_lab.pipeline.compiled import CompiledGraph
from compiler_lab.plan.instructions import Allocate, Launch, Release, writes_to_our_memory
from compiler_lab.report.document import MemoryStep


def memory_steps(compiled: CompiledGraph, symbols: Symbols, backward: bool) -> list[MemoryStep]:
    size = cache(partial(bytes_of, symbols=symbols))
    return [MemoryStep(id_, sum(map(size, buffers))) for id_, buffers in buffers_in_use(compiled, backward)]


def buffers_in_use(compiled: CompiledGraph, backward: bool) -> Iterator[tuple[str, set[Buffer]]]:
    """While each launch or call runs, without the graph's inputs."""
    held: dict[Buffer, Buffer] = {}  # By the plan's own name for it. A backward has others for what was saved.
    for number, executable in enumerate(compiled.executables[: 1 + backward]):
        if number:
            _pass_on(held, compiled)
        for instruction in executable.plan.instructions:
            match instruction:
                case Allocate(buffer, donor) if donor is None or held.pop(donor, None) is not None:
                    held[buffer] = buffer
                case Release(buffers):
                    for buffer in buffers:
                        held.pop(buffer, None)
                case Launch(group):
                    yield group.id, set(held.values())
                case Call():
                    held |= {buffer: buffer for buffer in instruction.writes if not writes_to_our_memory(instruction)}
                    yield instruction.id, set(held.values())


def _pass_on(held: dict[Buffer, Buffer], compiled: CompiledGraph) -> None:
    assert compiled.backward is not None
    forward, backward = (executable.plan.fused for executable in compiled.executables)
    saved = [getattr(output, "buffer", output) for output in forward.outputs[compiled.backward.passed]]
    saved = [each if isinstance(each, Buffer) and each in held else None for each in saved]
    held |= {backward.homes[node]: each for each, node in zip(saved, backward.graph.inputs, strict=False) if each}
    for each in {each for each in saved if each and each.role != "escaping"}:
        del held[each]
