"""Reading and writing attributes: Python's protocol of classes, descriptors and instance dictionaries.

Each place that a look-up passes through is read by way of `Outside`, so each gets a guard: that the class
still has this method, and also that the instance has not gained an attribute that hides it.
"""

from __future__ import annotations

import functools
import threading
from collections import namedtuple
from collections.abc import Callable
from types import FunctionType, GenericAlias, MemberDescriptorType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.guarding.guards import IS
from compiler_lab.capture.guarding.sources import Source
from compiler_lab.capture.interpreting import polyfills
from compiler_lab.capture.interpreting.frames import Frame
from compiler_lab.capture.interpreting.generators import Generator
from compiler_lab.capture.interpreting.outside import Effect
from compiler_lab.capture.interpreting.values import (
    C_FIELDS,
    C_METHODS,
    MISSING,
    Raised,
    is_immutable_type,
    words,
)
from compiler_lab.capture.recording import subclasses
from compiler_lab.capture.semantics import tensors
from compiler_lab.capture.semantics.registry import handles
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

# Classes from these modules that have a `__getattribute__` in C follow the ordinary protocol all the same.
_ORDINARY = words("builtins collections types functools itertools operator re _thread _contextvars torch numpy")


def lookup(vm: Interpreter, cls: type, name: str, after: type | None = None) -> Any:
    """What the class or one of its bases defines under `name`, unbound, or MISSING."""
    if after is None and (cls, name) in vm.classes:
        return vm.classes[cls, name]
    bases = cls.__mro__
    if not is_immutable_type(cls) and len(bases) > 2:
        vm.guards.add(IS, vm.outside.record(cls).source.attribute("__mro__"), Source.constant(bases, "unchanged"))  # type: ignore[union-attr]
    found = MISSING
    for base in bases if after is None else bases[bases.index(after) + 1 :]:
        found = (
            base.__dict__.get(name, MISSING)
            if is_immutable_type(base)
            else vm.outside.entry(vm.outside.namespace(base), name)
        )
        if found is not MISSING:
            break
    if after is None:
        vm.classes[cls, name] = found
    return found


def special(vm: Interpreter, value: Any, name: str) -> Any:
    """A method such as `__len__`, bound. Python looks for those on the class alone."""
    cls = vm.type_of(value)
    found = lookup(vm, cls, name)
    return found if found is MISSING or found is None else vm.finish(bind(vm, found, value, cls))


# Descriptors.


def bind(vm: Interpreter, found: Any, instance: Any, cls: type) -> Any:
    """What a class's attribute gives when read through `instance`, which is MISSING for a read from the class."""
    getter = lookup(vm, vm.type_of(found), "__get__")
    if getter is MISSING:
        return found
    if type(getter) not in C_METHODS:
        return vm.dispatch(getter, found, None if instance is MISSING else instance, cls)
    if (binder := _BINDERS.get(getter.__objclass__)) is None:
        raise Unsupported(f"This attribute of {cls.__name__} is written in C.")
    return (
        found
        if instance is MISSING and binder not in (_bind_class_method, _bind_static)
        else binder(vm, found, instance, cls)
    )


def _bind_method(vm: Interpreter, function: Any, instance: Any, cls: type) -> Any:
    return MethodType(function, instance) if instance is not None else functools.partial(function, None)


def _bind_class_method(vm: Interpreter, method: Any, instance: Any, cls: type) -> Any:
    if type(method) in C_METHODS:
        return method.__get__(None, cls)
    return MethodType(vm.outside.field(method, classmethod.__dict__["__func__"]), cls)


def _bind_static(vm: Interpreter, method: Any, instance: Any, cls: type) -> Any:
    return vm.outside.field(method, staticmethod.__dict__["__func__"])


def _bind_property(vm: Interpreter, found: Any, instance: Any, cls: type) -> Any:
    if (getter := vm.outside.field(found, property.__dict__["fget"])) is None:
        raise Raised(AttributeError(f"property of {cls.__name__!r} object has no getter"))
    return vm.dispatch(getter, instance)


