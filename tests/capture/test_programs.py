"""The sample cases, the zoo of models, and random programs."""

import pytest
import torch

from compiler_lab.api import history_of
from tests.capture import random_programs
from tests.capture.support import compiled, graphs, reasons
from tests.programs import cases, zoo

# Each of these branches on tensor values, or has a shape that depends on them.
DATA_DEPENDENT = {
    "hf/LongformerForMaskedLM",
    "hf/SwitchTransformersForConditionalGeneration",
    "other/fasterrcnn_mobilenet_v3_large_fpn",
    "other/keypointrcnn_resnet50_fpn",
    "other/maskrcnn_resnet50_fpn",
    "other/nn_gru_packed_tagger",
    "other/retinanet_resnet50_fpn",
    "other/ssd300_vgg16",
    "other/ssdlite320_mobilenet_v3_large",
    "other/topk_experts",
}
ENDS_A_CUDA_PROCESS = "index_out_of_range_raises"  # As it does in eager.
QUICK = {*list(zoo.ZOO)[::12], "hf/T5ForConditionalGeneration", "hf/MambaForCausalLM", "other/topk_experts"}


def run_case(name, **options):
    made = []

    def compile(target, *, dynamic=None):
        made.append(compiled(target, dynamic=dynamic, **options))
        return made[-1]

    assert cases.run(cases.CASES[name], compile) is None
    assert all(graphs(fast) for fast in made)


@pytest.mark.parametrize("backend", ["eager", "lab"])
@pytest.mark.parametrize("name", cases.CASES)
def test_case(name, backend):
    run_case(name, backend=backend)


@pytest.mark.parametrize("name", cases.CASES)
def test_case_under_a_default_device(name):
    with torch.device("cpu"):
        run_case(name, backend="lab")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("name", [name for name in cases.CASES if name != ENDS_A_CUDA_PROCESS])
def test_case_on_a_gpu(name, mode):
    with torch.device("cuda"):
        run_case(name, backend="lab", mode=mode)


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in zoo.ZOO]
)
def test_model(name):
    try:
        model, args, kwargs = zoo.ZOO[name]()
    except ModuleNotFoundError as error:
        pytest.skip(f"needs {error.name}")
    fast = compiled(model)
    with torch.no_grad():
        got = fast(*args, **kwargs)
        torch.testing.assert_close(zoo.tensors(got), zoo.tensors(model(*args, **kwargs)))
    if name in DATA_DEPENDENT:
        assert graphs(fast)
        assert all("values" in reason for reason in reasons(fast)), reasons(fast)
    else:
        assert (len(graphs(fast)), reasons(fast)) == (1, [])
    assert not any("eagerly" in note and "did not hold" not in note for note in history_of(fast).notes)


@pytest.mark.parametrize(
    "first", [n if n in (0, 100, 800) else pytest.param(n, marks=pytest.mark.slow) for n in range(0, 10_000, 100)]
)
def test_random_programs(first):
    results = [random_programs.check(seed) for seed in range(first, first + 100)]
    assert [problem for problem, _ in results if problem] == []
    assert all(ran for _, ran in results)


@pytest.mark.parametrize("cache", [None, "static"])
def test_generation_compiles_the_prompt_and_the_step(cache):
    pytest.importorskip("transformers")
    model, _, _ = zoo.ZOO["hf/GPT2LMHeadModel"]()
    fast = compiled(model)
    for length in (7, 12):
        prompt = torch.randint(5, 100, (1, length))
        options = {"attention_mask": torch.ones_like(prompt), "cache_implementation": cache, "pad_token_id": 0}
        options |= {"max_length": 20, "min_length": 20, "do_sample": False}
        assert torch.equal(fast.generate(prompt, **options), model.generate(prompt, **options))
    assert reasons(fast) == []
    assert [segment.calls for segment in graphs(fast)] == [2, 19]


def test_an_encoder_takes_prompts_of_any_length_from_the_first_call():
    pytest.importorskip("transformers")
    model, _, _ = zoo.ZOO["hf/T5ForConditionalGeneration"]()
    fast, counts = compiled(model), set()
    for length in (7, 12, 9):
        prompt = torch.randint(5, 100, (1, length))
        options = {"attention_mask": torch.ones_like(prompt), "max_length": 6, "min_length": 6}
        options |= {"decoder_start_token_id": 0}
        assert torch.equal(fast.generate(prompt, **options), model.generate(prompt, **options))
        counts.add(len(graphs(fast)))
    assert counts == {4} and reasons(fast) == []
