"""Code that makes, for real, the values that the interpreter holds.

    [y, config]    ->    list_1 = [add, config]

A proxy is an output of the graph, an outside object is fetched from its source, and an object that the
captured code made is made again, in the state that it has when the segment ends.
"""

from __future__ import annotations

import functools
import keyword
import operator
import re
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CellType, FrameType, FunctionType, MemberDescriptorType, MethodType, TracebackType
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.bytecode import eager, tracebacks
from compiler_lab.capture.guarding.sources import Source, spell
from compiler_lab.capture.interpreting.generators import Generator
from compiler_lab.capture.interpreting.outside import container_base, peek
from compiler_lab.capture.interpreting.values import C_METHODS, MISSING, NULL, Later, Unread, Varying, is_constant
from compiler_lab.capture.points import Place
from compiler_lab.capture.recording import subclasses
from compiler_lab.capture.semantics import classes, containers
from compiler_lab.capture.semantics.iteration import Adapter
from compiler_lab.capture.semantics.stdlib import Token
from compiler_lab.ir.origin import Scope
from compiler_lab.ir.symbolic import size_of
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter


@dataclass(eq=False)
class Expression:
    """A value that exists only when the rewritten code runs, such as the result of a break."""

    code: str


class Builder:
    def __init__(self, vm: Interpreter, reserved: Iterable[str]) -> None:
        self.vm = vm
        self.lines: list[str] = []
        self.parameters: dict[Source, str] = {}  # What the guards fetch for the code.
        self.outputs: dict[str, Proxy | torch.SymInt] = {}
        self.scope: dict[str, Any] = {}  # The code's globals.
        self._names: dict[int, tuple[Any, str]] = {}
        self._taken = {*reserved, *keyword.kwlist}
        self._suffixes: Counter[str] = Counter()
        self._open: set[int] = set()  # Lists and dictionaries whose items are being built.

    def fresh_name(self, wish: str) -> str:
        base = self.vm.graph.identifier(wish)
        name = base
        while name in self._taken:
            self._suffixes[base] += 1
            name = f"{base}_{self._suffixes[base]}"
        self._taken.add(name)
        return name

    def constant(self, value: Any, wish: str | None = None) -> str:
        if value is None or type(value) is bool or type(value) is str or (type(value) is int and abs(value) < 1 << 62):
            return repr(value)
        key = -id(value)
        if key not in self._names:
            wish = wish or (getattr(value, "__name__", None) if callable(value) else None)
            name = self.fresh_name(wish if isinstance(wish, str) else _hint_for(value))
            self._names[key], self.scope[name] = (value, name), value
        return self._names[key][1]

    def fetch(self, source: Source) -> str:
        if source.is_constant:
            return self.constant(source.operands[0], source.label)
        if source not in self.parameters:
            self.parameters[source] = self.fresh_name(source.label)
        return self.parameters[source]

    def has(self, value: Any) -> bool:
        return id(value) in self._names

    def __call__(self, value: Any) -> str:
        """An expression for `value`. Statements that must come first are added to `lines`."""
        kind = type(value)
        if id(value) in self._names:
            return self._names[id(value)][1]
        if kind is Unread or kind is Varying:
            return self.fetch(value.source)
        if (record := self.vm.outside.records.get(id(value))) is not None:
            return self.fetch(record.source)
        if is_constant(value) or kind in _UNCHANGING:
            return self.constant(value)
        return _BUILDERS.get(kind, _instance)(self, value)

    def all(self, values: Iterable[Any]) -> str:
        return "".join(f"{self(value)}, " for value in values)

    def call(self, function: Any, args: Iterable[Any], kwargs: dict[str, Any] | None = None) -> str:
        return f"{self(function)}({self.all(args)}{self.keywords(kwargs)})"

    def keywords(self, kwargs: dict[str, Any] | None) -> str:
        return f"**{{{''.join(f'{key!r}: {self(value)}, ' for key, value in kwargs.items())}}}" if kwargs else ""

    def assign(self, value: Any, code: str, wish: str | None = None) -> str:
        """Keep `value` in a variable. If its parts led back to it, it has one already."""
        if id(value) not in self._names:
            self._names[id(value)] = value, self.fresh_name(wish or f"new_{type(value).__name__}")
            self.lines.append(f"{self._names[id(value)][1]} = {code}")
        return self._names[id(value)][1]

    def output(self, value: Proxy | torch.SymInt) -> str:
        name = self.fresh_name(self.vm.graph.label(value))
        self._names[id(value)], self.outputs[name] = (value, name), value
        return name

    def display(self, value: Any, empty: str, text: Callable[[], str], fill: str) -> str:
        """A list or a dictionary. One that holds itself is made empty, and filled afterwards."""
        if id(value) in self._open:
            return self.assign(value, empty)
        self._open.add(id(value))
        code = text()
        if self.has(value):
            self.lines.append(f"{self(value)}.{fill}({code})")
        return self.assign(value, code)

    def if_possible(self, value: Any) -> Any:
        """For a variable that only a debugger would look at. NULL if it cannot be made again."""
        if value is NULL or type(value) in (Unread, Proxy):
            return value
        lines, names, building = len(self.lines), dict(self._names), set(self._open)
        try:
            return Expression(self(value))
        except Unsupported:
            self._names, self._open, self.lines[lines:] = names, building, []
            return NULL

    def refuse(self, value: Any) -> Unsupported:
        made = self.vm.made.get(id(value))
        reason = (
            f"The {type(value).__name__} that is made here is still needed after the graph, and cannot be made again."
        )
        why = Unsupported(
            reason,
            "Turn it into a list, or use it up sooner.",
            "break" if made else "abandon",
            made.step if made else 0,
        )
        why.stack = made.stack if made else self.vm.spans()
        return why


