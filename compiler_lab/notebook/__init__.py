"""`%%compile`: run a cell with its computation compiled, and show the report.

    guesses, calls, reading, roles   which statements are set-up and which are computation
    definitions                      the same functions and classes in each run of a cell
    pieces, drivers                  computation as functions, compiled
    rewriting, cell                  the rewritten cell, and the object that it calls as it runs
    keeping                          the same without the magic, as code to paste
    requests, faults, workbench/     what a live explorer can ask for
    verify, regions, outcomes        trying a suggested fix on copies
    magic, display, widget           IPython, the output, and the live channel to the explorer

Only the last three import IPython, so `compiler-lab explain` runs scripts through the others without it.
"""

from __future__ import annotations

from typing import Any


def register(shell: Any) -> None:
    from compiler_lab.notebook.magic import CompileMagic

    CompileMagic.install(shell)
