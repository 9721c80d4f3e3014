"""Two runs set against each other: two engines on the same code, or one engine before and after a change.

Lines are matched by their code and kernels by their loops, so moving a line, renaming a variable or adding a comment
is no difference. A change in time that the measurements' spread could explain is called noise.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from difflib import SequenceMatcher
from typing import TypeVar

from compiler_lab.capture.history import SecondRun
from compiler_lab.report.digest import Digest, Step, Where, shape_of
from compiler_lab.report.document import Break, ComparedLine, Comparison, Figure, Item, Side
from compiler_lab.report.eager_work import left_eager
from compiler_lab.report.verdict import NOISE, compile_time, duration, plural

T = TypeVar("T")

ENGINE_NAMES = {"lab": "Compiler Lab", "torch": "torch.compile"}
_COMPILE_NOISE = 0.25  # A compile is timed once, and its caches may be warm or cold.
_MOST_LINES = 500
_EAGER = "Operations run eagerly"  # By one engine, where the other has them in its graphs.


def compare(a: Digest, b: Digest, labels: tuple[str, str] | None = None) -> Comparison:
    """Without `labels`, the two are called by their engines if those differ, and otherwise before and after."""
    engines = a.document.engine != b.document.engine
    named = tuple(ENGINE_NAMES.get(d.document.engine, d.document.engine) for d in (a, b))
    result = Comparison("engines" if engines else "runs", labels or (named if engines else ("Before", "After")))
    result.figures = list(_figures(a, b))
    result.lines = _lines(a, b, engines)
    result.notes = list(_caveats(a, b, result))
    result.headline = (_on_engines if engines else _on_runs)(result, a, b)
    del result.lines[_MOST_LINES:]
    return result


# What came and went.


def changed_breaks(a: Digest, b: Digest) -> list[Break]:
    """Those of `a` that `b` lacks. A reason may name variables, so a break goes by its line and its instruction."""
    same_engine = a.document.engine == b.document.engine

    def identity(digest: Digest) -> Callable[[Break], object]:
        return lambda stop: (
            shape_of(digest.text.get((stop.filename, stop.line), "")),
            same_engine and stop.instruction,
        )

    return _without(a.breaks, identity(a), map(identity(b), b.breaks))


def changed_kernels(a: Digest, b: Digest) -> list[Step]:
    """One launch of each kernel of `a` that `b` lacks."""
    theirs = {step.identity for step in b.steps}
    return list({step.identity: step for step in a.steps if step.generated and step.identity not in theirs}.values())


def _without(items: list[T], identity: Callable[[T], object], others: Iterable[object]) -> list[T]:
    left, result = Counter(others), []
    for item in items:
        left[identity(item)] -= 1
        if left[identity(item)] < 0:
            result.append(item)
    return result


# The figures.


def _figures(a: Digest, b: Digest) -> Iterator[Figure]:
    counts: dict[str, Callable[[Digest], int]] = {
        "Graphs": lambda d: len(d.segments),
        "Graph breaks": lambda d: len(d.breaks),
        "Kernels": lambda d: len({step.identity for step in d.steps if step.generated}),
        "Kernel launches": lambda d: sum(step.generated for step in d.steps),
        "Library calls": lambda d: sum(not step.generated for step in d.steps),
    }
    for name, count in counts.items():
        yield _figure(name, "count", count(a), count(b), 0)
    eager = [sum(left_eager(*pair).values()) for pair in ((a, b), (b, a))]
    if a.document.engine != b.document.engine:
        yield _figure(_EAGER, "count", eager[0], eager[1], 0)
    # Only graphs are replayed, so an engine that left work out of its graphs would seem to do that for nothing.
    yield _figure("Bytes moved", "bytes", None if eager[0] else _bytes(a), None if eager[1] else _bytes(b), 0)
    first, second = compile_time(a.document), compile_time(b.document)
    noise = math.inf if _same_code(a, b) else _COMPILE_NOISE * max(first, second)  # Then only the cache differs.
    yield _figure("Compile time", "seconds", first, second, noise)
    (time_a, spread_a), (time_b, spread_b) = _replayed(a, "compiled"), _replayed(b, "compiled")
    noise = max(NOISE * max(time_a or 0, time_b or 0), (spread_a + spread_b) / 2)
    noise = math.inf if a.document.timing.busy or b.document.timing.busy or _same_job(a, b) else noise
    yield _figure("Run time", "seconds", None if eager[0] else time_a, None if eager[1] else time_b, noise)


def _figure(name: str, unit: str, a: float | None, b: float | None, noise: float) -> Figure:
    if a is None or b is None:
        return Figure(name, unit, a, b, "unmeasured")
    return Figure(name, unit, a, b, "same" if a == b else "noise" if abs(a - b) <= noise else ("more", "less")[b < a])


def _same_code(a: Digest, b: Digest) -> bool:
    first, second = ((d.document.engine, d.document.settings, [step.identity for step in d.steps]) for d in (a, b))
    return bool(a.steps) and first == second


def _same_job(a: Digest, b: Digest) -> bool:
    """Where the very same kernels did the very same work, any change in their time is the machine's."""

    def work(digest: Digest) -> object:
        timing, shapes = digest.document.timing, [segment.shapes for segment in digest.segments.values()]
        steps = [(m.bytes, m.flops) for m in timing.measurements if m.kind != "graph"]
        return timing.device, shapes, steps, _bytes(digest), _weights(digest)

    return _same_code(a, b) and work(a) == work(b)


