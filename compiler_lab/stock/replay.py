"""Timing a graph that `torch.compile` compiled, by calling it again on copies of what it writes.

To time its steps, the calling code is swapped for a while for the same code with a clock around each:

    cpp_fused_cos_0(x, buf0)       --->      clock.start(); cpp_fused_cos_0(x, buf0); clock.stop(3)

So each step runs once in a pass, in its place and on its real operands.
"""

from __future__ import annotations

import ast
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from compiler_lab.aten.modes import Modes
from compiler_lab.checking.results import Results, first_difference
from compiler_lab.checking.rounding import ShakingOperands
from compiler_lab.report.replay import ForeignGraph, device_of
from compiler_lab.runtime.clock import Laps, summarise
from compiler_lab.runtime.replay import copy_of, replaying, safe_inputs
from compiler_lab.stock.inductor import Step, calling_functions
from compiler_lab.timing import Timing
from compiler_lab.timing.replay import forward_and_backward, sample_mean_call

_FEWEST_PASSES, _MOST_PASSES, _SECONDS = 3, 15, 0.1
_CLOCK = "__compiler_lab_clock__"


@dataclass
class Generated:
    """One file of Inductor's, for a forward or a backward."""

    module: ModuleType
    text: str
    steps: list[Step]


class Inputs(tuple[Any, ...]):
    """Dynamo takes an optimizer's graph apart when the optimizer is freed, so that is kept along with the inputs."""

    owners: list[Any]


@dataclass
class StockGraph(ForeignGraph):
    eager: Callable[..., Any] | None = None
    files: list[Generated] = field(default_factory=list)
    has_backward: bool = False  # One that has been compiled. Replaying must not compile another.
    modes: Modes | None = None  # At its first call.
    sizes: list[Any] = field(default_factory=list)  # Likewise.
    written: set[int] = field(default_factory=set)
    held: list[torch.Tensor] = field(default_factory=list)  # In the graph itself, as an optimizer's state is.

    def first_call(self, inputs: Sequence[Any]) -> Any:
        """Run it, and see which inputs it writes to."""
        self.modes, before = Modes.current(), _versions([*inputs, *self.held])
        self.sizes = _sizes(inputs)
        try:
            return self.run(*inputs)
        finally:
            changed = {at for at, version in _versions([*inputs, *self.held]).items() if version != before[at]}
            self.written = {at for at in changed if at < len(inputs)}
            self.held = [x for at, x in enumerate(self.held, len(inputs)) if _may_change(x, at in changed)]

    def steps(self, backward: bool) -> int:
        return sum(bool(step.line) for step in self._steps(backward))

    def _steps(self, backward: bool) -> list[Step]:
        return [step for file in self.files for step in file.steps if backward or not step.id.startswith("backward")]

    def measure(self, inputs: Sequence[Any], backwards: float) -> Iterator[Timing | None]:
        assert self.eager is not None
        backwards *= self.has_backward
        device, copies = device_of(inputs), self._copies(inputs)
        times: defaultdict[str, list[float]] = defaultdict(list)
        started = time.perf_counter()
        for done in range(_MOST_PASSES if self.steps(backwards > 0) else 0):
            if done >= _FEWEST_PASSES and time.perf_counter() - started > _SECONDS:
                break
            laps = Laps(device)
            with self._replaying(), ExitStack() as clocks:
                for file in self.files:
                    clocks.enter_context(_with_clock(file, laps))
                self._action(self.run, copies, backwards > 0)()
            for id_, microseconds in laps.read():
                times[id_].append(microseconds)
            yield None
        steps, known = self._steps(backwards > 0), _sizes(inputs) == self.sizes  # Inductor counts bytes as it compiles.
        moved = known * sum(step.bytes * (backwards if step.id.startswith("backward") else 1) for step in steps)
        for step in (step for step in steps if step.id in times):
            kind: Any = "kernel" if step.generated else "library"
            yield Timing(step.id, step.name, kind, *summarise(times[step.id]), step.bytes * known)
        for name, run in (("compiled", self.run), ("eager", self.eager)):
            with self._replaying():
                actions = self._action(run, copies, False), self._action(run, copies, True)
                median, spread = sample_mean_call(*actions, backwards, device)
            yield Timing(name, name, "graph", median, spread, round(moved) if name == "compiled" else 0)

    def disagreement(self, inputs: Sequence[Any]) -> str | None:
        def results(run: Any) -> Results:
            copies = self._copies(inputs)
            with self._replaying():
                outputs = list(run(*copies))
            return {f"output {at}": value for at, value in enumerate(outputs)} | {
                f"the new value of input {at}": copies[at] for at in sorted(self.written)
            }

        def shaken(generator: torch.Generator) -> Results:
            with ShakingOperands(generator):
                return results(self.eager)

        return first_difference(results(self.run), results(self.eager), shaken)

    def _action(self, run: Callable[..., Any], copies: list[Any], backward: bool) -> Callable[[], Any]:
        if not backward:
            return partial(run, *copies)
        return partial(forward_and_backward, run, copies, [at for at in self.written if not copies[at].is_leaf])

    def _copies(self, inputs: Sequence[Any]) -> list[Any]:
        written = {at for at, value in enumerate(inputs) if _may_change(value, at in self.written)}
        return safe_inputs(inputs, written, history=True)

    @contextmanager
    def _replaying(self) -> Iterator[None]:
        """What the graph holds cannot be passed in as a copy, so it is given other memory for a while."""
        assert self.modes is not None
        with ExitStack() as undo:
            for tensor in self.held:
                undo.enter_context(torch.autograd._unsafe_preserve_version_counter(tensor))
                undo.callback(setattr, tensor, "data", tensor.data)
                tensor.data = copy_of(tensor)
            with replaying(self.modes):
                yield


