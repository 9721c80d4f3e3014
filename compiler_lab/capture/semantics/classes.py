"""Classes: making instances, and asking what something is."""

from __future__ import annotations

import abc
import enum
import functools
from collections import OrderedDict, defaultdict, deque
from types import CellType, MethodType, SimpleNamespace, UnionType
from typing import TYPE_CHECKING, Any

from compiler_lab.aten.subclasses import is_wrapper_class
from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.interpreting import polyfills
from compiler_lab.capture.interpreting.values import C_FIELDS, C_METHODS, MISSING, UNHANDLED, Raised
from compiler_lab.capture.semantics import attributes, data, iteration, subclass_calls
from compiler_lab.capture.semantics.registry import calls, handles

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

# The built-in classes whose instances, and whose subclasses' instances, captured code may make.
BASES = (object, tuple, list, dict, OrderedDict, defaultdict, set, deque, SimpleNamespace, functools.partial)


def builtin_base(cls: type) -> Any:
    """The nearest base that decides how instances are laid out in memory."""
    return next(base for base in cls.__mro__ if base in BASES or type(base.__dict__.get("__new__")) is type(len))


@calls(type)
def instantiate(vm: Interpreter, cls: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_wrapper_class(cls):
        return subclass_calls.construct(vm, cls, args, kwargs)
    instance = vm.call(attributes.bind(vm, attributes.lookup(vm, cls, "__new__"), MISSING, cls), cls, *args, **kwargs)
    if cls not in vm.type_of(instance).__mro__:
        return instance
    initialiser = attributes.special(vm, instance, "__init__")
    if type(getattr(initialiser, "__func__", None)) not in C_METHODS:
        return vm.dispatch(polyfills.initialise, initialiser, instance, args, kwargs)
    if initialiser.__func__ is not object.__init__:
        vm.call(initialiser, *args, **kwargs)
    elif (args or kwargs) and attributes.lookup(vm, cls, "__new__") is object.__new__:
        raise Raised(TypeError(f"{cls.__name__}() takes no arguments"))
    return instance


@handles(type.__call__)
def _call_class(vm: Interpreter, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    return instantiate(vm, cls, args, kwargs)


def allocate(vm: Interpreter, new: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call to a `__new__` that is written in C."""
    base, (cls, *rest) = new.__self__, args
    if hasattr(cls, "n_fields") and len(rest) == 1 and not kwargs:  # A named tuple in C, as torch.max returns.
        return vm.native(cls, iteration.items(vm, rest[0]))
    is_exception = issubclass(base, BaseException) and base.__module__ == "builtins"
    if not (base in BASES or base is property or is_exception) or (base is not object and builtin_base(cls) is object):
        raise Unsupported(f"This makes a {cls.__name__}, which is written in C.")
    if attributes.lookup(vm, cls, "__del__") is not MISSING:
        raise Unsupported(f"This makes a {cls.__name__}, whose __del__ must run at the right time.")
    if base is tuple:
        rest = [iteration.items(vm, items) for items in rest]
    elif not is_exception and base is not functools.partial:
        rest, kwargs = [], {}
    elif base is functools.partial and rest and type(rest[0]) is functools.partial:
        function, earlier, keywords = partial_parts(vm, rest[0])
        rest, kwargs = [function, *earlier, *rest[1:]], keywords | kwargs
    return vm.native(new, cls, *rest, **kwargs)


def partial_parts(vm: Interpreter, partial: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    function, args, keywords = (
        vm.outside.field(partial, functools.partial.__dict__[n]) for n in ("func", "args", "keywords")
    )
    return function, args, vm.outside.contents(keywords)


@handles(object.__init__)
def _initialise_object(vm: Interpreter, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
    return UNHANDLED if args or kwargs else None


@handles(SimpleNamespace.__init__)
def _initialise_namespace(vm: Interpreter, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
    return vm.dispatch(dict.update, vm.outside.namespace(instance), *args, **kwargs)


@handles(property.__init__)
def _initialise_property(vm: Interpreter, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
    return UNHANDLED if vm.outside.record(instance) else vm.native(property.__init__, instance, *args, **kwargs)


@handles(enum.EnumMeta.__call__)
def _find_member(vm: Interpreter, cls: Any, *args: Any, **kwargs: Any) -> Any:
    return data.compute(vm, cls, *args) if len(args) == 1 and not kwargs else UNHANDLED


@handles(MethodType)
def _method(vm: Interpreter, function: Any, instance: Any) -> Any:
    return vm.native(MethodType, function, instance)


@handles(type)
def _type(vm: Interpreter, value: Any, *rest: Any) -> Any:
    return UNHANDLED if rest else vm.type_of(value)


@handles(super)
def _super(vm: Interpreter, *args: Any) -> Any:
    if not args:
        frame = vm.frames[-1]
        code, names = frame.decoded.code, frame.decoded.names
        if "__class__" not in code.co_freevars or not code.co_argcount:
            raise Unsupported("super() has no class to start from here.", "", "raises")
        contents, first = CellType.__dict__["cell_contents"], vm.seen(frame.slots[0])
        cls = vm.outside.field(vm.seen(frame.slots[names.index("__class__")]), contents)
        args = cls, vm.outside.field(first, contents) if names[0] in code.co_cellvars else first
    if len(args) != 2 or vm.type_of(args[1]) is not type(args[1]):
        raise Unsupported("This form of super() cannot be captured, so the rest runs as plain Python.", kind="eager")
    return vm.native(super, *args)


def _alternatives(classes: Any) -> Any:
    return classes if type(classes) is tuple else classes.__args__ if type(classes) is UnionType else None


@handles(isinstance)
def _isinstance(vm: Interpreter, value: Any, cls: Any) -> bool:
    if (several := _alternatives(cls)) is not None:
        return any(_isinstance(vm, value, one) for one in several)
    if vm.type_of(value) is cls:
        return True
    if (check := attributes.special(vm, cls, "__instancecheck__")) is MISSING:
        raise Unsupported("isinstance() is given something that is not a class.", "", "fails")
    return vm.truth(vm.call(check, value))


@handles(type.__instancecheck__)
def _inherits(vm: Interpreter, cls: type, value: Any) -> bool:
    kind = vm.type_of(value)
    if cls not in kind.__mro__ and type(attributes.lookup(vm, kind, "__class__")) not in C_FIELDS:
        kind = vm.call(getattr, value, "__class__")
    return cls in kind.__mro__


@handles(abc.ABCMeta.__instancecheck__)
def _is_registered(vm: Interpreter, cls: type, value: Any) -> Any:
    return _issubclass(vm, vm.type_of(value), cls)


@handles(issubclass)
def _issubclass(vm: Interpreter, cls: Any, parent: Any) -> Any:
    if (several := _alternatives(parent)) is not None:
        return any(_issubclass(vm, cls, one) for one in several)
    if not issubclass(type(cls), type):
        raise Raised(TypeError("issubclass() arg 1 must be a class"))
    return parent in cls.__mro__ or (type(parent) is not type and vm.outside.query(issubclass, cls, parent))


@handles(callable)
def _callable(vm: Interpreter, value: Any) -> bool:
    return attributes.lookup(vm, vm.type_of(value), "__call__") is not MISSING
