"""Times BERT over 50 sequence lengths: eager, on one dynamic compile, padded to powers of two, and `torch.compile`.

    python -m benchmarks.lengths --device cuda --chart docs/images/lengths.png

The weights are random, in bfloat16 on a GPU. Every contender gets an attention mask, as a tokenizer would give
it. Padding is part of that contender's time. Each result is checked against eager's before it is timed.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import BertConfig, BertModel

import compiler_lab as lab
from benchmarks import results, tables
from benchmarks.checks import WrongResult, distance, require_kernels
from benchmarks.timing import race, seconds
from benchmarks.workloads import dtype_on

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


def check(encode: Encode, eager: Encode, batches: list[tuple[Tensor, Tensor]], tolerance: float) -> None:
    for ids, mask in batches:
        if not (apart := distance([encode(ids, mask)], [eager(ids, mask)])) < tolerance:
            raise WrongResult(f"at length {ids.shape[1]} the result is {apart:.2g} away from eager's")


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


def make_parser() -> argparse.ArgumentParser:
    parser = results.parser_for(__doc__)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--heads", type=int, default=12, help="each is 64 wide")
    parser.add_argument("--mode", default="default", help="of Compiler Lab")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without-torch", action="store_true", help="leave out torch.compile")
    parser.add_argument("--without-cudnn", action="store_true", help="whose attention builds a plan for each length")
    parser.add_argument("--chart", type=Path, help="a file to draw the times in")
    return parser


@torch.no_grad()
def main() -> None:
    arguments = (parser := make_parser()).parse_args()
    run = results.start_run(parser, arguments)
    device, width, dtype = arguments.device, 64 * arguments.heads, dtype_on(arguments.device)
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
        "ours": lab.compile(model, dynamic=True, mode=arguments.mode),
        "ours, padded": lab.compile(model, dynamic=False, mode=arguments.mode),
    }
    contenders = {"eager": encoder(model), **{name: encoder(fast) for name, fast in ours.items()}}
    contenders["ours, padded"] = padded(contenders["ours, padded"])
    if not arguments.without_torch:
        contenders["torch dynamic"] = encoder(torch.compile(model, dynamic=True))

    for fn in contenders.values():
        check(fn, contenders["eager"], batches, TOLERANCE[dtype])
    for fast in ours.values():
        require_kernels(lab.report_of(fast))
    times: dict[str, list[float]] = {name: [] for name in contenders}
    calls = 4 if device == "cuda" else 1
    for batch in batches:
        turns = {name: partial(seconds, partial(fn, *batch), calls) for name, fn in contenders.items()}
        for name, taken in race(turns, arguments.rounds).items():
            times[name].append(taken * 1e3)

    label = "lengths/bert" + results.departures(parser, arguments, "batch", "layers", "heads", "mode", "without_cudnn")
    sweeps = {name: sum(row) for name, row in times.items()}
    tables.publish(results.compared(label, "milliseconds", sweeps, run), arguments.results)
    if arguments.chart:
        title = f"BERT, {arguments.layers} layers of {width}, batch {arguments.batch}, {dtype}, on {run.hardware}"
        draw(times, title, arguments.chart)


if __name__ == "__main__":
    main()
