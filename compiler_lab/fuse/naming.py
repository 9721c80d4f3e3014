"""A kernel's name, from the operations that the user wrote.

F.relu(F.batch_norm(x, ...))    ->    batch_norm_relu
"""

from __future__ import annotations

from collections import Counter

from compiler_lab.ir.loops import Loop
from compiler_lab.ir.names import identifier
from compiler_lab.prims.elementwise import HEAVY

_MOST_WORDS = 4


def kernel_name(loop: Loop) -> str:
    """Where there are many operations, it is named after those that do the most."""
    work: Counter[str] = Counter()
    for scalar in loop.scalars:
        if scalar.kind in ("apply", "cast", "position", "reduce", "result", "scan", "contract", "inner"):
            cost = scalar.detail.cost if scalar.kind == "apply" else 0 if scalar.kind == "cast" else HEAVY
            work[scalar.node.origin.operation or scalar.node.op.name] += cost
    for store in loop.stores:
        if store.buffer is None or store.positions or store.combine:
            work[store.node.origin.operation or store.node.op.name] += HEAVY
    chosen = {word for word, _ in work.most_common(_MOST_WORDS)}
    name = identifier("_".join(word for word in work if word in chosen) or "copy")
    # A single word, such as `exp` or `index`, may be a function of C's or Python's own.
    return name if "_" in name else f"{name}_kernel"
