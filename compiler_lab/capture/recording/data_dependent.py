"""Giving a symbol to a size that depends on values, so that capture can go on past `x[mask]` or `x[: n.item()]`.

Each comes with the break to take at that operation if Python turns out to need the number itself.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from compiler_lab.capture.breaks import USE_A_MASK, Unsupported, users_span
from compiler_lab.capture.recording.sampling import Sampler
from compiler_lab.internals import OpOverload
from compiler_lab.ir.data_dependent import measure
from compiler_lab.ir.sizes import Atom
from compiler_lab.proxy import DataDependent
from compiler_lab.proxy.data_dependent import ITEM

if TYPE_CHECKING:
    from compiler_lab.capture.recording.graph import Recorder, Watcher

_LEAST = 2  # As for any other symbolic size: 0 and 1 decide broadcasting and contiguity.


class DataDependentSizes:
    def __init__(self, graph: Recorder, mode: Watcher) -> None:
        self.graph, self.mode = graph, mode
        self.sampler = Sampler(graph.tensors, mode.writes)
        self._known: dict[Any, Atom] = {}
        self._item: Unsupported | None = None

    @contextmanager
    def taking_items(self, otherwise: Unsupported) -> Iterator[None]:
        """Only we may ask for a tensor's integer. PyTorch's C++ would go on to want it as a constant."""
        self._item = otherwise
        try:
            yield
        except DataDependent:
            raise otherwise from None
        finally:
            self._item = None

    def symbol_for(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Atom:
        graph, x = self.graph, args[0]
        if (
            graph.is_muted
            or graph.gate
            or not graph.vm.point.captures_data_dependent
            or (op is ITEM and self._item is None)
        ):
            raise DataDependent(str(op))
        # One mask selects as many elements each time that it is used.
        key = (op, id(x), self.mode.writes[getattr(x, "memory", None)]) if len(args) == 1 else object()
        if key not in self._known:
            self._known[key] = self._new_symbol(op, args, kwargs)
        graph.finds.append(self._known[key])
        return self._known[key]

    def _new_symbol(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Atom:
        vm = self.graph.vm
        try:
            guess = measure(self.sampler.result_of(op, args, kwargs))
        except Exception:
            raise DataDependent(str(op)) from None
        if op is not ITEM and guess < _LEAST and not args[0].numel() >= _LEAST:
            raise DataDependent(str(op))
        self.sampler.has_false_guess |= op is not ITEM and guess < _LEAST
        reason = "Python needs a size here that depends on tensor values, which are unknown during capture."
        why = self._item or vm.break_here(reason, USE_A_MASK, "value")
        name = f"{'item' if op is ITEM else 'size'}_on_line_{users_span(why.stack).line}"
        name += f"_{len(vm.sizes.breaks)}" * (name in vm.sizes.env.names.values())
        symbol = (
            vm.sizes.env.data_dependent_symbol(name, guess, None)
            if op is ITEM
            else vm.sizes.env.data_dependent_symbol(name, max(guess, _LEAST), _LEAST)
        )
        vm.sizes.breaks[symbol] = why
        vm.sizes.numbers.update([symbol] * (op is ITEM))
        return symbol
