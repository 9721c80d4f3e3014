"""Forty architectures of the test zoo at their real widths, for inference: `single/NAME` and `batch/NAME`.

Weights are random. The decoders with billions of weights keep four of their layers.
"""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.workloads import Builder, Model, first_output, hf_model, images, timm_model, tokens

_AT_224 = (
    *("beit_base_patch16_224", "cait_xxs24_224", "coat_lite_tiny", "coatnet_pico_rw_224", "convit_tiny"),
    *("convnextv2_atto", "davit_tiny", "dla46_c", "efficientformer_l1", "efficientvit_b0", "eva02_tiny_patch14_224"),
    *("ghostnet_050", "fasternet_t0", "hrnet_w18_small", "levit_128s", "mixnet_s", "nf_regnet_b0", "poolformer_s12"),
    *("pvt_v2_b0", "repvgg_a0", "res2net50_26w_4s", "resnest14d", "rexnet_100", "xcit_nano_12_p16_224"),
)
_WHOLE = (
    *("RobertaForQuestionAnswering", "DistilBertForSequenceClassification", "ElectraForPreTraining"),
    *("MobileBertForMaskedLM", "ModernBertForTokenClassification", "OPTForCausalLM"),
)
_FOUR_LAYERS = ("DebertaV2ForMaskedLM", "MistralForCausalLM", "Gemma2ForCausalLM", "Phi3ForCausalLM")


def _translate(model: nn.Module, ids: Tensor) -> Tensor:
    return model(input_ids=ids, decoder_input_ids=ids[:, :128])[0]


def _first(model: nn.Module, x: Tensor) -> Tensor:
    return model(x)[0]


MODELS = {
    **{name: Model(timm_model(name), images) for name in _AT_224},
    **{name: Model(hf_model(name), tokens, first_output) for name in _WHOLE},
    **{name: Model(hf_model(name, num_hidden_layers=4), tokens, first_output) for name in _FOUR_LAYERS},
    "T5ForConditionalGeneration": Model(hf_model("T5ForConditionalGeneration"), tokens, _translate),
    "BartForConditionalGeneration": Model(hf_model("BartForConditionalGeneration"), tokens, _translate),
    "Dinov2ForImageClassification": Model(hf_model("Dinov2ForImageClassification"), images, _first),
    "SegformerForSemanticSegmentation": Model(hf_model("SegformerForSemanticSegmentation"), images, _first),
    "Wav2Vec2ForCTC": Model(hf_model("Wav2Vec2ForCTC"), lambda batch: torch.randn(batch, 64000), _first),
    "ASTForAudioClassification": Model(
        hf_model("ASTForAudioClassification"), lambda batch: torch.randn(batch, 1024, 128), _first
    ),
}

WORKLOADS: dict[str, Builder] = {
    **{f"single/{name}": partial(model.workload, 1, 1) for name, model in MODELS.items()},
    **{f"batch/{name}": partial(model.workload, 64 if name in _AT_224 else 16, 4) for name, model in MODELS.items()},
}