def _hint_for(value: Any) -> str:
    text = spell(value).removeprefix("torch.")
    return text if text.isidentifier() else type(value).__name__.lower()


def _tensor(build: Builder, value: Proxy) -> str:
    if value.kind is torch.Tensor:
        return build.output(value)
    put_together, parts = subclasses.leave(build.vm, value)
    return build.assign(value, f"{build.constant(put_together, value.kind.__name__)}({build.all(parts)})")


def _tuple(build: Builder, value: tuple[Any, ...]) -> str:
    return build.assign(value, f"({build.all(value)})")


def _list(build: Builder, value: list[Any]) -> str:
    return build.display(value, "[]", lambda: f"[{build.all(value)}]", "extend")


def _dict(build: Builder, value: dict[Any, Any]) -> str:
    return build.display(value, "{}", lambda: _pairs(build, value.items()), "update")


def _pairs(build: Builder, pairs: Iterable[tuple[Any, Any]]) -> str:
    return f"{{{''.join(f'{build(key)}: {build(item)}, ' for key, item in pairs)}}}"


def _size(build: Builder, value: torch.SymInt) -> str:
    size = size_of(value)
    if build.vm.sizes.is_unknown(value):
        return build.output(value)
    return repr(size) if isinstance(size, int) else build.fetch(build.vm.sizes.source_of(size))


def _method(build: Builder, method: MethodType) -> str:
    function, owner = method.__func__, method.__self__
    if type(function) in C_METHODS and getattr(build.vm.type_of(owner), function.__name__, None) is function:
        return f"({build(owner)}).{function.__name__}"
    return build.call(MethodType, (function, owner))


def _cell(build: Builder, cell: CellType) -> str:
    name = build.assign(cell, build.call(CellType, ()))
    if (contents := peek(CellType.__dict__["cell_contents"], cell)) is not MISSING:
        build.lines.append(f"{name}.cell_contents = {build(contents)}")
    return name


