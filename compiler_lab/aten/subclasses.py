"""Tensor subclasses that wrap plain tensors, and say so with `__tensor_flatten__`, as quantised weights do.

    weight = Int8Tensor(weight_qdata, weight_scale); y = linear(x, weight)

Only plain tensors enter and leave a graph. Its first nodes put each wrapper together again, and the wrapper's own code
then runs on the tracer's proxies. So the tracer records what the subclass does with its parts.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from compiler_lab import internals
from compiler_lab.ir.graph import map_arguments

DISTRIBUTED = "torch.distributed.tensor"
_COERCE = "__coerce_same_metadata_as_tangent__"


def is_wrapper(value: Any) -> bool:
    return is_wrapper_class(type(value))


def is_wrapper_class(kind: type) -> bool:
    return issubclass(kind, Tensor) and hasattr(kind, "__tensor_flatten__") and hasattr(kind, "__tensor_unflatten__")


def is_distributed(value: Any) -> bool:
    return issubclass(type(value), getattr(sys.modules.get(DISTRIBUTED), "DTensor", ()))


def is_pending(value: Any) -> bool:
    """Whether it stands for the result of a collective that may still be running."""
    return type(value).__module__ == internals.FUNCTIONAL_COLLECTIVES


def takes_gradients(kind: type) -> bool:
    """Whether a gradient of one can be brought to the form that a compiled backward expects."""
    return hasattr(kind, _COERCE)


@dataclass
class Form:
    """All of a wrapper but the plain tensors in it."""

    kind: Any
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    context: Any = field(compare=False)
    contents: Any  # A copy of the context, to tell if that is changed in place.
    attributes: dict[str, Any]  # For each, `Tensor`, the form of another wrapper, or a constant.

    @classmethod
    def of(cls, wrapper: Any) -> Form:
        if is_pending(wrapper) and type(wrapper.elem) is Tensor:  # Its part is about to be read as it is.
            wrapper.trigger_wait()
        names, context = wrapper.__tensor_flatten__()
        values = {name: getattr(wrapper, name) for name in names}
        forms = {n: cls.of(x) if is_wrapper(x) else Tensor if isinstance(x, Tensor) else x for n, x in values.items()}
        copy = map_arguments(lambda item: item, context)
        return cls(type(wrapper), tuple(wrapper.shape), wrapper.stride(), context, copy, forms)

    def paths(self) -> Iterator[tuple[str, ...]]:
        """The attributes that lead to each plain tensor."""
        for name, form in self.attributes.items():
            if form is Tensor:
                yield (name,)
            elif type(form) is Form:
                yield from ((name, *path) for path in form.paths())

    def parts(self, wrapper: Any) -> list[Tensor]:
        return [_follow(wrapper, path) for path in self.paths()]

    def filled(self, parts: Iterator[Tensor]) -> Tensor:
        def value(form: Any) -> Any:
            return next(parts) if form is Tensor else form.filled(parts) if type(form) is Form else form

        values = {name: value(form) for name, form in self.attributes.items()}
        context = dict(self.context) if type(self.context) is dict else self.context  # The class may empty it.
        wrapper: Tensor = self.kind.__tensor_unflatten__(values, context, torch.Size(self.shape), self.strides)
        return wrapper.requires_grad_(False) if wrapper.requires_grad else wrapper

    def fits(self, wrapper: Any) -> bool:
        return self == Form.of(wrapper)


def form_of_gradient(wrapper: Any) -> Form:
    """Of one that leaves a graph. The gradient of a sum that is spread over processes is whole on each."""
    if not is_distributed(wrapper):
        return Form.of(wrapper)
    spec, whole = wrapper._spec, sys.modules[DISTRIBUTED].Replicate()
    placements = tuple(whole if each.is_partial() else each for each in spec.placements)
    spec = type(spec)(spec.mesh, placements, spec.tensor_meta)
    return Form.of(type(wrapper)(wrapper._local_tensor, spec, requires_grad=False))


def _follow(value: Any, path: tuple[str, ...]) -> Any:
    return _follow(getattr(value, path[0]), path[1:]) if path else value


@dataclass(eq=False)
class Passage:
    """Where one wrapper is taken apart on one side of a graph's edge, and put together on the other."""

    form: Form
    needs_gradient: bool
    is_entrance: bool
    of_gradient: Form | None = None  # At an entrance, as the graph's backward has been seen to make it.
    # At an exit, as that backward takes it.
    carrier: int | None = None  # If that is a plain tensor instead, the part whose gradient it is passed as.

    @property
    def expected(self) -> Form:
        return self.of_gradient or self.form

    def take_apart(self, wrapper: Tensor) -> tuple[Tensor, ...]:
        if not self.needs_gradient:
            return tuple(self.form.parts(wrapper))
        with torch.inference_mode(False), torch.enable_grad():
            return _Apart.apply(self, wrapper)  # type: ignore[no-any-return]

    def put_together(self, *parts: Tensor) -> Tensor:
        if not self.needs_gradient:
            return self.form.filled(iter(parts))
        with torch.inference_mode(False), torch.enable_grad():
            return _Together.apply(self, *parts)  # type: ignore[no-any-return]

    def as_node(self, method: Callable[..., Any], name: str) -> Callable[..., Any]:
        def node(*tensors: Tensor) -> Any:
            return method(*tensors)

        node.__name__ = node.__qualname__ = name
        node.__module__ = "subclass"
        return node


class _Apart(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, passage: Passage, wrapper: Tensor) -> tuple[Tensor, ...]:
        context.passage = passage
        return tuple(part.detach() for part in passage.form.parts(wrapper))

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        if (passage := context.passage).carrier is not None:
            return None, gradients[passage.carrier]
        return None, Passage(passage.expected, _is_differentiated(gradients), False).put_together(*gradients)


class _Together(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, passage: Passage, *parts: Tensor) -> Tensor:
        context.passage, context.shapes = passage, [part.shape for part in parts]
        context.dtypes = [part.dtype for part in parts]
        return passage.form.filled(part.detach() for part in parts)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        passage, (gradient,) = context.passage, gradients
        if not is_wrapper(gradient) or (is_pending(gradient) and type(gradient) is not passage.form.kind):
            kinds = list(zip(context.shapes, context.dtypes, strict=True))
            is_passed_on = passage.is_entrance or passage.form.kind.__module__ == internals.FUNCTIONAL_COLLECTIVES
            if is_passed_on and (gradient.shape, gradient.dtype) in kinds:
                passage.carrier = kinds.index((gradient.shape, gradient.dtype))
                return None, *[gradient if n == passage.carrier else None for n in range(len(kinds))]
            zeros = (torch.zeros(shape, dtype=dtype, device=gradient.device) for shape, dtype in kinds)
            gradient = passage.form.filled(zeros) + gradient
        passage.carrier = None
        form = Form.of(gradient := gradient.contiguous() if gradient.stride() != passage.form.strides else gradient)
        if passage.is_entrance and [part.shape for part in form.parts(gradient)] == context.shapes:
            passage.of_gradient = form
        elif form.contents != (expected := passage.expected).contents:
            form = Form.of(gradient := getattr(gradient, _COERCE)(expected.context, None))
        return None, *Passage(form, _is_differentiated(gradients), False).take_apart(gradient)


def _is_differentiated(gradients: tuple[Tensor, ...]) -> bool:
    return torch.is_grad_enabled() and any(gradient.requires_grad for gradient in gradients)
