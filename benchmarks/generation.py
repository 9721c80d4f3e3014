"""Tokens per second through transformers' own `generate`, with a prompt of a new length on every call.

    python -m benchmarks.generation --device cuda

We use the default cache, which grows. `torch.compile` gets its best set-up, which transformers itself makes: one static
cache for all calls, and the decoding step in `reduce-overhead` mode. The weights are random, so many tokens nearly tie,
and the check is not on the text: each step's logits must be as near float64's as eager's are, within a factor of two.
Every model has a process of its own, with empty caches. They compile at once, and are timed one at a time.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import multiprocessing
import os
import tempfile
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

import compiler_lab as lab
from benchmarks import results, tables
from benchmarks.checks import WrongResult, distance, is_right, require_kernels
from benchmarks.timing import race, seconds
from benchmarks.workloads import dtype_on

_SIZES = ("vocab_size", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
MODELS = {
    "llama": ("llama", (128256, 16, 2048, 8192, 32), {"num_key_value_heads": 8, "tie_word_embeddings": True}),
    "dolly": ("gpt_neox", (50280, 32, 2560, 10240, 32), {}),
}
WAYS = {"greedy": {"do_sample": False}, "sampled": {"do_sample": True, "top_k": 50, "top_p": 0.9}}
BATCHES = (1, 8)
SHORTEST, LONGEST = 40, 200  # Prompts.
THEIRS = "torch reduce-overhead"


def model_of(name: str, device: str, layers: int | None = None) -> Any:
    kind, sizes, more = MODELS[name]
    settings = dict(zip(_SIZES, sizes, strict=True)) | more | ({"num_hidden_layers": layers} if layers else {})
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings), dtype=dtype_on(device))
    model.generation_config.update(eos_token_id=model.config.vocab_size, pad_token_id=0)  # It is looked for in vain.
    return model.eval()


class Caller:
    """Each call has a new prompt, of a length that has not been seen. A batch is padded on the left."""

    def __init__(self, model: Any, batch: int, tokens: int, **options: Any) -> None:
        self.model, self.batch, self.tokens, self.options = model, batch, tokens, options
        self.lengths = (SHORTEST + 37 * n % (LONGEST - SHORTEST) for n in itertools.count())

    def __call__(self, way: str, **more: Any) -> Any:
        places = torch.arange(next(self.lengths), device=self.model.device)
        self.seen = (places >= 3 * torch.arange(self.batch, device=places.device)[:, None]).long()
        if cache := self.options.get("past_key_values"):
            cache.reset()
        settings = {"max_new_tokens": self.tokens} | WAYS[way] | self.options | more
        return self.model.generate(torch.randint_like(self.seen, 1, 1000), attention_mask=self.seen, **settings)


@torch.no_grad()
def check(ours: Caller, model: Any, tokens: int = 64) -> None:
    def logits(model: Any) -> list[Tensor]:
        seen = torch.nn.functional.pad(ours.seen, (0, tokens - 1), value=1)
        given = {"attention_mask": seen, "position_ids": (seen.cumsum(1) - 1).clamp(min=0), "logits_to_keep": tokens}
        return [model(made.sequences[:, :-1], **given).logits]

    made = ours("greedy", max_new_tokens=tokens, output_logits=True, return_dict_in_generate=True)
    wanted = logits(copy.deepcopy(model).double())
    error, eager = distance([torch.stack(made.logits, 1)], wanted), distance(logits(model), wanted)
    if not is_right(error, eager):
        raise WrongResult(f"its error is {error:.2g}, and eager's is {eager:.2g}")
    require_kernels(lab.report_of(ours.model))


def measure(name: str, batch: int, arguments: argparse.Namespace, run: results.Run, ready: Any, alone: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        caches = ("COMPILER_LAB_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        os.environ.update({variable: f"{folder}/{n}" for n, variable in enumerate(caches)})
        try:
            # Its first use replaces `Module.__init__`, which would cost us a recompile between our calls.
            torch.compile(torch.neg, backend="eager")(torch.ones(1))
            model = model_of(name, arguments.device, arguments.layers)
            callers = {"ours": Caller(lab.compile(model), batch, arguments.tokens)}
            if arguments.device == "cuda":
                cache = StaticCache(model.config, max_cache_len=LONGEST + arguments.tokens)
                callers[THEIRS] = Caller(copy.copy(model), batch, arguments.tokens, past_key_values=cache)
            else:
                callers["eager"] = Caller(model, batch, arguments.tokens)
            first = {who: seconds(partial(call, "greedy")) for who, call in callers.items()}
        finally:
            ready.wait()
        with alone:
            departures = f" layers={arguments.layers}" * bool(arguments.layers)
            label = f"generation/{name}{f', batch {batch}' * (batch > 1)}{departures}, {arguments.tokens} tokens"
            second = {who: seconds(partial(call, "greedy")) for who, call in callers.items()}
            figures = results.compared(f"{label}, first call", "seconds", first, run) * (batch == 1)
            figures += results.compared(f"{label}, second call", "seconds", second, run) * (batch == 1)
            for way in WAYS if batch == 1 else ["greedy"]:
                taken = race({who: partial(seconds, partial(call, way)) for who, call in callers.items()}, 3)
                speeds = {who: batch * arguments.tokens / time for who, time in taken.items()}
                figures += results.compared(f"{label}, {way}", "tokens_per_second", speeds, run)
            check(callers["ours"], model)
            torch.cuda.empty_cache()
            tables.publish(figures, arguments.results)


def main() -> None:
    parser = results.parser_for(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=BATCHES)
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    parser.add_argument("--tokens", type=int, default=256, help="how many to generate")
    run = results.start_run(parser, arguments := parser.parse_args())
    context, cases = multiprocessing.get_context("spawn"), [*itertools.product(arguments.models, arguments.batches)]
    turns = context.Barrier(len(cases)), context.Lock()
    workers = [context.Process(target=measure, args=(*case, arguments, run, *turns)) for case in cases]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    raise SystemExit(any(worker.exitcode for worker in workers))


if __name__ == "__main__":
    main()
