"""Pretrained BERT under `%%compile`, on real padded sentences."""

import pytest
import torch

SENTENCES = [
    "The capital of France is [MASK].",
    "She poured herself a cup of [MASK] and sat down by the window to read the morning paper.",
    "[MASK] is the largest planet.",
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bert_fills_in_masked_words_as_eager_does(notebook, device):
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained("google-bert/bert-base-uncased")
    except OSError:
        pytest.skip("google-bert/bert-base-uncased cannot be downloaded")
    notebook.names.update(sentences=SENTENCES, device=device)
    report = notebook.compile("""
        from transformers import AutoModelForMaskedLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
        model = AutoModelForMaskedLM.from_pretrained("google-bert/bert-base-uncased").eval().to(device)
        batch = tokenizer(sentences, padding=True, return_tensors="pt").to(device)
        with torch.no_grad():
            logits = model(**batch).logits
        words = tokenizer.convert_ids_to_tokens(logits[batch.input_ids == tokenizer.mask_token_id].argmax(-1))
    """)
    names = notebook.names
    assert not names["batch"].attention_mask.all()
    with torch.no_grad():
        expected = names["model"](**names["batch"]).logits
    torch.testing.assert_close(names["logits"], expected, rtol=1e-3, atol=1e-3)
    masked = names["batch"].input_ids == names["tokenizer"].mask_token_id
    assert names["words"] == names["tokenizer"].convert_ids_to_tokens(expected[masked].argmax(-1))
    assert names["words"][0] == "paris"
    assert (len(report.graphs), report.breaks, report.fallbacks) == (1, [], [])
    assert report.kernels and all(kernel.runs for kernel in report.kernels)
    assert len(str(notebook.last.bundles)) < 2_000_000