def _weights(digest: Digest) -> dict[int, float]:
    """How often each graph is called in one iteration."""
    return dict(enumerate(max(segment.calls, 1) / _iterations(digest) for segment in digest.segments.values()))


def _iterations(digest: Digest) -> int:
    return max(digest.document.run.iterations if digest.document.run else 1, 1)


def _whole(digest: Digest, kind: str) -> list[tuple[float, float, int]] | None:
    """Seconds, spread and bytes of each graph in one iteration. None until all are measured."""
    times = {m.segment: m for m in digest.document.timing.measurements if m.id == kind}
    if not digest.segments or not digest.segments.keys() <= times.keys():
        return None
    weighted = zip((times[index] for index in digest.segments), _weights(digest).values(), strict=True)
    return [(m.median_us * weight / 1e6, m.spread_us * weight / 1e6, round(m.bytes * weight)) for m, weight in weighted]


def _replayed(digest: Digest, kind: str) -> tuple[float | None, float]:
    graphs = _whole(digest, kind)
    return (sum(graph[0] for graph in graphs), sum(graph[1] for graph in graphs)) if graphs else (None, 0.0)


def _bytes(digest: Digest) -> int | None:
    graphs = _whole(digest, "compiled")
    moves = [any(step.segment == index for step in digest.steps) for index in digest.segments]
    is_known = graphs and all(graph[2] or not moving for graph, moving in zip(graphs, moves, strict=True))
    return sum(graph[2] for graph in graphs or ()) if is_known else None


# By source line.


def _lines(a: Digest, b: Digest, engines: bool) -> list[ComparedLine]:
    first, second = _sides(a, b, "" if engines else "went"), _sides(b, a, "" if engines else "came")
    rows = []
    for old, new in _aligned(a, b):
        if old in first or new in second:
            digest, where = (b, new) if new else (a, old)
            assert where is not None
            text = digest.text.get(where, "").strip()
            before = a.text.get(old, "").strip() if old else ""
            sides = [first.get(old, Side()), second.get(new, Side())]
            edited = before if shape_of(before) != shape_of(text) else ""
            rows.append(ComparedLine(*where, digest.document.label(*where), text, edited, new is None, sides))
    return rows


