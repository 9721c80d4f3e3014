"""What `torch.profiler` is shown of a plan: each kernel by its name, inside the program's `record_function` scopes.

While a profiler runs, a plan hands its call to a twin that is written on first use:

    with __scopes__() as __open__:
        __open__.move_to(__paths__[3])
        with __event__("softmax_kernel"): softmax_kernel(x.data_ptr(), y.data_ptr())
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

from torch.profiler import record_function

from compiler_lab import internals
from compiler_lab.ir.graph import Node
from compiler_lab.ir.origin import Scope
from compiler_lab.plan.calling_code import Program
from compiler_lab.plan.instructions import Launch
from compiler_lab.prims.structure import VIEWS, full


class OpenScopes(AbstractContextManager["OpenScopes"]):
    def __init__(self) -> None:
        self._open: list[tuple[Scope, record_function]] = []

    def move_to(self, path: tuple[Scope, ...]) -> None:
        while tuple(scope for scope, _ in self._open) != path[: len(self._open)]:
            self._open.pop()[1].__exit__(None, None, None)
        self._open += [(scope, record_function(scope.name).__enter__()) for scope in path[len(self._open) :]]

    def __exit__(self, *error: Any) -> None:
        self.move_to(())


def scopes_of(nodes: Iterable[Node]) -> tuple[Scope, ...]:
    """A kernel is inside every scope that it does work for. A derivative is in none, as in eager."""
    found = {scope for node in nodes if not node.origin.backward for scope in node.origin.scopes}
    return tuple(sorted(found, key=lambda scope: scope.order))


def with_a_twin(program: Program, is_backward: bool, define: Callable[[list[str]], Any]) -> list[str]:
    """The plan's lines, which now read one flag to learn whether a profiler is running."""
    header, *body = (line.text for line in program.lines)
    twin = cache(lambda: define(_twin(program, is_backward)))
    program.namespace |= {"__profiler__": internals.profiler, "__twin__": twin}
    call = f"__twin__()({header.removeprefix('def run(').removesuffix('):')})"
    hand_over = f"if __profiler__.{internals.IS_PROFILING}: return {f'(yield from {call})' if is_backward else call}"
    return [header, f"    {hand_over}", *body]


def _twin(program: Program, is_backward: bool) -> list[str]:
    paths: dict[int, tuple[Scope, ...]] = {}
    program.namespace |= {"__scopes__": OpenScopes, "__event__": internals.RecordFunctionFast, "__paths__": paths}
    lines = [program.lines[0].text, "    with __scopes__() as __open__:"]
    for number, line in enumerate(program.lines[1:], 1):
        step, code = program.work.get(number, [None])[0], line.text.strip()
        if step is not None and not is_backward:
            paths[number] = scopes_of(_computed_by(step) if isinstance(step, Launch) else [step.node])
            lines.append(f"        __open__.move_to(__paths__[{number}])")
        event = f"with __event__({step.kernel.name!r}): " if isinstance(step, Launch) else ""
        lines.append(f"        {event}{code}")
    return [*lines, "        pass"]


def _computed_by(launch: Launch) -> list[Node]:
    """A view or a constant is no work, wherever it was made."""
    computed = [node for node in launch.group.nodes if node.op not in VIEWS and node.op is not full]
    return computed or list(launch.group.nodes)
