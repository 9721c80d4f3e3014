"""`check`: run each stage against the one before, and say where the first wrong value or NaN comes from.

    stages.py     each stage as something that runs, with all its values open to view
    rounding.py   how far two values may differ
    results.py    the first difference between what two runs gave
    search.py     the first stage, and the first value in it, that differs or is NaN
    kernels.py    each generated kernel on its own
    script.py     a part of a graph as a script
    shrink.py     the smallest part that shows the same finding
    entry.py      `check` for a function, and `check_graph` for one recorded graph

The package cannot be called `check`: importing it would put it in the place of the function `compiler_lab.check`.
"""

from compiler_lab.checking.entry import Check, check, check_graph
from compiler_lab.checking.search import Finding

__all__ = ["Check", "Finding", "check", "check_graph"]
