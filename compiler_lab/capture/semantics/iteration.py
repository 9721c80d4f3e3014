"""Iterators.

Those that captured code makes are real ones, such as a `zip` over two lists of proxies. Where one must call
the program's code, it is given an adapter that calls back into the interpreter. An iterator from outside
cannot be advanced without changing it, so CPython does that, at a break.
"""

from __future__ import annotations

import itertools
import operator
from dataclasses import dataclass
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.interpreting import polyfills
from compiler_lab.capture.interpreting.generators import Generator
from compiler_lab.capture.interpreting.outside import MOST_ITEMS
from compiler_lab.capture.interpreting.values import C_METHODS, DONE, MISSING, UNHANDLED, Raised
from compiler_lab.capture.semantics import attributes, data
from compiler_lab.capture.semantics.registry import handles

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter


@dataclass(eq=False)
class Adapter:
    """Lets a built-in call, or draw from, a value that only the interpreter may touch."""

    vm: Interpreter
    value: Any
    is_test: bool = False  # The built-in wants only the truth of what the function returns.

    def __call__(self, *args: Any) -> Any:
        result = self.vm.call(self.value, *args)
        return self.vm.truth(result) if self.is_test else result

    def __iter__(self) -> Adapter:
        return self

    def __next__(self) -> Any:
        if (item := advance(self.vm, self.value, DONE)) is DONE:
            raise StopIteration
        return item


@handles(iter)
def iterate(vm: Interpreter, value: Any, *sentinel: Any) -> Any:
    if sentinel:
        return vm.dispatch(polyfills.call_until, value, *sentinel)
    if (method := attributes.special(vm, value, "__iter__")) not in (MISSING, None):
        return vm.dispatch(method)
    if method is None or attributes.lookup(vm, vm.type_of(value), "__getitem__") is MISSING:
        raise Raised(TypeError(f"{vm.type_of(value).__name__!r} object is not iterable"))
    return vm.dispatch(polyfills.iterate_by_index, value)


@handles(next)
def advance(vm: Interpreter, iterator: Any, *default: Any) -> Any:
    if (method := attributes.special(vm, iterator, "__next__")) is MISSING:
        raise Raised(TypeError(f"{vm.type_of(iterator).__name__!r} object is not an iterator"))
    try:
        return vm.call(method)
    except Raised as raised:
        if default and isinstance(raised.exception, StopIteration):
            return default[0]
        raise


def advance_builtin(vm: Interpreter, iterator: Any) -> Any:
    """A `__next__` that is written in C."""
    if (record := vm.outside.record(iterator)) is not None:
        reason = f"This takes the next item of a {type(iterator).__name__} that was made outside the captured code."
        resumed = record.source in vm.loop_iterators
        raise Unsupported(reason, "Pass a list instead of an iterator.", "quiet" if resumed else "break")
    if type(iterator) is Generator:
        return iterator.resume(None)
    try:
        return next(iterator)
    except Exception as error:
        raise Raised(error) from None


def native_iterator(vm: Interpreter, value: Any) -> Any:
    """An iterator over `value` that a built-in may advance."""
    iterator = vm.call(iter, value)
    ours = type(iterator) is Generator or type(getattr(type(iterator), "__next__", None)) in C_METHODS
    return iterator if ours and vm.outside.record(iterator) is None else Adapter(vm, iterator)


def items(vm: Interpreter, value: Any) -> list[Any]:
    """All that iterating over `value` gives."""
    if type(value) is tuple or type(value) is list:
        return list(vm.outside.contents(value))
    iterator = native_iterator(vm, value)
    try:
        found = list(itertools.islice(iterator, MOST_ITEMS + 1))
    except Exception as error:
        raise Raised(error) from None
    if len(found) > MOST_ITEMS:
        raise Unsupported(f"This goes through more than {MOST_ITEMS:,} items, too many to unroll.")
    return found


