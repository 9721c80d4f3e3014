"""OpInfo sweeps, each in a process of its own. The quick ones take a seeded sample, and the slow ones everything."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("expecttest")  # PyTorch's database imports it.


def sweep(arguments):
    command = [sys.executable, "-m", "tests.operators.sweep", *arguments.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    return {outcome: int(count) for count, outcome in re.findall(r"^ *(\d+) (\w+)$", done.stdout, re.MULTILINE)}


def share_compiled(table):
    return (table["generated"] + table["library"]) / sum(table.values())


def test_a_sample_of_every_entry_lowers_correctly():
    table = sweep("--backend prims --samples 1")
    assert table["generated"] >= 350 and table["generated"] + table["library"] >= 500


@pytest.mark.parametrize(
    "arguments",
    [
        "--samples 1 --shard 0/8 --dynamic",
        "--samples 1 --shard 1/16 --gradients",
        pytest.param("--samples 2 --shard 2/6 --device cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_sample_through_generated_kernels(arguments):
    assert share_compiled(sweep(arguments)) > 0.7


@pytest.mark.slow
def test_every_sample_in_float32():
    table = sweep("")
    assert table["generated"] >= 350 and table["generated"] + table["library"] >= 500


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        "--samples 4 --dtype bfloat16",
        "--samples 4 --dtype int64",
        "--samples 4 --gradients",
        "--samples 4 --dynamic",
        "--samples 1 --interpret",
        "--samples 4 --backend prims --inputs strided",
        "--samples 4 --backend prims --inputs channels-last",
        "--samples 8 --backend prims --inputs reference",
        "--backend prims --inputs errors",
    ],
)
def test_other_dtypes_and_inputs(arguments):
    assert share_compiled(sweep(arguments)) > 0.7


def test_a_sample_under_extreme_numbers():
    names = "cumprod std cdist nn.functional.multi_margin_loss nn.functional.multilabel_margin_loss logaddexp"
    assert sweep(f"--inputs extreme --samples 1 {names}")["generated"] >= 6


@pytest.mark.slow
@pytest.mark.parametrize("how", ["", "--interpret", pytest.param("--device cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("what", ["", "--gradients", "--dtype float64", "--dtype bfloat16", "--dtype float16"])
def test_every_entry_under_extreme_numbers(what, how):
    assert share_compiled(sweep(f"--inputs extreme --samples {1 if how else 2} {what} {how}")) > 0.7
