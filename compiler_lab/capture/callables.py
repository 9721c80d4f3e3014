"""What `compile` and `disable` return."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from compiler_lab.capture.program import Program

_programs: weakref.WeakKeyDictionary[Any, Program] = weakref.WeakKeyDictionary()  # By compiled function.
_classes: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def compiled_function(target: Any, program: Program) -> Callable[..., Any]:
    call = program.call

    def compiled(*args: Any, **kwargs: Any) -> Any:
        return call(target, args, kwargs)

    _programs[compiled] = program
    return _present_as(compiled, target)


def disabled_function(target: Any) -> Callable[..., Any]:
    def disabled(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs)

    return _present_as(disabled, target)


def _present_as(wrapper: Any, target: Any) -> Any:
    """Give it the name and signature of `target`, and make it opaque to torch.compile."""
    functools.update_wrapper(wrapper, target, updated=("__dict__",) if type(target) is types.FunctionType else ())
    vars(wrapper).pop("_torchdynamo_orig_callable", None)
    wrapper._torchdynamo_disable = True
    frames = torch._C._dynamo.eval_frame  # Part of PyTorch's core: using it does not load Dynamo.
    frames.set_code_exec_strategy(wrapper.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return wrapper


def program_of(compiled: Any) -> Program | None:
    if isinstance(compiled, nn.Module):
        compiled = _part(compiled, "__call__") if type(compiled) in _classes.values() else None
    compiled = compiled.__func__ if type(compiled) is types.MethodType else compiled
    return _programs.get(compiled) if type(compiled) is types.FunctionType else None


def original_of(compiled: Any) -> Any:
    """What `compile` was given, if it made `compiled`."""
    if program_of(compiled) is None:
        return compiled
    if type(compiled) is types.MethodType:
        return types.MethodType(compiled.__func__.__wrapped__, compiled.__self__)  # type: ignore[attr-defined]
    return (_part(compiled, "__call__") if isinstance(compiled, nn.Module) else compiled).__wrapped__


def compiled_module(module: nn.Module, program: Program) -> nn.Module:
    """A second face of `module`: an instance of a subclass, with the very same `__dict__`.

    So it has the same parameters, hooks, attributes and `state_dict` keys, now and after any change to either,
    and a method such as `generate` that calls `self(...)` reaches the compiled code.
    """
    cls = type(module)
    subclass = _classes.get(cls) or _classes.setdefault(cls, _subclass(cls))
    face: Any = object.__new__(subclass)
    object.__setattr__(face, "__dict__", vars(module))
    forward = cls.forward.__get__(module, cls) if hasattr(cls.forward, "__get__") else module.forward
    parts = {"__call__": compiled_function(module, program), "forward": compiled_function(forward, program)}
    subclass._compiled.__set__(face, parts)  # type: ignore[attr-defined]
    return face  # type: ignore[no-any-return]


class _Compiled:
    """Gives an instance's compiled `__call__` or `forward`. An instance that `compile` did not make has the plain one."""

    def __init__(self, name: str, base: type) -> None:
        self.name, self.base = name, base

    def __get__(self, instance: Any, cls: type) -> Any:
        if instance is None:
            return getattr(self.base, self.name)
        return _part(instance, self.name) or getattr(
            super(cls if self.base in cls.__bases__ else _classes[self.base], instance), self.name
        )


def _part(face: Any, name: str) -> Any:
    try:
        return object.__getattribute__(face, "_compiled")[name]
    except AttributeError:
        return None


def _subclass(cls: type) -> type:
    def reduce(self: Any, protocol: Any) -> Any:
        """Copies and pickles hold the original, and compile it afresh."""
        if (program := program_of(self)) is None:
            return cls.__reduce_ex__(self, protocol)  # type: ignore[call-arg]
        from compiler_lab.api import compile_with

        return compile_with, (original_of(self), program.options)

    body = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "__slots__": ("_compiled",),
    }
    body |= {"__call__": _Compiled("__call__", cls), "forward": _Compiled("forward", cls), "__reduce_ex__": reduce}
    return types.new_class(cls.__name__, (cls,), exec_body=lambda namespace: namespace.update(body))