def _sizes(inputs: Sequence[Any]) -> list[Any]:
    return [x.numel() if isinstance(x, torch.Tensor) else x for x in inputs if isinstance(x, int | torch.Tensor)]


def _may_change(value: Any, was_written: bool) -> bool:
    """Batch normalisation writes to its statistics unannounced, so only an untouched parameter is safe."""
    return isinstance(value, torch.Tensor) and (was_written or not isinstance(value, torch.nn.Parameter))


def _versions(inputs: Sequence[Any]) -> dict[int, int]:
    tensors = ((at, value) for at, value in enumerate(inputs) if isinstance(value, torch.Tensor))
    return {at: tensor._version for at, tensor in tensors if not tensor.is_inference()}


@contextmanager
def _with_clock(file: Generated, laps: Laps) -> Iterator[None]:
    namespace = vars(file.module)
    if f"{_CLOCK}code" not in namespace:
        namespace[f"{_CLOCK}code"] = _clocked_code(file)
    methods = (value for cls in list(namespace.values()) if isinstance(cls, type) for value in vars(cls).values())
    functions = [f for f in (*namespace.values(), *methods) if type(f) is FunctionType and f.__globals__ is namespace]
    originals = {function: function.__code__ for function in functions}
    namespace[_CLOCK] = laps
    try:
        for function in functions:
            function.__code__ = namespace[f"{_CLOCK}code"].get(function.__name__, function.__code__)
        yield
    finally:
        del namespace[_CLOCK]
        for function, code in originals.items():
            function.__code__ = code


def _clocked_code(file: Generated) -> dict[str, CodeType]:
    at = {step.line: step.id for step in file.steps}

    class Clocking(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            if not isinstance(node, ast.Expr | ast.Assign) or node.lineno not in at:
                return self.generic_visit(node)
            start, stop = ast.parse(f"{_CLOCK}.start(); {_CLOCK}.stop({at.pop(node.lineno)!r})").body
            return [start, node, stop]

    functions = [Clocking().visit(function) for function in calling_functions(ast.parse(file.text))]
    module = compile(ast.Module(functions, []), file.module.__file__ or "<inductor>", "exec", dont_inherit=True)
    return {code.co_name: code for code in module.co_consts if isinstance(code, CodeType)}