def _sides(digest: Digest, other: Digest, change: str) -> dict[Where | None, Side]:
    sides: dict[Where | None, Side] = {}
    new_breaks, known = changed_breaks(digest, other), {step.identity for step in other.steps}
    for stop in digest.breaks:
        item = Item("break", stop.reason, change=change * (stop in new_breaks))
        sides.setdefault((stop.filename, stop.line), Side()).items.append(item)
    for where, count in left_eager(digest, other).items():
        sides.setdefault(where, Side()).items.append(Item("eager", f"{plural(count, 'operation')} ran eagerly"))
    document, iterations = digest.document, _iterations(digest)
    times = {(m.segment, m.id): m.median_us * document.calls_of(m) / iterations for m in document.timing.measurements}
    items: dict[tuple[Where, str], Item] = {}
    for step in digest.steps:
        for place in step.places:
            side = sides.setdefault(place, Side())
            side.microseconds += times.get((step.segment, step.id), 0.0) / len(step.places)
            if (place, step.identity) not in items:
                kind, changed = "kernel" if step.generated else "library", change * (step.identity not in known)
                items[place, step.identity] = Item(kind, step.name, _listed(step.operations), 0, changed)
                side.items.append(items[place, step.identity])
            items[place, step.identity].count += 1
    return sides


def _listed(operations: tuple[str, ...]) -> str:
    return ", ".join(operations if len(operations) <= 8 else [*operations[:7], f"and {len(operations) - 7} more"])


def _aligned(a: Digest, b: Digest) -> Iterator[tuple[Where | None, Where | None]]:
    """Every line of either, paired with itself in the other, or with the line that replaced it."""
    old_files, new_files = _files(a), _files(b)
    for key in new_files | old_files:
        old, new = old_files.get(key, []), new_files.get(key, [])
        if key[0]:  # Each report keeps its own part of a library's file, which nobody has edited.
            by_number = [{line: (name, line) for name, line in lines} for lines in (old, new)]
            numbers = sorted(by_number[0] | by_number[1])
            yield from ((by_number[0].get(number), by_number[1].get(number)) for number in numbers)
            continue
        old, new = ([at for at in lines if shape_of(d.text.get(at, "?"))] for d, lines in ((a, old), (b, new)))
        was, now = ([shape_of(d.text.get(where, "")) for where in lines] for d, lines in ((a, old), (b, new)))
        for _, *ends in SequenceMatcher(None, was, now, autojunk=False).get_opcodes():
            before, after = old[ends[0] : ends[1]], new[ends[2] : ends[3]]
            yield from zip(before, after, strict=False)
            yield from ((where, None) for where in before[len(after) :])
            yield from ((None, where) for where in after[len(before) :])


def _files(digest: Digest) -> dict[tuple[bool, str], list[Where]]:
    """The lines of each file. The user's first file is the same one in both runs, whatever it is called."""
    wanted = {*digest.text, *(place for step in digest.steps for place in step.places)}
    wanted |= {(stop.filename, stop.line) for stop in digest.breaks}
    files: dict[tuple[bool, str], list[Where]] = {}
    for index, file in enumerate(digest.document.files):
        key = (file.library, file.label if index or file.library else "")
        files.setdefault(key, []).extend(sorted(where for where in wanted if where[0] == file.name))
    return files


# In words.


def _on_engines(result: Comparison, a: Digest, b: Digest) -> str:
    """It is said of the first, which under `engine="both"` is ours, and it is said in the same way if that loses."""
    figures = {figure.name: figure for figure in result.figures}
    run, compiling = figures["Run time"], figures["Compile time"]
    speed = {"more": "run {} as fast as", "less": "take {} as long as", "unmeasured": "have not been timed against"}
    cost = {"more": "compiled {} as fast", "less": "took {} as long to compile"}
    ours, theirs = result.labels
    if left := [(name, int(n)) for name, n in ((ours, figures[_EAGER].first), (theirs, figures[_EAGER].second)) if n]:
        counts = " ".join(f"{name} ran {plural(n, 'operation')} eagerly that the other compiled." for name, n in left)
        return f"{counts} That work is not timed, so their speeds are not compared."
    return (
        f"{ours}'s graphs {speed.get(run.change, 'run within the noise of').format(_ratio(run))} {theirs}'s. "
        f"It {cost.get(compiling.change, 'compiled in about the same time').format(_ratio(compiling))}."
    )


