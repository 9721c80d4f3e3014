"""A count of the tensor work that a method of a compiled module does in Python, and the note that is made of it."""

from __future__ import annotations

import os
import sys
from collections import Counter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from compiler_lab import internals
from compiler_lab.capture.breaks import is_hidden, is_library, is_torchs
from compiler_lab.capture.history import Aside
from compiler_lab.ir.names import operation_name

_MOST_LINES = 4  # In a note.


class Tally(TorchFunctionMode):
    """Counts the operations that give or write a tensor, by the line that asks for them."""

    def __init__(self, of_a_library: bool) -> None:
        self.of_a_library = of_a_library
        self.lines: dict[tuple[str, int], Counter[str]] = {}
        self.seen = 0
        self.has_reached_a_module = self.was_cut_short = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self.seen += 1
        name, first = getattr(function, "__name__", ""), result[0] if isinstance(result, tuple) and result else result
        is_work = isinstance(first, torch.Tensor) and (not args or first is not args[0] or name.endswith("_"))
        if (is_work and name != "__get__") or name == "__setitem__":
            self.count(operation_name(name))
        return result

    def count(self, name: str) -> None:
        frame = sys._getframe(1)
        while frame.f_back and (is_torchs(frame.f_code.co_filename) or is_hidden(frame.f_code)):
            frame = frame.f_back
        self.lines.setdefault((frame.f_code.co_filename, frame.f_lineno), Counter())[name] += 1

    def resume(self) -> None:
        internals.push_on_torch_function_stack(self)

    def pause(self) -> bool:
        """Whether it was on. The program's own modes stay as they are."""
        modes = [internals.pop_torch_function_stack() for _ in range(internals.len_torch_function_stack())]
        for mode in reversed(modes):
            if mode is not self:
                internals.push_on_torch_function_stack(mode)
        return self in modes

    def describe(self, method: str) -> str:
        own = {place: names for place, names in self.lines.items() if not is_library(place[0])}
        busiest = sorted((own or self.lines).items(), key=lambda line: -line[1].total())[:_MOST_LINES]
        places = "; ".join(f"{', '.join(names)} at {os.path.basename(file)}:{n}" for (file, n), names in busiest)
        count = sum(names.total() for names in self.lines.values())
        amount = f"{'at least ' * self.was_cut_short}{count} tensor operation{'s' * (count > 1)}"
        note = f"{method} ran {amount} eagerly, outside the modules that it calls, such as {places}."
        return f"{note} Move that work into a forward, or compile the method itself." if own else Aside(note)
