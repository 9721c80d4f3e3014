"""Why no segment fits a call, as typed changes, and what the segment that is then compiled does about each.

    x.shape[0] == 8 failed: it was 8 and is now 16    ->    Change("size", ..., outlook="any")

A change's kind is read from what its guard fetches, and from the objects that it is fetched from.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from types import CodeType
from typing import Any

import torch

from compiler_lab import internals
from compiler_lab.capture.guarding.guards import (
    DISTINCT,
    EMPTY,
    HAS,
    HOLDS,
    IS,
    LACKS,
    LENGTH,
    SHAPE,
    TYPE,
    Failure,
    Guard,
)
from compiler_lab.capture.guarding.sources import QUOTED, Source, beneath
from compiler_lab.capture.history import Change, ChangeKind, Recompile
from compiler_lab.capture.interpreting.values import is_constant
from compiler_lab.capture.points import Entry
from compiler_lab.capture.recording import ambient
from compiler_lab.capture.recording.inputs import is_lazy
from compiler_lab.ir.origin import Span

_MOST_OF_A_KIND = 3  # `model.half()` changes every weight.
_HIDES_OTHERS = ("rank", "type", "container")  # The guards on its parts are not even tried.
_TENSOR_FIELDS: dict[str, ChangeKind] = {
    "shape": "size",
    "_version": "weights",
    **dict.fromkeys(("dtype", "device", "is_cpu"), "dtype"),
    **dict.fromkeys(("requires_grad", "is_leaf", "is_inference"), "gradient"),
    **dict.fromkeys(("stride", "storage_offset", "is_conj"), "layout"),
}
_MODES = (
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.is_autocast_enabled,
    torch.get_autocast_dtype,
    internals.is_any_autocast_enabled,
    ambient.inference_modes,
    ambient.autocast_nesting,
)


class Misfit:
    """How `state` differs from what the nearest of `entries` was compiled for."""

    def __init__(self, entries: Sequence[Entry], state: Sequence[Any], span: Span, dynamic: bool | None) -> None:
        self._state = state
        self._failures: list[Failure] = []
        self._known: dict[Source, Any] = {}
        least: int | None = None
        for entry in entries:
            known = dict(zip(entry.inputs, state, strict=True))
            failures = list(islice(_telling(entry.guards.failures(known), known), least))
            distance = sum(1 + (_kind(failure, known) in _HIDES_OTHERS) for failure in failures)
            if failures and (least is None or distance < least):
                self._failures, self._known, least = failures, known, distance
        counts = Counter[ChangeKind]()
        self._changes: list[tuple[Change, Failure]] = []
        for failure in self._failures:
            counts[kind := _kind(failure, self._known)] += 1
            if counts[kind] <= _MOST_OF_A_KIND:
                self._changes.append((Change(kind, str(failure)), failure))
        changes = [change for change, _ in self._changes] or [Change("unknown", "its guards changed")]
        reasons = [change.reason for change in changes]
        if rest := len(self._failures) - len(self._changes):
            reasons.append(f"and {rest} more of the same kinds")
        self.recompile = Recompile(span.function, span.filename, span.line, "; ".join(reasons), changes, dynamic)

    def __str__(self) -> str:
        """For a warning, which lands in a notebook's output and so shows no string."""
        return QUOTED.sub("<a string>", self.recompile.changes[0].reason)

    def settle(self, entry: Entry) -> None:
        """Find out whether the segment that has been compiled takes the old sizes and numbers as well as the new."""
        changes = [(change, failure) for change, failure in self._changes if change.kind in ("size", "number")]
        if not changes:
            return
        before = {label: old for failure in self._failures for label, old in _old_values(failure)}
        sources = [x for x in beneath(guard.source for guard in entry.guards) if x.label in before]
        known = dict(zip(entry.inputs, self._state, strict=True)) | {x: before[x.label] for x in sources}
        fixed: set[str] = set()
        for guard in entry.guards:
            # A size or a stride that must equal another follows it, whatever its value.
            labels = {x.label for x in beneath([guard.source])} & before.keys()
            if labels and type(guard.expected) is not Source and guard.failure(known):
                fixed |= labels
        for change, failure in changes:
            labels = {label for label, _ in _old_values(failure)}
            is_fixed = not fixed.isdisjoint(labels) or not labels & {x.label for x in sources}
            change.outlook = "program" if is_fixed else "any"
            if change.kind == "size":
                change.outlook = self._size_is_fixed_by(failure) or change.outlook

    def _size_is_fixed_by(self, failure: Failure) -> Any:
        owners = [_tensor_of(source, self._known) for source in beneath([failure.guard.source])]
        if any(isinstance(self._known.get(owner), torch.nn.Parameter) for owner in owners if owner):
            return "weight's"
        if self.recompile.dynamic is False:
            return "option"
        guard = failure.guard
        if guard.check in (HOLDS, SHAPE):
            pairs = list(zip(guard.expected, failure.operands or failure.value, strict=True))
        else:
            pairs = [(guard.expected, failure.value)]
        is_small = all(old in (0, 1) or new in (0, 1) for old, new in pairs if old != new)
        return "small" if is_small and type(pairs[0][1]) is int else None


