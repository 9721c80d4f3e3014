"""Compiler Lab: a PyTorch 2 style compiler that you can watch.

The names below are the whole public API. Each is imported on first use, so that `import compiler_lab`
costs nothing and `compile` works without any Jupyter package.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from compiler_lab.options import __version__ as __version__

if TYPE_CHECKING:
    from compiler_lab.api import GraphBreakError, compile, disable, graph_break, mark_dynamic, reset
    from compiler_lab.checking import check
    from compiler_lab.explaining.entry import explain, watch
    from compiler_lab.extending import decompose, register_decomposition, register_pattern
    from compiler_lab.pipeline.backends import list_backends, register_backend
    from compiler_lab.report import Report, diff, load, report_of

__all__ = [
    "GraphBreakError",
    "Report",
    "check",
    "compile",
    "decompose",
    "diff",
    "disable",
    "explain",
    "graph_break",
    "list_backends",
    "load",
    "mark_dynamic",
    "register_backend",
    "register_decomposition",
    "register_pattern",
    "report_of",
    "reset",
    "watch",
]

_HOMES = {
    "api": ("GraphBreakError", "compile", "disable", "graph_break", "mark_dynamic", "reset"),
    "pipeline.backends": ("list_backends", "register_backend"),
    "checking": ("check",),
    "extending": ("decompose", "register_decomposition", "register_pattern"),
    "explaining.entry": ("explain", "watch"),
    "report": ("Report", "diff", "load", "report_of"),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = value = getattr(import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: Any) -> None:
    """Called by `%load_ext compiler_lab`."""
    import_module(f"{__name__}.notebook").register(shell)


def _jupyter_labextension_paths() -> list[dict[str, str]]:
    return [{"src": "labextension", "dest": "compiler-lab"}]
