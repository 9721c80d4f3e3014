"""What to tell someone whose cell compiled nothing."""

from __future__ import annotations

import ast


def why_nothing_compiled(statements: list[ast.stmt], label: str, outcome: str) -> str:
    subject = "The cell" if label == "Cell" else label
    if outcome != "finished":
        return f"{subject} stopped before any tensor work was captured."
    definitions = [node for node in statements if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    used = {node.id for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)}
    if uncalled := [definition for definition in definitions if definition.name not in used]:
        names = ", ".join(f"`{definition.name}`" for definition in definitions)
        return f"{subject} defines {names}, but code is compiled when it is called. Add `{_call(uncalled[-1])}`."
    return (
        f"{subject} does no tensor work: all of it ran as plain Python. "
        "If that is the wrong guess, put a `# compile` line above the statements to compile."
    )


def _call(definition: ast.FunctionDef | ast.ClassDef) -> str:
    if isinstance(definition, ast.FunctionDef):
        return f"{definition.name}({_required(definition)})"
    methods = {node.name: node for node in definition.body if isinstance(node, ast.FunctionDef)}
    built = f"{definition.name}({_required(methods['__init__'], skip=1) if '__init__' in methods else ''})"
    run = methods.get("forward") or methods.get("__call__")
    return f"{built}({_required(run, skip=1) if run else 'x'})"


def _required(function: ast.FunctionDef, skip: int = 0) -> str:
    parameters = [*function.args.posonlyargs, *function.args.args]
    return ", ".join(parameter.arg for parameter in parameters[skip : len(parameters) - len(function.args.defaults)])
