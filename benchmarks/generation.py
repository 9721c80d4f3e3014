"""Tokens per second of `generate` on GPT-NeoX at the size of dolly-v2-3b, with the growing and the static cache.

    python -m benchmarks.generation --device cuda

The weights are random, in bfloat16 on a GPU. With such weights many tokens nearly tie, so the check is not on
the text: given eager's tokens, the compiled model must score each step as eager does. With the static cache,
`torch.compile` runs too, as transformers itself sets it up: on the decoding step, in its `reduce-overhead` mode.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GPTNeoXConfig

import compiler_lab as lab
from benchmarks.run import synchronise

# In bfloat16 most of the distance is eager's own rounding, over 32 layers.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 1e-1}
WARM_RUNS = 3


def generate(model: Any, prompt: Tensor, tokens: int, cache: str, by_torch: bool = False, **options: Any) -> Any:
    return model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=tokens,
        max_new_tokens=tokens,
        do_sample=False,
        pad_token_id=0,
        cache_implementation=None if cache == "growing" else cache,
        disable_compile=not by_torch,
        **options,
    )


def seconds_for(run: Callable[[], Any], device: str) -> float:
    synchronise(device)
    started = time.perf_counter()
    run()
    synchronise(device)
    return time.perf_counter() - started


def distance(fast: Any, model: Any, prompt: Tensor, tokens: int, cache: str) -> float:
    """Between the two models' logits along eager's text, as a share of their norm."""
    options = {"output_logits": True, "return_dict_in_generate": True}
    want = generate(model, prompt, tokens, cache, **options)
    got = generate(
        fast, prompt, tokens, cache, prefix_allowed_tokens_fn=lambda n, text: [want.sequences[n, len(text)]], **options
    )
    ours, theirs = (torch.stack(output.logits).float() for output in (got, want))
    return float((ours - theirs).norm() / theirs.norm())


def prepare(model: Any, prompt: Tensor, cache: str, arguments: argparse.Namespace) -> dict[str, Callable[[], Any]]:
    """Each contender, compiled, checked and run until its CUDA graphs are recorded."""
    ours = {"lab": lab.compile(model, mode=arguments.mode)}
    if arguments.device == "cuda" and cache == "growing":
        ours["lab unrecorded"] = lab.compile(model, options={"off": "cuda-graphs"})
    models = {"eager": model, **ours}
    runs = {name: partial(generate, each, prompt, arguments.tokens, cache) for name, each in models.items()}
    if arguments.device == "cuda" and cache == "static" and not arguments.without_torch:
        runs["torch"] = partial(generate, copy.copy(model), prompt, arguments.tokens, cache, by_torch=True)
    for name, run in runs.items():
        first, *_ = [seconds_for(run, arguments.device) for _ in range(1 if name == "eager" else WARM_RUNS)]
        print(f"{cache} cache, {name}: the first call took {first:.1f} s", flush=True)
    for fast in ours.values():
        if not (apart := distance(fast, model, prompt, arguments.tokens, cache)) < TOLERANCE[model.dtype]:
            raise RuntimeError(f"the logits are {apart:.2g} away from eager's")
        if (report := lab.report_of(fast)).errors or not report.kernels:
            raise RuntimeError(f"Compiler Lab ran it eagerly: {report.errors}")
    print(f"{cache} cache: we made {len(report.graphs)} graphs", flush=True)
    return dict(runs)


def race(runs: dict[str, Callable[[], Any]], arguments: argparse.Namespace) -> dict[str, float]:
    """Tokens per second."""
    turns = [[seconds_for(run, arguments.device) for run in runs.values()] for _ in range(arguments.rounds)]
    samples = zip(runs, zip(*turns, strict=True), strict=True)
    return {name: arguments.tokens / statistics.median(seconds) for name, seconds in samples}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--heads", type=int, default=32, help="each is 80 wide")
    parser.add_argument("--prompt", type=int, default=32, help="its length")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--caches", nargs="+", choices=["growing", "static"], default=["growing", "static"])
    parser.add_argument("--mode", default="default", help="of Compiler Lab")
    parser.add_argument("--without-torch", action="store_true", help="leave out torch.compile")
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def main() -> int:
    arguments = parse()
    device, width, tokens = arguments.device, 80 * arguments.heads, arguments.tokens
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    torch.manual_seed(0)
    config = GPTNeoXConfig(
        vocab_size=50280,
        num_hidden_layers=arguments.layers,
        num_attention_heads=arguments.heads,
        hidden_size=width,
        intermediate_size=4 * width,
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        prompt = torch.randint(1, config.vocab_size, (1, arguments.prompt))

    machine = torch.cuda.get_device_name() if device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"GPT-NeoX, {model.num_parameters() / 1e9:.2f} billion weights, {dtype}, {tokens} tokens, on {machine}")
    prepared = {cache: prepare(model, prompt, cache, arguments) for cache in arguments.caches}
    for cache, runs in prepared.items():
        speeds = race(runs, arguments)
        for name, speed in speeds.items():
            print(f"{cache:9}{name:16}{speed:7.1f} tokens/s {speed / speeds['eager']:6.2f} times eager", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
