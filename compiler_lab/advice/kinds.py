"""What kind of work a stretch of plain Python was, from a sample of the stack or else from its text.

A stack has no frames for C, so a line that was caught in the middle of a call is judged by the name that it calls.
"""

from __future__ import annotations

import dis
import os
import re
import sys
from functools import cache
from itertools import islice
from types import CodeType

import torch

from compiler_lab.activity import Activity, Kind
from compiler_lab.advice.syntax import Syntax
from compiler_lab.capture.breaks import is_hidden, is_library, is_standard
from compiler_lab.capture.interpreting.frames import is_stand_in
from compiler_lab.ir.origin import Span
from compiler_lab.timing.sampler import Stack

_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
_LOADER, _AUTOGRAD = os.path.join(_TORCH, "utils", "data"), os.path.join(_TORCH, "autograd", "graph.py")
_COMPILER = tuple(os.path.join(_TORCH, name) for name in ("_dynamo", "_functorch", "_inductor"))
_BY_CALLEE: tuple[tuple[Kind, re.Pattern[str]], ...] = (  # The first that fits.
    ("backward", re.compile(r".*\.backward|.*autograd\.grad")),
    ("data", re.compile(r"next")),
    ("wait", re.compile(r".*\.(item|cpu|numpy|tolist|synchronize)")),
    ("copy", re.compile(r".*\.(to|cuda|pin_memory)|torch\.(tensor|as_tensor|\w+Tensor)")),
    ("input", re.compile(r"torch\.rand\w*")),
)
_OPERATORS = ("BINARY_", "COMPARE_OP", "STORE_SUBSCR", "UNARY_")  # Python gives up its lock in none of its own.
_NUMPY = ("np", "numpy")


def by_text(activity: Activity, syntax: Syntax, is_loop: bool) -> Activity:
    """Outside a loop, a cell's plain statements are its set-up."""
    if activity.kind not in ("statement", "pause", "break"):
        return activity
    if activity.kind == "statement" and not is_loop:
        return activity._replace(kind="setup")
    if activity.kind == "pause" and activity.span and syntax.is_a_loops_head(activity.span):
        return activity._replace(kind="break")  # The loop goes on in Python only because of a break inside it.
    kind = kind_of(syntax.callees(activity.span)) if activity.span else "python"
    return activity._replace(kind="break" if activity.kind == "break" and kind != "wait" else kind)


def by_sample(activity: Activity, stack: Stack, syntax: Syntax, is_loop: bool) -> Activity:
    known = by_text(activity, syntax, is_loop)
    if any(code.co_filename.startswith("<frozen importlib") for code, _, _ in stack):
        return Activity("compiling")
    stack = tuple(frame for frame in stack if not _is_generated(frame[0].co_filename, syntax))
    files = [code.co_filename for code, _, _ in stack]
    depth = next((at for at, name in enumerate(files) if not is_library(name)), None)
    if depth is None:
        return known
    span, (code, at, _) = _span_of(*stack[depth]), stack[0]
    if known.span and _is_a_stub(stack[depth][0]):  # It stands for the line that we know of, but has no columns.
        span = known.span
    if _AUTOGRAD in files:
        return Activity("backward", known.span if known.kind == "backward" else span)
    if known.kind == "data" or any(name.startswith(_LOADER) for name in files):
        return Activity("data", span)
    inside = [each for each, _, _ in stack[:depth] if not is_standard(each.co_filename)]
    ours = [is_hidden(each) or each.co_filename.startswith(_COMPILER) for each in inside]
    if _is_a_stub(code) or any(ours if known.kind == "guards" else ours[:1]):
        return known
    kind = "eager" if files[0].startswith(_TORCH) else _kind_of_instruction(code, at, _span_of(*stack[0]), syntax)
    is_building = any(each.co_name == "__init__" for each, _, _ in stack)
    if known.kind == "setup" and (depth or kind != "python" or is_building):
        return known
    return Activity("python" if is_building else kind, span)


def _is_a_stub(code: CodeType) -> bool:
    """Code of ours that stands for one line. That in which Python runs the rest of a call has all its lines."""
    return is_stand_in(code) and len({line for _, _, line in code.co_lines() if line}) <= 2


def _is_generated(filename: str, syntax: Syntax) -> bool:
    """As a dataclass's methods and a graph's Python are. Their time is their caller's."""
    return filename.startswith("<eval_with_key>") or (filename.startswith("<") and not syntax.lines(filename))


def _kind_of_instruction(code: CodeType, at: int, span: Span, syntax: Syntax) -> Kind:
    name = dis.opname[code.co_code[at]] if at >= 0 else ""
    is_operator = name.startswith(_OPERATORS)
    if not (is_operator or "CALL" in name or name == "CACHE"):
        return "python"
    kind: Kind = "eager" if is_operator else kind_of(syntax.callees(span))
    uses_numpy_alone = "torch" not in code.co_names and not {*code.co_names}.isdisjoint(_NUMPY)
    return "python" if kind == "eager" and uses_numpy_alone else kind


def kind_of(callees: list[str]) -> Kind:
    for kind, pattern in _BY_CALLEE:
        if any(map(pattern.fullmatch, callees)):
            return kind
    return "eager" if any(map(_is_operator, callees)) else "python"


def _is_operator(callee: str) -> bool:
    root, (_, dot, name) = callee.partition(".")[0], callee.rpartition(".")
    is_a_modules = root in _NUMPY or hasattr(sys.modules.get(root), name)  # As `re.sub` is.
    return root in ("torch", "F") or (bool(dot) and name in _tensor_methods() and not is_a_modules)


@cache
def _tensor_methods() -> frozenset[str]:
    return frozenset(dir(torch.Tensor)).difference(*map(dir, (list, dict, set, str)))


def _span_of(code: CodeType, at: int, line: int) -> Span:
    first, last, column, end = next(islice(code.co_positions(), max(at, 0) // 2, None), (None,) * 4)
    if first is None or _is_a_stub(code):
        return Span(code.co_filename, line, code.co_name)
    return Span(code.co_filename, first, code.co_name, last, column, end)
