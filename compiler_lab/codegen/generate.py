"""Kernels for loops. Loops that differ only in their buffers, as repeated layers' do, share one."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from compiler_lab.codegen.cpp import print_cpp
from compiler_lab.codegen.kernel import Kernel
from compiler_lab.codegen.naming import kernel_name
from compiler_lab.codegen.triton import print_triton
from compiler_lab.codegen.writer import size_parameters
from compiler_lab.fuse.steps import Group
from compiler_lab.ir.graph import Graph
from compiler_lab.ir.listing import Line
from compiler_lab.ir.loops import Buffer, Loop, Scalar, extent, volume
from compiler_lab.ir.names import Names
from compiler_lab.ir.sizes import atoms_in, symbols_of, upper_bound
from compiler_lab.ir.symbolic import Condition
from compiler_lab.ir.target import Target
from compiler_lab.tile import odd_rows
from compiler_lab.tile.tiling import Tiling, choose_tiling

_MOST_NARROW = (1 << 31) - (1 << 16)  # Leaves room for the tail of the last tile.


class KernelTable:
    def __init__(self, graph: Graph, may_guard: bool, skews: bool) -> None:
        """A graph that is compiled after capture has collected its guards may not add any."""
        self.graph, self.may_guard, self.skews = graph, may_guard, skews
        self.kernels: dict[Any, Kernel] = {}
        self._loops: dict[Kernel, Loop] = {}  # The first of each kernel's, which its text was written from.
        self._recipes: dict[Kernel, Callable[[Tiling], Kernel]] = {}
        # Those that run share one namespace. One for an absent GPU may have the name of its twin.
        self._names = {True: Names(), False: Names()}

    def kernel_for(
        self, group: Group, loop: Loop, shared: Mapping[Buffer, Buffer], target: Target, runs: bool = True
    ) -> Kernel:
        """`shared` maps a buffer that the loop writes to one that it reads, whose memory it takes."""
        wide = target.language == "triton" and self._needs_wide_indices(loop)
        key = (target, group.device, wide, _structure(loop, shared))
        if key not in self.kernels:
            name = self._names[runs].fresh(self.graph.stage_name(kernel_name(loop)))
            recipe = partial(self._generate, name, loop, shared, target, wide)
            self.kernels[key] = recipe(self._tiling(loop, target) if target.language == "triton" else None)
            self._recipes[self.kernels[key]], self._loops[self.kernels[key]] = recipe, loop
            described = repr((target.architecture, key[-1], [*map(extent, (*loop.outer, *loop.reduced))]))
            self.kernels[key].structure = hashlib.sha256(described.encode()).hexdigest()[:16]
        kernel = self.kernels[key]
        for first, twin in zip(self._loops[kernel].indexed(), loop.indexed(), strict=True):
            if twin.node is not first.node:
                kernel.twins.setdefault(first.node.id, {})[twin.node.id] = twin.node.origin
        kernel.runs = runs
        kernel.groups.append(group.id)
        kernel.origins += dict.fromkeys(node.origin for node in (*group.nodes, *(m.node for m in group.members)))
        return kernel

    def retiled(self, kernel: Kernel, tiling: Tiling) -> Kernel:
        return self._recipes[kernel](tiling)

    def _tiling(self, loop: Loop, target: Target) -> Tiling:
        tiling = choose_tiling(loop, target)
        return odd_rows.skewed(loop, tiling) if self.skews else tiling

    def _needs_wide_indices(self, loop: Loop) -> bool:
        """Whether any integer that the kernel works out could pass 32 bits. With symbolic sizes this is a guard."""
        peaks = [volume((*loop.outer, *loop.reduced)), *(buffer.type.reach for buffer in loop.buffers())]
        for item in loop.indexed():
            parts = [part for atom in atoms_in(item.index) for part in atom.args]
            parts += [item.index] if isinstance(item, Scalar) and item.kind in ("index", "test") else []
            peaks += [upper_bound(sign * part) for part in parts for sign in (1, -1)]
        if any(symbol.high is not None for peak in peaks for symbol in symbols_of(peak)):
            return True
        env = self.graph.env
        holds = env.decide if self.may_guard and not any(map(env.last_found, peaks)) else Condition.proof
        return not all(holds(Condition(peak - _MOST_NARROW, "<")) for peak in dict.fromkeys(peaks))

    def _generate(
        self, name: str, loop: Loop, shared: Mapping[Buffer, Buffer], target: Target, wide: bool, tiling: Tiling | None
    ) -> Kernel:
        if tiling is None:
            (helpers, lines), gap = print_cpp(name, loop, shared), "\n"
        else:
            (helpers, lines), gap = print_triton(name, loop, shared, tiling, wide, target), "\n\n\n"
        preamble = [Line(text) for text in (gap.join(helpers) + "\n" * (1 + (gap != "\n"))).split("\n")]
        return Kernel(
            name,
            target.language,
            (*preamble, *lines),
            phase=self.graph.phase,
            target=target.architecture,
            helpers=tuple(helpers),
            body="".join(f"{line.text}\n" for line in lines),
            pointers=tuple(buffer.type.dtype for buffer in loop.buffers() if buffer not in shared),
            sizes=tuple(atom.expr for atom in size_parameters(loop)),
            programs=tiling.programs if tiling else 1,
            warps=tiling.warps if tiling else 0,
            tiling=tiling,
            problems=tuple(dict.fromkeys(store.node.args[1] for store in loop.stores if store.buffer is None)),
        )


def _structure(loop: Loop, shared: Mapping[Buffer, Buffer]) -> Any:
    """All of a loop that shows in its code, but for names."""
    buffers = {buffer: number for number, buffer in enumerate(loop.buffers())}
    numbers: dict[Scalar | None, int] = {scalar: number for number, scalar in enumerate(loop.scalars)}

    def detail(value: Any) -> Any:
        return buffers[value] if isinstance(value, Buffer) else repr(value)

    return (
        tuple(loop.outer),
        tuple(loop.reduced),
        tuple((b.type.dtype, buffers.get(shared.get(b))) for b in buffers),  # type: ignore[arg-type]
        tuple(
            (x.kind, x.dtype, detail(x.detail), x.index, *map(numbers.get, (x.mask, *x.operands))) for x in loop.scalars
        ),  # type: ignore[arg-type]
        tuple((detail(x.buffer or x.node.args[1]), x.index, x.combine, *map(numbers.get, x.uses)) for x in loop.stores),
    )
