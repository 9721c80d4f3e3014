"""`torch.compile` as an engine: its arguments, checked, and callables that are compiled under them."""

from __future__ import annotations

import builtins
import dis
import linecache
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, ClassVar

import torch

from compiler_lab.capture.callables import original_of
from compiler_lab.capture.history import History
from compiler_lab.capture.semantics.wrappers import unwrap_torch_compile
from compiler_lab.options import MODES, require_known
from compiler_lab.pipeline.backends import current_name
from compiler_lab.stock.frames import Recording
from compiler_lab.stock.messages import without_boilerplate
from compiler_lab.stock.session import Session

_TORCH = os.path.join(os.path.dirname(torch.__file__), "")
# Dynamo skips a frame that has no tensor among its locals and does not name torch. A cell's variables are all globals,
# so it would skip whatever follows a break. A function's variables are locals, and to be even a cell's code names this.
_NAMES_TORCH = "__compiler_lab_torch__"


@dataclass(frozen=True)
class TorchEngine:
    name: ClassVar[str] = "torch"
    package: ClassVar[str] = "torch"

    mode: str = "default"
    dynamic: bool | None = None
    fullgraph: bool = False
    backend: str | Callable[..., Any] = "inductor"
    options: tuple[tuple[str, Any], ...] = ()
    backward_ahead: bool = False  # Compile a backward with its forward, as we do, and not on its first use.

    @classmethod
    def parse(
        cls,
        mode: str | None = None,
        dynamic: bool | None = None,
        fullgraph: bool = False,
        backend: str | Callable[..., Any] = "inductor",
        options: Mapping[str, Any] | None = None,
    ) -> TorchEngine:
        """Check what a user passed. An unknown name raises a `ValueError` that lists the valid ones."""
        require_known("mode", mode or "default", MODES)
        if dynamic not in (None, True, False):
            raise ValueError(f"dynamic must be True, False or None, not {dynamic!r}.")
        if not callable(backend):
            backend = current_name(backend)
            known = torch.compiler.list_backends(exclude_tags=())
            if backend not in known:  # Its many debugging back ends are accepted, but only the usual ones are listed.
                require_known("back end", backend, [*torch.compiler.list_backends(), "eager", "aot_eager"])
        engine = cls(mode or "default", dynamic, bool(fullgraph), backend, tuple((options or {}).items()))
        try:
            torch.compile(_through, **engine.arguments)
        except RuntimeError as error:
            raise ValueError(f"torch.compile refuses these arguments: {without_boilerplate(error)}") from None
        return engine

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of `torch.compile` that are not at their defaults."""
        given = {name: getattr(self, name) for name in ("mode", "dynamic", "fullgraph", "backend", "options")}
        changed = {name: value for name, value in given.items() if value != getattr(TorchEngine, name)}
        return changed | ({"options": dict(self.options)} if self.options else {})

    @property
    def settings(self) -> dict[str, object]:
        return {"mode": self.mode, "backend": self.backend, **self.arguments}

    def running(self) -> Session:
        return Session(isolated=True, backward_ahead=self.backward_ahead)

    def history(self) -> Recording:
        return Recording(keep_inputs=True)

    def compile(
        self, target: Any, history: History, varying: Collection[str] = (), private: bool = False
    ) -> Callable[..., Any]:
        """The result is to be called inside `running()`."""
        assert isinstance(history, Recording)
        if _is_cells(target):
            target = FunctionType(
                target.__code__.replace(co_names=(*target.__code__.co_names, _NAMES_TORCH)), target.__globals__
            )
        history.own_code = target.__code__ if private else None
        return _Compiled(self, original_of(target), history, varying)


class _Compiled:
    def __init__(self, engine: TorchEngine, target: Any, history: Recording, varying: Collection[str]) -> None:
        self._engine, self._target, self._history = engine, target, history
        self._counters = ",".join(f"G[{name!r}]" for name in sorted(varying))
        self._fast: Callable[..., Any] | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        session = Session.current()
        if session is None:
            return self._target(*args, **kwargs)
        if self._is_compiled_already(args):
            with session.calling(self._history, ours=False):
                return self._target(*args, **kwargs)
        # Not before a session has begun, since it may give the target's function another code object.
        self._fast = self._fast or _compile(_with_own_frame(self._target), self._engine.arguments)
        with session.calling(self._history, ours=True), ExitStack() as settings:
            if self._counters:  # A loop's counter is a global only because it is in a cell, and Dynamo would fix it.
                config: Any = torch.compiler.config
                settings.enter_context(config.patch(dynamic_sources=self._counters))
            if _is_cells(self._target):
                settings.enter_context(_names_declared(self._target))
            return self._fast(*args, **kwargs)

    def _is_compiled_already(self, args: tuple[Any, ...]) -> bool:
        """Another `torch.compile` around it would inline it, and so ignore the arguments that the user gave it."""
        code = self._history.own_code
        named = [*args, *map(self._target.__globals__.get, code.co_names)] if code else []
        return any(map(is_torch_compiled, [self._target, *named]))


def _is_cells(target: Any) -> bool:
    return isinstance(target, FunctionType) and target.__code__.co_name == "<module>"


@contextmanager
def _names_declared(function: FunctionType) -> Iterator[None]:
    """Dynamo takes a global that does not exist yet for a built-in, even if the function has just assigned it."""
    namespace, unset = function.__globals__, object()
    missing = [name for name in _assigned_before_use(function.__code__) if name not in namespace]
    namespace.update(dict.fromkeys(missing, unset), **{_NAMES_TORCH: torch})
    try:
        yield
    finally:
        namespace.pop(_NAMES_TORCH, None)
        for name in missing:
            if namespace.get(name) is unset:
                del namespace[name]


@lru_cache(maxsize=256)
def _assigned_before_use(code: CodeType) -> list[str]:
    first: dict[str, str] = {}
    for instruction in dis.get_instructions(code):
        if instruction.opname.endswith("_GLOBAL"):
            first.setdefault(instruction.argval, instruction.opname)
    return [name for name, opname in first.items() if opname == "STORE_GLOBAL"]


def is_torch_compiled(value: Any) -> bool:
    in_place = isinstance(value, torch.nn.Module) and vars(value).get("_compiled_call_impl")
    return any(unwrap_torch_compile(each) is not each for each in (value, in_place))


def _compile(target: Any, arguments: dict[str, Any]) -> Any:
    """Some versions give no frame of its own to a function with no source file, as under `%%time`."""
    filename = getattr(getattr(target, "__code__", None), "co_filename", "")
    if not filename or filename in linecache.cache:
        return torch.compile(target, **arguments)
    linecache.cache[filename] = (0, None, [], filename)
    try:
        return torch.compile(target, **arguments)
    finally:
        linecache.cache.pop(filename, None)


def _through(*args: Any, **kwargs: Any) -> Any:
    """A frame to compile. Its copies have `target` as a global."""
    return target(*args, **kwargs)  # type: ignore[name-defined]  # noqa: F821


def _with_own_frame(target: Any) -> Any:
    """For what has no frame to compile, Dynamo makes one. But all of those share one code object, and its cache."""
    function = target.forward if isinstance(target, torch.nn.Module) else target
    code = getattr(function, "__code__", None)
    if code is not None and not code.co_filename.startswith(_TORCH):
        return target
    name = getattr(target, "__name__", type(target).__name__)
    namespace = {"target": target, "__name__": __name__, "__builtins__": builtins}
    return FunctionType(_through.__code__.replace(co_qualname=name), namespace)