def _bind_field(vm: Interpreter, field: Any, instance: Any, cls: type) -> Any:
    name = field.__name__
    if name == "__class__":
        return cls
    if type(instance) is Proxy:
        return tensors.read_field(vm, instance, field)
    if type(instance) is Generator:
        raise Unsupported(f"This looks at a generator's {name}.")
    if name == "__dict__":
        return vm.outside.namespace(instance)
    if name == "f_locals" and id(instance) in vm.traceback_frames:
        raise Unsupported("This looks at the variables of a traceback.", "", "quiet")
    if issubclass(cls, tuple):
        return vm.native(field.__get__, instance)
    if (value := vm.outside.field(vm.sizes.fix(instance), field)) is MISSING:
        raise _no_attribute(vm, instance, name)
    return vm.outside.globals(value) if name == "__globals__" else value


_PARTIAL_STAYS = not hasattr(functools, "Placeholder")  # From Python 3.14 a partial binds like a function.
_PYBIND_METHOD = type(vars(torch.ScriptObject)["__getattr__"])
_TUPLE_FIELD = type(vars(namedtuple("Pair", "first"))["first"])
_BINDERS: dict[type, Callable[..., Any]] = {
    **dict.fromkeys((FunctionType, *C_METHODS[:2], functools._lru_cache_wrapper), _bind_method),
    _PYBIND_METHOD: _bind_method,
    **dict.fromkeys((classmethod, C_METHODS[2]), _bind_class_method),
    **dict.fromkeys(C_FIELDS, _bind_field),
    staticmethod: _bind_static,
    property: _bind_property,
    MethodType: lambda vm, method, instance, cls: method,
    functools.partial: lambda vm, function, instance, cls: (
        function if _PARTIAL_STAYS else MethodType(function, instance)
    ),
    _TUPLE_FIELD: lambda vm, getter, instance, cls: getter.__get__(instance),
}


def _intercepts_writes(vm: Interpreter, found: Any) -> bool:
    """Whether a class's attribute is a data descriptor, which takes precedence over the instance's dictionary."""
    kind = vm.type_of(found)
    return lookup(vm, kind, "__set__") is not MISSING or lookup(vm, kind, "__delete__") is not MISSING


def _has_namespace(vm: Interpreter, value: Any) -> bool:
    if type(value) is Proxy:
        return vm.outside.record(value) is not None
    return vm.type_of(value).__dictoffset__ != 0 or issubclass(type(value), threading.local)


def _no_attribute(vm: Interpreter, owner: Any, name: str) -> Raised:
    if issubclass(type(owner), ModuleType):
        return Raised(AttributeError(f"module {vars(owner).get('__name__')!r} has no attribute {name!r}"))
    if issubclass(type(owner), type):
        return Raised(AttributeError(f"type object {owner.__name__!r} has no attribute {name!r}"))
    return Raised(AttributeError(f"{vm.type_of(owner).__name__!r} object has no attribute {name!r}"))


# Reading.


def read(vm: Interpreter, owner: Any, name: str) -> Any:
    """`owner.name`, or a frame that will return it."""
    cls = vm.type_of(owner)
    reader = lookup(vm, cls, "__getattribute__")
    try:
        result = (
            read_natively(vm, reader, owner, name) if type(reader) in C_METHODS else vm.dispatch(reader, owner, name)
        )
        if type(result) is Frame and lookup(vm, cls, "__getattr__") is MISSING:
            return result
        if result is not MISSING:
            return vm.finish(result)
        failure = _no_attribute(vm, owner, name)
    except Raised as raised:
        if not isinstance(raised.exception, AttributeError):
            raise
        failure = raised
    if (fallback := special(vm, owner, "__getattr__")) is MISSING:
        raise failure
    return vm.dispatch(fallback, name)