def _function(build: Builder, function: FunctionType) -> str:
    build.vm.outside.globals(function.__globals__)
    code = build.call(
        FunctionType, (function.__code__, function.__globals__, function.__name__, None, function.__closure__)
    )
    if build.has(function):
        return build(function)
    name, blank = (
        build.assign(function, code, function.__name__),
        FunctionType(function.__code__, function.__globals__, closure=function.__closure__),
    )
    for part in ("__defaults__", "__kwdefaults__", "__qualname__", "__module__", "__doc__", "__dict__", _ANNOTATIONS):
        if (value := getattr(function, part)) is not getattr(blank, part) and (value or getattr(blank, part)):
            build.lines.append(f"{name}.{part} = {build(value)}")
    return name


_ANNOTATIONS = "__annotate__" if hasattr(_function, "__annotate__") else "__annotations__"


def _generator(build: Builder, generator: Generator) -> str:
    frame = generator.frame
    if generator.is_dropped:
        raise generator.left_to_python()
    if generator.finished:
        return build.assign(generator, build.call(eager.finished_generator, ()))
    if not generator.started and frame.call:
        return build.assign(generator, build.call(*frame.call))
    if generator.handling is not None:
        raise Unsupported("This generator is suspended inside an except block.", step=frame.born)
    place = build.constant(Place.of(frame), f"inside_{frame.decoded.code.co_name}")
    return build.assign(
        generator,
        f"{build(eager.suspended_generator)}({place}, [{build.all(frame.slots)}], [{build.all(frame.stack)}])",
    )


def _frame(build: Builder, stand_in: FrameType) -> str:
    """One of a traceback. A frame that is still running will drop the exception, so it does not lead back to that."""
    if id(stand_in) not in build.vm.traceback_frames:
        return build.constant(stand_in)
    _, frame, exception = build.vm.traceback_frames[id(stand_in)]
    code, namespace = frame.decoded.code, Expression(build.constant(frame.globals, "namespace"))
    name = build.assign(stand_in, build.call(tracebacks.blank_frame, (stand_in.f_code, namespace)))
    slots = [NULL if _is(value, exception) else build.if_possible(value) for value in frame.slots]
    variables = {key: value for key, value in zip(frame.decoded.names, slots, strict=False) if value is not NULL}
    build.lines.append(build.call(tracebacks.fill, (stand_in, (*code.co_cellvars, *code.co_freevars)), variables))
    return name


def _is(value: Any, other: Any) -> bool:
    return (value.value if type(value) is Unread else value) is other


def _reducible(build: Builder, iterator: Any) -> str:
    """A built-in iterator, which says for the sake of pickle how to make it again."""
    function, args, *state = iterator.__reduce__()
    name = build.assign(iterator, build.call(function, args))
    build.lines += [f"{name}.__setstate__({build(position)})" for position in state if position is not None]
    return name


def _view(build: Builder, view: Any) -> str:
    method, mapping = build.vm.made[id(view)].call
    if (record := build.vm.outside.records.get(id(mapping))) is not None:
        method = getattr(container_base(type(record.value)), method.__name__)
    return build.call(method, (mapping,))


def _dict_iterator(build: Builder, iterator: Any) -> str:
    """These cannot be told where to start, so a new one is advanced as far."""
    try:
        consumed = len(build.vm.made[id(iterator)].call[1]) - len(iterator.__reduce__()[1][0])
    except RuntimeError:
        raise build.refuse(iterator) from None
    return build.assign(iterator, f"{build(eager.advanced)}({_view(build, iterator)}, {consumed})")


