"""From what Inductor decided and wrote for one graph, to fusion groups, decisions, kernels and the calling code.

Each launch of a kernel and each library call is one step, which Inductor announces as it writes it. It then puts a
comment with the step's number in the calling code, and that is how the text is tied to the nodes.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from compiler_lab.codegen.kernel import Kernel
from compiler_lab.ir.decisions import Decision
from compiler_lab.ir.listing import Line, Listing
from compiler_lab.ir.origin import Origin
from compiler_lab.ir.printer import bytes_text
from compiler_lab.stock.graphs import Lineage
from compiler_lab.stock.messages import Refusal

_ANNOUNCED = re.compile(r"^\s*# \[Provenance debug handles\] (.+):(\d+)$")
_MOST_REFUSALS = 2000  # A large model has tens of thousands, nearly all between loops that have nothing in common.


@dataclass
class Loop:
    """What the scheduler fused into one loop nest."""

    name: str
    operations: list[str]  # The scheduler's own names, such as "op3".
    nodes: list[str]  # Ids in the lowered graph.


@dataclass
class Step:
    id: str
    name: str  # Of the kernel or the library's function.
    generated: bool
    loops: list[Loop]
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    bytes: int = 0
    line: int = 0  # In the generated file: the statement that runs it.

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(node for loop in self.loops for node in loop.nodes))


def read_step(graph: Any, number: int, name: str, work: Any, lineage: Lineage) -> Step:
    """`graph` is Inductor's `GraphLowering`. `work` is a kernel's scheduler nodes, or the IR of a library call."""
    prefix, scheduler, generated = "backward_" * graph.is_backward, graph.scheduler, isinstance(work, Sequence)
    if generated:
        members = [leaf for node in work if not isinstance(node, type) for leaf in node.get_nodes()]
    else:
        members = [scheduler.name_to_node[work.get_operation_name()]]
    step = Step(f"{prefix}fuse:step_{number}", name.replace("torch.ops.", ""), generated, [])
    order = _positions(graph)
    fused = {id(node): node for node in (scheduler.name_to_fused_node[member.get_name()] for member in members)}
    for node in fused.values():
        leaves = [leaf for leaf in node.get_nodes() if leaf in members]
        made_from = {origin for leaf in leaves for origin in _made_from(leaf.node, generated) if origin in order}
        nodes = [_id(origin, graph, lineage) for origin in sorted(made_from, key=order.__getitem__)]
        step.loops.append(Loop(node.get_name(), [leaf.get_name() for leaf in leaves], nodes))
        with suppress(Exception):  # Sizes that depend on data have no estimate.
            step.bytes += int(node.get_read_write_buffers_sizes())
    for member in members:
        step.reads |= {dependence.name for dependence in member.read_writes.reads}
        outputs = (user.node for output in member.get_outputs() for user in output.users)
        results = [node for node in outputs if type(getattr(node, "node", None)).__name__ == "MultiOutput"]
        step.writes |= {name for node in (member, *results) for name in node.get_buffer_names()}
    return step


def _id(node: Any, graph: Any, lineage: Lineage) -> str:
    stage = "backward_" * graph.is_backward + "prims"
    if getattr(graph, "parent", None) is None:
        return f"{stage}:{node.name}"
    return lineage.adopt(f"{stage}:{graph.name}.{node.name}", node)  # Such as a branch of `torch.cond`.


def _positions(graph: Any) -> dict[Any, int]:
    if "_compiler_lab_positions" not in vars(graph):
        graph._compiler_lab_positions = {node: position for position, node in enumerate(graph.module.graph.nodes)}
    return graph._compiler_lab_positions  # type: ignore[no-any-return]


def _made_from(operation: Any, generated: bool) -> list[Any]:
    """A library call's `origins` also has whatever was computed for its arguments."""
    exact = None if generated else operation.origin_node
    return [exact] if exact is not None else [node for node in operation.origins if node.op != "placeholder"]


def fusion_listing(steps: list[Step], lineage: Lineage) -> Listing:
    writers: dict[str, str] = {}
    lines = []
    for step in steps:
        inputs = tuple(dict.fromkeys(writers[name] for name in sorted(step.reads) if name in writers))
        writers |= dict.fromkeys(step.writes, step.id)
        if not step.generated:
            last = step.nodes[-1] if step.nodes else ""
            text, operator = f"{lineage.texts.get(last, step.name)}  # library call", lineage.operators.get(last, "")
            lines.append(Line(text, step.id, inputs, tuple(step.nodes), _origins(step.nodes, lineage), operator))
            continue
        several = f"{len(step.loops)} unfused groups, " * (len(step.loops) > 1)
        lines.append(Line(f"{step.name}:  # {several}moves {bytes_text(step.bytes)}", step.id, inputs))
        for number, loop in enumerate(step.loops, start=1):
            if len(step.loops) > 1:
                lines.append(Line(f"    # Group {number} of {len(step.loops)}", step.id, (), tuple(loop.nodes)))
            for node in loop.nodes:
                text, operator = f"    {lineage.texts.get(node, node)}", lineage.operators.get(node, "")
                lines.append(Line(text, step.id, (), (node,), _origins([node], lineage), operator))
    return Listing("python", tuple(lines))


