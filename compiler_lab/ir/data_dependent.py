"""Data-dependent sizes, which are known only when the graph runs, such as how many elements a mask selects.

    nonzero: i64[u0, 1] = aten.nonzero(mask, finds=u0)

No guard can test such a size beforehand. So what the compiler assumes of it, that it is at least 2 or equal to
another, is checked as soon as it is found. If that fails the graph is rolled back, and the call runs eagerly.
"""

from __future__ import annotations

from typing import Any

from compiler_lab.ir.sizes import Atom
from compiler_lab.ir.symbolic import Condition, SizeEnv

FINDS = "finds"  # The keyword argument of the node that finds one. It is not passed to the operator.


class Mispredicted(Exception):
    """The message is the assumption that did not hold."""


def measure(result: Any) -> int:
    """The size that an operator has found: its result if that is a number, or else the length of its first tensor."""
    first = result[0] if isinstance(result, tuple) else result
    return first if isinstance(first, int) else first.size(0)  # type: ignore[no-any-return]


def expect(holds: bool, assumption: str) -> None:
    if not holds:
        raise Mispredicted(assumption)


def assumptions(env: SizeEnv, symbol: Atom) -> list[tuple[Condition, str]]:
    """Those that can be checked once `symbol` is found and no sooner, each with its text in the user's words."""
    return [(condition, condition.text(env.describe)) for condition in env.expected_of(symbol)]
