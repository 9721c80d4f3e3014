"""The code under "Keep the speed-up" runs when it is pasted, and compiles all that the cell did."""

import pytest
import torch

import compiler_lab as lab

SET_UP = """
import torch.nn.functional as F
torch.manual_seed(0)
x, net = torch.randn(4, 8), nn.Sequential(nn.Linear(8, 8), nn.Tanh())
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
"""
CELLS = [
    "y = F.gelu(F.layer_norm(x, (8,)))",
    "y = net(x)",
    "y = net(x).relu() * 2",
    "h = x + 1\nx = h.sin()\ny = x * h\ndel h\ny += 1",
    "with torch.no_grad():\n    other = nn.Softmax(-1)\n    y = other(net(torch.ones(2, 8)))",
    "a = x.sin()\nif a.sum() > 0:\n    b = a * 2\n    a = b\ny = a.cos()",
    "fast = 3\ny = sum([t.exp() for t in x]) * fast\nimport math\ny = y.log()\ny.sum()",
    "for i in range(3):\n    optimizer.zero_grad()\n    y = net(x).square().mean()\n"
    "    y.backward()\n    optimizer.step()",
]


def operations(report):
    return sorted(str(n.target) for graph in report.graphs for n in graph.fx.graph.nodes if n.op.startswith("call"))


@pytest.mark.parametrize("cell", CELLS)
def test_the_code_compiles_what_the_cell_did(notebook, cell):
    notebook.run(SET_UP)
    report = notebook.compile(cell, "--no-timing --target none --backend eager")
    expected = notebook.names.pop("y")
    notebook.run(SET_UP)
    ran = notebook.run(report._document.keep_with)
    assert ran.error is None, report._document.keep_with
    torch.testing.assert_close(notebook.names["y"], expected)
    made = [value for name, value in notebook.names.items() if name.startswith("fast") and callable(value)]
    assert sorted(name for fast in made for name in operations(lab.report_of(fast))) == operations(report) != []


def test_the_code_has_the_cells_flags(notebook):
    notebook.run(SET_UP)
    code = notebook.compile("y = net(x)", "--no-timing --dynamic --fullgraph --off fusion --backend eager")
    assert code._document.keep_with == (
        "import compiler_lab\n\n"
        "fast = compiler_lab.compile(net, dynamic=True, fullgraph=True, backend='eager', options={'off': ['fusion']})"
        "\n\ny = fast(x)"
    )


def test_explain_names_the_model_as_its_caller_does():
    block = torch.nn.Tanh()
    code = lab.explain(block, backend="eager", options={"freeze": True})(torch.ones(2))._document.keep_with
    exec(code, namespace := {"block": block})
    assert "'freeze': True" in code and namespace["fast"](torch.zeros(1)) == 0
    assert lab.explain(lambda x: x + 1, backend="eager")(torch.ones(2))._document.keep_with == ""
