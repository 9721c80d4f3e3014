"""The edited kernels of one cell. Each takes the place of its generated kernel whenever that is built again."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from compiler_lab.capture.history import History
from compiler_lab.codegen.kernel import Kernel
from compiler_lab.notebook.workbench.trial import Edit, build, edited
from compiler_lab.pipeline.compiled import CompiledGraph
from compiler_lab.plan.instructions import Launch
from compiler_lab.runtime.cuda_graphs.recorder import Recorder
from compiler_lab.runtime.executor import Executable

_generated: WeakKeyDictionary[Kernel, Kernel] = WeakKeyDictionary()  # By the kernel that now shows an edit.


class _EditNote(str):
    kernel = ""


def as_generated(kernel: Kernel) -> Kernel:
    return _generated.get(kernel, kernel)


class KeptEdits:
    """It is an option's `on_built`. An edit is known by the generated source, which says all that the kernel does."""

    def __init__(self) -> None:
        self._edits: dict[tuple[str, str], Edit] = {}

    def __bool__(self) -> bool:
        return bool(self._edits)

    def __call__(self, compiled: CompiledGraph, executable: Executable) -> None:
        for kernel in executable.plan.kernels:
            if kernel.runs and (edit := self.of(kernel)):
                _install(compiled, executable, kernel, edit)

    def of(self, kernel: Kernel) -> Edit | None:
        return self._edits.get(_key(kernel))

    def keep(self, compiled: CompiledGraph, kernel: Kernel, edit: Edit | None) -> None:
        executable = next(each for each in compiled.executables if kernel in each.plan.kernels)
        _install(compiled, executable, kernel, edit)
        self._edits.pop(_key(kernel), None)
        self._edits |= {_key(kernel): edit} if edit else {}
        whole = compiled.executables[0].whole
        if isinstance(recorder := getattr(whole, "forward", whole), Recorder):
            recorder.shapes.clear()  # A CUDA graph would go on launching the kernel that it recorded.

    def notes_on_unused(self, histories: Sequence[History]) -> list[str]:
        graphs = [s.compiled for history in histories for s in history.segments if s.compiled and s.calls and self]
        unused = self._edits.keys() - {_key(kernel) for graph in graphs for kernel in graph.kernels}
        return [
            f"The edit of {name} did not run, since this run needed other kernels. It is still kept."
            for name, _ in sorted(unused)
        ]


def _key(kernel: Kernel) -> tuple[str, str]:
    return kernel.name, as_generated(kernel).source


def _install(compiled: CompiledGraph, executable: Executable, kernel: Kernel, edit: Edit | None) -> None:
    generated = _generated.setdefault(kernel, copy.copy(kernel))
    chosen = edited(generated, edit) if edit else generated
    if edit and edit.schedule:  # Every line then keeps its links to the stages.
        chosen = executable.plan.table.under(kernel, edit.schedule)
    launch = next(x for x in executable.plan.instructions if isinstance(x, Launch) and x.kernel is kernel)
    executable.program.namespace[kernel.name] = build(chosen, launch.group.device, edit.programs if edit else 0)
    for name in ("text", "assembly", "warps", "structure", "schedule"):
        setattr(kernel, name, getattr(chosen, name))
    compiled.notes[:] = [x for x in compiled.notes if not (isinstance(x, _EditNote) and x.kernel == kernel.name)]
    if edit:
        how = f"runs with your schedule: {edit.schedule}" if edit.schedule else "was edited by hand"
        compiled.notes.append(note := _EditNote(f"The kernel {kernel.name} {how}."))
        note.kernel = kernel.name
