"""The two compilers that can be explored, behind one interface: ours, and PyTorch's own `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

from compiler_lab.advice.following import FollowedTrail
from compiler_lab.api import compile_with
from compiler_lab.capture.history import History
from compiler_lab.options import OPTION_KEYS, Options, require_known
from compiler_lab.pipeline.backends import parse_options
from compiler_lab.report.collect import settings_of
from compiler_lab.stock.engine import TorchEngine

ENGINES = ("lab", "torch", "both")
_SAME_JOB = {"lab": "inductor", "prims": "aot_eager_decomp_partition"}  # PyTorch's back ends, by the names of ours.


class Engine(Protocol):
    name: ClassVar[str]
    package: ClassVar[str]  # The one whose `compile` it is.

    @property
    def settings(self) -> dict[str, object]: ...

    def running(self) -> AbstractContextManager[Any]:
        """The block in which compiled callables are called. It may give a session, with a history of its own."""

    def history(self) -> History: ...

    def compile(
        self, target: Any, history: History, varying: Collection[str] = (), private: bool = False
    ) -> Callable[..., Any]:
        """`varying` names a loop's counters. `private` says that `target` is a function whose code nobody else has."""

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of the package's `compile` that are not at their defaults."""


@dataclass(frozen=True)
class LabEngine:
    name: ClassVar[str] = "lab"
    package: ClassVar[str] = "compiler_lab"

    options: Options

    @property
    def settings(self) -> dict[str, object]:
        return settings_of(self.options)

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def history(self) -> History:
        history = History(keep_inputs=True)
        history.trail = FollowedTrail(history)
        return history

    def compile(
        self, target: Any, history: History, varying: Collection[str] = (), private: bool = False
    ) -> Callable[..., Any]:
        return compile_with(target, self.options, history, varying)  # type: ignore[no-any-return]

    @property
    def arguments(self) -> dict[str, Any]:
        def changed(*names: str) -> dict[str, Any]:
            values = {name: getattr(self.options, name) for name in names}
            listed = {name: sorted(value) if isinstance(value, frozenset) else value for name, value in values.items()}
            return {name: listed[name] for name in names if values[name] != getattr(Options, name)}

        options = changed(*OPTION_KEYS)
        return changed("mode", "dynamic", "fullgraph", "backend") | ({"options": options} if options else {})


def choose(name: str, target: str | None, **arguments: Any) -> tuple[Engine, TorchEngine | None]:
    """The engine that runs for real and, under "both", the one that runs on copies. `arguments` are `compile`'s."""
    require_known("engine", name, ENGINES)
    if name == "torch":
        if target is not None:
            raise ValueError("torch.compile generates code only for a device that is present, so it takes no target.")
        if (arguments.get("options") or {}).get("off"):
            raise ValueError("Only the rules of the engine 'lab' can be switched off.")
        return TorchEngine.parse(**arguments), None
    options = parse_options(target=target, **arguments)
    if name == "lab":
        return LabEngine(options), None
    backend = _SAME_JOB.get(options.backend, options.backend) if isinstance(options.backend, str) else options.backend
    other = TorchEngine.parse(options.mode, options.dynamic, options.fullgraph, backend)
    return LabEngine(options), replace(other, backward_ahead=True)


def compile_varied(
    engine: Engine, function: Callable[..., Any], changed: dict[str, Any], call: Callable[[Any], Any]
) -> History:
    """Compile afresh with some of `compile`'s arguments changed, and let `call` use the result."""
    ours, theirs = engine.arguments.get("options", {}), changed.get("options", {})
    options = ours | theirs | ({"off": [*ours.get("off", ()), *theirs["off"]]} if "off" in theirs else {})
    varied, _ = choose(engine.name, None, **engine.arguments | changed | {"options": options, "dynamic": False})
    history = varied.history()
    with varied.running():
        call(varied.compile(function, history))
    return history


def call_to_compile(engine: Engine, *leading: str) -> str | None:
    """Such as `compiler_lab.compile(model, dynamic=True)`. None if an argument is a function, which has no spelling."""
    if any(map(callable, engine.arguments.values())):
        return None
    arguments = [*leading, *(f"{name}={value!r}" for name, value in engine.arguments.items())]
    return f"{engine.package}.compile({', '.join(arguments)})"


def options_of(engine: Engine) -> Options | None:
    return engine.options if isinstance(engine, LabEngine) else None
