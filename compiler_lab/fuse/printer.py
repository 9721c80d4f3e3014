"""A fused graph as text: each kernel with the prims that it computes, and each call."""

from __future__ import annotations

from compiler_lab.fuse.axes import describe
from compiler_lab.fuse.steps import Call, FusedGraph, Group
from compiler_lab.fuse.work import traffic
from compiler_lab.ir.listing import Line, Listing, operator_name
from compiler_lab.ir.loops import Buffer
from compiler_lab.ir.printer import bytes_text, node_text


def print_fused(fused: FusedGraph) -> Listing:
    writers: dict[Buffer, list[str]] = {}
    lines = []
    for step in fused.steps:
        inputs = tuple(dict.fromkeys(writer for buffer in step.reads for writer in writers.get(buffer, ())))
        lines += _group_lines(step, inputs) if isinstance(step, Group) else [_call_line(step, inputs)]
        for buffer in step.writes:
            writers.setdefault(buffer, []).append(step.id)
    return Listing("python", tuple(lines))


def _group_lines(group: Group, inputs: tuple[str, ...]) -> list[Line]:
    header = f"{group.id.partition(':')[2]}:  # loops {describe(group)}, moves {bytes_text(traffic(group))}"
    stored = {buffer.node for buffer in group.stored}
    copied = [member.node for member in group.members if member.node not in group.nodes]
    lines = [Line(header, group.id, inputs)]
    for node in group.nodes:
        note = "  # stored" if node in stored else ""
        lines.append(
            Line(f"    {node_text(node)}{note}", group.id, (), (node.id,), (node.origin,), operator_name(node.op))
        )
    return lines + [
        Line(f"    copy({node.name})  # stored", group.id, (), (node.id,), (node.origin,), "copy") for node in copied
    ]


def _call_line(call: Call, inputs: tuple[str, ...]) -> Line:
    kind = "library call" if call.node.op.library else "fallback"
    parents = tuple(dict.fromkeys([call.node.id, *(buffer.node.id for buffer in call.writes)]))
    return Line(
        f"{node_text(call.node)}  # {kind}", call.id, inputs, parents, (call.node.origin,), operator_name(call.node.op)
    )
