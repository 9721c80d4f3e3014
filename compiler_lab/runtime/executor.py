"""A plan, built and ready to call."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from compiler_lab import internals
from compiler_lab.aten.modes import Modes
from compiler_lab.codegen.kernel import Kernel
from compiler_lab.fuse.steps import Call
from compiler_lab.ir.graph import Unsupported
from compiler_lab.plan.batches import in_batches
from compiler_lab.plan.calling_code import Seam, print_plan
from compiler_lab.plan.instructions import Batch, Launch, Plan, WriteBack
from compiler_lab.runtime import cpp_build, cuda, entry, memory, profiling, triton_build
from compiler_lab.runtime.calling import Run
from compiler_lab.runtime.cuda_graphs.kernel_graph import KernelGraph
from compiler_lab.runtime.cuda_graphs.recording import Halves


class Executable:
    def __init__(self, plan: Plan, eager: Run, batches: bool) -> None:
        """With `batches`, runs of kernels on a GPU are launched as CUDA graphs."""
        self.plan, self.eager, self.program = plan, eager, print_plan(plan)
        launches = [instruction for instruction in plan.instructions if isinstance(instruction, Launch)]
        self.program.namespace |= {
            "conform": entry.conform,
            "aligned": entry.aligned,
            "empty_large": memory.empty_large,
        }
        self.program.namespace |= _build({launch.kernel: launch.group.device for launch in launches})
        graph = plan.fused.graph
        self.written = [graph.inputs.index(x.target.node) for x in plan.instructions if isinstance(x, WriteBack)]
        self.gpus = {launch.group.device for launch in launches if launch.group.device.type == "cuda"}
        if len(self.gpus) > 1:
            raise Unsupported("it computes on several GPUs")
        if not self.gpus:
            memory.keep_freed_blocks()
        # The plan has made its own casts, and needs no gradients. Capture guards these modes, so they are known now.
        self.modes = Modes.current()
        self.kernel_graphs: list[KernelGraph] = []
        self.run = self._define(profiling.with_a_twin(self.program, graph.phase == "backward", self._define))
        if batches:
            self.run = self._in_batches(self.run)
        if graph.phase == "forward":  # Autograd sets the device and the grad mode for a backward.
            self.run = self._in_context(self.run)
        self.whole = self.run  # Takes and returns what `eager` does. In training that is more than `run`.
        self.halves = self._halves(self.program.seam) if self.program.seam else None

    def _in_batches(self, singly: Run) -> Run:
        plan = in_batches(self.plan)
        if not any(isinstance(x, Batch) for x in plan.instructions):
            return singly
        program = print_plan(plan)
        batches = {name: x for name, x in program.namespace.items() if isinstance(x, Batch)}
        self.kernel_graphs = [KernelGraph(x, self.program.namespace) for x in batches.values()]
        # Both programs find their kernels in one namespace, and each has constants of its own.
        own = program.namespace | dict(zip(batches, self.kernel_graphs, strict=True))
        lines = [f"def bind({', '.join(own)}):", *(f"    {line.text}" for line in program.lines), "    return run"]
        together: Run = self._define([*lines, "run = bind"])(**own)
        if not profiling.scopes_of(plan.fused.graph.nodes):
            return together
        return lambda *inputs: (singly if internals.is_profiling() else together)(*inputs)

    def _halves(self, seam: Seam) -> Halves:
        lines, variables = [line.text for line in self.program.lines], ", ".join(seam.variables)
        first = self._define([*lines[: seam.line], f"    return [{variables}]"])
        rest = self._define([f"def run({variables}):", *lines[seam.line :]])
        if self.plan.fused.graph.phase == "forward":
            return Halves(self._in_context(first), self._in_context(rest), seam.results)
        return Halves(first, lambda *values: next(rest(*values)), seam.results)

    def steps(self, *inputs: Any) -> Iterator[tuple[Launch | Call, Callable[[], Any]]]:
        """Run the plan, pausing before each launch and call with a function that does just that."""
        lines = []
        for number, line in enumerate(self.program.lines):
            if number in self.program.work:
                lines.append(f"    yield {number}, lambda: {self.program.work[number][1]}")
            lines.append("    yield from ()" if line.text.startswith(("    return ", "    yield ")) else line.text)
        arguments = inputs if self.plan.fused.graph.phase == "forward" else [list(inputs)]
        for number, action in self._define(lines)(*arguments):
            yield self.program.work[number][0], action

    def context(self) -> ExitStack:
        """What must hold while any part of the plan runs."""
        stack = ExitStack()
        stack.enter_context(torch.no_grad())
        stack.enter_context(internals.DisableAutocast())
        for device in self.gpus:
            stack.enter_context(torch.cuda.device(device))
        return stack

    def _define(self, lines: list[str]) -> Any:
        defined: dict[str, Any] = {}
        exec(compile("\n".join(lines), f"{__file__}:plan", "exec"), self.program.namespace, defined)
        return defined["run"]

    def _in_context(self, run: Run) -> Run:
        """`context` takes longer to enter than a small graph to run, so only what matters here is set."""
        calls = any(isinstance(instruction, Call) for instruction in self.plan.instructions)
        autocasts = calls and any(enabled for enabled, _ in self.modes.autocast)
        is_simple = not autocasts and (not self.gpus or torch.cuda.device_count() == 1)
        if is_simple and not (calls and self.modes.grad):
            return run
        set_grad_enabled = internals.set_grad_enabled

        def run_without_grad(*inputs: Any) -> Sequence[Any]:
            before = torch.is_grad_enabled()
            try:
                set_grad_enabled(False)
                return run(*inputs)
            finally:
                set_grad_enabled(before)

        def run_in_context(*inputs: Any) -> Sequence[Any]:
            with self.context():
                return run(*inputs)

        return run_without_grad if is_simple else run_in_context


def _build(devices: dict[Kernel, torch.device]) -> dict[str, Callable[..., None]]:
    cpp = [kernel for kernel in devices if kernel.language == "cpp"]
    triton = [kernel for kernel in devices if kernel.language == "triton"]
    built = [*cpp_build.build(cpp), *build_triton(triton, [devices[kernel] for kernel in triton])]
    return {kernel.name: launch for kernel, launch in zip(cpp + triton, built, strict=True)}


def build_triton(kernels: list[Kernel], devices: list[torch.device]) -> list[Callable[..., None]]:
    if kernels:
        cuda.start_loading()
    binaries = triton_build.compile_all(kernels)
    return [
        cuda.launcher(k, binary, device.index) for k, binary, device in zip(kernels, binaries, devices, strict=True)
    ]
