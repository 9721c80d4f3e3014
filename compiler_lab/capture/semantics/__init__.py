"""What Python and PyTorch mean, as far as capture knows: one handler for each function that is not inlined.

Importing a module here enters its handlers in the tables of `registry`.
"""

from compiler_lab.capture.semantics import (
    attributes,
    caches,
    classes,
    containers,
    deferred,
    extensions,
    func,
    functions,
    gradients,
    higher_order,
    iteration,
    natives,
    once,
    operators,
    pytorch,
    scopes,
    special_operators,
    stdlib,
    tensors,
    training,
    triton_kernels,
    wrappers,
)

__all__ = [
    "attributes",
    "caches",
    "classes",
    "containers",
    "deferred",
    "extensions",
    "func",
    "functions",
    "gradients",
    "higher_order",
    "iteration",
    "natives",
    "once",
    "operators",
    "pytorch",
    "scopes",
    "special_operators",
    "stdlib",
    "tensors",
    "training",
    "triton_kernels",
    "wrappers",
]
