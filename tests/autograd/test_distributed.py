"""Compiled models under `torch.distributed`, accelerate and the Hugging Face trainer."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import compiler_lab as lab


def passes_under_torchrun(script, processes, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--nproc-per-node", str(processes), "-m", f"tests.autograd.{script}", *arguments]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout.count("passed")


@pytest.mark.parametrize(("device", "processes"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
def test_ddp_and_fsdp_under_torchrun(device, processes):
    assert passes_under_torchrun("ddp_script", processes, device) == 3 * processes


@pytest.mark.slow
def test_collectives_under_torchrun():
    cases = ["the_forms_that_write_in_place", "overlap_and_gradients", "a_failure_on_one_process_repeats_nothing"]
    cases += ["a_metric_leaves_second_derivatives_alone", "timing_and_checking_repeat_nothing"]
    assert passes_under_torchrun("collectives_script", 2, *cases) == 2 * len(cases)


@pytest.mark.slow
def test_tensor_parallelism_under_torchrun():
    cases = ["tensor_parallelism_is_one_graph", "sharded_tensors_and_pending_results_pass_between_graphs"]
    cases += ["a_sharded_table_is_left_as_it_was"]
    assert passes_under_torchrun("collectives_script", 2, *cases) == 2 * len(cases)


def small_bert():
    import transformers

    torch.manual_seed(0)
    sizes = {
        "vocab_size": 50,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return transformers.BertForSequenceClassification(config)


def examples():
    ids = torch.randint(50, (32, 12), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row[0] % 2} for row in ids]


def with_accelerate(net, tmp_path):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    loader = torch.utils.data.DataLoader(examples(), batch_size=8)
    net, optimizer, loader = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.1), loader)
    for batch in loader:
        optimizer.zero_grad()
        accelerator.backward(net(**batch).loss)
        optimizer.step()


def with_trainer(net, tmp_path):
    from transformers import Trainer, TrainingArguments

    settings = {"use_cpu": True, "optim": "sgd", "learning_rate": 0.1, "num_train_epochs": 1, "report_to": []}
    Trainer(net, TrainingArguments(tmp_path, **settings), train_dataset=examples()).train()


@pytest.mark.parametrize("train", [with_accelerate, with_trainer])
def test_hugging_face_training_loops(train, tmp_path):
    start, eager, model = small_bert(), small_bert(), small_bert()
    train(eager, tmp_path)
    train(fast := lab.compile(model), tmp_path)
    torch.testing.assert_close(model.state_dict(), eager.state_dict(), rtol=1e-4, atol=1e-5)
    assert not torch.equal(model.classifier.weight, start.classifier.weight)
    report = lab.report_of(fast)
    assert not report.errors and any(kernel.phase == "backward" for kernel in report.kernels)
