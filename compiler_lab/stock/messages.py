"""What PyTorch tells only as text, read into records. No other module depends on the wording of its messages.

Dynamo checks guards in C++, which gives a message for the first that fails and nothing else. The kind of a graph break
and the scheduler's reason not to fuse are sentences too.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from compiler_lab.capture import breaks
from compiler_lab.capture.guarding.sources import QUOTED
from compiler_lab.capture.history import Change, ChangeKind

# Guards and recompiles.

_TENSOR = r"tensor '.*' "
_SUBJECT = r"""(?:[\w.]|\[(?:'[^']*'|"[^"]*"|\d+)\])+"""
_FORMS: tuple[tuple[str, ChangeKind], ...] = (  # Each is the form of a whole message, so no variable's name can match.
    (rf"{_TENSOR}size mismatch at index \d+\. .*", "size"),
    (rf"{_TENSOR}rank mismatch\. .*", "rank"),
    (rf"{_TENSOR}stride mismatch at index \d+\. .*", "layout"),
    (rf"{_TENSOR}(dtype|Tensor device index) mismatch\. .*", "dtype"),
    (rf"{_TENSOR}dispatch key set mismatch\. .*(Autocast|InplaceOrView).*", "mode"),
    (rf"{_TENSOR}dispatch key set mismatch\. .*", "dtype"),
    (rf"{_TENSOR}requires_grad mismatch\. .*", "gradient"),
    (r"GLOBAL_STATE changed: .*(grad_mode|autocast).*", "mode"),
    (r"GLOBAL_STATE changed: .*", "setting"),
    (r"expected type of .*|___check_type_id\(.*|.* is (not )?None", "type"),
    (r"(len\(.*\) [!=]= \d+|.*dict\.keys\(.*|KeyError on .*|.*___dict_contains\(.*)", "container"),
    (r"Duplicate tensors? found.*|.* is (not )?" + _SUBJECT + r"\]", "identity"),
    (rf"{_SUBJECT}\.training == (True|False)|___check_obj_id\({_SUBJECT}\.training,.*", "training"),
    (rf"{_SUBJECT} == (b?['\"].*|True|False)", "value"),
    (r"___check_obj_id\(.*__code__,.*|___check_(obj_id|closure)\(.*type=<class '.*(function|code).*", "code"),
    (r"___check_obj_id\(.*", "identity"),
    (r".*\.size\(\)\[\d+\].*", "size"),
    (r".*\.stride\(\)\[\d+\].*", "layout"),
    (rf"{_SUBJECT} [<>=!]=? -?[\d(].*|-?\d+ <=? {_SUBJECT}.*|___as_tensor\(.*", "number"),
)


def read_change(reasons: list[str]) -> Change:
    """The guard that failed in the entry that was tried first."""
    first = reasons[0].strip().partition("\n")[0] if reasons else "PyTorch gives no reason."
    reason = _short(re.sub(r"^\d+/\d+(_\d+)?: |  +# .*", "", first))
    kind: ChangeKind = next((kind for form, kind in _FORMS if re.fullmatch(form, reason)), "unknown")
    return Change(kind, re.sub(r"^tensor '(.*'.*)' ", r"tensor \1 ", reason))  # Quotation marks cannot be nested.


def read_guards(manager: Any) -> list[str]:
    """The leaves of the guard tree, without the comments that follow each."""
    leaves = re.findall(r"^[| ]*\+- ([A-Z_0-9]+): (.*)$", str(manager), re.MULTILINE)
    return [f"{kind}: {_short(re.split(r'  +# |, type=<| against ', check)[0])}" for kind, check in leaves]


def _short(check: str) -> str:
    """Dynamo reaches a module through a global of its own, and checks identity by address."""
    check = re.sub(r"G\['__import_(\w+)'\]", lambda found: found[1].replace("_dot_", "."), check)
    return re.sub(r", \d{12,}\)", ", …)", check).strip()


def strings_of(guards: list[str]) -> dict[str, bool]:
    """As `Segment.strings`."""
    values = {found[2]: False for guard in guards for found in QUOTED.finditer(guard)}
    paths = (path for guard in guards for path in re.findall(r"\]((?:\.\w+)+)", guard))
    return values | {name: True for path in paths for name in path.split(".")[1:]}


# Graph breaks and failures.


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
        r"Dynamic shape operator.*aten\.(nonzero|masked_select)\.",
        "mask",
        "The size of this selection depends on tensor values, which are unknown during capture.",
        f"{breaks.USE_A_MASK} Or set torch._dynamo.config.capture_dynamic_output_shape_ops = True.",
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


def read_message(message: str) -> tuple[str, Plain]:
    """Dynamo's name for the kind of break, and what we say of it."""
    kind = message.strip().partition("\n")[0]
    explanation, hint = (_field(name, message) for name in ("Explanation", "Hint"))
    known = (plain for plain in _PLAIN if re.search(plain.pattern, f"{kind} {explanation}"))
    return kind, next(known, Plain("", "other", f"{kind.rstrip('.')}. {explanation}".strip(), hint))


def _field(name: str, message: str) -> str:
    found = re.search(rf"^ *{name}: (.*)$", message, re.MULTILINE)
    return re.sub(r" at 0x[0-9a-f]+", "", found[1]).strip() if found else ""


def is_in_a_loop(error: Any) -> bool:
    return "loop" in error.gb_type


def without_boilerplate(error: Exception) -> str:
    return re.split("Set TORCHDYNAMO_VERBOSE|, known options", str(error))[0].strip()


# Inductor's scheduler.


@dataclass
class Refusal:
    reason: str
    are_unrelated: bool  # The two loops have no data in common.


def read_refusal(text: str) -> Refusal:
    reason = re.sub(r"\bnode([12])\b", lambda found: ("the first", "the second")[int(found[1]) - 1], text)
    return Refusal(reason.rstrip("."), "no shared data" in text)
