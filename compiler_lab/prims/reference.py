"""Prints the reference page of the prims, from their records.

python -m compiler_lab.prims.reference > docs/prims.md
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping, Sequence

from compiler_lab.aten.libraries import LIBRARIES, Library
from compiler_lab.prims import lowerings, quick  # noqa: F401 (with these, every prim is defined)
from compiler_lab.prims.builder import PRIMS, Prim
from compiler_lab.prims.elementwise import Elementwise
from compiler_lab.prims.spelling import Call, Infix, Spellings

_PAGE = """\
# Prims

Every operator that reaches a generated kernel is made of these {count} prims. `lab.decompose(op, *example_args)` shows
how, and [Operators](operators.md) says which operators do.

This page is printed from the prims' records by `python -m compiler_lab.prims.reference > docs/prims.md`.

## Making, rearranging and reducing

These have no spelling. Each becomes index arithmetic or a loop. `gather` and `scatter` clamp their coordinates, so no
kernel touches foreign memory, and a `check` beside them reports an index that was out of range.

{structural}

## Elementwise

All tensor operands have one shape and one dtype, and an operand may also be a number or a size. 16-bit floats are
computed in float32. The cost, in additions, decides whether a value that is needed twice is stored or recomputed.

{elementwise}

## Library calls

These operators stay whole, and PyTorch's own kernels run them.

{library}
"""


def page() -> str:
    structural = [prim for prim in PRIMS.values() if not isinstance(prim, Elementwise)]
    elementwise = [prim for prim in PRIMS.values() if isinstance(prim, Elementwise)]
    return _PAGE.format(
        count=len(PRIMS),
        structural=_table(("Prim", "Meaning"), ((_signature(prim), prim.summary) for prim in structural)),
        elementwise=_table(
            ("Prim", "Takes", "Cost", "Triton", "C++", "Note"),
            (
                (f"`{x.name}`", ", ".join(x.accepts), str(x.cost), _spelled(x.triton), _spelled(x.cpp), x.summary)
                for x in elementwise
            ),
        ),
        library=_table(("Family", "Operators"), ((x.name, _members(x)) for x in LIBRARIES)),
    )


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"

    return "\n".join(map(line, (heads, ["---"] * len(heads), *rows)))


def _signature(prim: Prim) -> str:
    return f"`{prim.name}({', '.join(inspect.signature(prim.infer).parameters)})`"


def _spelled(spelling: Spellings) -> str:
    if isinstance(spelling, Mapping):
        return "; ".join(f"{dtype}: {_spelled(each)}" for dtype, each in spelling.items())
    if isinstance(spelling, Infix | Call):
        return f"`a {spelling.symbol} b`" if isinstance(spelling, Infix) else f"`{spelling.function}`"
    return f"`{spelling.text.format(*'abc')}`"


def _members(library: Library) -> str:
    return ", ".join(f"`{name}`" for name in library.operators.split()) or "Those of `torch.distributed`"


if __name__ == "__main__":
    print(page(), end="")
