"""Guards: all that a segment assumes of the world, as data, and the executor that checks it.

    Guard(EQUALS, training, False)    # prints as "self.training == False"

The executor is a function made from the table below. It walks each source once, and where every guard
holds it returns the values that the rewritten code needs, which it has fetched anyway. Where there is a C
compiler, `guard_machine` does the same more quickly.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from compiler_lab.capture.guarding.sources import Source, beneath, evaluate, spell, strings_in
from compiler_lab.capture.history import Segment
from compiler_lab.capture.interpreting.values import is_static, same
from compiler_lab.ir.origin import Span


class Check(NamedTuple):
    """`test` and `text` have a hole for the value and one for what is expected. `observe` gives what is tested."""

    test: str
    text: str
    observe: Callable[[Any], Any] | None = None


TYPE = Check("type({0}) is {1}", "type({0}) is {1}", type)
IS = Check("{0} is {1}", "{0} is {1}", lambda value: value)
EQUALS = Check("{0} is {1} or {same}({0}, {1})", "{0} == {1}", lambda value: value)
MATCHES = Check("{0} == {1}", "{0} == {1}", lambda value: value)  # For values whose type is beyond doubt.
SHAPE = Check("{1} == {0}", "{0} == {1}", tuple)
LENGTH = Check("len({0}) == {1}", "len({0}) == {1}", len)
EMPTY = Check("not {0}", "{0} are empty")  # Of some items of a dictionary. What is expected is their keys.
HAS = Check("{1} in {0}", "{1} in {0}")
LACKS = Check("{1} not in {0}", "{1} not in {0}")
HOLDS = Check("{0}", "{0}")  # A condition on sizes. What is expected is the sizes as they were, for messages.
DISTINCT = Check("len(set(map(id, {0}))) == {1}", "no two of {0} are the same object")


class Guard(NamedTuple):
    check: Check
    source: Source
    expected: Any = None

    @property
    def is_about_text(self) -> bool:
        """Whether it says that a name still means the function, class or module of that name."""
        named = self.check is IS and is_static(self.expected)
        return named and self.source.key in ("__code__", spell(self.expected).rpartition(".")[2])

    @property
    def is_private(self) -> bool:
        """Whether it is on what an environment variable holds, which not even a live report shows."""
        is_text = self.check is EQUALS and type(self.expected) in (str, bytes)
        return is_text and any("environ" in strings_in(part.operands) for part in beneath([self.source]))

    def failure(self, known: dict[Source, Any]) -> Failure | None:
        """The slow way to check it. `known` is as for `evaluate`."""
        test = Source.formula(self.check.test.replace("{same}", "{2}"), (self.source, self.expected, same), "")
        try:
            if evaluate(test, known):
                return None
            parts = self.source.operands if self.check is HOLDS else ()
            return Failure(self, known[self.source], tuple(evaluate(part, known) for part in parts))
        except Exception:
            return Failure(Guard(HOLDS, Source.input(self.texts()[0])), None)

    def texts(self) -> list[str]:
        """In the user's names. A shape is spelled out size by size."""
        if self.check is SHAPE and self.expected:
            return [f"{self.source.label}[{dim}] == {size}" for dim, size in enumerate(self.expected)]
        if self.is_about_text or self.is_private:
            return [f"{self.source.label} is unchanged"]
        return [self.check.text.format(self.source.label, spell(self.expected))]


class Failure(NamedTuple):
    guard: Guard
    value: Any  # What the guard's source holds now,
    operands: tuple[Any, ...] = ()  # and the values that it is computed from.

    def __str__(self) -> str:
        guard, texts = self.guard, self.guard.texts()
        if guard.check is HOLDS and guard.expected:
            sizes = zip(guard.source.operands, guard.expected, self.operands, strict=True)
            changes = [f"{size} was {old} and is now {new}" for size, old, new in sizes if old != new]
            return f"{texts[0]} failed: {', '.join(changes)}"
        if guard.is_about_text or guard.is_private:
            return f"{guard.source.label} has been replaced"
        if guard.check.observe is None:
            return f"{texts[0]} no longer holds"
        if guard.check is SHAPE and len(self.value) == len(guard.expected):
            dim = next(dim for dim, size in enumerate(self.value) if size != guard.expected[dim])
            return f"{texts[dim]} failed: it was {guard.expected[dim]} and is now {self.value[dim]}"
        old, new = spell(guard.expected), spell(guard.check.observe(self.value))
        text = guard.check.text.format(guard.source.label, old)
        return f"{text} failed: it was {old} and is now {'another ' * (old == new)}{new}"


