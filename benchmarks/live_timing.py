"""Compares the time that a notebook's `%%compile` cell shows for its longest GPU kernel with `torch.profiler`'s.

    python -m benchmarks.live_timing [--engine lab|torch]

The notebook is run by a real Jupyter kernel, and the times are read from the outputs that it saves.
"""

from __future__ import annotations

import json

import nbclient
import nbformat

from benchmarks import results, tables
from benchmarks.results import Figure
from compiler_lab.report.report import MIME_TYPE

EXPRESSIONS = {
    "cos_sin": "x.cos().sin()",
    "softmax": "x.softmax(-1)",
    "column_sum": "(x * w).sum(0)",
    "layer_norm": "F.layer_norm(x[:3072], (4096,), w)",
}

SET_UP = """
%load_ext compiler_lab
import json, statistics, torch, torch.nn.functional as F, compiler_lab as lab
x, w = torch.randn(8192, 4096, device="cuda"), torch.randn(4096, device="cuda")

def profiled(function):
    '''The median time of each kernel, over launches that each start with a cold cache.'''
    ours = lab.compile(function, options={{"off": ["cuda-graphs"]}})
    fast = torch.compile(function) if {engine!r} == "torch" else ours
    fast(x, w)
    filler = torch.empty(1 << 26, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(20):
            filler.sum()
            fast(x, w)
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_time]
    return {{e.name: statistics.median(o.device_time for o in events if o.name == e.name) for e in events}}
"""


def main() -> None:
    parser = results.parser_for(__doc__, devices=("cuda",))
    parser.add_argument("--engine", choices=["lab", "torch"], default="lab")
    arguments = parser.parse_args()
    run = results.start_run(parser, arguments)
    sources = [SET_UP.format(engine=arguments.engine)]
    for expression in EXPRESSIONS.values():
        sources.append(f"%%compile --engine {arguments.engine} --target none\ny = {expression}")
        sources.append(f"print(json.dumps(profiled(lambda x, w: {expression})))")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    nbclient.NotebookClient(notebook, store_widget_state=False).execute()

    for name, shown, printed in zip(EXPRESSIONS, notebook.cells[1::2], notebook.cells[2::2], strict=True):
        report = next(output.data[MIME_TYPE] for output in shown.outputs if MIME_TYPE in output.get("data", {}))
        timing = json.loads(report["progress"])["timing"]
        profiler = json.loads("".join(output.text for output in printed.outputs if output.get("name") == "stdout"))
        kernels = {step["name"]: step["median_us"] for step in timing["measurements"] if step["kind"] == "kernel"}
        if not kernels or not kernels.keys() <= profiler.keys():
            raise SystemExit(f"The notebook timed {sorted(kernels)}, and the profiler saw {sorted(profiler)}.")
        longest = max(kernels, key=kernels.__getitem__)
        label = f"explorer/{name}" + results.departures(parser, arguments, "engine")
        figure = Figure(label, "microseconds", "profiler", kernels[longest], profiler[longest], run)
        tables.publish([figure], arguments.results)


if __name__ == "__main__":
    main()
