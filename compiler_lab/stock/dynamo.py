"""Dynamo's breaks and settings, from its own objects to the records of a report."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch._dynamo import config

from compiler_lab.capture import breaks
from compiler_lab.capture.history import Break
from compiler_lab.ir.origin import Span
from compiler_lab.report.fx_listing import type_text
from compiler_lab.stock.graphs import spans
from compiler_lab.stock.messages import Plain, is_in_a_loop, read_message

_OPTIMIZERS = Plain(
    "", "asked", "PyTorch's optimizers ask for a graph break around their step.", "Nothing needs to change."
)
_SKIPS = {
    "loop": " It is in a loop, so Dynamo runs all of the function eagerly.",
    "other": " Dynamo cannot resume here, so it runs all of the function eagerly.",
}


def read_break(translator: Any, error: Any, callers: tuple[Span, ...]) -> Break:
    """`translator` is the frame that Dynamo was interpreting, and `error` the exception that stopped it."""
    first = error
    while hasattr(first.__cause__, "real_stack"):  # "A break in a loop" is raised from the break itself.
        first = first.__cause__
    code, instruction = translator.f_code, translator.current_instruction
    here = [(code.co_filename, translator.lineno, code.co_name)]
    stack = callers + spans([(frame.filename, frame.lineno, frame.name) for frame in first.real_stack or ()] or here)
    kind, plain = read_message(str(getattr(first, "msg", first)))
    if plain.cause == "asked" and re.search(r"torch[\\/]optim[\\/]", stack[-1].filename):
        plain = _OPTIMIZERS
    skip = _SKIPS["loop" if is_in_a_loop(error) else "other"] if skips_frame(error) else ""
    place, live = breaks.users_span(stack), dict(_tensors(translator))
    stop = Break(place.filename, place.line, plain.reason + skip, plain.hint, stack, instruction.opname, live)
    return replace(stop, kind=kind, cause=plain.cause)


def skips_frame(error: Any) -> bool:
    return bool(getattr(error, "skip_frame", False))


def is_same_break(a: Break, b: Break) -> bool:
    """Dynamo meets a break in a callee once for each caller, and once more as it compiles the callee alone."""
    first, second = ((x.stack[-1].filename, x.stack[-1].line, x.filename, x.line, x.kind) for x in (a, b))
    return first == second


def _tensors(translator: Any) -> Iterator[tuple[str, str]]:
    """Asking a variable that Dynamo has not read yet for its value would add a guard, so those are left out."""
    for name, variable in translator.symbolic_locals.items():
        if type(variable).__name__ == "LazyVariableTracker":
            variable = variable.unwrap()
        if type(variable).__name__ == "TensorVariable" and name.isidentifier() and not name.startswith("___"):
            yield name, type_text(variable.proxy.node.meta.get("example_value"))


def current_dynamic() -> bool | None:
    """`torch.compile` turns its `dynamic` into these two settings while it runs."""
    return True if not config.assume_static_by_default else None if config.automatic_dynamic_shapes else False