class Guards:
    """The guards of one segment, in the order that makes each safe to evaluate once the earlier ones hold."""

    def __init__(self) -> None:
        self._all: dict[Any, Guard] = {}
        self._stacks: list[tuple[Span, ...]] = []
        self.locate: Callable[[], tuple[Span, ...]] = tuple  # Says where capture is.

    def __iter__(self) -> Any:
        return iter(self._all.values())

    def add(self, check: Check, source: Source, expected: Any = None) -> None:
        key = (check.test, source, expected) if check is HAS or check is LACKS else (check.test, source)
        if key not in self._all:
            self._all[key] = Guard(check, source, expected)
            self._stacks.append(self.locate())

    def record(self, segment: Segment) -> None:
        """Write down what a report shows of them, once they are complete."""
        stacks: dict[str, tuple[Span, ...]] = {}
        for guard, stack in zip(self, self._stacks, strict=True):
            for text in guard.texts():
                stacks.setdefault(text, stack)
            if guard.check is HAS or guard.check is LACKS:
                segment.strings |= dict.fromkeys(strings_in(guard.expected), guard.source.prefix is not None)
            else:
                segment.strings |= {text: False for text in strings_in(guard.expected) if text not in segment.strings}
        for source in beneath(part for guard in self for part in guard[1:]):
            is_name = any(type(owner) is Source and owner.prefix is not None for owner in source.operands[:1])
            for text in strings_in(source.operands):
                segment.strings[text] = is_name or segment.strings.get(text, False)
        segment.guards, segment.guard_stacks, self.locate = list(stacks), list(stacks.values()), tuple

    def failures(self, known: dict[Source, Any]) -> Iterator[Failure]:
        """Every guard that fails, but for those on a part of something that has changed, which may not be there."""
        changed: set[Source] = set()
        for guard in self:
            if (not changed or changed.isdisjoint(beneath(guard[1:]))) and (failure := guard.failure(known)):
                if failure.guard is guard or not changed:  # Otherwise it could not be fetched, as a key has gone.
                    yield failure
                changed.add(guard.source)

    def first_failure(self, inputs: Sequence[Source], values: Sequence[Any]) -> Failure | None:
        return next(self.failures(dict(zip(inputs, values, strict=True))), None)

    def executor(self, inputs: Sequence[Source], wanted: Iterable[Source]) -> Callable[..., tuple[Any, ...] | None]:
        """A function of the inputs that returns the values of `wanted`, or None if a guard fails."""
        writer = _Writer(inputs)
        for check, source, expected in self:
            test = check.test.format(writer.name(source), writer.name(expected), same="same")
            writer.lines.append(f"if not ({test}): return")
        writer.lines.append(f"return ({''.join(f'{writer.name(source)},' for source in wanted)})")
        parameters = ",".join(writer.name(source) for source in inputs)
        body = "\n  ".join(writer.lines)
        exec(
            compile(f"def check({parameters}):\n try:\n  {body}\n except Exception: return", "<guards>", "exec"),
            writer.scope,
        )
        return writer.scope.pop("check")  # type: ignore[no-any-return]


class _Writer:
    """Gives each source a variable, assigned just before its first use. Constants stay out of the text."""

    def __init__(self, inputs: Sequence[Source]) -> None:
        self.variables = {source: f"v{position}" for position, source in enumerate(inputs)}
        self.scope: dict[str, Any] = {"same": same}
        self.lines: list[str] = []

    def name(self, operand: Any) -> str:
        if type(operand) is not Source:
            return self._constant(operand)
        if (name := self.variables.get(operand)) is None:
            text = operand.code.format(*map(self.name, operand.operands))
            name = self.variables[operand] = text if operand.is_constant else f"v{len(self.variables)}"
            if name is not text:
                self.lines.append(f"{name}={text}")
        return name

    def _constant(self, value: Any) -> str:
        name = f"c{id(value):x}"
        self.scope[name] = value
        return name
