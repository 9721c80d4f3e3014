"""The world outside the captured code: everything that existed before the segment began.

The interpreter holds outside objects as they are, and this table remembers where each came from. Capture
never changes one. A read adds a guard. A write goes to an overlay, which later reads see, and to a log of
effects, which the rewritten code replays in order.

    config.scale     guards type(config) and config.scale == 2.0
    log.append(y)    logs the effect list.append(log, y), and guards nothing about what the list holds
"""

from __future__ import annotations

import gc
import operator
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import (
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from compiler_lab.capture import limits
from compiler_lab.capture.breaks import Unsupported, is_library
from compiler_lab.capture.guarding.guards import DISTINCT, EQUALS, HAS, IS, LACKS, LENGTH, MATCHES, TYPE
from compiler_lab.capture.guarding.sources import CellLabel, Source, spell
from compiler_lab.capture.interpreting.values import (
    BUILTINS,
    C_METHODS,
    MISSING,
    NUMPY_REALS,
    Varying,
    is_constant,
    is_immutable_type,
    is_literal,
    is_static,
    same,
)

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.frames import Site
    from compiler_lab.capture.interpreting.interpreter import Interpreter

CONTAINERS = (OrderedDict, defaultdict, dict, list, set, deque, MappingProxyType)
MOST_ITEMS = 20_000  # In a container that is read whole.
VARIES = object()  # In `Point.seen`, for a value that has been seen to change.


class Effect(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None = None
    site: Site | None = None  # For calls that look at their caller, as logging does.


@dataclass(slots=True, eq=False)
class Record:
    """One outside object, and the overlay on it."""

    value: Any
    source: Source
    entries: dict[Any, Any] = field(default_factory=dict)  # A dictionary's keys that were read or written.
    fields: dict[str, Any] = field(default_factory=dict)  # Slots and other fields, likewise.
    shadow: Any = None  # A copy of the container, once it has been read whole.
    pending: list[Effect] = field(default_factory=list)  # The writes made before that.
    order: tuple[Any, ...] = ()  # Of a set's items.
    written: bool = False
    is_followed: bool = False  # Its items that have clean-up are, since a write may drop them.

    def appended(self) -> list[Any]:
        """What has been added to a list that has no shadow yet. No other write to a list is left pending."""
        return [
            item
            for effect in self.pending
            for item in (effect.args if effect.function is list.append else effect.args[0])
        ]


def container_base(cls: type) -> Any:
    return next((base for base in CONTAINERS if issubclass(cls, base)), None)


def peek(descriptor: Any, owner: Any) -> Any:
    """A field of a built-in object, or MISSING if it is empty."""
    try:
        return descriptor.__get__(owner, type(owner))
    except (AttributeError, ValueError):
        return MISSING


class Outside:
    def __init__(self, vm: Interpreter) -> None:
        self.vm, self.guards = vm, vm.guards
        self.records: dict[int, Record] = {}
        self.effects: list[Effect] = []
        self.before_graph: list[Effect] = []  # Calls that the program cannot observe, and that need no undoing.
        self.cache_hits: list[tuple[Any, ...]] = []  # Calls of cached functions, which nothing has to wait for.
        self.first_calls: list[tuple[list[Effect], list[Effect]]] = []  # Of those, after the effects that come sooner.
        self.compared: set[type] = set()  # Types whose instances were told apart by identity.
        self.wrote_entries = False  # To any outside dictionary.
        self.user_wrote = False  # The user's own code has, and not only a library's.
        self.undoes_writes = False  # The program sets entries for a while, as `functional_call` does with weights.
        self.overlay_reads = 0  # Of objects that have been written to.
        self._values: dict[Source, Any] = {}
        self._class_dicts: dict[type, Any] = {}

    # Values.

    def read(self, value: Any, source: Source) -> Any:
        """What the interpreter holds for `value`, which was found at `source`."""
        if source not in self._values:
            self._values[source] = self._admit(value, source)
        return self._values[source]

    def _admit(self, value: Any, source: Source) -> Any:
        kind = type(value)
        if is_literal(value) or kind is slice or kind is frozenset:
            if (kind is int or kind is float or kind is str or kind in NUMPY_REALS) and self.varies(value, source):
                self.guards.add(TYPE, source, kind)
                return Varying(value, source)
            if is_constant(value):
                self.guards.add(IS if value is None or kind is bool else EQUALS, source, value)
                return value
        if is_static(value):
            self.guards.add(IS, source, value)
            return self.adopt(value)
        if issubclass(kind, tuple):
            return self._admit_tuple(value, source)
        if (record := self.records.get(id(value))) is not None:
            self.guards.add(IS, source, record.source)
            return self.vm.inputs.proxy_for(value)
        self.guards.add(TYPE, source, kind)
        if kind is MethodType or kind in BUILTINS or kind is MethodWrapperType:
            return self._admit_method(value, source)
        if kind is slice:
            return slice(
                *(self.read(getattr(value, part), source.attribute(part)) for part in ("start", "stop", "step"))
            )
        self.records[id(value)] = Record(value, source)
        if issubclass(kind, int | float | str | bytes | frozenset):
            self.guards.add(IS, source, value)
        return self.vm.inputs.admit(value, source) if issubclass(kind, torch.Tensor) else value

    def varies(self, value: Any, source: Source) -> bool:
        seen = self.vm.point.seen
        if self.vm.counters.in_a_step and any(
            isinstance(x, float) for x in (value if type(value) is tuple else [value])
        ):
            seen[source.label] = VARIES  # A schedule may change any of an optimizer's settings.
        before = seen.setdefault(source.label, value)
        if before is not VARIES and type(before) is type(value) and not same(before, value):
            seen[source.label] = before = VARIES
        return before is VARIES

    def _admit_tuple(self, value: tuple[Any, ...], source: Source) -> Any:
        kind, length = type(value), tuple.__len__(value)
        if is_constant(value) and not self.varies(value, source):
            self.guards.add(EQUALS, source, value)
            return value
        if length > limits.MOST_ITEMS:
            reason = f"{source.label} is longer than the limit of {limits.MOST_ITEMS:,} items in a tuple."
            raise Unsupported(reason, "Keep the items in one tensor, or in a list.", "abandon")
        self.guards.add(TYPE, source, kind)
        self.guards.add(LENGTH, source, length)
        getter = None if kind.__getitem__ is tuple.__getitem__ else tuple.__getitem__
        sources = [source.item(index, getter) for index in range(length)]
        if self.vm.point.seen.get(source.label) is VARIES:
            self.vm.point.seen.update((item.label, VARIES) for item in sources)
        items = [self.read(item, where) for item, where in zip(tuple.__iter__(value), sources, strict=True)]
        if kind is torch.Size:
            return torch.Size([self.vm.sizes.as_size(item) for item in items])
        if not hasattr(kind, "n_fields"):
            copy = tuple.__new__(kind, items)
        else:  # A named tuple that is written in C. Some, such as `sys.version_info`, cannot be made.
            copy = value if all(map(operator.is_, items, value)) else kind(items)
        if items:
            self.records[id(copy)] = Record(value, source, shadow=copy)
        return copy

    def _admit_method(self, method: Any, source: Source) -> Any:
        if type(method) is MethodType:
            function = self.read(method.__func__, source.attribute("__func__"))
        else:
            function = getattr(type(method.__self__), method.__name__, MISSING)
            if type(function) not in C_METHODS or peek(function, method.__self__) != method:
                self.records[id(method)] = Record(method, source)
                return method
            self.guards.add(MATCHES, source.attribute("__name__"), method.__name__)
        return MethodType(function, self.read(method.__self__, source.attribute("__self__")))

    def adopt(self, value: Any, label: str | None = None, prefix: str | None = None) -> Any:
        """Count `value` as an outside object that is the same one in every call."""
        if id(value) not in self.records:
            self.records[id(value)] = Record(value, Source.constant(value, label, prefix))
        return value

    def globals(self, namespace: dict[str, Any]) -> dict[str, Any]:
        """A function's globals. Their items go by their bare names."""
        if id(namespace) not in self.records:
            name = namespace.get("__name__", "__main__")
            self.adopt(namespace, "globals()" if name == "__main__" else f"vars({name})", "")
        return namespace

    def record(self, value: Any) -> Record | None:
        """None for an object that the captured code made itself."""
        if id(value) not in self.records and is_static(value):
            self.adopt(value)
        return self.records.get(id(value))

    def fix_identity(self, value: Any) -> None:
        """Guard that an outside object is this very one."""
        if (record := self.records.get(id(value))) and not record.source.is_constant:
            self.guards.add(IS, record.source, value)

    def query(self, function: Any, *args: Any, label: str | None = None) -> Any:
        """The result of a call that changes nothing. The guards call it again."""
        operands = [record.source if (record := self.records.get(id(arg))) else arg for arg in args]
        source = self.record(self.adopt(function)).source  # type: ignore[union-attr]
        label = label or f"{source.label}({', '.join(map(spell, operands))})"
        source = source.called(label, *operands)
        if source not in self._values:
            real = [record.value if (record := self.records.get(id(arg))) else arg for arg in args]
            self.read(self.vm.native(function, *real), source)
        return self._values[source]

    # Namespaces and fields.

    def namespace(self, owner: Any) -> Any:
        """The dictionary that holds the attributes of `owner`."""
        if issubclass(type(owner), type):
            if owner not in self._class_dicts:
                name = type.__getattribute__(owner, "__name__")
                found = type.__getattribute__(owner, "__dict__")
                self._class_dicts[owner] = self.adopt(found, f"vars({name})", f"{name}.")
            return self._class_dicts[owner]
        record = self.record(owner)
        is_local = issubclass(type(owner), threading.local)
        found = (threading.local if is_local else object).__getattribute__(
            record.value if record else owner, "__dict__"
        )
        if record is None or (id(found) in self.records and "__dict__" in record.fields):
            return found
        if issubclass(type(owner), ModuleType):
            name = found.get("__name__")
            return self.adopt(found, f"vars({name})", f"{name}.")
        source = record.source.namespace(type(type(owner).__getattribute__) in C_METHODS)
        if (known := self.records.setdefault(id(found), Record(found, source))).source is not source:
            self.guards.add(IS, source, known.source)
        record.fields["__dict__"] = found
        return found

    def field(self, owner: Any, descriptor: Any) -> Any:
        """A slot or a built-in field, such as a cell's contents, or MISSING."""
        name = descriptor.__name__
        if (record := self.record(owner)) is None:
            return peek(descriptor, owner)
        self.overlay_reads += record.written
        if name not in record.fields:
            value, label = peek(descriptor, record.value), f"{record.source.label}.{name}"
            if isinstance(record.source.label, CellLabel):
                label = record.source.label.variable
            if value is not MISSING and is_immutable_type(type(owner)) and name.isidentifier():
                source = record.source.attribute(name, label)
            else:
                source = record.source.within("{2}({1}, {0})", label, descriptor, peek)
            record.fields[name] = self.read(value, source)
        return record.fields[name]

    def set_field(self, owner: Any, descriptor: Any, value: Any) -> None:
        """MISSING deletes the field."""
        write, args = type(descriptor).__set__, (descriptor, owner, value)
        if value is MISSING:
            write, args = type(descriptor).__delete__, args[:2]  # type: ignore[assignment]
        if (record := self.record(owner)) is None:
            self.vm.native(write, *args)
            return
        self.vm.dropping.follow_if_needed([peek(descriptor, record.value)])
        record.fields[descriptor.__name__] = value
        self._note_write(record)
        self.effects.append(Effect(write, args))

    # Containers.

    def entry(self, mapping: Any, key: Any) -> Any:
        """What a dictionary holds under a key, or MISSING. Only that key is guarded."""
        record = self.records.get(id(mapping))
        if record is not None and record.shadow is None and (type(key) is str or is_constant(key)):
            self.overlay_reads += record.written
            if key not in record.entries:
                record.entries[key] = self._read_entry(record, key)
            return record.entries[key]
        contents = self.contents(mapping)
        return contents.get(key, MISSING) if type(contents) is MappingProxyType else dict.get(contents, key, MISSING)

    def has_entry(self, mapping: Any, key: Any) -> bool:
        """As `entry`, with no guard on the value."""
        record = self.records.get(id(mapping))
        if record is None or record.shadow is not None or type(mapping) is not dict or not is_constant(key):
            return self.entry(mapping, key) is not MISSING
        if key in record.entries:
            return record.entries[key] is not MISSING
        self.guards.add(HAS if key in mapping else LACKS, record.source, key)
        record.entries.setdefault(MISSING, MISSING)
        return key in mapping

    def _read_entry(self, record: Record, key: Any) -> Any:
        mapping, source = record.value, record.source
        if type(mapping) in (dict, OrderedDict, MappingProxyType):
            if key in mapping:
                return self.read(mapping[key], source.item(key))
            self.guards.add(LACKS, source, key)
            return MISSING
        present = dict.__contains__(mapping, key)
        self.guards.add(HAS if present else LACKS, source.passed_to(dict.keys, source.label), key)
        return self.read(dict.get(mapping, key), source.item(key, dict.get)) if present else MISSING

    def set_entry(self, mapping: Any, key: Any, value: Any, effect: Effect | None = None) -> None:
        """MISSING deletes the key, which must be there. `effect` says how to replay a write that is unusual."""
        base = OrderedDict if isinstance(mapping, OrderedDict) else dict
        write, args = (base.__delitem__, (key,)) if value is MISSING else (base.__setitem__, (key, value))
        record = self.records.get(id(mapping))
        if record is not None and record.shadow is None and is_constant(key):
            if effect is None and isinstance(value, torch.Tensor) and record.entries.get(key) is value:
                return  # It puts back what it has read.
            record.entries[key] = value
            record.pending.append(Effect(write, args))
        else:
            write(self.contents(mapping), *args)
        if record is not None:
            if isinstance(record.value, dict) and is_constant(key):
                self.vm.dropping.follow_if_needed([dict.get(record.value, key)])
                if (value is None or value is MISSING) and not is_library(self.vm.site().span.filename):
                    # This is how a program lets go of something, which in another call may have clean-up.
                    source = record.source.passed_to(_cleans_up, f"has_clean_up({record.source.item(key)})", key)
                    self.guards.add(IS, source, _cleans_up(record.value, key))
            self.wrote_entries = True
            self._note_write(record)
            self.effects.append(effect or Effect(write, (mapping, *args)))

    def drop_undone_writes(self) -> None:
        """Those to an entry that ends as it began. What it held in between then need not leave the graph."""
        writes: dict[tuple[int, Any], list[Effect]] = defaultdict(list)
        otherwise_changed = set()
        for effect in self.effects:
            if effect.function in (dict.__setitem__, OrderedDict.__setitem__) and type(effect.args[1]) is str:
                writes[id(self.record(effect.args[0])), effect.args[1]].append(effect)
            elif effect.args:
                otherwise_changed.add(id(self.records.get(id(effect.args[0]))))
        undone: set[int] = set()
        for (owner, key), effects in writes.items():
            mapping, _, last = effects[-1].args
            record = self.records[id(mapping)]
            if owner not in otherwise_changed and record.source.item(key) in self._values:
                undone.update(map(id, effects) if self._values[record.source.item(key)] is last else ())
        self.effects = [effect for effect in self.effects if id(effect) not in undone]

    def length(self, container: Any) -> int:
        record = self.records.get(id(container))
        base = container_base(type(container))
        if record is None or record.shadow is not None or record.pending:
            return int(base.__len__(self.contents(container)))
        if type(container) is base:
            self.guards.add(LENGTH, record.source, len(container))
        else:
            source = record.source.passed_to(base.__len__, f"len({record.source})")
            self.guards.add(MATCHES, source, base.__len__(container))
        record.entries.setdefault(MISSING, MISSING)  # Its size was read, so a write to any key would matter.
        return int(base.__len__(container))

    def size(self, container: Any) -> Any:
        """As `length`, but one that keeps changing is left free."""
        record = self.records.get(id(container))
        if record is None or record.shadow is not None or type(container) not in CONTAINERS:
            return self.length(container)
        if record.pending and type(container) is not list:
            return self.length(container)
        record.entries.setdefault(MISSING, MISSING)
        size = self.read(len(container), record.source.passed_to(len, f"len({record.source})"))
        return self.vm.call(operator.add, size, len(record.appended())) if record.pending else size

    def contents(self, container: Any) -> Any:
        """A container that is safe to use natively: itself if it is ours, and otherwise its shadow."""
        if (record := self.records.get(id(container))) is None or type(container) is frozenset:
            return container
        self.overlay_reads += record.written
        if record.shadow is None:
            pending, record.pending = record.pending, []
            if self.length(container) > MOST_ITEMS:
                raise Unsupported(f"{record.source} has more than {MOST_ITEMS:,} items, too many to guard one by one.")
            record.shadow = self._copy(record, container_base(type(container)))
            self.records[id(record.shadow)] = record
            for effect in pending:
                effect.function(record.shadow, *effect.args)
        return record.shadow

    def _copy(self, record: Record, base: Any) -> Any:
        container, source = record.value, record.source
        if base is list or base is deque:
            getter = None if type(container) is base else base.__getitem__
            items = [self.read(item, source.item(index, getter)) for index, item in enumerate(base.__iter__(container))]
            return items if base is list else deque(items, self.field(container, deque.maxlen))
        keys = tuple(base.__iter__(container))
        listed = source.within("tuple({1}({0}))", f"tuple({source})", base.__iter__)
        if is_constant(keys):
            self.guards.add(EQUALS, listed, keys)
            pairs = ((key, self._read_entry(record, key)) for key in keys)
        else:
            keys = tuple(self.vm.sizes.fix(key) for key in self.read(keys, listed))
            if base is not set:
                values = source.within("tuple({1}({0}))", f"tuple({source}.values())", base.values)
                pairs = zip(keys, self.read(tuple(base.values(container)), values), strict=True)  # type: ignore[assignment]
            self.compared.update(map(self.vm.type_of, keys))
        record.order = keys
        return set(keys) if base is set else OrderedDict(pairs) if base is OrderedDict else dict(pairs)

    def log_write(self, container: Any, method: Any, *args: Any) -> None:
        """Note that `method` was, or is to be, applied to an outside container's shadow."""
        if (record := self.records.get(id(container))) is not None:
            if record.shadow is not None and not record.is_followed:
                self.vm.dropping.follow_if_needed(gc.get_referents(record.value))
                record.is_followed = True
            self._note_write(record)
            self.effects.append(Effect(method, (container, *args)))
            if record.shadow is None:
                record.pending.append(Effect(method, args))

    def _note_write(self, record: Record) -> None:
        record.written = True
        self.user_wrote = self.user_wrote or not is_library(self.vm.site().span.filename)

    # Aliasing.

    def is_seen_by(self, other: Outside) -> bool:
        """Whether another interpreter has read what this one has written, and so has read it too soon."""
        written = {id(record.value): record for record in self.records.values() if record.written}
        for reader in other.records.values():
            if writer := written.get(id(reader.value)):
                keys = [write.args[0] for write in writer.pending] if isinstance(writer.value, dict) else []
                if _may_see(reader, writer, keys):
                    return True
        return False

    def guard_distinct(self) -> None:
        """Objects that were different ones must stay so, wherever it would matter if they were the same."""
        groups: dict[Any, list[Record]] = defaultdict(list)
        for record in dict.fromkeys(self.records.values()):
            if not isinstance(record.value, tuple | MappingProxyType) and not is_static(record.value):
                groups[torch.Tensor if isinstance(record.value, torch.Tensor) else type(record.value)].append(record)
        for kind, records in groups.items():
            if kind is not torch.Tensor and kind not in self.compared:
                written = [record for record in records if record.written]
                records = [
                    record for record in records if any(_may_see(record, other, other.entries) for other in written)
                ]
            if len(records) > 1 and any(not record.source.is_constant for record in records):
                labels = [record.source.label for record in records]
                label = ", ".join(labels if len(labels) < 5 else [*labels[:3], f"and {len(labels) - 3} more"])
                code = f"({''.join(f'{{{position}}},' for position in range(len(records)))})"
                self.guards.add(DISTINCT, Source.formula(code, tuple(r.source for r in records), label), len(records))


def _cleans_up(mapping: dict[Any, Any], key: Any) -> bool:
    return hasattr(type(dict.get(mapping, key)), "__del__")


def _may_see(reader: Record, writer: Record, keys: Iterable[Any]) -> bool:
    """Whether `reader` would have noticed the writes to `writer`, had they been one object."""
    if reader is writer or not isinstance(reader.value, dict) or writer.shadow is not None or writer.fields:
        return True
    return MISSING in reader.entries or not reader.entries.keys().isdisjoint(keys)
