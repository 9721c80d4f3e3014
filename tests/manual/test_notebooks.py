"""Each notebook runs from top to bottom in a kernel of its own, and what its text says is true of what it made."""

import os
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[2] / "notebooks"

EVERY_NOTEBOOK = """
import gc
import compiler_lab

def running(report):
    return [kernel for kernel in report.kernels if kernel.runs]

reports = [found for found in gc.get_objects() if type(found) is compiler_lab.Report]
assert any(map(running, reports)), "no kernel ran"
assert not (errors := [error for each in reports for error in each.errors]), errors
"""

CLAIMS = {
    "tour": ["(len(report.graphs), report.breaks, report.fallbacks) == (1, [], [])"],
    "advice": [
        "all(cause in [advice.cause for advice in each.advice] for each, cause in ("
        "(first, 'loader'), (prepared, 'loop'), (batched, 'repeated-work'), (hoisted, 'float64'), "
        "(narrowed, 'unused-gradients'))) or device == 'cuda'",
        "trial.state == 'done' and 0 < trial.distance < 1e-4",
        "last.advice == [] or device == 'cuda'",
    ],
    "tiles": [
        "[each.graphs[0].stages['gpu_loops'].count('contract(') for each in (product, attended)] == [1, 2]",
        "'running(' in attended.graphs[0].stages['gpu_loops']",
        "attended.graphs[0].stages['gpu_tiles'].count('# Carried.') == 3",
        "all(word in triton_of(attended) for word in ('rescaling', 'end = ')) and 'bias' in triton_of(product)",
    ],
    "fusion": [
        "[len(running(each)) for each in (apart, fused, rows, layered)] == [5, 1, 1, 2]",
        "moved == {'apart': 11 * x.nbytes, 'fused': 2 * x.nbytes}",
        "'product' in reason",
    ],
    "breaks": [
        "[(len(each.graphs), len(each.breaks)) for each in (broken, mended, effects)] == [(2, 1), (1, 0), (1, 0)]",
        "'torch.where' in message and len(history) == 1",
        "[graph.calls for graph in recompiled.graphs] == [3, 1, 1]",
    ],
    "autograd": [
        "cosines == {'eager': 4, 'compiled': 0}",
        "saved['eager'] > saved[1] > saved[0]",
        "'recomputed(sub' in trained.graphs[0].stages['partition']",
        "(found.kind, found.phase) == ('nan', 'backward')",
    ],
    "shapes": ["(len(report.graphs), len(lab.report_of(constant).graphs)) == (2, 5)"],
    "models": [
        "all((len(r.graphs), r.breaks, r.fallbacks) == (1, [], []) for r in (resnet_report, bert_report, timm_report))",
        "words == ['paris', 'code'] and any('uniform' in label for label in labels)",
        "4 * len(running(bert_report)) < len(bert_report.library_calls)",  # With kernels for each layer, about as many.
    ],
    "generation": [
        "torch.equal(tokens, model.generate(**prompt, **settings))",
        "[graph.calls for graph in report.graphs] == [1, 23] and len(lab.report_of(fast).graphs) == 2",
    ],
    "triton": [
        "(as_written, rounded_down) == ('right', 'wrong') and any('v4' in line for line in accesses)",
        "'0.5' in kernel.source and 'propagate_nan' in kernel.source",
    ],
    "extending": [
        "stable[-1] == 101 and naive_softplus(x)[-1].isinf()",
        "[(len(running(each)), len(each.fallbacks)) for each in (opaque, transparent)] == [(2, 1), (1, 0)]",
        "found.stage == 'prims' and len(removed) == 3",
    ],
    "engines": [
        "len(running(theirs)) == len(running(ours)) == len(running(ours.other)) == 1",
        "breaks == {'lab': 0, 'torch': 1}",
    ],
}
# The browser's tests run the tour too. The others download models, or wait for Inductor, processes or timing.
SLOW = ("tour", "models", "generation", "engines", "triton", "shapes", "autograd", "advice")


def test_every_notebook_is_tested_linked_from_the_tour_and_saved_without_outputs():
    assert {path.stem for path in FOLDER.glob("*.ipynb")} == set(CLAIMS)
    for name in CLAIMS:
        assert name == "tour" or f"({name}.ipynb)" in (FOLDER / "tour.ipynb").read_text()
        assert not any(cell.get("outputs") for cell in nbformat.read(FOLDER / f"{name}.ipynb", 4).cells)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CLAIMS])
def test_a_notebook(name, device, tmp_path):
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", 4)
    checks = [EVERY_NOTEBOOK, *(f"assert {claim}" for claim in CLAIMS[name])]
    notebook.cells += map(nbformat.v4.new_code_cell, checks)
    environment = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {})
    try:
        NotebookClient(notebook, timeout=900, store_widget_state=False).execute(cwd=tmp_path, env=environment)
    finally:
        nbformat.write(notebook, tmp_path / f"{name}.ipynb")
    printed = "".join(output.get("text", "") for cell in notebook.cells for output in cell.get("outputs", ()))
    assert "Compiler Lab failed" not in printed


def test_jupyters_own_threads_do_not_stop_a_cuda_graph_from_being_recorded(tmp_path):
    cells = [
        "%load_ext compiler_lab\nimport torch\nx = torch.randn(64)",
        "%%compile\nx.cos().sin()",
        "import threading\nfrom compiler_lab.runtime.cuda_graphs.thread_safety import others_at_work",
        "assert threading.active_count() > 1 and not others_at_work()",
        EVERY_NOTEBOOK,
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, timeout=300, store_widget_state=False).execute(cwd=tmp_path)
