"""PyTorch's private names are used through one module, and a release that lacks one runs the code eagerly."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from compiler_lab import internals

PACKAGE = Path(internals.__file__).parent
PRIVATE = re.compile(r"(torch|nn)(\.\w+)*\._[^_]")


def private_names_in(source):
    nodes = list(ast.walk(ast.parse(source)))
    names = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
    names += [f"{node.module}.{each.name}" for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names]
    names += [each.name for node in nodes if isinstance(node, ast.Import) for each in node.names]
    if "torch.ops.aten" in [ast.unparse(node.value) for node in nodes if isinstance(node, ast.Assign)]:
        names += [f"torch.ops.{name}" for name in names if name.startswith("aten.")]
    return {name for name in names if PRIVATE.match(name)}


@pytest.mark.parametrize(
    "source", ["torch._C.f()", "from torch._ops import A", "import torch._x", "aten = torch.ops.aten; aten._softmax"]
)
def test_the_search_finds_a_private_name(source):
    assert private_names_in(source)


def test_no_other_module_uses_a_private_name():
    modules = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "stock" and path.stem != "internals"]
    found = {str(path.relative_to(PACKAGE)): private_names_in(path.read_text()) for path in modules}
    assert {path: names for path, names in found.items() if names} == {}


def test_this_pytorch_has_all_that_is_needed():
    assert internals.missing == []


# PyTorch's own code needs many of the names, so they are gone only while ours looks for them.
WITHOUT = """
import json, operator, sys, warnings
import torch
gone = [(operator.attrgetter(owner)(sys.modules[__name__]), name) for owner, name in json.loads(sys.argv[1])]
gone = [(owner, name, vars(owner)[name]) for owner, name in gone if name in vars(owner)]
for owner, name, _ in gone:
    delattr(owner, name)
import compiler_lab.internals
for owner, name, value in gone:
    setattr(owner, name, value)

import compiler_lab as lab
import compiler_lab.pipeline.driver
model, x = torch.nn.Linear(2, 2), torch.ones(2)
with warnings.catch_warnings(record=True) as warned:
    fast = lab.compile(model)
    assert torch.allclose(fast(x), model(x))
    reports = lab.report_of(fast), lab.explain(lambda x: x.sin())(x)
said = [str(each.message) for each in warned]
print(json.dumps([[report.errors, len(report.kernels), report.notes, said] for report in reports]))
"""
PATHS = re.findall(r"_(needed|optional)\(\s*lambda: (torch[\w.]*)\.(\w+)", Path(internals.__file__).read_text())


def reports_without(paths):
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT, json.dumps(paths)], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    "paths", [[("torch._C", "_DisableAutocast")], [path[1:] for path in PATHS]], ids=["one", "all"]
)
def test_without_a_name_that_is_needed_the_code_runs_eagerly_and_says_so(paths):
    for errors, kernels, notes, warnings in reports_without(paths):
        assert (errors, kernels) == ([], 0)
        assert all(any("_DisableAutocast" in text for text in texts) for texts in (notes, warnings))


def test_without_the_optional_names_it_still_compiles():
    errors, kernels, notes, warnings = reports_without([path[1:] for path in PATHS if path[0] == "optional"])[1]
    assert (errors, kernels, notes, warnings) == ([], 1, [], [])
