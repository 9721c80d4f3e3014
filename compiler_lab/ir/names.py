"""Turning users' names into identifiers that are safe in generated Python and C++."""

from __future__ import annotations

import keyword
import operator
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Any


class Names:
    """Hands out distinct identifiers: asking for "x" three times gives x, x_1 and x_2."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._taken = {*reserved, *keyword.kwlist}
        self._counts: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = base = identifier(wanted)
        while name in self._taken:
            self._counts[base] = self._counts.get(base, 0) + 1
            name = f"{base}_{self._counts[base]}"
        self._taken.add(name)
        return name

    def copy(self) -> Names:
        return Names(self._taken)


def short_label(node: Any) -> str:
    """`model_layer1_0_bn1_weight` is `weight`, so that a kernel reads the same for every layer that it serves."""
    label = identifier(node.label)
    if node.op.name == "input" and len(label) > 16:
        return next((word for word in reversed(label.split("_")) if word.isalpha()), label)
    return label.removeprefix("scaled_dot_product_")


def operation_name(target: object) -> str:
    """What a program calls a function or a method: `x += y`, `x.add_(y)` and `aten.add.Tensor` are all "add"."""
    name = (target if isinstance(target, str) else getattr(target, "__name__", "")).partition(".")[0].strip("_")
    if (
        name.startswith(("i", "r"))
        and (name != "rand" or "__rand__" in str(target))
        and hasattr(operator, f"__{name[1:]}__")
    ):
        name = name[1:]
    return {"truediv": "div", "getitem": "index", "setitem": "index_put"}.get(name, name)


@lru_cache(maxsize=4096)
def identifier(text: str) -> str:
    """ASCII letters, digits and single underscores, starting with a letter."""
    plain = unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()
    name = "_".join(re.findall("[A-Za-z0-9]+", plain))
    return name if name[:1].isalpha() else f"v{name}"
