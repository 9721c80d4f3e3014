"""Times BERT over 50 sequence lengths: eager, on one dynamic compile, padded to powers of two, and `torch.compile`.

    python -m benchmarks.lengths --device cuda --chart lengths.png

The weights are random, in bfloat16 on a GPU. Every contender gets an attention mask, as a tokenizer would give
it. Padding is part of that contender's time. Each result is checked against eager's before it is timed.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import BertConfig, BertModel

import compiler_lab as lab
from benchmarks.run import synchronise

Encode = Callable[[Tensor, Tensor], Tensor]

LENGTHS = [round(8 + n * (512 - 8) / 49) for n in range(50)]
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 5e-2}  # The distance from eager, as a share of the result's norm.


def encoder(model: Callable[..., tuple[Tensor, ...]]) -> Encode:
    return lambda ids, mask: model(input_ids=ids, attention_mask=mask)[0]


def padded(encode: Encode) -> Encode:
    def run(ids: Tensor, mask: Tensor) -> Tensor:
        length = ids.shape[1]
        extra = (0, (1 << (length - 1).bit_length()) - length)
        return encode(F.pad(ids, extra), F.pad(mask, extra))[:, :length]

    return run


def warm_up(encode: Encode, eager: Encode, batches: list[tuple[Tensor, Tensor]], tolerance: float) -> float:
    """The seconds that a first pass over all the lengths takes."""
    seconds = 0.0
    for ids, mask in batches:
        started = time.perf_counter()
        got = encode(ids, mask).float()
        seconds += time.perf_counter() - started
        want = eager(ids, mask).float()
        if not (distance := (got - want).norm() / want.norm()) < tolerance:
            raise RuntimeError(f"at length {ids.shape[1]} the result is {distance:.2g} away from eager's")
    return seconds


def milliseconds(encode: Encode, ids: Tensor, mask: Tensor, calls: int) -> float:
    synchronise(ids.device.type)
    started = time.perf_counter()
    for _ in range(calls):
        encode(ids, mask)
    synchronise(ids.device.type)
    return (time.perf_counter() - started) / calls * 1e3


def draw(times: dict[str, list[float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, row in times.items():
        axes.plot(LENGTHS, row, marker=".", label=f"{name}: {sum(row):.0f} ms in all")
    axes.set(title=title, xlabel="Sequence length", ylabel="Milliseconds per batch", ylim=(0, None))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=120)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--heads", type=int, default=12, help="each is 64 wide")
    parser.add_argument("--mode", default="default", help="of Compiler Lab")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without-torch", action="store_true", help="leave out torch.compile")
    parser.add_argument("--without-cudnn", action="store_true", help="whose attention builds a plan for each length")
    parser.add_argument("--chart", type=Path, help="a file to draw the times in")
    return parser.parse_args()


@torch.no_grad()
def main() -> int:
    arguments = parse()
    device, width = arguments.device, 64 * arguments.heads
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    torch.manual_seed(0)
    if arguments.without_cudnn:
        torch.backends.cuda.enable_cudnn_sdp(False)
    config = BertConfig(
        num_hidden_layers=arguments.layers,
        num_attention_heads=arguments.heads,
        hidden_size=width,
        intermediate_size=4 * width,
    )
    with torch.device(device):
        model = BertModel(config).eval().to(dtype)
        batches = [(ids := torch.randint(1, 30000, (arguments.batch, n)), torch.ones_like(ids)) for n in LENGTHS]
    ours = {
        "lab, dynamic": lab.compile(model, dynamic=True, mode=arguments.mode),
        "lab, padded": lab.compile(model, dynamic=False, mode=arguments.mode),
    }
    contenders = {"eager": encoder(model), **{name: encoder(fast) for name, fast in ours.items()}}
    contenders["lab, padded"] = padded(contenders["lab, padded"])
    if not arguments.without_torch:
        contenders["torch.compile, dynamic"] = encoder(torch.compile(model, dynamic=True))

    first = {}
    for name, fn in contenders.items():
        first[name] = warm_up(fn, contenders["eager"], batches, TOLERANCE[dtype])
        print(f"{name}: the first pass took {first[name]:.1f} s", flush=True)
    reports = {name: lab.report_of(fast) for name, fast in ours.items()}
    if problems := [report.errors for report in reports.values() if report.errors or not report.kernels]:
        raise RuntimeError(f"Compiler Lab ran it eagerly: {problems}")
    times: dict[str, list[float]] = {name: [] for name in contenders}
    calls = 4 if device == "cuda" else 1
    for batch in batches:
        turns = [[milliseconds(fn, *batch, calls) for fn in contenders.values()] for _ in range(arguments.rounds)]
        for row, samples in zip(times.values(), zip(*turns, strict=True), strict=True):
            row.append(statistics.median(samples))

    machine = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    title = f"BERT, {arguments.layers} layers of {width}, batch {arguments.batch}, {dtype}, on {machine}"
    print(f"{title}\n{'':24}{'sweep, ms':>10}{'speed':>7}{'first pass, s':>15}{'graphs':>8}")
    for name, row in times.items():
        graphs = len(reports[name].graphs) if name in reports else ""
        print(f"{name:24}{sum(row):10.1f}{sum(times['eager']) / sum(row):7.2f}{first[name]:15.1f}{graphs:>8}")
    if arguments.chart:
        draw(times, title, arguments.chart)
    return 0


if __name__ == "__main__":
    sys.exit(main())