def _origins(nodes: Sequence[str], lineage: Lineage) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(lineage.origins[node] for node in nodes if node in lineage.origins))


def decisions(steps: list[Step], refusals: dict[tuple[str, str], Refusal]) -> list[Decision]:
    """What the scheduler fused, then its last word on each pair of loops that it left apart."""
    loops = [loop for step in steps for loop in step.loops if loop.nodes]
    loop_of = {operation: loop for loop in loops for operation in loop.operations}
    made = [
        Decision("fused", "scheduler", tuple(loop.nodes), f"{_named(loop)} share one loop nest.")
        for loop in loops
        if len(loop.operations) > 1
    ]
    refused: dict[frozenset[int], tuple[Refusal, Decision]] = {}
    for names, refusal in refusals.items():
        first, second = (loop_of.get(name.partition("_")[0]) for name in names)
        if first and second and first is not second:
            text = f"Inductor would not fuse {_named(first)} with {_named(second)}: {refusal.reason}."
            decision = Decision("not fused", "scheduler", (*first.nodes, *second.nodes), text)
            refused[frozenset((id(first), id(second)))] = refusal, decision
    telling_first = sorted(refused.values(), key=lambda entry: entry[0].are_unrelated)
    return made + [decision for _, decision in telling_first[:_MOST_REFUSALS]]


def _named(loop: Loop) -> str:
    names = [f"`{node.partition(':')[2]}`" for node in loop.nodes]
    return ", ".join(names) if len(names) <= 4 else f"{', '.join(names[:2])} … {names[-1]}"


class Output:
    """The Python file that Inductor wrote. Reading it tells each step its line."""

    def __init__(self, text: str, steps: list[Step], lineage: Lineage) -> None:
        self._lines, self._tree, self._steps, self._lineage = text.split("\n"), ast.parse(text), steps, lineage
        statements = (node for node in ast.walk(self._tree) if isinstance(node, ast.Expr | ast.Assign))
        self._calls = {node.lineno: node.value for node in statements if isinstance(node.value, ast.Call)}
        by_number = {step.id.rpartition("_")[2]: step for step in steps}
        waiting: list[tuple[Step, str]] = []
        for number, line in enumerate(self._lines, start=1):
            if (found := _ANNOUNCED.match(line)) and found[2] in by_number:
                waiting.append((by_number[found[2]], found[1]))
            elif waiting and number in self._calls:
                callee = ast.unparse(self._calls[number].func).removesuffix(".run")
                if launched := next((entry for entry in reversed(waiting) if entry[1] == callee), None):
                    launched[0].line = number
                    waiting.remove(launched)

    @property
    def has_kernels(self) -> bool:
        return any(self._definitions())

    def kernels(self, phase: Any, target: str) -> Iterator[Kernel]:
        """Those that Inductor generated, and any Triton of the user's own that it copied in."""
        for name, language, source in self._definitions():
            steps = [step for step in self._steps if step.name == name]
            nodes = [node for step in steps for node in step.nodes]
            groups = [step.id for step in steps]
            text = tuple(Line(line, parents=tuple(groups)) for line in source.strip("\n").split("\n"))
            origins = list(_origins(nodes, self._lineage))
            yield Kernel(name, language, text, groups, origins, phase, target="cpu" if language == "cpp" else target)

    def _definitions(self) -> Iterator[tuple[str, Any, str]]:
        for node in self._tree.body:
            match node:
                case ast.Assign(
                    [ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile"), how), [_, ast.Constant(source)])
                ) if isinstance(source, str):
                    yield name, "triton" if how == "triton" else "cpp", source

    def listing(self) -> Listing:
        """The functions that run on each call, without Inductor's comments and its benchmark."""
        at = {step.line: step for step in self._steps}
        lines = []
        for function in calling_functions(self._tree):
            for number in range(function.lineno, (function.end_lineno or 0) + 1):
                text, step = self._lines[number - 1][function.col_offset :], at.get(number)
                if step:
                    origins = _origins(step.nodes, self._lineage)
                    lines.append(Line(text, step.id.replace("fuse:", "plan:"), (), (step.id,), origins))
                elif not text.lstrip().startswith("#"):
                    lines.append(Line(text))
        return Listing("python", tuple(lines))


def calling_functions(tree: ast.Module) -> list[ast.FunctionDef]:
    classes = (node for node in tree.body if isinstance(node, ast.ClassDef))
    bodies = [tree.body, *(node.body for node in classes)]
    functions = [node for body in bodies for node in body if isinstance(node, ast.FunctionDef)]
    others = ("__init__", "recursively_apply_fns", "get_args", "benchmark_compiled_module")
    return [function for function in functions if function.name not in others]
