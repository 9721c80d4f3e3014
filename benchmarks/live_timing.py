"""Compares the times that a notebook's `%%compile` cells show on a GPU with `torch.profiler`'s, kernel by kernel.

    python -m benchmarks.live_timing [--engine lab|torch] [--device cpu]

The notebook is run by a real Jupyter kernel, and the times are read from the outputs that it saves. On a CPU the
profiler does not see generated kernels, so only the notebook's own times are printed.
"""

from __future__ import annotations

import argparse
import json

import nbclient
import nbformat

from compiler_lab.report.report import MIME_TYPE

EXPRESSIONS = ["x.cos().sin()", "x.softmax(-1)", "(x * w).sum(0)", "F.layer_norm(x[:3072], (4096,), w)"]
SHORTEST_US, GOAL = 20, 0.1

SET_UP = """
%load_ext compiler_lab
import json, statistics, torch, torch.nn.functional as F, compiler_lab as lab
x, w = torch.randn(8192, 4096, device={device!r}), torch.randn(4096, device={device!r})

def profiled(function):
    '''The median time of each kernel, over launches that each start with a cold cache.'''
    if not x.is_cuda:
        return {{}}
    ours = lab.compile(function, options={{"off": ["cuda-graphs"]}})
    fast = torch.compile(function) if {engine!r} == "torch" else ours
    fast(x, w)
    filler = torch.empty(1 << 26, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(20):
            filler.sum()
            fast(x, w)
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if "fused" in event.name and event.device_time]
    return {{e.name: statistics.median(o.device_time for o in events if o.name == e.name) for e in events}}
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["lab", "torch"], default="lab")
    parser.add_argument("--device", default="cuda")
    flags = parser.parse_args()
    sources = [SET_UP.format(device=flags.device, engine=flags.engine)]
    for expression in EXPRESSIONS:
        sources.append(f"%%compile --engine {flags.engine} --target none\ny = {expression}")
        sources.append(f"print(json.dumps(profiled(lambda x, w: {expression})))")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])
    nbclient.NotebookClient(notebook, store_widget_state=False).execute()

    errors = []
    for shown, printed in zip(notebook.cells[1::2], notebook.cells[2::2], strict=True):
        report = next(output.data[MIME_TYPE] for output in shown.outputs if MIME_TYPE in output.get("data", {}))
        timing = json.loads(report["progress"])["timing"]
        profiler = json.loads("".join(output.text for output in printed.outputs if output.get("name") == "stdout"))
        kernels = {step["name"]: step["median_us"] for step in timing["measurements"] if step["kind"] == "kernel"}
        if not kernels or (flags.device != "cpu" and kernels.keys() != profiler.keys()):
            raise SystemExit(f"The notebook timed {sorted(kernels)}, and the profiler saw {sorted(profiler)}.")
        for name, live in kernels.items():
            against = ""
            if profiler.get(name, 0) > SHORTEST_US:
                errors.append(live / profiler[name] - 1)
                against = f"  profiler {profiler[name]:7.1f} µs  {errors[-1]:+.1%}"
            print(f"{name:44} live {live:9.1f} µs{against}")
    print(timing["device"])
    if errors:
        print(f"The largest difference is {max(map(abs, errors)):.1%}, and the goal is {GOAL:.0%}.")


if __name__ == "__main__":
    main()