def _old_values(failure: Failure) -> list[tuple[str, Any]]:
    """What the guard says that its sources held, by their labels."""
    guard = failure.guard
    if guard.check is HOLDS:
        values = zip(guard.source.operands, guard.expected or (), failure.operands, strict=False)
        return [(source.label, old) for source, old, new in values if old != new]
    is_value = guard.check.observe is not None and guard.check not in (TYPE, LENGTH) and is_constant(guard.expected)
    return [(guard.source.label, guard.expected)] if is_value else []


def _telling(failures: Iterator[Failure], known: dict[Source, Any]) -> Iterator[Failure]:
    """Without the strides of a tensor whose shape has changed, which follow from that."""
    reshaped: set[Source | None] = set()
    for failure in failures:
        kind = _kind(failure, known)
        owners = {_tensor_of(source, known) for source in beneath([failure.guard.source])} - {None}
        if kind in ("size", "rank"):
            reshaped |= owners
        if kind != "layout" or reshaped.isdisjoint(owners):
            yield failure


def _tensor_of(source: Source, known: dict[Source, Any]) -> Source | None:
    """The tensor that `source` is a field of."""
    if asked := source.arguments_of(is_lazy):
        return asked[0]  # type: ignore[no-any-return]
    is_field = source.name in _TENSOR_FIELDS and issubclass(type(known.get(source.operands[0])), torch.Tensor)
    return source.operands[0] if is_field else None


def _kind(failure: Failure, known: dict[Source, Any]) -> ChangeKind:
    guard, new = failure.guard, failure.value
    check, source, old = guard
    if field := next((part for part in beneath([source]) if _tensor_of(part, known)), None):
        is_rank = check is LENGTH or (check is SHAPE and len(old) != len(new))
        return "rank" if is_rank else _TENSOR_FIELDS.get(field.name, "layout")
    if check in (HAS, LACKS):
        return "container" if source.prefix is None else "attribute"
    if by_check := {EMPTY: "hooks", DISTINCT: "identity", LENGTH: "container", TYPE: "type"}.get(check):
        return by_check  # type: ignore[return-value]
    if check is HOLDS:
        return "number" if old else "unknown"
    if type(old) is Source:
        return "code" if old.is_constant else "identity"
    return _kind_by_owner(guard, known) or _kind_by_value(old, new)


def _kind_by_owner(guard: Guard, known: dict[Source, Any]) -> ChangeKind | None:
    source = guard.source
    parts = [operand for operand in source.operands if type(operand) is Source]
    if not parts:
        is_call = source.kind == "call"
        return None if not is_call else "mode" if any(source.operands[0] is get for get in _MODES) else "setting"
    if source.is_item:
        is_of_module = any(issubclass(type(known.get(x)), torch.nn.Module) for x in beneath(parts[0].operands[:2]))
        return "training" if source.operands[1] == "training" and is_of_module and guard.check is IS else None
    if issubclass(type(known.get(parts[0])), dict | list | set) and type(guard.expected) in (int, tuple):
        return "container"  # Its length, or its keys.
    return "number" if all(type(known.get(part)) in (int, float) for part in parts) else None  # Arithmetic, or a test.


def _kind_by_value(old: Any, new: Any) -> ChangeKind:
    if type(old) is CodeType or (callable(old) and callable(new) and not issubclass(type(old), torch.nn.Module)):
        return "code"
    if type(old) is not type(new):
        return "type"
    if type(old) in (int, float) or (type(old) in (tuple, torch.Size) and {*map(type, old)} <= {int, float}):
        return "number"
    if issubclass(type(old), torch.Tensor):
        return "weights"
    return "value" if is_constant(old) else "identity"
