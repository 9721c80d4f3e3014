"""What `compile` and `disable` return."""

from __future__ import annotations

import copy
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from compiler_lab import internals
from compiler_lab.capture.history import History
from compiler_lab.capture.methods import Ways, entering, plain_method
from compiler_lab.capture.program import Program
from compiler_lab.capture.semantics.registry import handles
from compiler_lab.options import Options

_programs: weakref.WeakKeyDictionary[Any, Program] = weakref.WeakKeyDictionary()  # By compiled function.
_classes: weakref.WeakValueDictionary[type, type] = weakref.WeakValueDictionary()


def compiled_function(target: Any, program: Program) -> Callable[..., Any]:
    call = program.call

    def compiled(*args: Any, **kwargs: Any) -> Any:
        return call(target, args, kwargs)

    _programs[compiled] = program
    if isinstance(owner := target.__self__ if type(target) is types.MethodType else target, nn.Module):
        program.owner = weakref.ref(owner)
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
    frames = internals.eval_frame  # Part of PyTorch's core: using it does not load Dynamo.
    if type(frames) is not internals.Absent:
        frames.set_code_exec_strategy(wrapper.__code__, frames._FrameExecStrategy(*[frames._FrameAction.SKIP] * 2))
    return wrapper


def program_of(compiled: Any) -> Program | None:
    if isinstance(compiled, nn.Module):
        compiled = _part(compiled, "__call__") if type(compiled) in _classes.values() else None
    compiled = compiled.__func__ if type(compiled) is types.MethodType else compiled
    return _programs.get(compiled) if type(compiled) is types.FunctionType else None


def original_of(compiled: Any) -> Any:
    """What `compile` was given, if it made `compiled`."""
    if program_of(compiled := plain_method(compiled)) is None:
        return compiled
    if type(compiled) is types.MethodType:
        return types.MethodType(compiled.__func__.__wrapped__, compiled.__self__)  # type: ignore[attr-defined]
    return (_part(compiled, "__call__") if isinstance(compiled, nn.Module) else compiled).__wrapped__


def compiled_module(module: nn.Module, program: Program) -> nn.Module:
    """A second face of `module`: an instance of a subclass, with the very same `__dict__`.

    So it has the same parameters, hooks, attributes and `state_dict` keys, now and after any change to either,
    and a method such as `generate` reaches compiled code, whether it calls `self(...)` or a submodule.
    """
    cls = type(module)
    return _attach(object.__new__(_classes.get(cls) or _classes.setdefault(cls, _subclass(cls))), module, program)


def _attach(face: Any, module: nn.Module, program: Program) -> nn.Module:
    object.__setattr__(face, "__dict__", vars(module))
    own = inspect.getattr_static(type(module), "forward")  # Not one put on the instance later, which may wrap ours.
    forward = types.MethodType(own, module) if type(own) is types.FunctionType else module.forward
    parts = {"forward": compiled_function(forward, program), "__call__": compiled_function(module, program)}
    type(face)._compiled.__set__(face, parts | {"ways": Ways(module, program)})
    program.module = program.owner
    return face  # type: ignore[no-any-return]


def _part(face: Any, name: str) -> Any:
    """None for an instance that `compile` did not make, as when the program calls `type(model)(...)`."""
    try:
        return object.__getattribute__(face, "_compiled")[name]
    except AttributeError:
        return None


def _method(cls: type, name: str) -> Any:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (compiled := _part(self, name)) is None:
            return getattr(cls, name)(self, *args, **kwargs)
        return compiled(*args, **kwargs)

    return _present_as(method, inspect.getattr_static(cls, name))


class _OtherMethod:
    """On the class it is whatever the user's class has. On a compiled module, a method is a way in."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.owner, self.name = owner, name

    def __get__(self, face: Any, cls: type | None = None) -> Any:
        if face is None:
            return getattr(super(self.owner, cls), self.name)  # type: ignore[arg-type]
        return _way_in(face, getattr(super(self.owner, face), self.name))  # type: ignore[arg-type]


def _way_in(face: Any, found: Any) -> Any:
    return entering(_part(face, "ways"), found)


handles(_way_in)(lambda vm, face, found: found)  # Captured code inlines the method anyway.


def _other_methods(cls: Any) -> dict[str, Any]:
    own = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    names = [name for name, value in own.items() if type(value) is types.FunctionType and not name.startswith("__")]
    methods: dict[str, Any] = {name: _OtherMethod() for name in names if not hasattr(nn.Module, name)}
    if cls.__getattr__ is not nn.Module.__getattr__:  # A wrapper, which may hand out the methods of what it wraps.
        methods["__getattr__"] = lambda self, name: _way_in(self, cls.__getattr__(self, name))
    return methods


def _original(face: Any) -> nn.Module:
    if program_of(face) is None:
        raise AttributeError("_orig_mod")
    return original_of(face)  # type: ignore[no-any-return]


def _as_plain(instance: Any, cls: type) -> nn.Module:
    """An instance of the subclass that `compile` did not make, as one of the user's own class."""
    plain: nn.Module = object.__new__(cls)
    object.__setattr__(plain, "__dict__", vars(instance))
    return plain


def _subclass(cls: Any) -> type:
    def reduce(self: Any, protocol: Any) -> Any:
        """Copies and pickles hold the original, and compile it afresh."""
        program = program_of(self)
        return (
            cls.__reduce_ex__(self, protocol)
            if program is None
            else (_compile_again, (original_of(self), program.options))
        )

    def shallow(self: Any) -> nn.Module:
        if (program := program_of(self)) is None:
            return copy.copy(_as_plain(self, cls))
        return _compile_again(copy.copy(original_of(self)), program.options)

    def deep(self: Any, memo: dict[int, Any]) -> nn.Module:
        """The copy exists before its contents do, since those may lead back to it."""
        if (program := program_of(self)) is None:
            return copy.deepcopy(_as_plain(self, cls), memo)
        face = memo[id(self)] = object.__new__(type(self))
        return _attach(face, copy.deepcopy(original_of(self), memo), Program(program.options, History()))

    body = _other_methods(cls) | {
        "_orig_mod": property(_original),
        "__copy__": shallow,
        "__deepcopy__": deep,
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__doc__": cls.__doc__,
        "__slots__": ("_compiled",),
    }
    body |= {"__call__": _method(cls, "__call__"), "forward": _method(cls, "forward"), "__reduce_ex__": reduce}
    return types.new_class(cls.__name__, (cls,), exec_body=lambda namespace: namespace.update(body))


def _compile_again(module: nn.Module, options: Options) -> nn.Module:
    return compiled_module(module, Program(options, History()))
