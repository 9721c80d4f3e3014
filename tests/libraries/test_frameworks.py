"""Small models of the libraries that people train and generate with, each used as its own documents say."""

import copy

import pytest
import torch
from torch import nn

import compiler_lab as lab

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:lightning")]


def ran_whole(fast, *names):
    """The report, once generated kernels have run without a break for each function so named."""
    report = lab.report_of(fast)
    assert not report.errors and not report.breaks, report
    ran = [each for each in report._document.segments if each.graph and each.graph.kernels and each.calls]
    inlined = {code.co_qualname for segment in report._segments if segment.calls for code in segment.inlined}
    assert ran and set(names) <= inlined | {segment.name for segment in ran}, report
    return report


def trains_alike(model, fast, loss_of):
    losses = [loss_of(each) for each in (fast, model)]
    torch.testing.assert_close(*losses)
    gradients = [
        torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], allow_unused=True)
        for loss in losses
    ]
    torch.testing.assert_close(*gradients)


def test_peft_trains_and_generates():
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, eos_token_id=None, **sizes))
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)).eval()
    fast, ids = lab.compile(model, fullgraph=True), torch.randint(1, 50, (2, 5))
    settings = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "max_new_tokens": 6, "pad_token_id": 0}
    assert torch.equal(fast.generate(**settings), model.generate(**settings))
    assert len(ran_whole(fast, "LlamaForCausalLM.forward").graphs) == 2  # The prompt, and a step.
    trains_alike(model, fast, lambda each: each(input_ids=ids, labels=ids).loss)
    ran_whole(fast, "PeftModelForCausalLM.forward")


def test_lightning_fits(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1))

        def training_step(self, batch, index):
            loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    model = Regression()
    fast = lab.compile(copy.deepcopy(model), fullgraph=True)
    batches = torch.utils.data.DataLoader(list(zip(torch.randn(12, 4), torch.randn(12, 1), strict=True)), 4)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    for each in (model, fast):
        lightning.Trainer(accelerator="cpu", max_epochs=2, default_root_dir=tmp_path, **quiet).fit(each, batches)
    torch.testing.assert_close(fast.state_dict(), model.state_dict())
    report = ran_whole(fast, "Sequential.forward")
    assert [(segment.calls, segment.backward_calls) for segment in report._document.segments] == [(6, 6)]
    assert any("training_step" in note and "mse_loss" in note for note in report.notes)


def test_diffusers_denoises_and_decodes():
    diffusers = pytest.importorskip("diffusers")
    blocks = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 2}
    kinds = {"down_block_types": ("AttnDownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet, vae = diffusers.UNet2DModel(8, **blocks, **kinds), diffusers.AutoencoderKL(**blocks)
    fast, x = lab.compile(unet, fullgraph=True), torch.randn(2, 3, 8, 8)
    trains_alike(unet, fast, lambda each: each(x, torch.tensor([3, 7])).sample.square().mean())
    ran_whole(fast, "UNet2DModel.forward")
    fast = lab.compile(vae, fullgraph=True)
    trains_alike(vae, fast, lambda each: each.decode(each.encode(x).latent_dist.mode()).sample.square().mean())
    ran_whole(fast, "Encoder.forward", "Decoder.forward")


def test_sentence_transformers_encodes_and_trains(tmp_path):
    library, transformers = pytest.importorskip("sentence_transformers"), pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "dog", "sat"]
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).save_pretrained(tmp_path)
    model = library.SentenceTransformer(str(tmp_path), device="cpu", local_files_only=True).eval()
    fast, texts = lab.compile(model, fullgraph=True), ["a cat sat", "a dog"]
    torch.testing.assert_close(*(each.encode(texts, convert_to_tensor=True) for each in (fast, model)))
    ran_whole(fast, "BertModel.forward")
    trains_alike(model, fast, lambda each: each(model.preprocess(texts))["sentence_embedding"][:, 0].sum())
    ran_whole(fast)


def test_whisper_transcribes_and_trains():
    transformers = pytest.importorskip("transformers")
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.WhisperConfig(
        vocab_size=50,
        d_model=16,
        num_mel_bins=8,
        max_source_positions=10,
        begin_suppress_tokens=None,
        **sizes,
        **tokens,
    )
    model = transformers.WhisperForConditionalGeneration(config).eval()
    fast, audio, labels = lab.compile(model, fullgraph=True), torch.randn(2, 8, 20), torch.randint(3, 50, (2, 4))
    assert torch.equal(*(each.generate(audio, max_new_tokens=5) for each in (fast, model)))
    report = ran_whole(fast, "WhisperEncoder.forward", "WhisperDecoder.forward")
    assert any("generate ran" in note for note in report.notes)
    trains_alike(model, fast, lambda each: each(audio, labels=labels).loss)
    ran_whole(fast)
