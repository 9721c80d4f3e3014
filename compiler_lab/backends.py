"""The named back ends, and the one door through which a captured graph reaches any of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from compiler_lab.compiled import CompiledGraph
from compiler_lab.options import Options, require_known

if TYPE_CHECKING:
    from torch.fx import GraphModule

Backend = Callable[..., Callable[..., Any]]

# Each built-in back end is a choice among the pipeline's passes.
_BUILT_IN = {
    "lab": ("aten", "prims", "simplify", "freeze", "partition", "fuse", "plan"),
    "eager": (),
    "aot_eager": ("aten", "partition"),
    "prims": ("aten", "prims", "partition"),
    "cudagraphs": ("aten", "partition"),  # Eager's kernels, recorded and replayed.
}
_RENAMED = {"aot_cudagraphs": "cudagraphs"}
_ALIASES = {"inductor": "lab"}
_registered: dict[str, Backend] = {}


def list_backends() -> list[str]:
    """The names that `backend=` accepts."""
    return [*_BUILT_IN, *_registered]


def register_backend(name: str, fn: Backend) -> None:
    """Make `backend=name` mean `fn(graph_module, example_inputs) -> callable`."""
    if not isinstance(name, str) or not callable(fn):
        raise TypeError("register_backend takes a name and a function of (graph_module, example_inputs).")
    if name in _BUILT_IN or name in _ALIASES:
        raise ValueError(f"{name!r} is a built-in back end. Choose another name.")
    _registered[name] = fn


def current_name(backend: str) -> str:
    """For the names of back ends that older versions of PyTorch had."""
    if isinstance(backend, str) and "nvfuser" in backend and backend not in _registered:
        raise ValueError(f"PyTorch has removed nvFuser, and the back end {backend!r} with it. Use 'inductor' instead.")
    return _RENAMED.get(backend, backend)


def check_backend(backend: str | Backend) -> None:
    if not callable(backend) and (backend := current_name(backend)) not in _ALIASES:
        require_known("back end", backend, list_backends())


def rule_names() -> list[str]:
    """The names that `options={"off": ...}` accepts."""
    from compiler_lab.pipeline import RULES

    return list(RULES)


def compile_graph(graph: GraphModule, example_inputs: Sequence[Any], options: Options) -> CompiledGraph:
    """Hand `graph` to the chosen back end. Only a user's own back end can make this raise."""
    backend = options.backend
    if isinstance(backend, str):
        backend = _registered.get(backend) or _ALIASES.get(backend, backend)
    if callable(backend):
        return CompiledGraph(backend(graph, list(example_inputs)))
    if not _BUILT_IN[backend]:
        return CompiledGraph(graph.forward)
    from compiler_lab.driver import compile_with_passes

    return compile_with_passes(_BUILT_IN[backend], graph, options)
