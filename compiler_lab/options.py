"""The one immutable value that tells every stage how to compile."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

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

    @classmethod
    def parse(
        cls,
        mode: str | None = None,
        dynamic: bool | None = None,
        fullgraph: bool = False,
        backend: str | Callable[..., Any] = "lab",
        options: Mapping[str, Any] | None = None,
        target: str | None = None,
    ) -> Options:
        """Check what a user passed. An unknown name raises a `ValueError` that lists the valid ones."""
        from compiler_lab.backends import check_backend, current_name, rule_names

        options = options or {}
        for key in options:
            require_known("option", key, OPTION_KEYS)
        off = options.get("off", ())
        off = frozenset([off] if isinstance(off, str) else off)
        for rule in off:
            require_known("rule", rule, rule_names())
        if target is not None:
            require_known("target", target, TARGETS)
        if dynamic not in (None, True, False):
            raise ValueError(f"dynamic must be True, False or None, not {dynamic!r}.")
        budget = options.get("memory_budget", 1.0)
        if not isinstance(budget, int | float) or not 0 <= budget <= 1:
            raise ValueError(f"memory_budget must be a number from 0 to 1, not {budget!r}.")
        if not isinstance(freeze := options.get("freeze", False), bool):
            raise ValueError(f"freeze must be True or False, not {freeze!r}.")
        require_known("mode", mode or "default", MODES)
        check_backend(backend)
        backend = backend if callable(backend) else current_name(backend)
        return cls(mode or "default", dynamic, bool(fullgraph), backend, target, off, budget, freeze)


def require_known(kind: str, name: object, valid: Iterable[str]) -> None:
    names = list(valid)
    if name not in names:
        raise ValueError(f"Unknown {kind} {name!r}. The valid {kind}s are: {', '.join(names)}.")
