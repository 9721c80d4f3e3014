"""The FX graph that a segment records. Each tensor operation runs on proxies, and leaves a node.

    y = torch.sin(x) + 1    ->    sin = torch.sin(x); add = sin + 1

Every node has `meta["origin"]` and `meta["example_value"]`. Parameters are placeholders like any other input.
"""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx

from compiler_lab import internals, progress
from compiler_lab.aten.subclasses import is_distributed
from compiler_lab.capture import limits
from compiler_lab.capture.breaks import Unsupported, is_library
from compiler_lab.capture.guarding.guards import IS
from compiler_lab.capture.guarding.sources import Source, without_data
from compiler_lab.capture.interpreting.values import Varying
from compiler_lab.capture.recording import overflow
from compiler_lab.capture.recording.communication import Communication
from compiler_lab.capture.recording.data_dependent import DataDependentSizes
from compiler_lab.capture.recording.sampling import Ran
from compiler_lab.internals import OpOverload
from compiler_lab.ir.data_dependent import assumptions, expect
from compiler_lab.ir.names import operation_name
from compiler_lab.ir.origin import Origin, Scope
from compiler_lab.ir.sizes import Atom, Size, hint, terms_of
from compiler_lab.ir.symbolic import TESTS, size_of, sizes_of
from compiler_lab.proxy import Proxy, ProxyMode
from compiler_lab.proxy.tensor import Meta, tensors_in
from compiler_lab.runtime.addresses import may_share_memory

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.frames import Frame
    from compiler_lab.capture.interpreting.interpreter import Interpreter
    from compiler_lab.capture.interpreting.outside import Effect
    from compiler_lab.capture.recording.transforms import Transforms

aten = torch.ops.aten

_SIZE_OPERATORS = {"//": operator.floordiv, "%": operator.mod, "min": torch.sym_min, "max": torch.sym_max}
_CAN_FAIL_ON_DATA = re.compile(
    r"index|gather|scatter|embedding|take|put|nll_loss|margin_loss|cross_entropy|ctc|linalg|cholesky|assert"
    r"|multinomial|bernoulli|poisson|normal\b|unpool|repeat_interleave|one_hot|searchsorted|histc"
)
_DIVIDES = re.compile("div|remainder|fmod")


@dataclass(eq=False)
class Input:
    example: Any  # A proxy or a symbolic size,
    value: Any  # and the real one.
    source: Source
    node: fx.Node | None = None


class Traits(NamedTuple):
    writes: tuple[tuple[int, str], ...]  # The position and name of each argument that it writes to.
    reshapes: bool
    random: bool
    can_fail: bool
    divides: bool
    communicates: bool = False


@cache
def _traits(op: OpOverload) -> Traits:
    arguments = enumerate(op._schema.arguments)
    writes = [(position, a.name) for position, a in arguments if a.alias_info and a.alias_info.is_write]
    name = op.overloadpacket.__name__
    if op.namespace == internals.COLLECTIVES:
        return Traits(tuple(writes), False, False, False, False, communicates=True)
    can_fail = op.namespace != "aten" or bool(_CAN_FAIL_ON_DATA.search(name))
    random = torch.Tag.nondeterministic_seeded in op.tags or op.namespace != "aten"
    return Traits(tuple(writes), torch.Tag.inplace_view in op.tags, random, can_fail, bool(_DIVIDES.search(name)))


def _pieces(op: OpOverload, args: tuple[Any, ...]) -> int:
    """How many tensors `op` cuts its argument into, told before any is made. Other operators count as one."""
    if op in (aten.split_with_sizes.default, aten.unsafe_split_with_sizes.default):
        return len(args[1])
    if op in (aten.split.Tensor, aten.unsafe_split.Tensor):
        x, length, dim, *_ = *args, 0
    elif op is aten.unbind.int:
        length, x, dim, *_ = 1, *args, 0
    else:
        return 1
    return hint(size_of(x.shape[dim])) // max(hint(size_of(length)), 1) if -x.ndim <= dim < x.ndim else 1


