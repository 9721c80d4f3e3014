"""Each piece of the language is captured in one graph, and still agrees with eager when a break falls inside it."""

import abc
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import inspect
import itertools
import math
import operator
import re
import threading
import types
import typing

import numpy as np
import pytest
import torch

import compiler_lab as lab
from tests.capture.support import agrees, compiled, graphs, ramp
from tests.programs.cases import same

PROGRAMS = []
SCALE = contextvars.ContextVar("scale", default=2)
LOCK = threading.Lock()
LOCAL = threading.local()


def program(function):
    """A function of a tensor and of `pause`, which either does nothing or breaks the graph."""
    PROGRAMS.append(function)
    return function


class Colour(enum.Enum):
    RED = 1
    BLUE = 2

    def shade(self):
        return self.value * 10


class Kind(enum.StrEnum):
    SUM = "sum"


class Flags(enum.IntEnum):
    TWO = 2


@dataclasses.dataclass
class Settings:
    gain: float = 2.0
    history: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.half = self.gain / 2


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: torch.Tensor
    tag: str = "t"


class Pair(typing.NamedTuple):
    first: torch.Tensor
    second: int = 3

    def total(self):
        return self.first + self.second


class Output(collections.OrderedDict):
    def __getattr__(self, name):
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name, value):
        self[name] = value


class Counting(dict):
    def __missing__(self, key):
        return len(key)


class Doubled:
    def __set_name__(self, owner, name):
        self.name = f"_{name}"

    def __get__(self, instance, owner):
        return getattr(instance, self.name) * 2

    def __set__(self, instance, value):
        setattr(instance, self.name, value + 1)


class Base(abc.ABC):
    size = Doubled()

    def __init__(self, size):
        self.size = size

    @abc.abstractmethod
    def apply(self, x):
        return x + self.size

    @classmethod
    def make(cls, size):
        return cls(size)

    @staticmethod
    def unit():
        return 1


class Child(Base):
    def apply(self, x, pause=None):
        pause()
        return super().apply(x) * self.unit()

    @functools.cached_property
    def cached(self):
        return self.size + 1

    @property
    def area(self):
        return self.size**2

    @area.setter
    def area(self, value):
        self.size = value


class Vector:
    __slots__ = ("data",)

    def __init__(self, data):
        self.data = data

    def __add__(self, other):
        return Vector(self.data + other.data)

    def __rmul__(self, factor):
        return Vector(factor * self.data)

    def __lt__(self, other):
        return len(self) < len(other)

    def __len__(self):
        return len(self.data)

    def __call__(self, x):
        return x * self.data

    def __contains__(self, item):
        return item == 1


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs) + len(inspect.signature(function).parameters)

    return wrapper


@logged
def affine(x, /, gain=2, *rest, shift=1, **extra):
    return x * gain + shift + len(rest) + len(extra)


@functools.lru_cache
def table(size, *, step=1):
    return torch.arange(0, size * step, step)


@functools.singledispatch
def weight(value):
    return 1


weight.register(int, lambda value: value)


@contextlib.contextmanager
def recording(log):
    log.append("in")
    try:
        yield len(log)
    except KeyError:
        log.append("caught")
    finally:
        log.append("out")


@program
def closures(x, pause):
    total = x

    def add(step, times=2):
        nonlocal total
        pause()
        total = total + step * times

    adders = [lambda v, k=k: v + k for k in range(3)]
    late = [lambda: k for k in range(3)]  # noqa: B023
    add(1)
    add(2, times=3)
    return total, [adder(x) for adder in adders], [each() for each in late]


@program
def arguments_and_decorators(x, pause):
    options = {"shift": 3, "other": None}
    pause()
    return affine(x), affine(x, 3, *[4, 5], **options), affine.__name__, functools.partial(affine, gain=5)(x, shift=0)


@program
def comprehensions(x, pause):
    rows = [x * i + j for i in range(2) for j in range(2) if pause() is None]
    return rows, {name: x + len(name) for name in ("a", "bc")}, sorted({n % 3 for n in range(7)}), [*(r for r in rows)]


@program
def generators(x, pause):
    def running(total):
        while True:
            total = total + (yield total)

    def nested():
        result = yield from inner()
        yield result

    def inner():
        yield x
        return x * 2

    sums, chain = running(x), nested()
    seen = [next(sums), sums.send(1), next(chain)]
    pause()
    seen += [sums.send(2), *chain, next(chain, None)]
    sums.close()
    return seen


@program
def iteration_tools(x, pause):
    seen = []
    for i, (a, b) in enumerate(zip(itertools.count(1), itertools.chain([x], (x * 2,)), strict=False), start=5):
        pause()
        seen.append(b * a + i)
    for key, value in reversed({"a": 1, "b": 2}.items()):
        pause()
        seen.append((key, value))
    seen += itertools.accumulate([x, x, x])
    seen += [list(group) for _, group in itertools.groupby([1, 1, 2], lambda n: n + 1)]
    seen += [*itertools.product(range(2), "ab"), *itertools.pairwise(range(3)), *filter(None, [0, 3])]
    return seen, list(itertools.chain.from_iterable(map(lambda n: [n] * n, (1, 2))))  # noqa: C417


