"""Which steps must come before which, kept true while steps are merged."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator

from compiler_lab.fuse.steps import Call, Group, Step
from compiler_lab.ir.data_dependent import FINDS
from compiler_lab.ir.loops import Buffer


class Dependences:
    """Steps are known by their first position. A set of them is the bits of an integer."""

    def __init__(self, steps: list[Step]) -> None:
        self.steps = dict(enumerate(steps))
        self.writers: dict[Buffer, list[int]] = defaultdict(list)
        self._merged_into: dict[int, int] = {}
        self._before: dict[int, set[int]] = {}
        self._after: dict[int, set[int]] = {position: set() for position in self.steps}
        self._ancestors: dict[int, int] = {}
        effects: list[int] = []  # The last call with an effect, and the checks since, which it must not overtake.
        finder: list[int] = []  # The last call that finds a size. Any later step may use that size.
        for position, step in self.steps.items():
            before = {writer for buffer in step.reads for writer in self.writers[buffer]}.union(finder)
            finder = [position] if isinstance(step, Call) and FINDS in step.kwargs else finder
            if isinstance(step, Call) and not (step.node.op.effects.is_pure or step.node.op.awaits_a_collective):
                before.update(effects)
                effects = [position]
            elif isinstance(step, Group) and step.members[0].role == "check" and step.device.type == "cpu":
                effects.append(position)
            self._before[position], self._ancestors[position] = before, 0
            for earlier in before:
                self._after[earlier].add(position)
                self._ancestors[position] |= self._ancestors[earlier] | 1 << earlier
            for buffer in step.writes:
                self.writers[buffer].append(position)

    def owner(self, position: int) -> int:
        while position in self._merged_into:
            position = self._merged_into[position]
        return position

    def waits_for(self, position: int) -> int:
        """The latest of the steps that it needs."""
        return max(self._before[position], default=-1)

    def between(self, first: int, second: int) -> Step | None:
        """A step that needs `first` and that `second` needs."""
        for position in sorted(self._before[second]):
            if position != first and self._ancestors[position] >> first & 1:
                return self.steps[position]
        return None

    def merge(self, a: int, b: int, merged: Group) -> None:
        kept, gone = min(a, b), max(a, b)
        self.steps[kept], self._merged_into[gone] = merged, kept
        del self.steps[gone]
        for edges, opposite in ((self._before, self._after), (self._after, self._before)):
            for other in edges.pop(gone):
                if other != kept:
                    opposite[other].discard(gone)
                    opposite[other].add(kept)
                    edges[kept].add(other)
            edges[kept].discard(gone)
        self._ancestors[kept] = (self._ancestors[kept] | self._ancestors.pop(gone)) & ~(1 << kept)
        inherited, pending = self._ancestors[kept] | 1 << kept, list(self._after[kept])
        while pending:
            position = pending.pop()
            if inherited & ~self._ancestors[position]:
                self._ancestors[position] |= inherited
                pending.extend(self._after[position])

    def in_order(self) -> list[Step]:
        """The steps in their first order, but that each is preceded by all that it now waits for."""
        done: dict[int, None] = {}
        stack: list[tuple[int, Iterator[int]]] = [(-1, iter(sorted(self.steps)))]
        while stack:
            _, waits_for = stack[-1]
            if (earlier := next((other for other in waits_for if other not in done), None)) is not None:
                stack.append((earlier, iter(sorted(self._before[earlier]))))
            else:
                done[stack.pop()[0]] = None
        order = [position for position in done if position >= 0]
        return [
            self.steps[position] for position in (self._overlapped(order) if any(map(self._urgency, order)) else order)
        ]

    def _urgency(self, position: int) -> int:
        step = self.steps[position]
        return step.node.op.starts_a_collective - step.node.op.awaits_a_collective if isinstance(step, Call) else 0

    def _overlapped(self, order: list[int]) -> Iterator[int]:
        """A collective starts as soon as it can, and is awaited only when nothing else is left to do."""
        keys = {position: (-self._urgency(position), turn, position) for turn, position in enumerate(order)}
        waiting = {position: len(self._before[position]) for position in order}
        ready = sorted(keys[position] for position in order if not waiting[position])
        while ready:
            yield (position := heapq.heappop(ready)[-1])
            for later in self._after[position]:
                waiting[later] -= 1
                if not waiting[later]:
                    heapq.heappush(ready, keys[later])