class Watcher(ProxyMode):
    """Notes what the ATen operators beneath each node do: what a transaction must be able to undo."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__(recorder.vm.sizes.env)
        self.inputs, self.guards, self.sizes = recorder.tensors, recorder.vm.guards, recorder.vm.sizes
        self.by_memory: dict[object, Input] = {}
        self.dispatched = 0
        self.made = 0  # Tensors, beneath the node that is being recorded.
        self.writes: Counter[object] = Counter()  # By `Proxy.memory`.
        self.written_before_risk: set[object] = set()
        self.frozen: dict[object, Unsupported] = {}  # Memory that an effect has yet to read, and the break to take.
        self.random_on: Counter[torch.device] = Counter()  # Where random numbers are drawn.
        self.risks = 0  # Operators that may raise, depending on values.
        self.communication = Communication(recorder.vm)
        self.data_dependent: DataDependentSizes | None = DataDependentSizes(recorder, self)
        self.transforms: Transforms | None = None  # Once the program takes a derivative, or enters a transform.

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As `with self: function(...)`, which costs ten times as much to enter."""
        if self.transforms:
            return self.transforms.call(
                lambda *args, **kwargs: self.call_as_it_is(function, args, kwargs), args, kwargs
            )
        return self.call_as_it_is(function, args, kwargs)

    def call_as_it_is(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.made = 0
        internals.push_on_torch_dispatch_stack(self)
        try:
            return function(*args, **kwargs)
        finally:
            internals.pop_torch_dispatch_stack(None)

    def before_subclass(self, op: OpOverload, args: tuple[Any, ...]) -> None:
        self.communication.note_distributed(op, [x for x in tensors_in(args) if is_distributed(x)])

    def find(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Atom:
        self.risks += 1
        self.communication.note_risk()
        return (
            self.data_dependent.symbol_for(op, args, kwargs) if self.data_dependent else super().find(op, args, kwargs)
        )

    def dispatch(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        traits = _traits(op)
        self.dispatched += 1
        self.made += _pieces(op, args)
        if limit := limits.passed(0, self.made, 0):
            advice = "Cut it into larger pieces, or reshape it and work on all of them at once."
            raise Unsupported(f"The pieces of this tensor pass {limit}.", advice)
        written = [args[position] if position < len(args) else kwargs.get(name) for position, name in traits.writes]
        if "batch_norm" in op.__name__ and len(args) > 5 and True in [arg for arg in args[5:6] if type(arg) is bool]:
            written = list(args[3:5])  # In training it updates the running statistics, and its schema does not say so.
        targets = [tensor for tensor in tensors_in(written) if isinstance(tensor, Proxy)] if written else []
        if traits.can_fail or (traits.divides and not any(t.is_floating_point() for t in tensors_in(args))):
            self.risks += 1
            self.communication.note_risk()
            self.written_before_risk.update(self.writes, (tensor.memory for tensor in targets))
        if traits.communicates:
            self.communication.note_collective()
        elif self.communication.excludes_gradients:
            self.communication.note_operands(args)
        before = [(tensor.shape, tensor.stride()) for tensor in targets]
        result = super().dispatch(op, args, kwargs)
        if self.data_dependent:
            overflow.guard_numbers(self.sizes, op, args, kwargs, result)
            self.data_dependent.sampler.log.append(Ran(op, args, kwargs, tensors_in(result), targets))
        if traits.random:
            self.random_on.update(tensor.device for tensor in tensors_in(result))
        for tensor, geometry in zip(targets, before, strict=True):
            if id(tensor) in self.inputs and (traits.reshapes or geometry != (tensor.shape, tensor.stride())):
                advice = "Use the form of the operation that returns a new tensor."
                raise Unsupported(f"{op.overloadpacket.__name__} changes the shape of an input in place.", advice)
            if tensor.memory in self.frozen:
                raise self.frozen[tensor.memory]
            if not torch.is_inference_mode_enabled() and (given := self.by_memory.get(tensor.memory)):
                self._check_writable(given)
            self.writes[tensor.memory] += 1
        return result

    def _check_writable(self, given: Input) -> None:
        self.guards.add(IS, given.source.method("is_inference"), given.value.is_inference())
        if given.value.is_inference():
            raise Unsupported("This writes to a tensor that was made in inference mode.", "", "fails")


class Recorder:
    def __init__(self, vm: Interpreter) -> None:
        self.vm = vm
        self.fx = fx.Graph()
        self.is_muted = False
        self._written = ""  # The program's operation that the next nodes spell out, if they are not its own.
        self.asked_if_compiling = False  # If so, the graph may not be what eager code runs.
        self.gate: Callable[[Any], Any] | None = None  # Inside a branch of torch.cond, each operand passes through it.
        self.scopes: dict[Scope, Effect] = {}  # The profiler's that are open, each with the call that really opens it.
        self.checkpoint = self.checkpoints = 0  # The one that is running, if any, and how many have.
        self.count = 0  # Of tensor operations.
        self.tensors: dict[int, Input] = {}  # By the proxy's id.
        self.postponed: dict[int, tuple[Any, Any]] = {}  # By a shell's id: the target and arguments of its node.
        self.placeholders: list[Input] = []
        self.mode = Watcher(self)
        self.finds: list[Atom] = []  # The sizes that the operation being run has found in values.
        self._nodes: dict[int, fx.Node] = {}  # By the proxy's id. The node's `example_value` keeps that in use.
        self._sizes: dict[Size, fx.Node] = {}
        self._holders: dict[Atom, Input | Proxy] = {}  # The input that each symbol can be read from.
        self._places: dict[Atom, tuple[str, int]] = {}

    # Inputs. One becomes a placeholder when it is first used.

    def declare_tensor(self, proxy: Proxy, tensor: torch.Tensor, source: Source) -> None:
        self.tensors[id(proxy)] = self.mode.by_memory[proxy.memory] = Input(proxy, tensor, source)

    def declare_integer(self, atom: Atom, symbol: torch.SymInt, number: Varying) -> None:
        self._holders[atom] = Input(symbol, number.value, number.source)

    def declare_size(self, atom: Atom, proxy: Proxy) -> None:
        self._holders[atom] = proxy
        for method, values in (("stride", proxy.stride()), ("size", proxy.shape)):
            if atom.expr in (sizes := sizes_of(values)):
                self._places[atom] = method, sizes.index(atom.expr)

    def _placeholder(self, given: Input) -> fx.Node:
        if given.node is None:
            last = self.placeholders[-1].node if self.placeholders else None
            with self.fx.inserting_after(last) if last else self.fx.inserting_before():
                given.node = self.fx.placeholder(self.identifier(given.source.label))
            given.node.target = given.node.name
            origin = replace(self.origin(), variable=given.source.label)
            given.node.meta.update(origin=origin, example_value=given.example)
            self.placeholders.append(given)
        return given.node

    def identifier(self, label: str) -> str:
        codes = [*(place.decoded.code for place in self.vm.point.places), *self.vm.inlined.values()]
        return identifier(without_data(label, codes))

    # Nodes.

    def origin(self) -> Origin:
        frames = self.vm.frames
        stack = self.vm.spans() or self.vm.point.spans()
        return Origin(stack, frames[-1].module if frames else "", checkpoint=self.checkpoint, scopes=tuple(self.scopes))

    def add(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any = None) -> Any:
        """`target` is a function, or the name of a method."""
        if self.is_muted:
            return None
        kind = "call_method" if isinstance(target, str) else "call_function"
        node = self.fx.create_node(kind, target, self._argument(args), self._argument(kwargs))
        origin = replace(self.origin(), operation=self._written or operation_name(target))
        node.meta.update(origin=origin, example_value=result)
        if self.checkpoint:
            node.meta["dispatched"] = self.mode.dispatched
        if len(self.fx.nodes) % 256 == 0:
            progress.reached(f"{len(self.fx.nodes)} operations captured")
        finds, self.finds = self.finds, []
        if type(result) is Proxy:
            self._nodes[id(result)] = node
        elif isinstance(result, tuple | list):
            for position, item in enumerate(result):
                if tensors_in(item):
                    self.add(operator.getitem, (node, position), {}, item)
        for symbol in finds:
            node.meta["finds"] = finds
            self._sizes.setdefault(symbol.expr, node if type(result) is torch.SymInt else self._measure(symbol, result))
        return node

    def _measure(self, symbol: Atom, result: Any) -> fx.Node:
        size = self.vm.sizes.env.wrap(symbol.expr)
        for tensor in tensors_in(result) if symbol.expr not in self._sizes else ():
            if size_of(size) == symbol.expr and symbol.expr in (shape := sizes_of(tensor.shape)):
                return self.add("size", (tensor, shape.index(symbol.expr)), {}, size)  # type: ignore[no-any-return]
        if symbol.expr not in self._sizes:
            raise self.vm.sizes.breaks[symbol]
        return self._sizes[symbol.expr]

    def item(self, tensor: Proxy, otherwise: Unsupported) -> Any:
        """The integer in `tensor`, as a size."""
        assert self.mode.data_dependent is not None
        self.vm.ambient.before_operator()
        with self.mode.data_dependent.taking_items(otherwise):
            size = self.mode.call(torch.Tensor.item, (tensor,), {})
        self.count += 1
        self.add("item", (tensor,), {}, size)
        return size

    @contextmanager
    def spelling_out(self, function: Any) -> Iterator[None]:
        """The block's nodes go by the name of what the program called, which takes several of them."""
        before, self._written = self._written, operation_name(function)
        try:
            yield
        finally:
            self._written = before

    @contextmanager
    def muted(self) -> Iterator[None]:
        """Operations run on proxies, and leave no nodes."""
        before, self.is_muted = self.is_muted, True
        yield
        self.is_muted = before

    @contextmanager
    def gated(self, gate: Callable[[Any], Any] | None) -> Iterator[None]:
        before, self.gate = self.gate, gate
        try:
            yield
        finally:
            self.gate = before

    def results(self) -> set[int]:
        """The ids of the proxies that nodes have given so far."""
        return set(self._nodes)

    def knows(self, proxy: Proxy) -> bool:
        return id(proxy) in self._nodes or id(proxy) in self.tensors or id(proxy) in self.postponed

    def memories(self) -> Iterator[object]:
        """Of all the tensors so far."""
        yield from (given.example.memory for given in self.tensors.values())
        yield from (node.meta["example_value"].memory for node in self._nodes.values())

    def _argument(self, value: Any) -> Any:
        kind = type(value)
        if kind is Proxy:
            if id(value) in self.postponed:
                self._add_postponed(value)
            return self._nodes.get(id(value)) or self._placeholder(self.tensors[id(value)])
        if kind is tuple or kind is list:
            return kind(map(self._argument, value))
        if kind is dict:
            return {key: self._argument(item) for key, item in value.items()}
        if kind is slice:
            return slice(*self._argument((value.start, value.stop, value.step)))
        return self._size(size_of(value)) if kind is torch.SymInt else value

    def _add_postponed(self, shell: Proxy) -> None:
        finds, self.finds = self.finds, []  # They are those of the node that uses it.
        self.add(*self.postponed.pop(id(shell)), {}, shell)
        self.finds = finds

    def _size(self, size: Size) -> Any:
        """Nodes that compute a symbolic size from the inputs."""
        if isinstance(size, int):
            return size
        if size not in self._sizes:
            atom, terms = size.atom, terms_of(size)
            if atom is not None and atom.kind == "symbol":
                self._sizes[size] = self._symbol(atom)
                return self._sizes[size]
            monomial, coefficient = next(iter(terms.items()))
            if atom is not None:
                function, parts = _SIZE_OPERATORS[atom.kind], atom.args
            elif len(terms) > 1:
                first = reduce(operator.mul, (factor.expr for factor in monomial), coefficient)
                function, parts = operator.add, (size - first, first)
            else:
                rest = reduce(operator.mul, (factor.expr for factor in monomial[1:]), coefficient)
                function, parts = operator.mul, (monomial[0].expr, rest)
            self._sizes[size] = self.add(function, tuple(map(self._size, parts)), {}, self.vm.sizes.env.wrap(size))
        return self._sizes[size]

    def _symbol(self, atom: Atom) -> fx.Node:
        holder = self._holders[atom]
        if isinstance(holder, Input):
            return self._placeholder(holder)
        method, dim = self._places[atom]
        return self.add(method, (holder, dim), {}, self.vm.sizes.env.wrap(atom.expr))

    def name(self, value: Any, frame: Frame, variable: str) -> None:
        """Remember what the program calls a result. The user's own name for it wins over a library's."""
        if type(value) is Proxy and not frame.hidden and (node := self._nodes.get(id(value))):
            own = not is_library(frame.decoded.code.co_filename)
            if not node.meta["origin"].variable or (own and not node.meta.get("named_by_user")):
                node.meta.update(origin=replace(node.meta["origin"], variable=variable), named_by_user=own)

    def label(self, value: Proxy | torch.SymInt) -> str:
        node = self._argument(value)
        return node.meta["origin"].variable or node.name  # type: ignore[no-any-return]

    def keep_unchanged(self, proxy: Proxy, otherwise: Unsupported) -> None:
        """An effect will read `proxy` after the graph has run. If the graph goes on to write to it, break."""
        self.mode.frozen.setdefault(proxy.memory, otherwise)

    def check_unchanged(self) -> None:
        """Two inputs have proxies of their own even if they share memory, so that takes a look at the real ones."""
        read = [given for given in self.tensors.values() if given.example.memory in self.mode.frozen]
        written = [given for given in self.tensors.values() if given.example.memory in self.mode.writes]
        for given in read:
            others = [other for other in written if other is not given]
            if _overlaps(given.value, *(other.value for other in others)):
                raise self.mode.frozen[given.example.memory]
            if others:
                label = f"overlaps({given.source}, the inputs that are written)"
                self.vm.guards.add(
                    IS, Source.call(_overlaps, given.source, *(o.source for o in others), label=label), False
                )

    def _check_assumptions(self) -> None:
        """For back ends other than ours, which would not know what Python has been told about sizes."""
        env = self.vm.sizes.env
        for symbol in env.data_dependent:
            for condition, text in assumptions(env, symbol):
                known = len(self.fx.nodes)
                holds = self.add(TESTS[condition.relation], (self._size(condition.difference), 0), {}, True)
                self.add(expect, (holds, text), {})
                for node in islice(reversed(self.fx.nodes), len(self.fx.nodes) - known):
                    node.meta["origin"] = self._sizes[symbol.expr].meta["origin"]

    def finish(self, outputs: list[Proxy | torch.SymInt]) -> fx.GraphModule:
        for holder in self._holders.values():  # A later stage must be able to read every symbol that it may meet.
            if not isinstance(holder, Input):
                self._placeholder(self.tensors[id(holder)])
            elif not isinstance(size_of(holder.example), int):
                self._placeholder(holder)
        returned = self._argument(tuple(outputs))
        self._check_assumptions()
        # By now the frames may have returned, so their position means nothing. The graph ends where its work does.
        last = next(iter(reversed(self.fx.nodes)), None)
        origin = replace(last.meta["origin"], variable="") if last else self.origin()
        self.fx.output(returned).meta.update(origin=origin, example_value=tuple(outputs))
        for given in self.placeholders:
            if given.node and type(given.example) is Proxy and given.example.requires_grad != given.value.requires_grad:
                given.node.meta["example_value"] = Proxy(Meta.of(given.example), self.mode)  # As it was on entry.
        module = fx.GraphModule({}, self.fx)
        module.meta["asked_if_compiling"] = self.asked_if_compiling
        module.meta["is_transformed"] = self.mode.transforms is not None and self.mode.transforms.is_used
        communication = self.mode.communication
        module.meta["communicates"] = communication.since is not None or communication.may_be_in_the_backward
        return module


def _overlaps(tensor: torch.Tensor, *others: torch.Tensor) -> bool:
    return any(may_share_memory((tensor, other)) for other in others)


def identifier(label: str) -> str:
    """A name for generated code, as close to the user's words as it can be."""
    name = re.sub(r"[^0-9A-Za-z]+", "_", label).strip("_")[-80:] or "value"
    return f"{name}_" if name == "self" else f"_{name}" if name[0].isdigit() else name
