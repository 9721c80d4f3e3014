"""Tensors that come from outside: their guards, their proxies, and which of their sizes are symbolic."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from compiler_lab import internals
from compiler_lab.aten.subclasses import Form, is_distributed, is_wrapper, takes_gradients
from compiler_lab.capture.breaks import Passed, users_span
from compiler_lab.capture.guarding.guards import IS, LENGTH, MATCHES, SHAPE
from compiler_lab.capture.guarding.sources import Source
from compiler_lab.capture.history import NoteAt
from compiler_lab.capture.interpreting.values import Varying, is_constant
from compiler_lab.capture.recording import subclasses
from compiler_lab.capture.recording.marks import Marks, is_within, outside_of
from compiler_lab.ir.symbolic import size_of
from compiler_lab.proxy import Proxy
from compiler_lab.proxy.tensor import Meta

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_DEFAULT_DISPATCH = torch.Tensor.__torch_dispatch__


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether it is negated without its memory being so, or has no memory: all zeros, or freed."""
    return tensor.is_neg() or not (tensor.data_ptr() or tensor.is_meta or not tensor.numel())


class Opaque(NamedTuple):
    what: str  # Ends the sentence "It is given a tensor that is".
    remedy: str = "Use a plain, dense tensor here."


_NESTED = Opaque("nested", "Pad it with to_padded_tensor outside the compiled function, and mask the padding.")
_LAZY = Opaque(
    "a lazy conjugate or negation", "Call resolve_conj() on it, or take the conjugate inside the compiled function."
)
_QUANTISED = Opaque("quantised", "Quantise with torchao, whose tensors are compiled.")


def why_opaque(tensor: torch.Tensor) -> Opaque | None:
    """What keeps a proxy from standing for `tensor`, if anything does."""
    kind = type(tensor)
    if kind is not torch.Tensor and is_wrapper(tensor):
        if tensor.is_nested:
            return _NESTED
        if is_distributed(tensor) and any(hasattr(each, "mask_buffer") for each in tensor.placements):  # type: ignore[attr-defined]
            return Opaque("the partial result of a look-up in a sharded table")
        if tensor.requires_grad and not takes_gradients(kind):
            return Opaque(
                f"a {kind.__name__} that needs a gradient, which its class has no way to hand to a compiled backward",
                "If it is not being trained, call requires_grad_(False) on it. "
                "If the class is yours, give it __coerce_same_metadata_as_tangent__.",
            )
        try:
            return next(filter(None, map(why_opaque, Form.of(tensor).parts(tensor))), None)
        except AttributeError:
            return Opaque(f"a {kind.__name__} that is still being made")
    if kind is not torch.Tensor and (
        kind.__torch_function__ is not internals.disabled_torch_function_impl
        or kind.__torch_dispatch__ is not _DEFAULT_DISPATCH
    ):
        return Opaque(
            f"a {kind.__name__}, a subclass that gives operators a meaning of its own and has no __tensor_flatten__",
            "If the class is yours, give it __tensor_flatten__ and __tensor_unflatten__.",
        )
    oddities = {
        Opaque("wrapped by a torch.func transform"): internals.functorch.is_functorch_wrapped_tensor(tensor),
        _NESTED: tensor.is_nested,
        _QUANTISED: tensor.is_quantized,
        Opaque("not laid out densely"): tensor.layout is not torch.strided,
        _LAZY: tensor.is_conj() or tensor.is_neg(),
        Opaque("a view whose history autograd cannot renew after a write"): _has_lost_its_history(tensor),
    }
    found = next((oddity for oddity, present in oddities.items() if present), None)
    return found or (None if tensor.is_meta or tensor.data_ptr() or not tensor.numel() else Opaque("without memory"))


def _has_lost_its_history(tensor: torch.Tensor) -> bool:
    """Eager raises only once an operator takes it."""
    try:
        tensor.is_leaf  # noqa: B018
    except RuntimeError:
        return True
    return False


def _is_buffer(source: Source) -> bool:
    return any(type(table) is Source and table.operands[1:2] == ("_buffers",) for table in source.operands)