def _on_runs(result: Comparison, a: Digest, b: Digest) -> str:
    changes = [
        f"{plural(len(found), noun)} {verb}"
        for noun, changed in (("graph break", changed_breaks), ("kernel", changed_kernels))
        for verb, found in (("went", changed(a, b)), ("came", changed(b, a)))
        if found
    ]
    run = result.figures[-1]
    speeds = {"less": "run {} as fast", "more": "take {} as long", "unmeasured": ""}
    speed = speeds.get(run.change, "changed in time only within the noise").format(_ratio(run))
    structure = f"{', '.join(changes)}." if changes else "The same graph breaks and kernels."
    return f"{structure} The graphs {speed}." if speed else structure


def _ratio(figure: Figure) -> str:
    low, high = sorted([figure.first or 0.0, figure.second or 0.0])
    return f"{high / low:.{1 if high > 1.2 * low else 2}f}\N{MULTIPLICATION SIGN}" if low > 0 else "many times"


def _caveats(a: Digest, b: Digest, result: Comparison) -> Iterator[str]:
    backward = [any(m.id.startswith("backward") for m in d.document.timing.measurements) for d in (a, b)]
    if backward[0] != backward[1] and _whole(a, "compiled") and _whole(b, "compiled"):
        yield f"Only one of the two ran a backward ({result.labels[backward[1]]}), and its figures include that."
    shapes = ["; ".join(filter(None, (segment.shapes for segment in d.segments.values()))) for d in (a, b)]
    if result.kind == "runs" and all(shapes) and shapes[0] != shapes[1] and len(a.segments) == len(b.segments) == 1:
        yield f"The inputs were {_some(shapes[0])}, and are {_some(shapes[1])}."
    if result.kind == "runs" and next(f for f in result.figures if f.name == "Compile time").change in ("more", "less"):
        yield "A kernel that is in the cache is not built again, so a later compile tends to be quicker."
    theirs = (kernel for d in (a, b) if d.document.engine == "torch" for kernel in d.document.kernels)
    if result.kind == "engines" and any(kernel.language == "cpp" for kernel in theirs):
        yield "On a CPU, torch.compile puts neighbouring loops in one kernel whether or not it has fused them."
    if a.document.timing.busy or b.document.timing.busy:
        yield "The machine was busy, and threads were kept waiting, so no change in run time is claimed."
    devices = [digest.document.timing.device for digest in (a, b)]
    if all(devices) and devices[0] != devices[1]:
        yield f"They were timed on different devices: {devices[0]}, and {devices[1]}."
    for label, digest in zip(result.labels, (a, b), strict=True):
        yield from (f"{label}: {error.strip().splitlines()[0]}" for error in digest.document.errors if error.strip())
    if a.document.other is b.document:
        yield from (note for note in b.document.notes if isinstance(note, SecondRun))
    first, second = a.document.settings, b.document.settings
    for name in sorted(first.keys() | second.keys()) if result.kind == "runs" else ():
        if first.get(name) != second.get(name):
            yield f"`{name}` was {first.get(name, 'not set')}, and is {second.get(name, 'not set')}."
    if len(result.lines) > _MOST_LINES:
        yield f"Only the first {_MOST_LINES} of {len(result.lines):,} source lines are listed."


def _some(shapes: str) -> str:
    return "], ".join([*shapes.split("], ")[:3], "…"]) if shapes.count("], ") >= 3 else shapes


def figure_text(figure: Figure, value: float | None) -> str:
    if value is None:
        return "not measured"
    return duration(value) if figure.unit == "seconds" else f"{value:,.0f}"