@handles(reversed)
def _reversed(vm: Interpreter, value: Any) -> Any:
    if (method := attributes.special(vm, value, "__reversed__")) not in (MISSING, None):
        return vm.dispatch(method)
    if attributes.lookup(vm, vm.type_of(value), "__getitem__") is MISSING or method is None:
        raise Raised(TypeError(f"{vm.type_of(value).__name__!r} object is not reversible"))
    if type(value) is tuple:
        return vm.native(reversed, value)
    return vm.dispatch(polyfills.iterate_backwards, value, vm.call(len, value))


# Built-in iterators over other iterators. A letter says what each argument is, and the last one repeats:
# an iterable, a function, a test, a number, or any value.
_PREPARE = {
    "i": native_iterator,
    "f": lambda vm, function: Adapter(vm, function),
    "t": lambda vm, test: Adapter(vm, bool if test is None else test, is_test=True),
    "n": lambda vm, number: None if number is None else data.as_index(vm, number),
    "v": lambda vm, value: value,
}
_KEYWORDS = {
    "start": "n",
    "step": "n",
    "repeat": "n",
    "times": "n",
    "r": "n",
    "strict": "n",
    "fillvalue": "v",
    "initial": "v",
}
_COMBINATORS: dict[Any, str] = {
    zip: "i",
    enumerate: "in",
    map: "fi",
    filter: "ti",
    itertools.chain: "i",
    itertools.combinations: "in",
    itertools.combinations_with_replacement: "in",
    itertools.count: "n",
    itertools.cycle: "i",
    itertools.dropwhile: "ti",
    itertools.filterfalse: "ti",
    itertools.islice: "in",
    itertools.pairwise: "i",
    itertools.permutations: "in",
    itertools.product: "i",
    itertools.repeat: "vn",
    itertools.takewhile: "ti",
    itertools.tee: "in",
    itertools.zip_longest: "i",
    **({itertools.batched: "in"} if hasattr(itertools, "batched") else {}),
}


def _combinator(function: Any, letters: str) -> None:
    @handles(function)
    def combine(vm: Interpreter, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.keys() <= _KEYWORDS.keys():
            return UNHANDLED
        prepared = [_PREPARE[letters[min(position, len(letters) - 1)]](vm, arg) for position, arg in enumerate(args)]
        return vm.native(function, *prepared, **{key: _PREPARE[_KEYWORDS[key]](vm, arg) for key, arg in kwargs.items()})


for _function, _letters in _COMBINATORS.items():
    _combinator(_function, _letters)


@handles(itertools.accumulate)
def _accumulate(vm: Interpreter, values: Any, func: Any = None, *, initial: Any = None) -> Any:
    return vm.native(
        itertools.accumulate, native_iterator(vm, values), Adapter(vm, func or operator.add), initial=initial
    )


@handles(itertools.groupby)
def _groupby(vm: Interpreter, values: Any, key: Any = None) -> Any:
    def group_of(item: Any) -> Any:
        return data.as_key(vm, item if key is None else vm.call(key, item))

    return vm.native(itertools.groupby, native_iterator(vm, values), group_of)


# Generators.


@handles(GeneratorType.send)
def _send(vm: Interpreter, generator: Any, value: Any) -> Any:
    return generator.resume(value) if type(generator) is Generator else UNHANDLED


@handles(GeneratorType.throw)
def _throw(vm: Interpreter, generator: Any, error: Any, value: Any = None, traceback: Any = None) -> Any:
    if type(generator) is not Generator or generator.delegates:
        return UNHANDLED
    if issubclass(type(error), type):
        error = value if issubclass(type(value), error) else vm.call(error, *([] if value is None else [value]))
    return generator.resume(None, error)


@handles(GeneratorType.close)
def _close(vm: Interpreter, generator: Any) -> Any:
    if type(generator) is not Generator:
        return UNHANDLED
    error: BaseException = GeneratorExit()
    if generator.delegates and (close := vm.call(getattr, generator.frame.stack[-1], "close", None)) is not None:
        try:
            vm.call(close)
        except Raised as raised:
            error = raised.exception
    try:
        generator.resume(None, error)
    except Raised as raised:
        if isinstance(raised.exception, GeneratorExit | StopIteration):
            return None
        raise
    raise Raised(RuntimeError("generator ignored GeneratorExit"))
