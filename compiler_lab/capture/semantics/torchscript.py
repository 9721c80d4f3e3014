"""Functions under `torch.jit.script`. The Python that one was made from is inlined, where that means the same."""

from __future__ import annotations

import re
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch

from compiler_lab import internals
from compiler_lab.capture.breaks import Unsupported
from compiler_lab.capture.interpreting.values import Raised
from compiler_lab.capture.semantics.registry import calls, handles

if TYPE_CHECKING:
    from compiler_lab.capture.interpreting.interpreter import Interpreter

_CALL_THE_ORIGINAL = "Call the Python function, without torch.jit.script."
_CONVERTED = {"float": float, "bool": bool, "int": int}

handles(torch.jit.is_scripting)(lambda vm: vm.is_scripting)


@calls(torch.jit.ScriptFunction)
def _call_scripted(vm: Interpreter, scripted: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    vm.outside.fix_identity(scripted)
    original, name = vars(scripted).get("_torchdynamo_inline"), scripted.name
    if type(original) is not FunctionType:
        raise Unsupported(f"The TorchScript function {name} has no Python source.", _CALL_THE_ORIGINAL)
    if difference := _difference(scripted, original):
        raise Unsupported(f"The TorchScript function {name} {difference}.", _CALL_THE_ORIGINAL)
    declared = {argument.name: str(argument.type) for argument in scripted.schema.arguments}
    if len(args) > len(declared) or not kwargs.keys() <= declared.keys():
        raise Unsupported(f"{name} does not take these arguments.", "", "fails")
    args = tuple(_converted(vm, value, kind, name) for value, kind in zip(args, declared.values(), strict=False))
    kwargs = {key: _converted(vm, value, declared[key], name) for key, value in kwargs.items()}
    outer, effects, vm.is_scripting = vm.is_scripting, len(vm.outside.effects), True
    try:
        result = vm.call(vm.outside.adopt(original), *args, **kwargs)
    except Raised:  # TorchScript has exceptions of its own.
        raise Unsupported(f"The Python of the TorchScript function {name} raises here.", "", "fails") from None
    finally:
        vm.is_scripting = outer
    if len(vm.outside.effects) > effects:
        raise Unsupported(f"The TorchScript function {name} has side effects.", _CALL_THE_ORIGINAL)
    return list(result) if type(result) is torch.Size else result


def _converted(vm: Interpreter, value: Any, kind: str, name: str) -> Any:
    """TorchScript gets numbers as the types that it declares, and a list or a dictionary as a copy."""
    given = vm.type_of(value)
    if kind.startswith("Optional[") and value is not None:
        kind = kind.removeprefix("Optional[")[:-1]
    if (kind == "Tensor" and not issubclass(given, torch.Tensor)) or (kind == "int" and given is float):
        raise Unsupported(f"{name} is given a {given.__name__} where it declares {kind}.", "", "fails")
    if kind.startswith("List["):
        return [_converted(vm, item, kind[5:-1], name) for item in vm.outside.contents(vm.call(list, value))]
    if kind.startswith("Dict["):
        return vm.call(dict, value)
    return vm.call(_CONVERTED[kind], value) if kind in _CONVERTED else value


def _difference(scripted: Any, original: FunctionType) -> str | None:
    """How it may differ from its Python, which looks up names when it runs, and tells tuples from lists."""
    if older := _older_callee(scripted, original):
        return f"was compiled with another {older} than its Python now calls"
    graph = scripted.inlined_graph
    for comparison in (*graph.findAllNodes("aten::eq"), *graph.findAllNodes("aten::ne")):
        kinds = {x.node().kind() for x in comparison.inputs() if x.type().kind() == "ListType"}
        if "aten::size" in kinds and len(kinds) > 1:
            return "compares a shape with a list"
    return None


def _older_callee(scripted: Any, original: FunctionType) -> str | None:
    """Among the functions of its own module."""
    cells = [cell.cell_contents for cell in original.__closure__ or ()]
    current = {}
    for callee in (*map(original.__globals__.get, original.__code__.co_names), *cells):
        function = vars(callee).get("_torchdynamo_inline") if type(callee) is torch.jit.ScriptFunction else callee
        if type(function) is FunctionType and (compiled := internals.scripted_form_of(function)):
            current[compiled.qualified_name] = compiled, function
    for name in set(re.findall(r"\b__torch__[\w.]+", scripted.code)):
        if name not in current and _module_of(name) == _module_of(scripted.qualified_name):
            return str(name.rpartition(".")[2])
        if name in current and (older := _older_callee(*current[name])):
            return older
    return None


def _module_of(qualified_name: str) -> list[str]:
    return [part for part in qualified_name.split(".")[:-1] if not part.startswith("___torch_mangle")]
