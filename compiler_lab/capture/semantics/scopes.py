"""The profiler's `record_function`. It leaves no node and ends no fusion: each node only remembers its scopes.

A scope that is still open when a segment ends is really opened after the graph, for what runs at the break. The
segment that ends it closes it before its own graph, whose earlier nodes take it over.
"""

from __future__ import annotations

from contextlib import ContextDecorator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch.profiler import record_function

from compiler_lab import internals
from compiler_lab.capture.interpreting.outside import Effect
from compiler_lab.capture.interpreting.values import UNHANDLED, Varying
from compiler_lab.capture.semantics.registry import handles
from compiler_lab.ir.origin import Scope

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter


class Recorded(ContextDecorator):
    """Stands for a `record_function`. It does nothing while no profiler runs, and may be left twice."""

    real: record_function | None = None

    def __init__(self, name: str, args: str | None = None) -> None:
        self.name = name

    def __enter__(self) -> Recorded:
        if internals.is_profiling():
            self.real = record_function(self.name).__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        if (real := self.real) is not None:
            self.real = None
            real.__exit__(None, None, None)

    def hand_over(self, scope: Scope) -> None:
        scope.name = self.name
        self.__exit__()


handles(record_function)(lambda vm, /, *args, **kwargs: vm.dispatch(Recorded, *args, **kwargs))


@handles(vars(ContextDecorator)["_recreate_cm"])
def _as_decorator(vm: Interpreter, manager: Any) -> Any:
    return vm.dispatch(Recorded, vm.call(getattr, manager, "name")) if type(manager) is record_function else UNHANDLED


@handles(Recorded.__enter__)
def _enter(vm: Interpreter, recorded: Recorded) -> Recorded:
    name = vm.call(getattr, recorded, "name")
    scope = Scope(name if type(name) is str else "a scope", vm.executed)
    if type(name) is Varying and type(name.value) is str:  # Such as f"step {n}", which must not cause a recompile.
        vm.outside.before_graph.append(Effect(setattr, (scope, "name", name)))
    vm.graph.scopes[scope] = Effect(Recorded.__enter__, (recorded,))
    return recorded


@handles(Recorded.__exit__)
def _exit(vm: Interpreter, recorded: Recorded, *error: Any) -> None:
    for scope, opening in reversed(vm.graph.scopes.items()):
        if opening.args[0] is recorded:
            del vm.graph.scopes[scope]
            return
    scope = Scope("", -vm.executed)
    vm.outside.before_graph.append(Effect(Recorded.hand_over, (recorded, scope)))
    for node in vm.graph.fx.nodes:
        node.meta["origin"] = replace(node.meta["origin"], scopes=(scope, *node.meta["origin"].scopes))
