"""Every model of the zoo, through the default back end.

Run as a module, it prints what became of each: python -m tests.operators.test_zoo [--dynamic] [PATTERN ...]
"""

import copy
import fnmatch
import sys
from collections import Counter
from unittest import mock

import pytest
import torch

import compiler_lab as lab
from compiler_lab.api import history_of
from tests.operators.compare import assert_matches, copies
from tests.programs import zoo

QUICK = {"hf/BertForMaskedLM", "other/unet", "other/nn_embedding_bag_recommender", "other/spatial_transformer"}
# Channels-last convolutions round more, in eager too, so here eager must use the same kernels as we do.
AMPLIFY_ROUNDING = {
    "other/keypointrcnn_resnet50_fpn",
    "other/maskrcnn_resnet50_fpn",
    "other/raft_large",
    "timm/inception_v4",
}
FALLBACKS = {
    **{
        f"hf/{name}ForCausalLM": {"transformers.grouped_mm_fallback"}
        for name in ("Mixtral", "Qwen2Moe", "DeepseekV3", "GptOss")
    },
    **{
        f"other/{name}_fpn": {"aten.nonzero", "torchvision.roi_align"}
        for name in ("fasterrcnn_mobilenet_v3_large", "keypointrcnn_resnet50", "maskrcnn_resnet50")
    },
    **{
        f"other/{name}": {"aten.nonzero"}
        for name in ("retinanet_resnet50_fpn", "ssd300_vgg16", "ssdlite320_mobilenet_v3_large")
    },
    "hf/SwitchTransformersForConditionalGeneration": {"aten.nonzero"},
}


def check(name, dynamic=None):
    """What the model runs eagerly for want of a lowering, once its outputs have matched eager's."""
    model, args, kwargs = zoo.ZOO[name]()
    if name in AMPLIFY_ROUNDING:
        model.to(memory_format=torch.channels_last)

    def precise():
        wide_args, wide_kwargs = copies((args, kwargs), precise=True)
        with mock.patch.object(torch.Tensor, "float", torch.Tensor.double):
            return zoo.tensors(copy.deepcopy(model).double()(*wide_args, **wide_kwargs))

    fast = lab.compile(model, dynamic=dynamic)
    with torch.no_grad():
        assert_matches(zoo.tensors(fast(*args, **kwargs)), zoo.tensors(model(*args, **kwargs)), precise)
    report = lab.report_of(fast)
    assert not report.errors, report.errors
    graphs = [segment.compiled for segment in history_of(fast).segments if segment.compiled]
    assert report.kernels or any(graph.notes for graph in graphs)
    return {name for graph in graphs for name in (["a whole graph"] if graph.notes else graph.fallbacks)}


@pytest.mark.parametrize("name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in zoo.ZOO])
def test_model(name):
    assert check(name) == FALLBACKS.get(name, set())


def main(patterns, dynamic):
    table = Counter()
    for name in (name for name in zoo.ZOO if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)):
        try:
            why = check(name, dynamic)
            outcome = "fallback" if why else "no fallback"
        except Exception as error:
            outcome, why = "failed", " ".join(f"{type(error).__name__}: {error}".split())[:400]
        table[outcome] += 1
        print(f"{outcome:12}{name} {why or ''}", flush=True)
    print(dict(table))
    return int(table["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main([x for x in sys.argv[1:] if x != "--dynamic"] or ["*"], "--dynamic" in sys.argv or None))
