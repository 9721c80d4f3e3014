"""What one engine ran eagerly while the other compiled it. Times of graphs alone would count that as free."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from compiler_lab.report.digest import Digest, Where


def left_eager(a: Digest, b: Digest) -> dict[Where, int]:
    """The number of operations that `b`'s graphs ran at each source line of which `a`'s graphs have nothing."""
    shared = a.text.keys() & b.text.keys()
    is_same_code = shared and all(a.text[where] == b.text[where] for where in shared)
    if a.document.engine == b.document.engine or not is_same_code:
        return {}
    compiled = {place for stack, _ in _operations(a) for place in stack}
    counts: Counter[Where] = Counter()
    for stack, calls in _operations(b):
        counts[stack[-1]] += calls * (stack[-1] not in compiled)
    return +counts


def _operations(digest: Digest) -> Iterator[tuple[list[Where], int]]:
    """For each captured operation, the lines of the user's own code that led to it, and how often it ran."""
    document = digest.document
    own = {file.name for file in document.files if not file.library}
    for graph, calls in ((segment.graph, segment.calls) for segment in digest.segments.values() if segment.graph):
        lines = [line for stage in graph.stages if stage.name == "fx" for line in stage.lines]
        for line in (line for line in lines[:-1] if line.inputs and line.origins):  # Without the inputs and the return.
            stack = [document.places[at] for at in document.origins[line.origins[0]].stack]
            if places := [(place.filename, place.line) for place in stack if place.filename in own]:
                yield places, max(calls, 1)
