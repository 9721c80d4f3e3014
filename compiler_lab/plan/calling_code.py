"""A plan as the Python function that carries it out. The text that the explorer shows is the text that runs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch

from compiler_lab.fuse.steps import Call, Group, View
from compiler_lab.internals import OpOverload, aten
from compiler_lab.ir import boundary, sizes
from compiler_lab.ir.data_dependent import FINDS, assumptions, expect
from compiler_lab.ir.evaluate import symbol_sources
from compiler_lab.ir.graph import Node, TensorType
from compiler_lab.ir.listing import Line, Listing
from compiler_lab.ir.loops import Buffer
from compiler_lab.ir.names import Names
from compiler_lab.ir.sizes import Atom, Expr
from compiler_lab.ir.strides import ALIGNMENT
from compiler_lab.plan.instructions import (
    TAKE_OUT,
    Allocate,
    Batch,
    EndRecording,
    HandOver,
    Launch,
    Plan,
    Release,
    WriteBack,
    writes_to_our_memory,
)

_MOST_COPIED_SINGLY = 4
_LARGE = 4 << 20  # A CPU buffer of this many bytes asks for huge pages.
_FROM_THE_RUNTIME = ("conform", "aligned", "empty_large")
_NEED_ALIGNMENT = [getattr(aten, f"_scaled_dot_product_{x}_attention").default for x in ("flash", "efficient")]
_NAMESPACE = {
    "torch": torch,
    "aten": torch.ops.aten,
    "empty": torch.empty_strided,
    "view_of": boundary.view_of,
    "alias_of": boundary.alias_of,
    "overwrite": boundary.overwrite,
    "overwrite_all": boundary.overwrite_all,
    "mark_written": torch.autograd.graph.increment_version,
    "expect": expect,
    "min": min,
    "max": max,
}


class Seam(NamedTuple):
    """Where a CUDA graph ends, and the variables that the rest needs. The first `results` are the caller's to keep."""

    line: int
    variables: list[str]
    results: int


@dataclass
class Program:
    lines: list[Line] = field(default_factory=list)
    namespace: dict[str, Any] = field(default_factory=lambda: dict(_NAMESPACE))  # The kernels are added once built.
    work: dict[int, tuple[Launch | Call, str]] = field(default_factory=dict)  # By line: a step, and its expression.
    seam: Seam | None = None

    @property
    def listing(self) -> Listing:
        return Listing("python", tuple(self.lines))


def print_plan(plan: Plan) -> Program:
    return _Printer(plan).program


