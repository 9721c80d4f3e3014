"""Transforms of a sample's call, `call(first, args, kwargs)`, which the sweep compiles with the call inside them."""

import torch


def _operands(first, args):
    return [x for x in (*(first if isinstance(first, list | tuple) else [first]), *args) if isinstance(x, torch.Tensor)]


def _replaced(call, first, args, kwargs, old, new):
    def swap(x):
        return ([y for known, y in zip(old, new, strict=True) if known is x] or [x])[0]

    return call([*map(swap, first)] if isinstance(first, list | tuple) else swap(first), [*map(swap, args)], kwargs)


def _floats(value):
    parts = value if isinstance(value, list | tuple) else [value]
    return [x for x in parts if isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())]


def _ramp(x):
    return (torch.arange(x.numel(), device=x.device) % 5 - 2).view(x.shape).to(x.dtype)


def vmap(call):
    """Over two samples, of which the second has half of the first operand's values."""

    def batched(first, args, kwargs):
        old = _operands(first, args)
        rows = [torch.stack([x, x / 2 if x is old[0] and x.is_floating_point() else x]) for x in old]
        return torch.vmap(lambda *new: _replaced(call, first, args, kwargs, old, new), randomness="same")(*rows)

    return batched


def jvp(call):
    def pushed(first, args, kwargs):
        old = tuple(_floats(_operands(first, args)))
        tangents = tuple(_ramp(x) for x in old)
        return torch.func.jvp(lambda *new: _floats(_replaced(call, first, args, kwargs, old, new)), old, tangents)

    return pushed


def derivative(call):
    """The first derivative. The sweep takes the second from outside."""

    def pulled(first, args, kwargs):
        inputs = [x for x in _operands(first, args) if x.requires_grad]
        outputs = [y for y in _floats(call(first, args, kwargs)) if y.requires_grad]
        tangents = [y + _ramp(y) for y in outputs]
        return torch.autograd.grad(outputs, inputs, tangents, create_graph=True, allow_unused=True)

    return pulled


TRANSFORMS = {transform.__name__: transform for transform in (vmap, jvp, derivative)}
