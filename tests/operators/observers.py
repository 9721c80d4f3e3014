"""The ways in which the fuzzer calls a program and looks at what it did.

Each takes the function and its inputs, and returns its results and whatever else a caller could tell apart.
"""

import torch

from tests.operators.compare import attempt, gradients


def plainly(fn, inputs):
    return fn(*inputs), ()


def without_grad(fn, inputs):
    with torch.no_grad():
        return plainly(fn, inputs)


def in_inference_mode(fn, inputs):
    with torch.inference_mode():
        return plainly(fn, inputs)


def one_backward(fn, inputs):
    results = fn(*inputs)
    return results, gradients(results, inputs)


def gradients_of_results(fn, inputs):
    """Each result is asked for the gradient of all that came before it, as in Grad-CAM."""
    results = fn(*inputs)
    tracked, found = [x for x in (*inputs, *results) if x.requires_grad], []
    for result in (x for x in results if x.requires_grad):
        found += torch.autograd.grad(result, tracked, _seed(result), retain_graph=True, allow_unused=True)
    return results, _dense(found)


def separate_backwards(fn, inputs):
    """Each frees what it has used, so one that shares work with an earlier one raises."""
    results, found = fn(*inputs), []
    tracked = [x for x in results if x.requires_grad]
    for result in tracked:
        if isinstance(error := attempt(result.backward, _seed(result)), Exception):
            if not found:
                raise error
            break
        found.append(_dense([x.grad.clone() if x.is_leaf and x.grad is not None else None for x in inputs]))
    return results, (f"{len(found)} backwards that succeed", found + [[None] * 3] * (len(tracked) - len(found)))


def hooks_on_results(fn, inputs):
    results, calls = fn(*inputs), []
    tracked = [x for x in (*inputs, *results) if x.requires_grad]
    for position, x in enumerate(tracked):
        _ = x.grad_fn  # Eager crashes if it has to renew a view's node while it adds a hook.
        x.register_hook(lambda gradient, position=position: (calls.append(position), doubled(gradient))[1])
        x.retain_grad()
    for last in [x for x in results if x.requires_grad][-1:]:
        last.backward(_seed(last))
    return results, (_dense([x.grad for x in tracked]), [calls.count(position) for position in range(len(tracked))])


def saved_tensors_moved(fn, inputs):
    """They come back with their dimensions in the opposite order, and off their alignment."""

    def pack(x):
        moved = x.new_empty(x.numel() + 1)[1:].view(x.shape[::-1]).permute(tuple(range(x.ndim))[::-1])
        return moved.copy_(x)

    # Eager's are only copied: its attention on a CPU gives wrong gradients from tensors that lie so.
    with torch.autograd.graph.saved_tensors_hooks(pack if hasattr(fn, "__wrapped__") else torch.clone, lambda x: x):
        results = fn(*inputs)
    return results, gradients(results, inputs)


def gradient_penalty(fn, inputs):
    results = fn(*inputs)
    outputs, leaves = ([x for x in group if x.requires_grad] for group in (results, inputs))
    seeds = [_seed(x) for x in outputs]
    for x in outputs[::2]:  # A second derivative passes through a result that its own derivative is made of.
        _ = x.grad_fn
        x.register_hook(doubled)
    first = torch.autograd.grad(outputs, leaves, seeds, create_graph=True, allow_unused=True) if outputs else ()
    return results, gradients([x * x for x in first if x is not None], leaves)


FORWARD_ONLY = (plainly, plainly, plainly, plainly, without_grad, in_inference_mode)
WITH_GRADIENTS = (one_backward, one_backward, gradients_of_results, separate_backwards, hooks_on_results)
WITH_GRADIENTS += (saved_tensors_moved, gradient_penalty)


def doubled(gradient):
    return None if gradient is None else gradient * 2


def _seed(x):
    return torch.randint(-8, 9, x.shape, generator=torch.Generator().manual_seed(x.numel())).to(x) / 4


def _dense(found):
    return [None if x is None else x.contiguous() for x in found]