def read_natively(vm: Interpreter, reader: Any, owner: Any, name: str) -> Any:
    """What a `__getattribute__` that is written in C gives, or MISSING."""
    home = type if reader.__objclass__.__name__ == "pybind11_type" else reader.__objclass__
    if home is not object and home not in _READERS and (home.__module__ not in _ORDINARY or home is GenericAlias):
        raise Unsupported(f"A {home.__name__} finds its attributes in a way of its own.")
    return _READERS.get(home, _read_instance)(vm, owner, name)


def _read_instance(vm: Interpreter, owner: Any, name: str) -> Any:
    cls = vm.type_of(owner)
    found = lookup(vm, cls, name)
    is_wrapper = type(owner) is Proxy and owner.kind is not torch.Tensor
    if is_wrapper and (value := _own_attribute(vm, owner, name, found)) is not MISSING:
        return value
    if name == "wait" and id(owner) in vm.graph.mode.communication.results:
        return MethodType(polyfills.itself, owner)
    if found is not MISSING and (type(owner) is Proxy or _intercepts_writes(vm, found)):
        return bind(vm, found, owner, cls)
    if _has_namespace(vm, owner) and (value := vm.outside.entry(vm.outside.namespace(owner), name)) is not MISSING:
        return value
    return found if found is MISSING else bind(vm, found, owner, cls)


def _own_attribute(vm: Interpreter, tensor: Proxy, name: str, found: Any) -> Any:
    """What a tensor of a subclass keeps in a slot or in its dictionary, or MISSING."""
    is_slot = type(found) is MemberDescriptorType
    if not is_slot and (name not in vars(subclasses.wrapper_in(vm, tensor)) or _intercepts_writes(vm, found)):
        return MISSING
    if vm.outside.record(tensor) is None:
        return subclasses.attribute(vm, tensor, name)
    return vm.outside.field(tensor, found) if is_slot else vm.outside.entry(vm.outside.namespace(tensor), name)


def _read_class(vm: Interpreter, cls: type, name: str) -> Any:
    inherited = lookup(vm, type(cls), name)
    goes_first = inherited is not MISSING and _intercepts_writes(vm, inherited)
    if not goes_first and (found := lookup(vm, cls, name)) is not MISSING:
        return bind(vm, found, MISSING, cls)
    return inherited if inherited is MISSING else bind(vm, inherited, cls, type(cls))


def _read_module(vm: Interpreter, module: ModuleType, name: str) -> Any:
    if (value := _read_instance(vm, module, name)) is not MISSING:
        return value
    fallback = vm.outside.entry(vm.outside.namespace(module), "__getattr__")
    return fallback if fallback is MISSING else vm.dispatch(fallback, name)


def _read_super(vm: Interpreter, proxy: Any, name: str) -> Any:
    if vm.outside.record(proxy):
        raise Unsupported("This super() object was made before capture began.")
    instance, cls = proxy.__self__, proxy.__self_class__
    if (found := lookup(vm, cls, name, after=proxy.__thisclass__)) is MISSING:
        return found
    return bind(vm, found, MISSING if instance is cls else instance, cls)


def _read_method(vm: Interpreter, method: MethodType, name: str) -> Any:
    return read(vm, method.__func__, name) if (value := _read_instance(vm, method, name)) is MISSING else value


_READERS: dict[type, Callable[..., Any]] = {
    type: _read_class,
    ModuleType: _read_module,
    super: _read_super,
    MethodType: _read_method,
}


@handles(getattr)
def _getattr(vm: Interpreter, owner: Any, name: Any, *default: Any) -> Any:
    name = _as_name(vm, name)
    if not default:
        return read(vm, owner, name)
    try:
        return vm.finish(read(vm, owner, name))
    except Raised as raised:
        if isinstance(raised.exception, AttributeError):
            return default[0]
        raise


@handles(hasattr)
def _hasattr(vm: Interpreter, owner: Any, name: Any) -> bool:
    absent = object()
    return _getattr(vm, owner, name, absent) is not absent


@handles(polyfills.super_attribute)
def _super_attribute(vm: Interpreter, make_super: Any, cls: type, instance: Any, name: str) -> Any:
    return read(vm, vm.call(make_super, cls, instance), name)