def _instance(build: Builder, value: Any) -> str:
    """An instance of the user's class, or of a built-in class that such a class may extend."""
    cls = type(value)
    base = classes.builtin_base(cls)
    if cls is Token:
        raise build.refuse(value)
    if hasattr(cls, "n_fields"):  # A named tuple that is written in C, as torch.max returns.
        return build.assign(value, build.call(cls, [tuple(value)]))
    if base not in classes.BASES and not issubclass(base, BaseException):
        raise build.refuse(value)
    if base is object and cls is not object and not cls.__flags__ & (1 << 9):  # Written in C, and not for us to make.
        raise build.refuse(value)
    arguments = _ARGUMENTS.get(BaseException if issubclass(base, BaseException) else base, lambda value: ())(value)
    keywords = value.keywords if base is functools.partial else None
    code = f"{build(base)}.__new__({build.all([cls, *arguments])}{build.keywords(keywords)})"
    if build.has(value):
        return build(value)
    name = build.assign(value, code)
    build.lines += [build.call(function, (value, *args)) for function, *args in _fillings(value, base)]
    if cls.__dictoffset__ and (namespace := object.__getattribute__(value, "__dict__")):
        own = build.assign(namespace, build.call(object.__getattribute__, (value, "__dict__")), "attributes")
        build.lines.append(f"{own}.update({_pairs(build, namespace.items())})")
    return name


_ARGUMENTS: dict[type, Callable[[Any], Any]] = {
    tuple: lambda value: [tuple(tuple.__iter__(value))],
    functools.partial: lambda value: [value.func, *value.args],
    BaseException: lambda value: value.args,
}


def _fillings(value: Any, base: Any) -> list[tuple[Any, ...]]:
    """The calls that give a new instance its contents and its slots."""
    calls: list[tuple[Any, ...]] = []
    if issubclass(base, dict):
        calls += [(defaultdict.__init__, value.default_factory)] if base is defaultdict else []
        setter = OrderedDict.__setitem__ if base is OrderedDict else dict.__setitem__
        calls += [(setter, key, dict.__getitem__(value, key)) for key in base.__iter__(value)]
    elif base in (list, set, deque):
        calls += [(base.__init__, list(base.__iter__(value)), *([value.maxlen] if base is deque else []))]
    elif issubclass(base, BaseException):
        calls += [(base.__init__, *value.args)]
        calls += [
            (BaseException.__setattr__, name, getattr(value, name))
            for name in ("__cause__", "__context__", "__suppress_context__", "__traceback__")
        ]
    for cls in type(value).__mro__:
        for slot in vars(cls).values() if "__slots__" in vars(cls) else ():
            if type(slot) is MemberDescriptorType and (item := peek(slot, value)) is not MISSING:
                calls.append((MethodType(type(slot).__set__, slot), item))
    return calls


_UNCHANGING = (operator.attrgetter, operator.itemgetter, re.Match, Scope)
_SAMPLES: tuple[Any, ...] = ([], (), "", "é", b"", range(0), range(1 << 64), set())
_BUILDERS: dict[type, Callable[[Builder, Any], str]] = {
    Proxy: _tensor,
    Expression: lambda build, value: value.code,
    Later: lambda build, value: build.assign(value, build.call(value.function, value.args), value.function.__name__),
    Adapter: lambda build, adapter: build(adapter.value),
    torch.SymInt: _size,
    tuple: _tuple,
    list: _list,
    dict: _dict,
    frozenset: lambda build, value: build.call(frozenset, [tuple(value)]),
    torch.Size: lambda build, value: build.call(torch.Size, [tuple(value)]),
    slice: lambda build, value: build.call(slice, (value.start, value.stop, value.step)),
    super: lambda build, value: build.call(super, (value.__thisclass__, value.__self__)),
    TracebackType: lambda build, tb: build.call(TracebackType, (tb.tb_next, tb.tb_frame, tb.tb_lasti, tb.tb_lineno)),
    FrameType: _frame,
    MethodType: _method,
    CellType: _cell,
    FunctionType: _function,
    Generator: _generator,
    **dict.fromkeys(containers.VIEWS, _view),
    **dict.fromkeys(
        [type(walk(view)) for view in containers.SAMPLE_VIEWS for walk in (iter, reversed)], _dict_iterator
    ),
    **dict.fromkeys(
        [zip, enumerate, map, filter, reversed, type(reversed([])), *(type(iter(s)) for s in _SAMPLES)], _reducible
    ),
}
