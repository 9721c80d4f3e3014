"""The stages for an absent GPU beside those that run. Both have a `fuse:group0`, so the GPU's get names of their own.

fuse:group0  ->  gpu_fuse:group0        backward_plan:3  ->  backward_gpu_plan:3        aten:y  ->  aten:y
"""

from __future__ import annotations

from dataclasses import replace

from compiler_lab.pipeline import preview
from compiler_lab.report.document import Decision, Graph, Kernel, Line, Stage

SHARED = ("fx", *preview.SHARED)  # The stages before the two part ways.
_BACKWARD, _GPU = "backward_", "gpu_"


def for_the_gpu(name: str) -> str:
    """Of a stage, or of an id."""
    if not name or name.partition(":")[0] in SHARED:
        return name
    return f"{_BACKWARD * name.startswith(_BACKWARD)}{_GPU}{name.removeprefix(_BACKWARD)}"


def is_for_the_gpu(id_: str) -> bool:
    return id_.removeprefix(_BACKWARD).startswith(_GPU)


def as_compiled(id_: str) -> str:
    return id_.replace(_GPU, "", 1) if is_for_the_gpu(id_) else id_


def add_preview(graph: Graph, target: str, stages: list[Stage], decisions: list[Decision]) -> None:
    """A rewritten prim that both have also descends from its twin, so a click on one side marks the other's kernel."""
    twins = {line.id: line.origins for stage in graph.stages if stage.name == "simplify" for line in stage.lines}
    for stage in stages:
        lines = [_line(line) for line in stage.lines]
        for line, own in zip(lines, stage.lines, strict=True):
            line.parents += (own.id,) * bool(own.id and twins.get(own.id) == own.origins)
        title, summary = f"{stage.title} · {target}", f"What {target} would run. {stage.summary}"
        named = replace(stage, name=for_the_gpu(stage.name), title=title, summary=summary, target=target, lines=lines)
        graph.stages.append(named)
    for made in decisions:
        nodes = tuple(map(for_the_gpu, made.nodes))
        graph.decisions.append(replace(made, reason=f"On {target}: {made.reason}", nodes=nodes))


def previewed(kernel: Kernel) -> Kernel:
    return replace(kernel, text=[*map(_line, kernel.text)], groups=tuple(map(for_the_gpu, kernel.groups)))


def _line(line: Line) -> Line:
    inputs, parents = (tuple(map(for_the_gpu, ids)) for ids in (line.inputs, line.parents))
    return replace(line, id=for_the_gpu(line.id), inputs=inputs, parents=parents)
