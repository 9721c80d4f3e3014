"""Run by torchrun: collectives are nodes, give eager's results, and never run twice."""

import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing import assert_close

import compiler_lab as lab
from tests.capture.support import graphs, reasons
from tests.programs.cases import outcome


def collectives_in(run):
    """What `run` returns, and how many collectives the process group has run meanwhile."""
    before = dist.group.WORLD._get_sequence_number_for_group()
    return run(), dist.group.WORLD._get_sequence_number_for_group() - before


def steps_of(executable):
    return [
        (getattr(work, "kernel", None) and "kernel") or work.node.op.name.split(".")[1]
        for work, _ in executable.program.work.values()
    ]


def whole(fast, count=1):
    report = lab.report_of(fast)
    assert len(graphs(fast)) == count and report.kernels and not (report.breaks or report.notes or report.fallbacks), (
        report
    )
    return graphs(fast)[0].compiled


def in_place(x):
    total, largest, first = x.sin(), x.cos(), x * dist.get_rank()
    parts, gathered, share = [torch.empty_like(x) for _ in range(2)], x.new_empty(8, 6), x.new_empty(2, 6)
    dist.all_reduce(total)
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=dist.group.WORLD)
    dist.broadcast(first, 1)
    dist.all_gather(parts, total + x)
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(gathered, x)
    getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(share, x * 2)
    dist.all_reduce(x)
    return total / dist.get_world_size(), largest, first, parts, gathered + 1, share


def the_forms_that_write_in_place():
    fast = lab.compile(in_place, fullgraph=True)
    for _ in range(2):
        x, y = (x := torch.randn(4, 6)), x.clone()
        assert_close((collectives_in(lambda: fast(x)), x), (collectives_in(lambda: in_place(y)), y))  # noqa: B023
    whole(fast)


def overlap_and_gradients():
    def fn(x, w, mesh):
        first = functional.all_reduce(x.sin().t(), "sum", mesh).wait().exp()
        other = x @ w
        return first.sum() + functional.all_reduce(x.cos(), "sum", dist.group.WORLD).mul(other).sum()

    x, w, mesh = torch.randn(4, 6, requires_grad=True), torch.randn(6, 6), dist.init_device_mesh("cpu", (2,))
    fast = lab.compile(fn, fullgraph=True, dynamic=True, options={"memory_budget": 0})
    assert_close(*(collectives_in(lambda: torch.autograd.grad(each(x, w, mesh), x)) for each in (fast, fn)))  # noqa: B023
    steps = [name for name in steps_of(whole(fast).executable) if name != "kernel"]
    assert steps == ["all_reduce", "all_reduce", "mm", "wait_tensor", "wait_tensor"], steps
    with pytest.raises(RuntimeError, match="repeat its collectives"):
        torch.autograd.grad(fast(x, w, mesh), x, create_graph=True)


def a_failure_on_one_process_repeats_nothing():
    def fn(x, index):
        y = x[index.clamp(max=1)].sin()
        dist.all_reduce(y)
        try:
            return y[index] * 2
        except IndexError:
            return y

    fast, x, index = lab.compile(fn, fullgraph=True), torch.randn(4), torch.tensor([0, 1 + 8 * dist.get_rank()])
    assert_close(*(collectives_in(lambda: each(x, index)) for each in (fast, fn)))  # noqa: B023
    assert len(graphs(fast)) == 3 and not reasons(fast)

    def faulty(graph, inputs):
        return lambda *inputs: (graph(*inputs), 1 / 0)

    fast = lab.compile(lambda x: dist.all_reduce(x), backend=faulty)
    assert collectives_in(lambda: outcome(fast, x)) == ("ZeroDivisionError", 1)


def a_metric_leaves_second_derivatives_alone():
    def fn(x):
        loss = x.sin().sum()
        dist.all_reduce(shown := loss.detach().clone())
        return loss * x.cos().sum(), shown

    def twice(each):
        loss, shown = each(x)
        return shown, torch.autograd.grad(torch.autograd.grad(loss, x, create_graph=True)[0].sum(), x)

    fast, x = lab.compile(fn, fullgraph=True), torch.randn(4, requires_grad=True)
    assert_close(*(collectives_in(lambda: twice(each)) for each in (fast, fn)))  # noqa: B023
    whole(fast, 3)


def timing_and_checking_repeat_nothing():
    def fn(x):
        dist.all_reduce(y := x.sin())
        return y * 2

    def explored():
        report = lab.explain(fn, engine="both")(x)
        report.measure(0.1)
        return report.result, report.notes

    def checked():
        return (check := lab.check(fn)(x)).result, [repr(check)]

    want = fn(x := torch.randn(4))
    for run in (explored, checked):
        (result, notes), count = collectives_in(run)
        assert_close(result, want)
        assert count == 1 and any("run only once" in note for note in notes), notes


def sharded(*before):
    """A block whose two linear layers are split between the processes."""
    torch.manual_seed(0)
    mesh, block = dist.init_device_mesh("cpu", (2,)), nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.Linear(8, 6))
    return nn.Sequential(*before, parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}))


def trained(model, x):
    y = model(x)
    gradients = torch.autograd.grad(y.sin().sum(), list(model.parameters()))
    return y + 0, [x.to_local() + 0 if isinstance(x, DTensor) else x + 0 for x in gradients]


def tensor_parallelism_is_one_graph():
    model, x = sharded(nn.LayerNorm(6)), torch.randn(4, 6)
    fast = lab.compile(model, fullgraph=True)
    assert_close(*(collectives_in(lambda: trained(each, x)) for each in (fast, model)))  # noqa: B023
    assert len(graphs(fast)) == 1 and {x.phase for x in lab.report_of(fast).kernels} == {"forward", "backward"}


def sharded_tensors_and_pending_results_pass_between_graphs():
    """A look-up may fail, so its graph ends before the first collective, with a partial sum in hand."""
    torch.manual_seed(0)
    blocks, x = [sharded(nn.Embedding(5, 6)), sharded(), sharded(), sharded()], torch.tensor([1, 4, 2])
    fast = nn.Sequential(lab.compile(blocks[0]), blocks[1], lab.compile(blocks[2]), blocks[3])
    assert_close(trained(fast, x), trained(nn.Sequential(*blocks), x))
    report = lab.report_of(fast)
    assert len(report.graphs) == 3 and report.kernels and not report.errors and not report.breaks, report


def a_sharded_table_is_left_as_it_was():
    torch.manual_seed(0)
    table, x = nn.Embedding(6, 4), torch.tensor([1, 4, 2])
    parallelize_module(table, dist.init_device_mesh("cpu", (2,)), RowwiseParallel(input_layouts=Replicate()))
    fast = lab.compile(table)
    assert_close(trained(fast, x), trained(table, x))
    assert not lab.report_of(fast).errors


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    for name in sys.argv[1:]:
        globals()[name]()
        print("passed", flush=True)
    dist.destroy_process_group()