@program
def builtin_functions(x, pause):
    parts = [x[:1], x, x[:2]]
    pause()
    return (
        (
            max(parts, key=len),
            sorted(parts, key=len, reverse=True),
            sum(parts[:2]),
            functools.reduce(operator.mul, [x, x]),
        ),
        (any(len(p) > 2 for p in parts), all([]), divmod(7, 2), round(2.5), math.prod(x.shape), abs(-x), math.sqrt(4)),
        (
            operator.itemgetter(1, 0)(parts),
            operator.attrgetter("shape")(x),
            callable(len),
            isinstance(x, int | torch.Tensor),
        ),
        (re.sub("a+", "b", "caat"), float(np.sqrt(16)), x * np.float32(2), int(np.prod([2, 3]))),
    )


@program
def records(x, pause):
    settings, pair, frozen = Settings(gain=3.0), Pair(x + 1), Frozen(x * 2)
    settings.history.append(pair._replace(second=4))
    pause()
    other = dataclasses.replace(settings, gain=5.0)
    names = [field.name for field in dataclasses.fields(frozen)]
    space = types.SimpleNamespace(a=frozen.value)
    return pair.total() * settings.half, other.half, settings.history[0], names, space.a, settings == other


@program
def enums(x, pause):
    colour = Colour(2)
    pause()
    picked = {Colour.RED: 1, Colour.BLUE: 7}[colour]
    return x * picked + colour.shade() + Flags.TWO, colour, colour.name, Colour["RED"], Kind.SUM == "sum", list(Colour)


@program
def dictionaries(x, pause):
    output, groups, queue = Output(a=x), collections.defaultdict(list), collections.deque([1, 2], maxlen=2)
    output.b = x + Counting()["four"]
    groups["k"].append(x * 2)
    queue.append(3)
    pause()
    output.move_to_end("a")
    groups["j"].append(hasattr(output, "c"))
    return output, dict(groups), list(queue), {"a": 1} | {"b": 2}, dict.fromkeys("ab"), dict(collections.Counter("aab"))


@program
def classes_and_descriptors(x, pause):
    child = Child.make(3)
    child.area = child.area + child.cached
    return child.apply(x, pause), child.cached, isinstance(child, Base), type(child).__name__, vars(child)


@program
def operators_of_ones_own(x, pause):
    vector = 2 * Vector(x) + Vector(x)
    pause()
    return vector(x), 1 in vector, bool(vector), min(vector, Vector(x[:1])).data, (x * Vector(x)).data


@program
def matching(x, pause):
    def describe(value):
        match value:
            case Pair(first, 3) if pause() is None:
                return first
            case {"scale": int(scale), **rest}:
                return x * scale + len(rest)
            case [head, *tail]:
                return head + len(tail)
            case Colour.RED | None:
                return -x
            case _:
                return x * 0

    return [describe(value) for value in (Pair(x), {"scale": 2, "z": 0}, (x, 1, 2), Colour.RED, "text")]


@program
def strings(x, pause):
    name = f"{x.shape[0]:03d}-{x.dtype!r:>15}-{Colour.RED}-{[1, 'a']}"
    pause()
    return x + len(name), name.upper().split("-"), "%s=%.1f" % ("a", 2), ",".join(str(n) for n in range(3))  # noqa: UP031


@program
def context_variables_and_locks(x, pause):
    token = SCALE.set(SCALE.get() + 1)
    try:
        pause()
        y = x * SCALE.get()
    finally:
        SCALE.reset(token)
    with LOCK:
        pause()
        y = y + getattr(LOCAL, "offset", 1)
    return y * SCALE.get(), LOCK is None


@program
def context_managers(x, pause):
    log = []
    with recording(log) as depth, contextlib.suppress(ZeroDivisionError):
        pause()
        x = x + depth
        log.append(1 // (depth - 1))
    with recording(log), contextlib.nullcontext():
        pause()
        log.append({}["missing"])
    return x, log


@program
def exceptions(x, pause):
    log = []
    try:
        try:
            pause()
            raise KeyError("inner")
        except KeyError as error:
            pause()
            raise ValueError(f"outer {error}") from error
        finally:
            pause()
            log.append("finally")
    except (TypeError, ValueError) as error:
        pause()
        log += [str(error), type(error.__cause__).__name__]
    return x + 1, log


@program
def cycles_and_copies(x, pause):
    ring = {"value": x + 1, "items": []}
    ring["items"].append(ring)
    settings = copy.deepcopy(Settings(history=[[1]]))
    pause()
    return ring["items"][0]["value"], ring["items"][0] is ring, copy.copy(settings).history


@program
def caches_and_imports(x, pause):
    import os.path
    from math import pi

    pause()
    return x * table(3) + table(3, step=2) * pi, os.path.basename("a/b"), typing.cast(int, weight(3) + weight("a"))


@program
def recursion(x, pause):
    def power(n):
        pause()
        return x if n == 1 else x * power(n - 1)

    return power(4)


@program
def loops(x, pause):
    n = 0
    while n < 5:
        n += 1
        if n == 2:
            continue
        pause()
        x = x + n
        if n == 4:
            break
    else:
        x = -x
    first, *middle, last = x
    return first, middle, last, 1 < n <= 4


@pytest.mark.parametrize("function", PROGRAMS)
def test_is_one_graph(function):
    agrees(lambda x: function(x, lambda: None), ramp(3), fullgraph=True)


@pytest.mark.parametrize("function", PROGRAMS)
def test_survives_breaks(function):
    fast = compiled(function)
    for start in (1, 2, 3):
        assert same(fast(ramp(3) * start, lab.graph_break), function(ramp(3) * start, lab.graph_break)) is None
    assert graphs(fast)
    assert not LOCK.locked()
