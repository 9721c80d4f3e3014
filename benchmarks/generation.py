"""Tokens per second of `generate` on GPT-NeoX at the size of dolly-v2-3b, with the growing and the static cache.

    python -m benchmarks.generation --device cuda

The weights are random, in bfloat16 on a GPU. With such weights many tokens nearly tie, so the check is not on
the text: given eager's tokens, the compiled model must score each step as eager does. With the static cache,
`torch.compile` runs too, as transformers itself sets it up: on the decoding step, in its `reduce-overhead` mode.
"""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GPTNeoXConfig

import compiler_lab as lab
from benchmarks import results, tables
from benchmarks.checks import WrongResult, distance, require_kernels
from benchmarks.timing import race, seconds
from benchmarks.workloads import dtype_on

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


def disagreement(fast: Any, model: Any, prompt: Tensor, tokens: int, cache: str) -> float:
    """Between the two models' logits along eager's text, as a share of their norm."""
    options = {"output_logits": True, "return_dict_in_generate": True}
    want = generate(model, prompt, tokens, cache, **options)
    got = generate(
        fast, prompt, tokens, cache, prefix_allowed_tokens_fn=lambda n, text: [want.sequences[n, len(text)]], **options
    )
    return distance(list(got.logits), list(want.logits))


def prepare(model: Any, prompt: Tensor, cache: str, arguments: argparse.Namespace) -> dict[str, Callable[[], Any]]:
    """Each contender, compiled, checked and run until its CUDA graphs are recorded."""
    ours = {"ours": lab.compile(model, mode=arguments.mode)}
    if arguments.device == "cuda" and cache == "growing":
        ours["our no-cudagraphs"] = lab.compile(model, options={"off": "cuda-graphs"})
    models = {"eager": model, **ours}
    runs = {name: partial(generate, each, prompt, arguments.tokens, cache) for name, each in models.items()}
    if arguments.device == "cuda" and cache == "static" and not arguments.without_torch:
        runs["torch reduce-overhead"] = partial(
            generate, copy.copy(model), prompt, arguments.tokens, cache, by_torch=True
        )
    for name, run in runs.items():
        seconds(run, 1 if name == "eager" else WARM_RUNS)
    for fast in ours.values():
        if not (apart := disagreement(fast, model, prompt, arguments.tokens, cache)) < TOLERANCE[model.dtype]:
            raise WrongResult(f"the logits are {apart:.2g} away from eager's")
        require_kernels(lab.report_of(fast))
    return dict(runs)


def make_parser() -> argparse.ArgumentParser:
    parser = results.parser_for(__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--heads", type=int, default=32, help="each is 80 wide")
    parser.add_argument("--prompt", type=int, default=32, help="its length")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--caches", nargs="+", choices=["growing", "static"], default=["growing", "static"])
    parser.add_argument("--mode", default="default", help="of Compiler Lab")
    parser.add_argument("--without-torch", action="store_true", help="leave out torch.compile")
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def main() -> None:
    arguments = (parser := make_parser()).parse_args()
    run = results.start_run(parser, arguments)
    device, width, dtype = arguments.device, 80 * arguments.heads, dtype_on(arguments.device)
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

    departures = results.departures(parser, arguments, "layers", "heads", "prompt", "tokens", "mode")
    for cache in arguments.caches:
        turns = {name: partial(seconds, each) for name, each in prepare(model, prompt, cache, arguments).items()}
        speeds = {name: arguments.tokens / taken for name, taken in race(turns, arguments.rounds).items()}
        figures = results.compared(f"generation/{cache}{departures}", "tokens_per_second", speeds, run)
        tables.publish(figures, arguments.results)


if __name__ == "__main__":
    main()
