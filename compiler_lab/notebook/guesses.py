"""What an expression would evaluate to, guessed without running any of the user's code."""

from __future__ import annotations

import inspect
from collections import UserDict
from dataclasses import dataclass
from enum import Enum, auto
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

_DESCRIPTIONS = frozenset({"shape", "ndim", "dtype", "device", "requires_grad", "is_cuda", "layout"})
_NOT_DATA = (ModuleType, torch.optim.Optimizer, torch.utils.data.DataLoader, torch.utils.data.Dataset)
_MISSING = object()


class Kind(Enum):
    UNKNOWN = auto()
    OBJECT = auto()  # It exists already, and `Guess.value` is it.
    TENSOR = auto()  # A tensor, or something that holds tensors.
    FRESH = auto()  # An input that is being built, such as `torch.randn(8).to(device)`.
    DATA = auto()  # Values taken out of a tensor, such as `x.item()`.
    BUILT = auto()  # What some set-up returns, such as `Net()`.


@dataclass(frozen=True, eq=False)
class Guess:
    kind: Kind
    value: Any = None

    @property
    def is_tensor(self) -> bool:
        return self.kind in (Kind.TENSOR, Kind.FRESH)

    @property
    def has_tensors(self) -> bool:
        return self.is_tensor or (self.kind is Kind.OBJECT and holds_tensors(self.value))


UNKNOWN, TENSOR, FRESH, DATA, BUILT = (Guess(kind) for kind in Kind if kind is not Kind.OBJECT)


def known(value: Any) -> Guess:
    return TENSOR if issubclass(type(value), torch.Tensor) else Guess(Kind.OBJECT, value)


def joined(parts: list[Guess]) -> Guess:
    """The guess for a container of `parts`, or for any one of them."""
    if any(part.has_tensors for part in parts):
        return TENSOR
    return DATA if any(part.kind is Kind.DATA for part in parts) else UNKNOWN


def attribute(owner: Guess, name: str) -> Guess:
    if owner.kind is not Kind.OBJECT:
        return UNKNOWN if owner.is_tensor and name in _DESCRIPTIONS else owner
    value = owner.value
    if issubclass(type(value), ModuleType):  # Some load their contents lazily, as running the statement would.
        found = getattr(value, name, _MISSING)
        return UNKNOWN if found is _MISSING else known(found)
    found = _fields(value).get(name, _MISSING)
    if found is not _MISSING:
        return known(found)
    found = inspect.getattr_static(value, name, _MISSING)
    if isinstance(found, staticmethod | classmethod):
        return known(found.__get__(None, value if isinstance(value, type) else type(value)))
    if isinstance(found, FunctionType) and not isinstance(value, type):
        return known(MethodType(found, value))
    if found is _MISSING or inspect.isdatadescriptor(found):  # Only running a property could tell.
        return joined([owner])
    return known(found)


def item(container: Guess, key: Guess = UNKNOWN) -> Guess:
    """An item of the container: the one at `key` if that is known, and otherwise a typical one."""
    if container.kind is not Kind.OBJECT:
        return container
    value = container.value
    if type(value) is dict and type(key.value) in (str, int) and key.value in value:
        return known(value[key.value])
    if type(value) in (list, tuple) and type(key.value) is int and 0 <= key.value < len(value):
        return known(value[key.value])
    modules = [content for content in contents(value) if issubclass(type(content), torch.nn.Module)]
    return known(modules[0]) if modules else joined([container])


def holds_tensors(value: Any, depth: int = 3) -> bool:
    if issubclass(type(value), torch.Tensor):
        return True
    if depth == 0 or callable(value) or issubclass(type(value), _NOT_DATA):
        return False
    return any(holds_tensors(content, depth - 1) for content in contents(value))


def contents(value: Any) -> list[Any]:
    """A sample of what `value` holds, read so that no method of the user's is called."""
    kind = type(value)
    if issubclass(kind, list | tuple):
        held = (list if issubclass(kind, list) else tuple).__iter__(value)
    elif issubclass(kind, dict | UserDict):
        held = dict.values(value if issubclass(kind, dict) else value.data)  # type: ignore[assignment]
    else:
        held = _fields(value).values()  # type: ignore[assignment]
    return list(islice(held, 32))


def _fields(value: Any) -> dict[str, Any]:
    try:
        fields = {} if isinstance(value, type) else object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    if issubclass(type(value), torch.nn.Module):
        return {**fields.get("_modules", {}), **fields.get("_parameters", {}), **fields.get("_buffers", {}), **fields}
    return fields
