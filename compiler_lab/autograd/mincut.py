"""A minimum cut, by Dinic's algorithm."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable
from itertools import pairwise

UNCUTTABLE = 1 << 200


class Network:
    def __init__(self) -> None:
        self._room: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)  # What each edge can still carry.

    def connect(self, tail: Hashable, head: Hashable, capacity: int = UNCUTTABLE) -> None:
        self._room[tail][head] = self._room[tail].get(head, 0) + capacity
        self._room[head].setdefault(tail, 0)

    def sink_side(self, source: Hashable, sink: Hashable) -> set[Hashable]:
        """The vertices behind the cheapest cut. Of equally cheap ones, it is the nearest to the sink."""
        while source in (distances := self._distances_to(sink)):
            self._saturate(source, sink, distances)
        return set(distances)

    def _distances_to(self, sink: Hashable) -> dict[Hashable, int]:
        distances, queue = {sink: 0}, deque([sink])
        while queue:
            head = queue.popleft()
            for tail in self._room[head]:
                if tail not in distances and self._room[tail][head]:
                    distances[tail] = distances[head] + 1
                    queue.append(tail)
        return distances

    def _saturate(self, source: Hashable, sink: Hashable, distances: dict[Hashable, int]) -> None:
        """Push flow along paths that get nearer to the sink with each step, until there are none."""
        room = self._room
        untried = {v: [w for w in room[v] if distances.get(w, d) < d] for v, d in distances.items()}
        path = [source]
        while path:
            here = path[-1]
            if here == sink:
                edges = list(pairwise(path))
                flow = min(room[tail][head] for tail, head in edges)
                for tail, head in edges:
                    room[tail][head] -= flow
                    room[head][tail] += flow
                path = [source]
            elif not untried[here]:
                path.pop()
            elif room[here][step := untried[here][-1]] and (step == sink or untried[step]):
                path.append(step)
            else:
                untried[here].pop()
