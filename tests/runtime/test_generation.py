"""transformers' own `generate` on a GPU, with its default cache and a new length on every call."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import compiler_lab as lab
from compiler_lab.api import history_of
from compiler_lab.fuse.steps import Call
from tests.operators.compare import assert_matches

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.gpu

SIZES = {"vocab_size": 1000, "hidden_size": 320, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZES | {"num_key_value_heads": 2, "intermediate_size": 640}
CONFIGS = {
    "llama": GROUPED,
    "gpt_neox": SIZES | {"intermediate_size": 640},
    "gpt2": SIZES,
    "gemma2": GROUPED | {"head_dim": 64, "sliding_window": 128},
    "mixtral": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 4},  # All of them, so that none nearly ties.
    "t5": SIZES | {"d_ff": 640, "num_decoder_layers": 2, "decoder_start_token_id": 0},
}
WAYS = {
    "greedy": {},
    "sampled": {"do_sample": True, "top_k": 50, "top_p": 0.9},
    "padded": {},
    "beams": {"num_beams": 3},
    "assisted": {"prompt_lookup_num_tokens": 4},
}


def model_of(name):
    kind = transformers.AutoModelForSeq2SeqLM if name == "t5" else transformers.AutoModelForCausalLM
    model = kind.from_config(transformers.AutoConfig.for_model(name, **CONFIGS[name]), dtype=torch.bfloat16)
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return model.cuda().eval()


def prompt_of(length, batch=1):
    tokens = torch.randint(1, 8, (batch, length), device="cuda")
    seen = torch.arange(length, device="cuda") >= torch.arange(batch, device="cuda")[:, None]
    return {"input_ids": tokens * seen, "attention_mask": seen.long()}


@torch.no_grad()
def assert_scored_as_eager(model, prompt, made):
    """Each step's logits, against one eager pass over the text that was made."""

    def logits(model):
        text, steps = made.sequences, len(made.logits)
        if model.config.is_encoder_decoder:
            return model(**prompt, decoder_input_ids=text[:, :-1]).logits.float()
        seen = torch.nn.functional.pad(prompt["attention_mask"], (0, steps - 1), value=1)
        places = (seen.cumsum(1) - 1).clamp(min=0)
        return model(text[:, :-1], attention_mask=seen, position_ids=places).logits[:, -steps:].float()

    found, eager = torch.stack(made.logits, 1), logits(model)
    if "beam_indices" in made:
        found = found[made.beam_indices, torch.arange(found.shape[1])]
    assert_matches(found.bfloat16(), eager.contiguous().bfloat16(), lambda: logits(copy.deepcopy(model).float()))


def generate(model, prompt, tokens, **more):
    return model.generate(**prompt, max_new_tokens=tokens, output_logits=True, return_dict_in_generate=True, **more)


def graphs_of(fast):
    assert not lab.report_of(fast).errors
    return {x.compiled.executable: x.calls for x in history_of(fast).segments if x.compiled}


@pytest.mark.parametrize(
    ("name", "way"), [*(("llama", way) for way in WAYS), *((name, "greedy") for name in CONFIGS if name != "llama")]
)
def test_each_step_scores_as_eager(name, way):
    fast = lab.compile(model := model_of(name))
    for length in (19, 40, 32):
        prompt = prompt_of(length, 4 if way == "padded" else 1)
        assert_scored_as_eager(model, prompt, generate(fast, prompt, 40, **WAYS[way]))
    graphs = graphs_of(fast)
    step = max(graphs, key=graphs.get)
    if way != "assisted":
        assert graphs[step] > 100 and all(graph.replays >= graphs[step] - 1 for graph in step.kernel_graphs)
        assert step.kernel_graphs and (
            name == "mixtral" or not any(isinstance(x, Call) for x in step.plan.instructions)
        )


class Stopped(Exception):
    pass


class Streamer:
    def __init__(self, patience):
        self.tokens, self.patience = [], patience

    def put(self, tokens):
        self.tokens += tokens.flatten().tolist()
        if len(self.tokens) > self.patience:
            raise Stopped

    def end(self):
        pass


def test_requests_from_four_threads_are_right_and_leave_no_memory():
    def serve(seed):
        rng = random.Random(seed)
        prompt, streamer = prompt_of(length := rng.randint(17, 90)), Streamer(length + rng.choice([5, 99, 99]))
        try:
            made = generate(fast, prompt, rng.randint(12, 30), streamer=streamer if seed % 2 else None)
        except Stopped:
            return False
        assert not seed % 2 or streamer.tokens == made.sequences[0].tolist()
        answers.append((prompt, made))
        return True

    fast, held = lab.compile(model := model_of("llama")), []
    with ThreadPoolExecutor(4) as pool:
        for start in range(0, 200, 50):
            answers = []
            assert 25 < sum(pool.map(serve, range(start, start + 50))) < 50
            with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # It plans nothing for a length.
                while answers:
                    assert_scored_as_eager(model, *answers.pop())
            held.append(torch.cuda.memory_allocated())
    assert max(held[1:]) - held[1] < 1 << 20
    graphs = graphs_of(fast)
    assert len(graphs) <= 3 and max(graphs, key=graphs.get).kernel_graphs[0].replays > 1000


def test_running_out_of_memory_raises_as_in_eager_and_the_next_call_works(request):
    def starve(text, scores):
        if text.shape[1] == 2030:
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(0.0)
        return scores

    request.addfinalizer(lambda: torch.cuda.set_per_process_memory_fraction(1.0))
    fast, prompt = lab.compile(model := model_of("llama")), prompt_of(2000, 16)
    with pytest.raises(torch.OutOfMemoryError):
        fast.generate(**prompt, max_new_tokens=2000, logits_processor=[starve])
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert_scored_as_eager(model, prompt := prompt_of(30, 16), generate(fast, prompt, 10))
    assert graphs_of(fast)
