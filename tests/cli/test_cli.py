"""The `compiler-lab` command."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import compiler_lab as lab
from compiler_lab.cli import main
from compiler_lab.cli.doctor import Absent, Broken, _gpu

SCRIPT = '''"""A script with one graph break."""
from __future__ import annotations

import sys
import torch

def step(x):
    y = x * 2
    return y.sin() if y.sum() > 0 else y.cos()

if __name__ == "__main__":
    x = torch.ones(4)
    y = step(x)
    print("arguments", sys.argv[1:], __doc__, y.shape)
'''


def command(*arguments, cwd, **environment):
    environment = os.environ | {"PYTHONPATH": str(Path(lab.__file__).parents[1])} | environment
    words = [sys.executable, "-m", "compiler_lab", *arguments]
    return subprocess.run(words, capture_output=True, text=True, cwd=cwd, env=environment)


@pytest.fixture
def in_process(monkeypatch, tmp_path):
    """Runs `explain` on a script here, which saves importing torch again."""

    def run(source, *flags):
        monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
        monkeypatch.setattr(sys, "argv", [])
        monkeypatch.setattr(sys, "path", list(sys.path))
        (tmp_path / "script.py").write_bytes(source if isinstance(source, bytes) else source.encode())
        return main(["explain", str(tmp_path / "script.py"), "--backend", "eager", *flags])

    return run


def test_explain_runs_the_script_once_and_saves_its_report(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = command("explain", "train.py", "-o", "out.html", "--", "--epochs", "3", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("arguments ['--epochs', '3'] A script with one graph break. torch.Size([4])") == 1
    assert "2 graphs" in done.stdout and "train.py:9" in done.stdout
    report = lab.load(tmp_path / "out.html")
    assert [(stop.filename, stop.line) for stop in report.breaks] == [("train.py", 9)]
    assert report.timings and not report.errors


def test_max_breaks_is_a_check(in_process, capsys):
    assert in_process(SCRIPT, "--max-breaks", "1") == 0
    assert in_process(SCRIPT, "--max-breaks", "0") == 1
    assert "1 graph break, and --max-breaks is 0" in capsys.readouterr().err
    assert in_process("print('no tensors')", "--max-breaks", "0") == 1


def test_a_script_keeps_its_status_and_its_traceback(in_process, capsys):
    assert in_process("import sys\nsys.exit(3)") == 3
    assert in_process("import torch\nx = torch.ones(2).sin()\ny = x + torch.ones(3)") == 1
    frames = [line for line in capsys.readouterr().err.splitlines() if line.startswith("  File")]
    assert len(frames) == 1 and frames[0].endswith('script.py", line 3, in <module>')
    assert in_process("x = (") == 1
    assert "SyntaxError" in capsys.readouterr().err


@pytest.mark.parametrize(
    "source",
    [
        b"\xef\xbb\xbf" + SCRIPT.replace("\n", "\r\n").encode(),
        ("# coding: latin-1\n# é\x0c\n" + SCRIPT.replace("    ", "\t")).encode("latin-1"),
        SCRIPT.replace("\n", "\r").rstrip(),
        "#!/usr/bin/env python\n\n" + SCRIPT.replace("y", "größe").replace("sgrößes", "sys") + "from math import *",
    ],
    ids=["windows", "latin-1", "old Mac", "names"],
)
def test_scripts_as_people_save_them(in_process, capsys, source):
    assert in_process(source) == 0
    assert "2 graphs, 0 kernels, 1 graph break" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--mode", "quick"], "max-autotune"),
        (["--engine", "jax"], "lab, torch, both"),
        (["-o", "report.txt"], ".json or .html"),
        (["-o", "missing/report.json"], "no such folder"),
    ],
)
def test_a_bad_flag_is_refused_before_the_script_runs(in_process, capsys, flags, message):
    with pytest.raises(SystemExit) as leaving:
        in_process("print('it ran')", *flags)
    output = capsys.readouterr()
    assert (leaving.value.code, output.out) == (2, "")
    assert message in output.err


def test_a_scripts_own_calls_of_torch_compile_are_recorded_as_they_are(in_process, capsys, tmp_path):
    source = SCRIPT.replace("y = step(x)", "y = torch.compile(step, backend='aot_eager')(x).relu()")
    with pytest.raises(SystemExit):
        in_process(source, "--engine", "torch")
    assert "its own arguments hold" in capsys.readouterr().err
    path = tmp_path / "report.json"
    assert (
        main(["explain", str(tmp_path / "script.py"), "--engine", "torch", "-o", str(path), "--max-breaks", "0"]) == 1
    )
    report = lab.load(path)
    assert capsys.readouterr().out.count("arguments []") == 1 and [stop.line for stop in report.breaks] == [9]
    assert ["aten.sin" in graph.stages["aten"] for graph in report.graphs] == [False, True]
    assert not any("relu" in graph.stages["fx"] for graph in report.graphs) and report.timings


@pytest.mark.parametrize(("engine", "words"), [("torch", "torch.compile made 2 graphs"), ("both", "Graph breaks  ")])
def test_a_script_that_compiles_nothing_itself_is_treated_as_a_cell(in_process, capsys, engine, words):
    assert in_process(SCRIPT, "--engine", engine) == 0
    printed = capsys.readouterr().out
    assert words in printed and printed.count("arguments []") == 1


@pytest.mark.parametrize(("runs", "is_old"), [("12.4", True), ("13.0", False)])
def test_doctor_names_a_driver_that_is_too_old(runs, is_old, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(
        f"#!/bin/sh\necho '| NVIDIA-SMI 550.54  Driver Version: 550.54  CUDA Version: {runs} |'"
    )
    (tmp_path / "nvidia-smi").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(
        Broken if is_old else Absent, match=r"550\.54 is too old.*12\.4.*13\.2" if is_old else "sees no"
    ):
        _gpu()


def test_doctor_runs_a_kernel(capsys):
    main(["doctor"])
    assert "ok     C++ on the CPU        built and ran a kernel" in capsys.readouterr().out


def test_with_no_cpp_compiler_the_stages_show_and_the_code_runs(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    bare = {"PATH": str(tmp_path), "CXX": "", "CC": "", "COMPILER_LAB_CACHE_DIR": str(tmp_path / "cache")}
    done = command("explain", "train.py", "-o", "out.json", "--target", "none", cwd=tmp_path, **bare)
    assert done.returncode == 0, done.stderr
    assert "torch.Size([4])" in done.stdout and "g++" in done.stdout
    report = lab.load(tmp_path / "out.json")
    assert report.kernels and not any(kernel.runs for kernel in report.kernels) and not report.errors


def test_a_report_prints_where_the_output_is_ascii(tmp_path, monkeypatch):
    report = lab.explain(lambda x: x + 1, backend="eager")(torch.ones(2))
    report._document.settings["größe"] = "1"
    report.save(tmp_path / "a.json")
    report._document.settings["größe"] = "2"
    report.save(tmp_path / "b.json")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), "ascii", write_through=True))
    main(["diff", str(tmp_path / "a.json"), str(tmp_path / "b.json")])
    assert rb"gr\xf6\xdfe" in raw.getvalue()
