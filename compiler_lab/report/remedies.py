"""The root cause of a recompile, and its remedy, read from the words of the guard that failed."""

from __future__ import annotations

import re

_CAUSES = (  # The first match wins.
    (
        r"requires_grad|grad mode|grad_enabled|autocast|inference",
        "The gradient or autocast state changed",
        "Call it under the same torch.no_grad() and autocast settings each time, or accept one compile for each.",
    ),
    (
        r"\.training\b",
        "A module switched between train() and eval()",
        "Each mode compiles once, and both are kept. Nothing needs to change.",
    ),
    (
        r"dtype|device",
        "A tensor's dtype or device changed",
        "Convert the inputs before the call, so that they always arrive alike.",
    ),
    (
        r"shape|size",
        "A tensor's shape changed",
        "Compile with dynamic=True (--dynamic), or call lab.mark_dynamic(tensor, dim), so one graph serves all sizes.",
    ),
    (
        r"stride|contiguous",
        "A tensor's layout changed",
        "Call .contiguous() on the input first, so that its strides are always the same.",
    ),
    (
        r"\blen\(|length|keys",
        "A container's length or keys changed",
        "Stack the items into one tensor, or keep the container that grows out of the compiled code.",
    ),
)
_OTHERWISE = (
    "A Python value changed",
    "Python values are compiled in as constants. Pass one that changes as a tensor, or move its use outside.",
)


def diagnose_recompile(reason: str) -> tuple[str, str]:
    return next(((cause, remedy) for pattern, cause, remedy in _CAUSES if re.search(pattern, reason)), _OTHERWISE)