def getattribute(vm: Interpreter, reader: Any, owner: Any, name: Any) -> Any:
    """An explicit call such as `object.__getattribute__(owner, name)`."""
    if (result := read_natively(vm, reader, owner, _as_name(vm, name))) is MISSING:
        raise _no_attribute(vm, owner, name)
    return result


def _as_name(vm: Interpreter, name: Any) -> str:
    if type(name := vm.sizes.fix(name)) is not str:
        raise Unsupported("The attribute's name is not a plain string.", "", "fails")
    return name


# Writing.


@handles(setattr)
def _setattr(vm: Interpreter, owner: Any, name: Any, value: Any) -> Any:
    return vm.dispatch(special(vm, owner, "__setattr__"), _as_name(vm, name), value)


@handles(delattr)
def _delattr(vm: Interpreter, owner: Any, name: Any) -> Any:
    return vm.dispatch(special(vm, owner, "__delattr__"), _as_name(vm, name))


def write(vm: Interpreter, writer: Any, owner: Any, name: Any, value: Any = MISSING) -> Any:
    """What a `__setattr__` that is written in C does. With no value, what `__delattr__` does."""
    cls, name = vm.type_of(owner), _as_name(vm, name)
    if writer.__objclass__.__module__ not in _ORDINARY:
        raise Unsupported(f"A {cls.__name__} stores its attributes in a way of its own.")
    found = lookup(vm, cls, name)
    if found is not MISSING and _intercepts_writes(vm, found):
        return _write_descriptor(vm, found, owner, name, value)
    is_a_wrapper = type(owner) is Proxy and owner.kind is not torch.Tensor  # It entered the graph as its attributes.
    if is_a_wrapper or not _has_namespace(vm, owner) or (issubclass(cls, type) and is_immutable_type(owner)):
        kind: Any = "break" if type(owner) is Proxy else "fails"
        raise Unsupported(
            f"This sets the attribute {name!r} on a {cls.__name__}.", "Keep the value in a variable.", kind
        )
    namespace = vm.outside.namespace(owner)
    if value is MISSING and vm.outside.entry(namespace, name) is MISSING:
        raise Unsupported(f"There is no attribute {name!r} to delete.", "", "fails")
    effect = None
    if issubclass(cls, type):
        vm.classes.clear()
        effect = Effect(writer, (owner, name) if value is MISSING else (owner, name, value))
    vm.outside.set_entry(namespace, name, value, effect)
    return None


def _write_descriptor(vm: Interpreter, found: Any, owner: Any, name: str, value: Any) -> Any:
    args = (owner,) if value is MISSING else (owner, value)
    method = lookup(vm, vm.type_of(found), "__delete__" if value is MISSING else "__set__")
    if type(method) is FunctionType:
        return vm.dispatch(method, found, *args)
    if issubclass(type(found), property):
        accessor = vm.outside.field(found, property.__dict__["fdel" if value is MISSING else "fset"])
        if accessor is not None:
            return vm.dispatch(accessor, *args)
    elif name == "requires_grad" and type(owner) is Proxy and owner.is_leaf:
        vm.call(torch.Tensor.requires_grad_, owner, value)
        return None
    elif type(found) in C_FIELDS and _may_write_field(vm, found, owner, value):
        return vm.outside.set_field(owner, found, value)
    raise Unsupported(f"This sets {name!r} on a {vm.type_of(owner).__name__}, which capture cannot do in its place.")


def _may_write_field(vm: Interpreter, field: Any, owner: Any, value: Any) -> bool:
    """An outside object's field must be one that simply keeps what it is given, since the write comes later."""
    name = field.__name__
    if isinstance(owner, torch.Tensor):
        return name == "grad" and value is None and vm.outside.record(owner) is not None
    if vm.outside.record(owner) is None:
        return name not in ("__class__", "__dict__") and type(owner) is not Generator
    is_slot = type(field) is MemberDescriptorType and not is_immutable_type(field.__objclass__)
    return (is_slot or name in ("cell_contents", "__traceback__", "__cause__", "__context__")) and value is not MISSING
