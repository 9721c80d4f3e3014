"""Dynamo's breaks, guards and recompiles, from its own objects and messages to the words of a report."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from compiler_lab.capture import breaks
from compiler_lab.capture.history import Break
from compiler_lab.ir.origin import Span
from compiler_lab.report.fx_listing import type_text
from compiler_lab.stock.graphs import spans


class Plain(NamedTuple):
    pattern: str  # In Dynamo's message.
    cause: Any
    reason: str
    hint: str


_PLAIN = (  # For the commonest breaks. Any other keeps Dynamo's own explanation and first hint.
    Plain(
        r"Data-dependent branching",
        "branch",
        "This branch depends on tensor values, which are unknown during capture.",
        breaks.USE_WHERE,
    ),
    Plain(
        r"Tensor\.item\(\)",
        "value",
        "Tensor.item() reads a value that is unknown during capture.",
        "Keep the value as a tensor, or set torch._dynamo.config.capture_scalar_outputs = True.",
    ),
    Plain(
        r"builtin operator `?print",
        "print",
        "print has an effect that a graph cannot hold.",
        "Print after the compiled function has returned.",
    ),
    Plain(r"graph_break\b", "asked", "The program asks for a graph break here.", "Remove the call to graph_break."),
    Plain(
        r"disable\(\)",
        "other",
        "This calls a function that is kept from Dynamo, by a disable decorator or because Compiler Lab compiled it.",
        "Call the function itself, or move the call out of the compiled code.",
    ),
    Plain(
        r"Tensor\.backward\(\)",
        "other",
        "Dynamo does not trace Tensor.backward(). The backward is still compiled, by AOTAutograd.",
        "Call backward() outside the compiled function.",
    ),
)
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
    skip = _SKIPS["loop" if "loop" in error.gb_type else "other"] if skips_frame(error) else ""
    place, live = breaks.users_span(stack), dict(_tensors(translator))
    stop = Break(place.filename, place.line, plain.reason + skip, plain.hint, stack, instruction.opname, live)
    return replace(stop, kind=kind, cause=plain.cause)


def skips_frame(error: Any) -> bool:
    return bool(getattr(error, "skip_frame", False))


def is_same_break(a: Break, b: Break) -> bool:
    """Dynamo meets a break in a callee once for each caller, and once more as it compiles the callee alone."""
    first, second = ((x.stack[-1].filename, x.stack[-1].line, x.filename, x.line, x.kind) for x in (a, b))
    return first == second


def read_message(message: str) -> tuple[str, Plain]:
    """Dynamo's name for the kind of break, and what we say of it."""
    kind = message.strip().partition("\n")[0]
    explanation, hint = (_field(name, message) for name in ("Explanation", "Hint"))
    known = (plain for plain in _PLAIN if re.search(plain.pattern, f"{kind} {explanation}"))
    return kind, next(known, Plain("", "other", f"{kind.rstrip('.')}. {explanation}".strip(), hint))


def _field(name: str, message: str) -> str:
    found = re.search(rf"^ *{name}: (.*)$", message, re.MULTILINE)
    return re.sub(r" at 0x[0-9a-f]+", "", found[1]).strip() if found else ""


def _tensors(translator: Any) -> Iterator[tuple[str, str]]:
    """Asking a variable that Dynamo has not read yet for its value would add a guard, so those are left out."""
    for name, variable in translator.symbolic_locals.items():
        if type(variable).__name__ == "LazyVariableTracker":
            variable = variable.unwrap()
        if type(variable).__name__ == "TensorVariable" and name.isidentifier() and not name.startswith("___"):
            yield name, type_text(variable.proxy.node.meta.get("example_value"))


def read_guards(manager: Any) -> list[str]:
    """The leaves of the guard tree, without the comments that follow each."""
    leaves = re.findall(r"^[| ]*\+- ([A-Z_0-9]+): (.*)$", str(manager), re.MULTILINE)
    return [f"{kind}: {_short(re.split(r'  +# |, type=<| against ', check)[0])}" for kind, check in leaves]


def read_recompile(reasons: list[str]) -> str:
    """The guard that failed in the entry that was tried first."""
    first = reasons[0].strip().partition("\n")[0] if reasons else "PyTorch gives no reason."
    return _short(re.sub(r"^\d+/\d+(_\d+)?: |  +# .*", "", first))


def _short(check: str) -> str:
    """Dynamo reaches a module through a global of its own, and checks identity by address."""
    check = re.sub(r"G\['__import_(\w+)'\]", lambda found: found[1].replace("_dot_", "."), check)
    return re.sub(r", \d{12,}\)", ", …)", check).strip()
