"""PyTorch's FX graphs as listings, each node with its origin and its parent in the stage before.

    addmm: f32[4, 8] = aten.addmm(bias, cos, permute)        parent fx:input_1, origin model.py:21

All of it is read from what PyTorch writes on a node: `stack_trace`, `nn_module_stack`, `from_node` and `seq_nr`.
"""

from __future__ import annotations

import copy
import re
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from types import CodeType
from typing import Any

from torch import fx

from compiler_lab.capture.breaks import is_library
from compiler_lab.ir.listing import Line, Listing, elements_of
from compiler_lab.ir.names import operation_name
from compiler_lab.ir.origin import Origin, Span
from compiler_lab.report.fx_listing import operator_of, statement

_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.*)_at_(\d+)")
_PLUMBING = re.compile(r"[\\/](compiler_lab[\\/]stock|torch[\\/]_dynamo)[\\/]")


def resumed_at(function: str) -> tuple[str, int | None]:
    """A function's own name, and the line at which it goes on if Dynamo made it to resume after a break."""
    found = _RESUMED.fullmatch(function)
    return (found[1], int(found[2])) if found else (function, None)


def spans(frames: Iterable[tuple[str, Any, str]]) -> tuple[Span, ...]:
    stack = [Span(filename, int(line or 0), resumed_at(name)[0]) for filename, line, name in frames]
    return tuple([span for span in stack if not _PLUMBING.search(span.filename)] or stack)


def callers_of(code: CodeType) -> tuple[Span, ...]:
    """The user's frames between the call of a compiled function and `code`, which Dynamo is about to compile."""
    found, is_resumed = [], resumed_at(code.co_name)[1] is not None
    for frame, line in traceback.walk_stack(sys._getframe()):
        filename, name = frame.f_code.co_filename, frame.f_code.co_name
        if name == "compile_wrapper" and _PLUMBING.search(filename):
            break
        if not _PLUMBING.search(filename) and not filename.endswith("contextlib.py"):
            if not is_resumed and not is_library(filename):  # What called a resumed frame is that same function.
                found.append((filename, line, name))
            is_resumed = resumed_at(name)[1] is not None
    return spans(reversed(found))


@dataclass
class Lineage:
    """What the later stages of one graph need to know of the earlier."""

    callers: tuple[Span, ...] = ()  # The user's frames that led to this one, which Dynamo did not inline it into.
    origins: dict[str, Origin] = field(default_factory=dict)  # By id.
    latest: dict[tuple[str, str], str] = field(default_factory=dict)  # Ids, by a node's name and operator.
    by_number: dict[int, str] = field(default_factory=dict)  # FX ids, by the number of their autograd node.
    texts: dict[str, str] = field(default_factory=dict)  # Of the lowered graph's nodes, by id.
    operators: dict[str, str] = field(default_factory=dict)  # Likewise.

    def snapshot(self, module: fx.GraphModule, standing_for: dict[tuple[str, int], Origin]) -> fx.GraphModule:
        """A copy of Dynamo's graph that the back end will not change, with origins as our own capture gives them."""
        copied = fx.GraphModule(module, copy.deepcopy(module.graph))
        for node, original in zip(copied.graph.nodes, module.graph.nodes, strict=True):
            node.name = original.name
            if origin := self._origin(node):
                known = (standing_for.get((span.filename, span.line)) for span in origin.stack)
                origin = next(filter(None, known), origin)
                called = origin.operation or (operation_name(node.target) if node.op.startswith("call") else "")
                self.origins[f"fx:{node.name}"] = replace(
                    origin, variable=origin.variable or node.name, operation=called
                )
        self._spread(copied.graph, "fx")
        for node in copied.graph.nodes:
            node.meta["origin"] = self.origins.get(f"fx:{node.name}")
        copied.recompile()
        return copied

    def listing(self, stage: str, module: fx.GraphModule, heading: str = "") -> Listing:
        parents = {node: self._parent(node, stage) for node in module.graph.nodes}
        for node, parent in parents.items():
            self.latest[node.name, str(node.target)] = id_ = f"{stage}:{node.name}"
            origin = self.origins.get(parent) if node.op.startswith("call") else None
            if origin := origin or self._origin(node):
                self.origins[id_] = origin
        self._spread(module.graph, stage)
        lines = [Line(f"# {heading}")] if heading else []
        for node, parent in parents.items():
            id_, inputs = f"{stage}:{node.name}", tuple(f"{stage}:{source.name}" for source in node.all_input_nodes)
            text = _text(node)
            if stage.endswith("prims"):
                self.texts[id_], self.operators[id_] = text, operator_of(node)
            origins = (self.origins[id_],) if id_ in self.origins else ()
            elements = elements_of(getattr(node.meta.get("val"), "shape", None))
            lines.append(Line(text, id_, inputs, (parent,) if parent else (), origins, operator_of(node), elements))
        return Listing("python", tuple(lines))

    def adopt(self, id_: str, node: fx.Node) -> str:
        """Take note of a node of a nested graph, which no listing has."""
        self.texts[id_], self.operators[id_] = _text(node), operator_of(node)
        if origin := self._origin(node):
            self.origins[id_] = origin
        return id_

    def _origin(self, node: fx.Node) -> Origin | None:
        stack = _stack(node.meta.get("stack_trace") or "")
        modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
        return Origin(self.callers + stack, _module_path(modules[-1]) if modules else "") if stack else None

    def _parent(self, node: fx.Node, stage: str) -> str:
        if node.op == "output":
            return ""
        earlier = self.latest.get((node.name, str(node.target)), "")
        if earlier and not earlier.startswith(f"{stage}:"):
            return earlier
        sources, number = list(node.meta.get("from_node") or ()), node.meta.get("seq_nr")
        for source in sources:  # Grows as it goes: a pass that replaces a node records what that one came from.
            sources += source.from_node
        captured = next((id_ for source in reversed(sources) if (id_ := f"fx:{source.name}") in self.origins), "")
        if captured and number is not None and stage == "aten":
            self.by_number.setdefault(number, captured)
        return captured or self.by_number.get(number, "")  # type: ignore[arg-type]

    def _spread(self, graph: fx.Graph, stage: str) -> None:
        """A node that no line wrote, such as an input or a change of layout, goes with the node that it serves."""
        nodes = list(graph.nodes)
        for order, neighbours in ((nodes[::-1], "users"), (nodes, "all_input_nodes")):
            for node in order:
                near = (self.origins.get(f"{stage}:{other.name}") for other in getattr(node, neighbours))
                if f"{stage}:{node.name}" not in self.origins and (origin := next(filter(None, near), None)):
                    self.origins[f"{stage}:{node.name}"] = replace(origin, variable="")


def _text(node: fx.Node) -> str:
    return statement(node).replace("torch.ops.", "").replace(".default(", "(")


@lru_cache(maxsize=4096)
def _stack(trace: str) -> tuple[Span, ...]:
    return spans(_FRAME.findall(trace))


def _module_path(source: str) -> str:
    """From "L['self']._modules['layer1'].0" to "layer1.0"."""
    words = re.findall(r"\w+", re.sub(r"^[LG]\[|\b_modules\b|\bgetattr\b", " ", source))
    return ".".join(word for word in words if word not in ("self", "target", "L", "G"))
