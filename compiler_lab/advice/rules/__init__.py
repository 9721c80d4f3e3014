"""The rules. Each looks at the facts of a step for one cause of slowness, and estimates what its remedy would save.

A rule names only a line that the user can edit. For a cause inside a library it must have a remedy from outside.
"""

from collections.abc import Callable, Iterator

from compiler_lab.advice.facts import Facts, Finding
from compiler_lab.advice.rules import calls, host, precision, repetition, waste

Rule = Callable[[Facts], Iterator[Finding]]

RULES = (
    host.breaks,
    host.plain_lines,
    host.eager_graphs,
    host.recompiles,
    host.transfers,
    host.checked_lists,
    precision.float64,
    precision.float32_products,
    repetition.unrolled_loops,
    repetition.rows_of_the_cells_loop,
    waste.unused_gradients,
    waste.unused_weight_gradients,
    waste.repeated_work,
    calls.better_spellings,
    calls.masks,
)
# These hold of many programs that have a plainer fault, so they count only if they save far more than it.
LAST_RESORTS = (calls.dominant_call, repetition.small_batch)
