"""Which blocks of a product a kernel computes, and which it skips because a mask hides them.

    for start in range(0, 32 * (program + 1), 64)      ->      #...      a row for each program,
                                                               #...      a column for each step
                                                               ##..

The loop's own bounds are worked out for every program, and set against those that it has when nothing is skipped.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor

from compiler_lab.fuse.work import Symbols, value_of
from compiler_lab.ir.tiles import For, Program, Value
from compiler_lab.notebook.workbench.arithmetic import TILE_RANK, Arithmetic
from compiler_lab.notebook.workbench.footprint import GRID, Box, boxes_of

_MOST_PROGRAMS = 1 << 13


@dataclass
class Blocks:
    known: bool  # Otherwise the mask depends on data.
    computed: int = 0  # Of `programs` times `steps`.
    programs: int = 0  # After this many, as for the next head, the pattern repeats.
    steps: int = 0
    grid: tuple[int, int] = (1, 1)
    boxes: list[Box] = field(default_factory=list)
    chosen: list[Box] = field(default_factory=list)  # Those of the program that is shown.


def blocks(program: Program, whole: Program, symbols: Symbols, number: int) -> Blocks | None:
    """`whole` is the same kernel without skipping. None if no loop differs."""
    loops = zip(*([x for x in each.body if isinstance(x, For)] for each in (program, whole)), strict=False)
    differing = [(loop, full) for loop, full in loops if (loop.start, loop.end) != (full.start, full.end)]
    if not differing:
        return None
    with torch.device("cpu"):
        runs = _steps_that_run(program, *differing[0], symbols)
        if runs is None:
            return Blocks(known=False)
        count, steps = runs.shape
        repeats = (n for n in range(1, count) if count % n == 0 and torch.equal(runs[n:], runs[:-n]))
        runs = runs[: next(repeats, count)]
        own = runs & (torch.arange(len(runs)) == number % len(runs))[:, None]
        grid = min(len(runs), GRID[0]), min(steps, GRID[1])
        return Blocks(True, int(runs.sum()), len(runs), steps, grid, _drawn(runs, grid), _drawn(own, grid))


def _steps_that_run(program: Program, loop: For, full: For, symbols: Symbols) -> Tensor | None:
    numbers = torch.arange(min(value_of(program.grid, symbols), _MOST_PROGRAMS))
    arithmetic = Arithmetic(symbols, numbers.view(-1, *[1] * TILE_RANK))
    for value in program.body[: program.body.index(loop)]:
        if isinstance(value, Value) and value.binds:
            arithmetic.bound[value.binds] = arithmetic.value(value)
    start, end, length = map(arithmetic.size, (loop.start, loop.end, full.end))
    if start is None or end is None or length is None:
        return None
    steps = torch.arange(0, int(length.max()), loop.step)
    return ((steps >= start.reshape(-1, 1)) & (steps < end.reshape(-1, 1))).expand(len(numbers), -1)


def _drawn(runs: Tensor, grid: tuple[int, int]) -> list[Box]:
    return boxes_of(torch.nn.functional.adaptive_max_pool2d(runs[None].float(), grid)[0] > 0)