class _Printer:
    def __init__(self, plan: Plan) -> None:
        graph, self.program = plan.fused.graph, Program()
        symbols = symbol_sources(graph.inputs)
        reserved = [
            *_NAMESPACE,
            *_FROM_THE_RUNTIME,
            "run",
            "results",
            "inputs",
            "scratch",
            *(kernel.name for kernel in plan.kernels),
            *(x.name for x in (*symbols, *graph.env.data_dependent)),
        ]
        self.names = Names(reserved)
        self.variables: dict[Any, str] = {node: self.names.fresh(node.name) for node in graph.inputs}
        self.constants: dict[Any, str] = {}
        self.fresh: set[Buffer] = set()  # Those whose tensor is surely no view of another.
        kept = plan.fused.kept_to_the_end()
        self.read = kept | {b for step in plan.fused.steps for b in step.reads}
        # A kernel takes only an address, so any other buffer makes do with the tensor whose memory it takes over.
        calls = [step for step in plan.fused.steps if isinstance(step, Call)]
        self.seen = kept | {b for call in calls for b in (*call.reads, *call.writes)}
        self.held: dict[Buffer, TensorType] = {}  # The types of those tensors.
        self.used_by_kernels = {b for step in plan.fused.steps if isinstance(step, Group) for b in step.reads}
        self.plan, self.is_backward = plan, graph.phase == "backward"

        parameters = ", ".join(self.variables.values())
        self.program.lines.append(Line(f"def run({'inputs' if self.is_backward else parameters}):"))
        if self.is_backward:  # It takes its inputs over, so that each is freed after its last use.
            self._line(f"[{parameters}] = inputs")
            self._line("inputs.clear()")
        for atom, (position, kind, dim) in symbols.items():
            source = self.variables[graph.inputs[position]]
            self._line(f"{atom.name} = {source if kind == 'value' else f'{source}.{kind}({dim})'}")
        for tangent in (node for node in graph.inputs if node.origin.backward):
            self._conform(plan.fused.homes[tangent], self.variables[tangent])
        handlers: dict[type, Any] = {
            Allocate: self._allocate,
            Launch: self._launch,
            Batch: self._batch,
            Call: self._call,
            Release: self._release,
            HandOver: self._hand_over,
            EndRecording: partial(self._end_recording, [atom.name for atom in symbols]),
        }
        for instruction in plan.instructions:
            if not isinstance(instruction, WriteBack):
                handlers[type(instruction)](instruction)
        self._write_back([instruction for instruction in plan.instructions if isinstance(instruction, WriteBack)])
        if not self.is_backward:
            self._return()

    def _return(self) -> None:
        """An output is a view to autograd only if it is one in eager. One that appears twice is one object."""
        returned = []
        for node, output in zip(self.plan.fused.graph.outputs, self.plan.fused.outputs, strict=True):
            op, code = getattr(node, "op", None), self._value(output)
            if op is boundary.ALIAS:
                kind = "".join(f", {self._value(x)}" for x in node.args[4:])
                code = f"alias_of({self._name(output.buffer)}, {self._geometry_of(output)}{kind})"
            elif op is boundary.RESULT and output not in self.fresh:
                code = f"{code}.detach()"
            if isinstance(node, Node) and not code.isidentifier() and isinstance(node.type, TensorType):
                if node not in self.variables:
                    self.variables[node] = self.names.fresh(node.name)
                    self._line(f"{self.variables[node]} = {code}", node)
                code = self.variables[node]
            returned.append(code)
        self._line(f"return ({', '.join(returned)}{',' if len(returned) == 1 else ''})")

    def _hand_over(self, instruction: HandOver) -> None:
        outputs = [self.plan.fused.outputs[position] for position in instruction.positions]
        self._line(f"results = {self._value(outputs)}")
        self._release(Release([x.buffer if isinstance(x, View) else x for x in outputs if x is not None]))
        self._line("yield results")

    def _end_recording(self, symbols: list[str], instruction: EndRecording) -> None:
        fused = self.plan.fused
        later = fused.steps[-fused.deferred :]
        needed = fused.kept_to_the_end() | {buffer for step in later for buffer in step.reads}
        needed -= {buffer for step in later for buffer in step.writes}
        results, others = (
            sorted(self._name(x) for x in needed if x.role in roles)
            for roles in (("escaping",), ("input", "scratch", "saved", "library"))
        )
        self.program.seam = Seam(len(self.program.lines), [*results, *others, *symbols], len(results))
        self._line("# A CUDA graph ends here. What follows writes its results to new memory.")

    def _line(self, code: str, *nodes: Node, step: str = "") -> None:
        origins = tuple(dict.fromkeys(node.origin for node in nodes))
        parents = (step,) if step else tuple(node.id for node in nodes)
        id_ = f"{self.plan.fused.graph.stage_name('plan')}:{len(self.program.lines)}" if nodes else ""
        self.program.lines.append(Line(f"    {code}", id_, (), parents, origins))

    def _conform(self, buffer: Buffer, code: str, step: str = "") -> None:
        code = f"conform({code}, {self._geometry(buffer.type)}, {buffer.type.dtype})"
        self._line(f"{self._name(buffer)} = {code}", buffer.node, step=step)

    def _name(self, buffer: Buffer) -> str:
        if buffer.role == "constant":
            return self._constant(buffer.node.args[0], "constant")
        key = buffer.node if buffer.role == "input" else buffer
        if key not in self.variables:
            self.variables[key] = self.names.fresh(buffer.node.name)
        return self.variables[key]

    def _constant(self, value: Any, name: str) -> str:
        key = value if isinstance(value, torch.device) else id(value)
        if key not in self.constants:
            self.constants[key] = self.names.fresh(name)
            self.program.namespace[self.constants[key]] = value
        return self.constants[key]

    def _geometry_of(self, view: View) -> str:
        return ", ".join(map(self._value, (view.shape, view.strides, view.offset)))

    def _operand(self, view: View) -> str:
        """A view that only a call will see. It may be made the quick way, since it never needs detaching."""
        name = self._name(view.buffer)
        if view == View.whole(view.buffer):
            return name
        if view.offset != 0:
            return f"view_of({name}, {self._geometry_of(view)})"
        return f"{name}.as_strided({self._value(view.shape)}, {self._value(view.strides)})"

    def _value(self, value: Any) -> str:
        if isinstance(value, View):
            return self._operand(value)
        if isinstance(value, Buffer):
            return self._name(value)
        if isinstance(value, list | tuple):
            items = ", ".join(map(self._value, value))
            return f"[{items}]" if isinstance(value, list) else f"({items}{',' if len(value) == 1 else ''})"
        if isinstance(value, dict):
            return f"{{{', '.join(f'{key!r}: {self._value(item)}' for key, item in value.items())}}}"
        if isinstance(value, Expr):
            return sizes.to_text(value)
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return str(value)
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return repr(value)
        return self._constant(value, str(value) if isinstance(value, torch.device | float) else type(value).__name__)

    def _geometry(self, type_: TensorType) -> str:
        return f"{self._value(type_.shape)}, {self._value(type_.strides)}"

    def _allocate(self, instruction: Allocate) -> None:
        buffer, donor, type_ = instruction.buffer, instruction.reusing, instruction.buffer.type
        if donor is None:
            self.fresh.add(buffer)
            empty = "empty_large" if _is_large(type_) else "empty"
            code = f"{empty}({self._geometry(type_)}, dtype={type_.dtype}, device={self._value(type_.device)})"
        elif (held := self.held.get(donor, donor.type)) == type_ or not (buffer in self.seen or donor.role == "input"):
            self.variables[buffer], self.held[buffer] = self._name(donor), held  # It passes with the memory.
            self.fresh.update([buffer] * (donor in self.fresh))
            return
        else:
            code = f"{self._name(donor)}.as_strided({self._geometry(type_)})"
            if donor.role != "input":
                self.variables[buffer] = self._name(donor)
        self._line(f"{self._name(buffer)} = {code}", buffer.node)

    def _launch(self, launch: Launch) -> None:
        kernel = launch.kernel
        arguments = [f"{self._name(buffer)}.data_ptr()" for buffer in launch.buffers]
        arguments += map(self._value, launch.numbers)
        code = f"{kernel.name}({', '.join(arguments)})"
        self.program.work[len(self.program.lines)] = launch, code
        self._line(code, *(member.node for member in launch.group.members), step=launch.group.id)

    def _batch(self, batch: Batch) -> None:
        if batch.is_first:
            device = self._value(batch.launches[0].group.device)
            self._line(f"scratch = empty(({batch.scratch_bytes},), (1,), dtype=torch.uint8, device={device})")
        tensors = ", ".join([*map(self._name, batch.buffers), "scratch"])
        self._line(f"{self._constant(batch, 'batch')}(({tensors},), {', '.join(map(self._value, batch.sizes))})")
        if batch.is_last:
            self._line("del scratch")

    def _call(self, call: Call) -> None:
        op = call.node.op
        arguments = [*map(self._value, call.args)]
        for n, x in enumerate(call.args[:3] if op.target in _NEED_ALIGNMENT else ()):
            if x.buffer.role == "input" or x.offset % ALIGNMENT != 0:
                arguments[n] = f"aligned({arguments[n]})"
        kwargs = dict(call.kwargs)
        found = kwargs.pop(FINDS, None)
        for key, value in kwargs.items():
            arguments.append(f"{key}={self._value(value)}" if key != "from" else f"**{{'from': {self._value(value)}}}")
        if writes_to_our_memory(call):
            code = f"torch.{TAKE_OUT[op.target]}({', '.join(arguments)}, out={self._name(call.results[()])})"
        else:
            is_aten = isinstance(op.target, OpOverload) and op.target.namespace == "aten"
            code = f"{op.target if is_aten else self._constant(op.target, op.name)}({', '.join(arguments)})"
        self.program.work[len(self.program.lines)] = call, code
        if writes_to_our_memory(call) or not call.results:
            if found and isinstance(call.node.type, tuple):  # Its tensors are unused, though their length may not be.
                code += "[0].size(0)"
            self._line(f"{found} = {code}" if found else code, call.node, step=call.id)
            self._expect(found, call)
            return
        holder = self._name(call.results[()]) if () in call.results else "results"
        self._line(f"{holder} = {code}", call.node, step=call.id)
        if found:
            self._line(f"{found} = {holder}{'[0]' * (holder == 'results')}.size(0)", call.node, step=call.id)
            self._expect(found, call)
        for path, buffer in call.results.items():
            code = holder + "".join(f"[{position}]" for position in path)
            is_untouchable = op.starts_a_collective or (path and op.is_private(path[0]))
            if buffer in self.used_by_kernels or (buffer in self.read and not is_untouchable):
                self._conform(buffer, code, call.id)
            elif code != holder:
                self._line(f"{self._name(buffer)} = {code}", buffer.node, step=call.id)
        if holder == "results":
            self._line("del results")

    def _expect(self, found: Atom | None, call: Call) -> None:
        for condition, text in assumptions(self.plan.fused.graph.env, found) if found else ():
            self._line(f"expect({condition.text()}, {text!r})", call.node, step=call.id)

    def _release(self, release: Release) -> None:
        if names := [self._name(buffer) for buffer in release.buffers]:
            self._line(f"del {', '.join(names)}")

    def _write_back(self, writes: list[WriteBack]) -> None:
        for counted in (True, False):
            alike = [write for write in writes if write.node.kwargs.get("counted", True) is counted]
            copied = {write.node: (write.target, write.value) for write in alike if write.value}
            ending = ")" if counted else ", counted=False)"
            if len(copied) > _MOST_COPIED_SINGLY:
                targets, values = map(list, zip(*copied.values(), strict=True))
                self._line(f"overwrite_all({self._value(targets)}, {self._value(values)}{ending}", *copied)
            for write in alike:
                if not write.value and counted:
                    self._line(f"mark_written({self._name(write.target)})", write.node)
                elif write.value and len(copied) <= _MOST_COPIED_SINGLY:
                    self._line(
                        f"overwrite({self._name(write.target)}, {self._operand(write.value)}{ending}", write.node
                    )


def _is_large(type_: TensorType) -> bool:
    return type_.device.type == "cpu" and type_.bytes >= _LARGE
