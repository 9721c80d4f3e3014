"""The steps that are left out of a CUDA graph, because they write large results.

A recording always writes to the same memory, so what the caller keeps has to be copied out of it. A step that is
launched after the replay can write to new memory, and its result needs no copy.
"""

from __future__ import annotations

from collections import Counter

from compiler_lab.fuse.steps import FusedGraph, Group, Step
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.printer import bytes_text

RULE = "results-last"

# Copying fewer bytes takes less time than launching a kernel, or calling a library, on its own.
_LEAST_FOR_A_KERNEL, _LEAST_FOR_A_CALL = 2 << 20, 32 << 20


def defer(fused: FusedGraph, log: list[Decision]) -> None:
    """Move those steps to the end, and set `fused.deferred`."""
    if fused.write_backs:
        return
    writers = Counter(buffer for step in fused.steps for buffer in step.writes)
    needed, recorded, deferred = set(), list[Step](), list[Step]()
    for step in reversed(fused.steps):
        results = step.stored if isinstance(step, Group) else step.writes
        written = sum(buffer.type.bytes for buffer in results)
        is_result = all(x.role == "escaping" and writers[x] == 1 and x not in needed for x in results)
        is_last = not recorded
        if is_result and _is_worth_it(step, written) and (is_last or _held(fused, step) <= written):
            deferred.append(step)
        else:
            recorded.append(step)
            needed.update(step.reads)
    if recorded and deferred:
        fused.steps, fused.deferred = [*recorded[::-1], *deferred[::-1]], len(deferred)
        nodes = tuple((step.members[-1] if isinstance(step, Group) else step).node.id for step in deferred)
        saved = sum(x.type.bytes for step in deferred for x in step.writes if x.role == "escaping")
        reason = f"It is launched after the CUDA graph, which saves copying {bytes_text(saved)} of results out of that."
        log.append(Decision("rewritten", RULE, nodes, reason, 2 * saved))


def _is_worth_it(step: Step, written: int) -> bool:
    if isinstance(step, Group):
        return written >= _LEAST_FOR_A_KERNEL
    return bool(step.node.op.effects.is_pure) and written >= _LEAST_FOR_A_CALL


def _held(fused: FusedGraph, step: Step) -> int:
    """The bytes that would have to stay in memory until the end."""
    callers = ("constant",) if fused.graph.phase == "backward" else ("constant", "input")
    return sum(buffer.type.bytes for buffer in step.reads if buffer.role not in callers)