class Inputs:
    def __init__(self, vm: Interpreter) -> None:
        self.vm = vm
        self._proxies: dict[int, Proxy] = {}
        self._scalars: dict[Source, Proxy] = {}
        self._alike: dict[Any, tuple[Proxy, Source]] = {}
        self._is_a_part = False
        self._marked: list[Any] = []  # The symbols for sizes that the user has marked as dynamic.

    @contextmanager
    def with_fixed_sizes(self) -> Iterator[None]:
        """For the parts of a wrapper, whose own sizes depend on theirs in a way that only its class knows."""
        self._is_a_part = True
        yield
        self._is_a_part = False

    def proxy_for(self, value: Any) -> Any:
        return self._proxies.get(id(value), value)

    def admit(self, tensor: torch.Tensor, source: Source) -> Any:
        """A proxy for `tensor`. Where there can be none it is an opaque object, and operators on it are breaks."""
        vm, label = self.vm, source.label
        if why_opaque(tensor):
            vm.guards.add(IS, source.within("bool({1}({0}))", f"is_opaque({label})", why_opaque), True)
            return tensor
        if is_wrapper(tensor):
            self._proxies[id(tensor)] = shell = subclasses.admit(vm, tensor, source)
            vm.outside.records[id(shell)] = vm.outside.records[id(tensor)]
            return shell
        known, marks = len(vm.sizes.env.names), Marks.of(tensor)
        varying = [dim for dim in self._dynamic_dims(tensor, source) if dim not in marks.static]
        is_fixed = vm.point.has_fixed_sizes or self._is_a_part
        dims = [] if is_fixed else marks.dynamic + varying
        # The layers of a cache grow together. With one symbol for all, they also share their kernels.
        kind = (tensor.shape, tensor.stride(), *dims) if vm.point.is_driven and dims and tensor.ndim > 2 else None
        twin, twins_source = self._alike.get(kind, (None, None))
        proxy = vm.graph.mode.from_real(tensor, label, dims, twin)
        self._alike |= {kind: (proxy, source)} if kind and twin is None else {}
        vm.guards.add(IS, source.attribute("dtype"), tensor.dtype)
        if tensor.is_cpu:  # Much quicker than making a device to compare.
            vm.guards.add(IS, source.attribute("is_cpu"), True)
        else:
            vm.guards.add(MATCHES, source.attribute("device"), tensor.device)
        vm.guards.add(IS, source.attribute("requires_grad"), tensor.requires_grad)
        if tensor.is_complex():
            vm.guards.add(IS, source.method("is_conj"), False)
        vm.guards.add(IS, source.passed_to(is_lazy, f"is_lazy({label})"), False)
        if tensor.requires_grad and not tensor.is_leaf:
            vm.guards.add(IS, source.attribute("is_leaf"), False)
            proxy = self.differentiable(proxy)
        if twins_source:
            vm.guards.add(MATCHES, source.attribute("shape"), twins_source.attribute("shape"))
            vm.guards.add(MATCHES, source.method("stride"), twins_source.method("stride"))
        else:
            self._guard_geometry(proxy, source, list(vm.sizes.env.names)[known:])
        self._marked += [size_of(proxy.shape[dim]) for dim in marks.firm]
        for dim, bounds in marks.bounds.items():
            if not is_within(proxy.shape[dim], bounds):
                raise Passed(RuntimeError(outside_of(f"{label}.shape[{dim}]", tensor.shape[dim], bounds)))
        self._proxies[id(tensor)] = proxy
        vm.outside.records[id(proxy)] = vm.outside.records[id(tensor)]
        vm.graph.declare_tensor(proxy, tensor, source)
        return proxy

    def freeze_weights(self, outputs: Iterable[Any]) -> None:
        """Mark the parameters and buffers that the graph may fold, and guard that they stay as they are."""
        graph = self.vm.graph
        if any(type(output) is Proxy and output.requires_grad for output in outputs):
            return
        for given in graph.placeholders:
            is_weight = isinstance(given.value, torch.nn.Parameter) or _is_buffer(given.source)
            if is_weight and given.node and given.example.memory not in graph.mode.writes:
                if given.value.is_inference() or not is_constant(given.example.shape):
                    continue
                given.node.meta["frozen"] = given.value
                self.vm.guards.add(IS, given.source, given.value)
                self.vm.guards.add(MATCHES, given.source.attribute("_version"), given.value._version)

    def note_forced_sizes(self) -> None:
        """Say where the program has just fixed a size that was marked as dynamic."""
        env = self.vm.sizes.env
        for size in [size for size in self._marked if not isinstance(size, int) and isinstance(env.resolve(size), int)]:
            self._marked.remove(size)
            span, name = users_span(self.vm.spans() or self.vm.point.spans()), env.describe(size.atom)
            note = f"{name} is marked as dynamic, but this line forces it to be {env.resolve(size)}."
            self.vm.notes.append(NoteAt.of(span, note))

    def _dynamic_dims(self, tensor: torch.Tensor, source: Source) -> list[int]:
        dynamic, shape = self.vm.options.dynamic, tuple(tensor.shape)
        if dynamic is False or isinstance(tensor, torch.nn.Parameter):
            return []
        is_buffer = _is_buffer(source)
        if dynamic and not is_buffer:
            return list(range(len(shape)))
        point, key = self.vm.point, f"{source.label}.shape"
        before = point.seen.get(key)
        if type(before) is not list or len(before) != len(shape):
            # A new tensor, such as a cache that the last call filled, may have a size that is known to vary.
            before = [None if size in point.varied_sizes and not is_buffer else size for size in shape]
            if point.is_driven and 0 < len(shape) <= 2 and not (is_buffer or tensor.is_floating_point()):
                before[-1] = None
        point.seen[key] = [old if old == new else None for old, new in zip(before, shape, strict=True)]
        varying = [dim for dim, size in enumerate(point.seen[key]) if size is None]
        point.varied_sizes.update(shape[dim] for dim in varying if shape[dim] > 1 and point.is_driven)
        return varying

    def _guard_geometry(self, proxy: Proxy, source: Source, symbols: list[Any]) -> None:
        guards, sizes = self.vm.guards, self.vm.sizes
        shape, strides = source.attribute("shape"), source.method("stride")
        if not symbols:
            guards.add(SHAPE, shape, tuple(proxy.shape))
            guards.add(MATCHES, strides, proxy.stride())
            return
        guards.add(LENGTH, shape, proxy.ndim)
        places = [(shape.item(dim), size_of(size)) for dim, size in enumerate(proxy.shape)]
        places += [(strides.item(dim), size_of(stride)) for dim, stride in enumerate(proxy.stride())]
        for atom in symbols:
            sizes.sources[atom] = next(place for place, size in places if size == atom.expr)
            self.vm.graph.declare_size(atom, proxy)
        for place, size in places:
            if (expected := size if isinstance(size, int) else sizes.source_of(size)) is not place:
                guards.add(MATCHES, place, expected)

    def differentiable(self, proxy: Proxy) -> Proxy:
        """The same, as a result that needs a gradient. Unlike a leaf, that may be written to in place."""
        with torch.inference_mode(False), torch.enable_grad():
            return _Interior.apply(torch.empty(0, requires_grad=True), Meta.of(proxy), proxy.mode, proxy.memory)  # type: ignore[no-any-return]

    def scalar(self, number: Varying, device: torch.device) -> Proxy:
        """A float that keeps changing, as an input of the graph."""
        code, label = "{1}({0}, dtype={2}, device={3})", number.source.label
        source = number.source.within(code, label, torch.scalar_tensor, torch.float64, device)
        if source not in self._scalars:
            tensor = torch.scalar_tensor(number.value, dtype=torch.float64, device=device)
            self._scalars[source] = self.vm.graph.mode.from_real(tensor, label)
            self.vm.graph.declare_tensor(self._scalars[source], tensor, source)
        return self._scalars[source]


def is_stand_in(node: Any) -> bool:
    """Whether this node of autograd's stands for a history that capture does not have."""
    return getattr(node, "_forward_cls", None) is _Interior


class _Interior(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, meta: Meta, mode: Any, memory: object) -> Proxy:
        return Proxy(meta, mode, memory)
