"""The smallest part of a graph that shows the same finding. Each candidate is a script, compiled and checked."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, fx

from compiler_lab.capture.breaks import users_span
from compiler_lab.checking.script import Script, Unwritable
from compiler_lab.checking.search import Finding
from compiler_lab.checking.stages import Call
from compiler_lab.options import Options
from compiler_lab.runtime.replay import copy_of, replaying, with_history

MOST_ATTEMPTS = 60  # At taking one more operation out.

Examine = Callable[[Any, dict[str, Any], list[Any]], Finding | None]  # Takes a function, settings and arguments.


def with_script(found: Finding, call: Call, options: Options, examine: Examine, may_hold_values: bool) -> Finding:
    """`found` with a script that has been seen to reproduce it, or else with the reason why there is none."""
    work = [node for node in call.captured if node.op != "placeholder"]
    values, obstacle = _values(call), "no part of the graph shows it on its own"
    if not may_hold_values:
        obstacle = "random inputs do not show it. `lab.check` gives one that holds your values"

    def attempt(part: list[fx.Node], with_values: bool) -> Script | None:
        nonlocal obstacle
        namespace: dict[str, Any] = {"__name__": "reproduction"}
        try:
            script = Script(dict.fromkeys(part), values, with_values, call.modes, options)
            with replaying(call.modes), warnings.catch_warnings(action="ignore"):
                exec(compile(script.definitions(), "<reproduction>", "exec"), namespace)
                again = examine(namespace["program"], script.settings(), namespace["inputs"])
        except Unwritable as why:
            obstacle = str(why)
            return None
        except Exception:  # What is left of the program is not valid.
            return None
        return script if again and _essence(again) == _essence(found) else None

    seeds = {node for node in call.captured if f"fx:{node.name}" in found.ids}
    for part in _neighbourhoods(work, seeds):
        if script := attempt(part, may_hold_values):
            break
    else:
        return replace(found, reason=f"{found.reason} There is no script, because {obstacle}.")
    size, attempts = max(len(part) // 2, 1), 0
    while size and attempts < MOST_ATTEMPTS:
        for start in reversed(range(0, len(part), size)):
            smaller = part[:start] + part[start + size :]
            if (
                smaller
                and (attempts := attempts + 1) <= MOST_ATTEMPTS
                and (shorter := attempt(smaller, may_hold_values))
            ):
                part, script = smaller, shorter
        size //= 2
    script = (may_hold_values and attempt(part, False)) or script
    # A kernel spans several lines. What could not be taken out says which of them is at fault.
    spans = [users_span(node.meta["origin"].stack) for node in part if node in seeds]
    if spans and (found.filename, found.line) not in [(span.filename, span.line) for span in spans]:
        found = replace(found, filename=spans[-1].filename, line=spans[-1].line)
    return replace(found, script=script.text(f"Compiler Lab, at the stage {found.stage!r}: {found.reason}"))


def _essence(found: Finding) -> tuple[Any, ...]:
    """A NaN that an operation makes is not reproduced by one that is handed to it."""
    return found.kind, found.stage, found.phase, found.was_given


def _values(call: Call) -> dict[str, Any]:
    values: dict[str, Any] = {}

    def copied(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [*map(copied, value)]
        return with_history(copy_of(value), value.requires_grad, value.is_leaf) if isinstance(value, Tensor) else value

    def keep(node: Any, value: Any) -> Any:
        values[node.id] = copied(value)
        return value

    call.stages()[0].run(keep)
    return values


def _neighbourhoods(work: list[fx.Node], seeds: set[fx.Node]) -> Iterator[list[fx.Node]]:
    """The operations within 0, 1, 3, 7... steps of `seeds`, and at last all. Changes of mode are always among them."""
    near, steps, last = set(seeds), 1, list[fx.Node]()
    modes = {node for node in work if not node.all_input_nodes and node.meta["example_value"] is None}
    while len(last) < len(work):
        part = [node for node in work if node in near or node in modes or steps > len(work)]
        if len(part) > len(last):
            yield (last := part)
        for _ in range(steps):
            near |= {other for node in near for other in (*node.all_input_nodes, *node.users)}
        steps = steps * 2 if steps < 16 else len(work) + 1
