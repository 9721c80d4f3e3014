"""The one immutable value that tells every stage how to compile."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

__version__ = "0.1.0"  # Here, since this module imports no other, and so every layer can read it.

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
TARGETS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")
OPTION_KEYS = ("off", "memory_budget", "freeze")


@dataclass(frozen=True)
class Options:
    mode: str = "default"
    dynamic: bool | None = None
    fullgraph: bool = False
    backend: str | Callable[..., Any] = "lab"
    target: str | None = None  # A GPU whose Triton kernels are wanted beside those that run.
    off: frozenset[str] = frozenset()  # Names of rules that must not fire.
    memory_budget: float = 1.0  # What a forward saves: 1 is the fastest choice, and 0 recomputes all that it can.
    freeze: bool = False  # Whether weights may be folded into a graph that needs no gradients.
    recompile_limit: int | None = None  # None leaves it to PyTorch's setting.
    # Whether the program itself called `compile`. It then obeys PyTorch's controls, and modules share compiles.
    steered: bool = False
    # Is shown each graph with each of its executables, before that first runs. An explorer puts edited kernels in.
    on_built: Callable[[Any, Any], None] | None = field(default=None, compare=False)


def require_known(kind: str, name: object, valid: Iterable[str]) -> None:
    names = list(valid)
    if name not in names:
        raise ValueError(f"Unknown {kind} {name!r}. The valid {kind}s are: {', '.join(names)}.")
