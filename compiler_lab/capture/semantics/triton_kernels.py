"""The user's own Triton kernels. `kernel[grid](x, out, n)` becomes one node, which declares what it writes:

    torch.ops.compiler_lab.user_kernel(launch, reads=[x], writes=[out], sizes=[n, ...])

`launch` numbers a record of all that is not a tensor or a size. Nothing here imports Triton.
"""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.recording import transforms
from compiler_lab.capture.semantics import data, iteration, tensors
from compiler_lab.capture.semantics.registry import handles
from compiler_lab.codegen.kernel import Kernel
from compiler_lab.ir.listing import Line
from compiler_lab.proxy import Proxy

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter


class Slot(NamedTuple):
    """Where the node keeps one of the kernel's arguments."""

    group: str
    position: int


@dataclass
class Launch:
    kernel: Any
    arguments: dict[str, Any]  # Each is a `Slot` or a constant.
    grids: list[tuple[dict[str, Any], list[Slot]]]  # For each of the autotuner's configurations.
    record: Kernel


_launches: list[Launch] = []
_library = torch.library.Library("compiler_lab", "FRAGMENT")
_library.define("user_kernel(int launch, Tensor[] reads, Tensor(a!)[] writes, SymInt[] sizes) -> ()")


def launched_by(number: int) -> Kernel:
    """The kernel that a `user_kernel` node with this first argument launches."""
    return _launches[number].record


def _run(number: int, reads: Sequence[torch.Tensor], writes: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
    launch, groups = _launches[number], {"reads": reads, "writes": writes, "sizes": sizes}

    def value(argument: Any) -> Any:
        return groups[argument.group][argument.position] if type(argument) is Slot else argument

    def grid(chosen: dict[str, Any]) -> tuple[int, ...]:
        return next(tuple(map(value, slots)) for config, slots in launch.grids if config.items() <= chosen.items())

    built = launch.kernel.run(grid=grid, warmup=False, **{name: value(arg) for name, arg in launch.arguments.items()})
    if not launch.record.assembly and hasattr(built, "asm"):
        launch.record.assembly.update(
            {level: built.asm[level] for level in ("ttir", "ttgir", "ptx") if level in built.asm}
        )
        launch.record.target = f"sm_{built.metadata.target.arch}"


_library.impl("user_kernel", _run, "CompositeExplicitAutograd")
_library.impl("user_kernel", lambda *args: None, "Meta")
_library.impl("user_kernel", torch.library.fallthrough_kernel, "Autograd")  # As in eager, autograd does not see it.


@handles(
    ("triton.runtime.jit", "JITFunction.run"),
    ("triton.runtime.autotuner", "Autotuner.run"),
    ("triton.runtime.interpreter", "InterpretedFunction.run"),
)
def _launch(vm: Interpreter, kernel: Any, /, *args: Any, grid: Any, warmup: Any, **kwargs: Any) -> None:
    if transforms.is_inside(vm):
        raise Unsupported("A Triton kernel cannot be transformed.")
    if warmup:
        raise Unsupported("This compiles a Triton kernel without running it.")
    vm.outside.fix_identity(kernel)
    function = kernel
    while not inspect.isfunction(function):
        function = function.fn
    named = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    source = textwrap.dedent(inspect.getsource(function))
    written, groups = written_parameters(source), dict[str, list[Any]](reads=[], writes=[], sizes=[])

    def place(name: str, value: Any) -> Any:
        if type(value) is not Proxy and vm.type_of(value) is not int:
            return _constant(vm, name, value)
        group = "sizes" if type(value) is not Proxy else "writes" if name in written else "reads"
        groups[group].append(value)
        return Slot(group, len(groups[group]) - 1)

    defaults = {n: p.default for n, p in inspect.signature(function).parameters.items() if p.default is not p.empty}
    grids = []
    for config in [config.kwargs for config in getattr(kernel, "configs", ())] or [{}]:
        sizes = vm.call(grid, defaults | named | config) if vm.call(callable, grid) else grid
        grids.append((config, [place("", size) for size in iteration.items(vm, sizes)]))
    origin = vm.graph.origin()
    record = Kernel(function.__name__, "triton", tuple(Line(text) for text in source.splitlines()), origins=[origin])
    _launches.append(Launch(kernel, {name: place(name, value) for name, value in named.items()}, grids, record))
    vm.user_kernels.append(record)
    tensors.call_operator(vm, torch.ops.compiler_lab.user_kernel.default, (len(_launches) - 1, *groups.values()), {})


def _constant(vm: Interpreter, name: str, value: Any) -> Any:
    if data.is_plain(vm, value):
        return data.plain(vm, value)
    if not type(value).__module__.startswith("triton.") or vm.outside.record(value) is None:
        raise Unsupported(
            f"The Triton kernel's argument {name} is a {type(value).__name__}, which a graph cannot hold."
        )
    vm.outside.fix_identity(value)  # A dtype, or another kernel.
    return value


def written_parameters(source: str) -> set[str]:
    """The names whose memory a kernel may write: those from which the address of a store may be computed.

    What is handed to any function but Triton's own is taken to be written.
    """
    tree = ast.parse(source)
    written: set[str] = set()
    flows: list[tuple[set[str], set[str]]] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            flows += [(_names(target), _names(node.value)) for target in targets]
        elif isinstance(node, ast.For):
            flows.append((_names(node.target), _names(node.iter)))
        elif isinstance(node, ast.Call):
            owner, _, name = ast.unparse(node.func).rpartition(".")
            is_tritons = owner.split(".")[0] in ("tl", "triton") and "asm" not in name and "extern" not in name
            if (
                name.startswith(("store", "atomic_", "scatter"))
                and is_tritons
                and node.args
                and "descriptor" not in name
            ):
                written |= _names(node.args[0])
            elif not (is_tritons or name in ("to", "range", "min", "max")) or "store" in name or "atomic" in name:
                written |= _names(node)
    while more := {name for assigned, sources in flows if assigned & written for name in sources} - written:
        written |= more
    return written


def _names(node: ast.AST) -> set[str]:
    """The variables that an address may be derived from. A loaded value is data, and no address of a tensor's."""
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(".load"):
        return set()
    return (
        {node.id}
        if isinstance(node, ast.Name)
        else {name for child in ast.iter_child_nodes(node) for name in _names(child)}
    )
