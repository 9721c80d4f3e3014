"""Training under `%%compile`: the same weights as eager, and a report that does not grow with the steps."""

import pytest
import torch

STEP = """
optimizer.zero_grad()
loss = (model(x) - 1).square().mean()
loss.backward()
optimizer.step()
"""

PADDED_LOOP = """
import matplotlib
matplotlib.use("agg")
import matplotlib.pyplot as plt
from tqdm import tqdm

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(50, 8, padding_idx=0), nn.Linear(8, 50))
optimizer = torch.optim.AdamW(model.parameters())
sentences = [torch.randint(1, 50, (3 + n % 11,)) for n in range(4 * STEPS)]
pad = lambda batch: nn.utils.rnn.pad_sequence(batch, batch_first=True)
losses = []
for step, tokens in enumerate(bar := tqdm(torch.utils.data.DataLoader(sentences, batch_size=4, collate_fn=pad))):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(tokens).transpose(1, 2), tokens, ignore_index=0)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    if step % 5 == 0:
        bar.set_description(f"{loss.item():.3f}")
plt.plot(losses)
plt.close()
"""

TRAINER = """
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

torch.manual_seed(0)
sizes = dict(vocab_size=50, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
model = BertForSequenceClassification(BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0))
data = [{"input_ids": torch.randint(1, 50, (6,)), "labels": n % 2} for n in range(16)]
arguments = TrainingArguments(folder, max_steps=STEPS, save_strategy="no", use_cpu=True, disable_tqdm=True)
trainer = Trainer(model, arguments, train_dataset=data)
trainer.train()
"""


def weights(notebook):
    return [parameter.detach().clone() for parameter in notebook.names["model"].parameters()]


def test_one_step_shows_three_kinds_of_kernel_and_moves_the_weights_once(notebook):
    set_up = "torch.manual_seed(0)\nmodel = nn.Sequential(nn.Linear(8, 16), nn.GELU())\nx = torch.randn(4, 8)\n"
    set_up += "optimizer = torch.optim.Adam(model.parameters(), lr=0.01)"
    notebook.run(set_up + STEP)
    expected = weights(notebook)
    notebook.run(set_up)
    report = notebook.compile(STEP)
    step, update = report._document.graphs
    assert {kernel.phase for kernel in step.kernels if kernel.runs} == {"forward", "backward"}
    assert update.kernels and update.generated
    assert (report.breaks, report.recompiles, report.notes) == ([], [], [])
    assert len(report.measure(60)) == report._document.timing.expected > 0
    assert "matches eager" in notebook.ask("agreement")
    torch.testing.assert_close(weights(notebook), expected)  # After the replays, which must move no weight.


@pytest.mark.parametrize(
    ("cell", "steps", "needs"),
    [(PADDED_LOOP, 1000, "matplotlib"), (TRAINER, 60, "accelerate")],
    ids=["loop", "trainer"],
)
def test_a_long_run_reports_no_more_than_ten_steps_do(notebook, tmp_path, cell, steps, needs):
    pytest.importorskip(needs)
    notebook.names["folder"] = str(tmp_path)
    notebook.run(cell.replace("STEPS", "10"))
    expected = weights(notebook)
    short = notebook.compile(cell.replace("STEPS", "10"))
    torch.testing.assert_close(weights(notebook), expected, rtol=1e-3, atol=1e-4)
    assert notebook.names["model"]._compiled_call_impl is None
    long = notebook.compile(cell.replace("STEPS", str(steps)))
    assert any(kernel.phase == "backward" and kernel.runs for kernel in long.kernels)
    assert max(graph.calls for graph in long.graphs) >= steps - 2
    assert (len(long.graphs), long.breaks) == (len(short.graphs), [])
    assert len(long.to_json()) < len(short.to_json()) * 1.01  # Counts and times have more digits.
