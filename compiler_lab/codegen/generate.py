"""Kernels for tiles. The uses of one nest share a kernel, unless they write over different operands."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from compiler_lab.codegen import cpp_helpers, triton
from compiler_lab.codegen.cpp import print_cpp
from compiler_lab.codegen.kernel import Kernel
from compiler_lab.fuse.loops import twins_of
from compiler_lab.fuse.steps import Group
from compiler_lab.ir.graph import Graph
from compiler_lab.ir.listing import Line
from compiler_lab.ir.loops import Buffer, Loop
from compiler_lab.ir.names import Names
from compiler_lab.tile.schedule import Schedule
from compiler_lab.tile.tile import Tiled, program_of

_TAKEN = {*cpp_helpers.HELPERS, *triton.HELPERS, "and_eq", "or_eq", "xor_eq", "not_eq"}


class _Recipe(NamedTuple):
    tiled: Tiled
    loop: Loop  # That of the kernel's first use.
    shared: Mapping[Buffer, Buffer]


class KernelTable:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.kernels: dict[Any, Kernel] = {}
        self._recipes: dict[Kernel, _Recipe] = {}
        self._names = Names(_TAKEN)

    def kernel_for(self, group: Group, loop: Loop, shared: Mapping[Buffer, Buffer], tiled: Tiled) -> Kernel:
        """`shared` maps a buffer that the loop writes to one that it reads, whose memory it takes."""
        buffers = loop.buffers()
        key = (tiled, *(buffers.index(shared.get(buffer, buffer)) for buffer in buffers))
        if key not in self.kernels:
            recipe = _Recipe(tiled, loop, shared)
            kernel = self.kernels[key] = self._generate(self._names.fresh(tiled.nest.name), recipe, tiled.schedule)
            described = repr((tiled.target.architecture, tiled.nest.structure, key[1:], *loop.early))
            kernel.structure = hashlib.sha256(described.encode()).hexdigest()[:16]
            self._recipes[kernel] = recipe
        kernel = self.kernels[key]
        for id_, twins in twins_of(self._recipes[kernel].loop, [loop]).items():
            kernel.twins.setdefault(id_, {}).update(twins)
        kernel.groups.append(group.id)
        kernel.origins += dict.fromkeys(node.origin for node in (*group.nodes, *(m.node for m in group.members)))
        return kernel

    def tiled(self, kernel: Kernel) -> Tiled:
        return self._recipes[kernel].tiled

    def under(self, kernel: Kernel, schedule: Schedule) -> Kernel:
        """What the kernel would be under another schedule."""
        return self._generate(kernel.name, self._recipes[kernel], schedule)

    def follow(self, tiled: Tiled) -> None:
        """Its schedule has changed, so its kernels do."""
        for kernel in (kernel for kernel, recipe in self._recipes.items() if recipe.tiled is tiled):
            kernel.become(self.under(kernel, tiled.schedule))

    def _generate(self, name: str, recipe: _Recipe, schedule: Schedule) -> Kernel:
        (tiled, loop, shared), target = recipe, recipe.tiled.target
        is_made = loop is tiled.nest.loop and schedule == tiled.schedule
        program = tiled.program if is_made else program_of(loop, schedule, target)
        if target.language == "cpp":
            (helpers, lines), gap = print_cpp(name, program, shared), "\n"
        else:
            (helpers, lines), gap = triton.print_triton(name, program, shared, target.has_bfloat16), "\n\n\n"
        preamble = [Line(text) for text in (gap.join(helpers) + "\n" * (1 + (gap != "\n"))).split("\n")]
        plain = self._generate(name, recipe, replace(schedule, loads="plain")) if schedule.loads == "tma" else None
        return Kernel(
            name,
            target.language,
            (*preamble, *lines),
            phase=self.graph.phase,
            target=target.architecture,
            helpers=tuple(helpers),
            body="".join(f"{line.text}\n" for line in lines),
            pointers=tuple(buffer.type.dtype for buffer in program.buffers if buffer not in shared),
            sizes=tuple(atom.expr for atom in program.size_parameters()),
            programs=program.grid,
            warps=schedule.warps,
            schedule=schedule,
            without_tma=plain.source if plain else "",
            problems=tuple(dict.fromkeys(store.node.args[1] for store in loop.stores if store.buffer is None)),
        )
