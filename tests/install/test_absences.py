"""With each optional part missing, every stage still shows, the answer is right, and the doctor gives the remedy."""

import shutil

import pytest

from tests.install.support import Environment

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")


def environment(folder, without=()):
    made = Environment(folder, without)
    made.use_checkout()
    return made


def test_without_triton_or_jupyter(tmp_path):
    facts, doctor = environment(tmp_path, ("triton", "jupyter", "anywidget", "ipy", "IPython")).examine()
    assert facts["ran"] and not facts["ptx"] and "Triton is not installed" in facts["notes"]
    assert doctor["Triton compiler"][0] == "absent" and "pip install triton" in doctor["Triton compiler"][1]
    assert doctor["JupyterLab extension"][0] == "absent" and doctor["C++ on the CPU"][0] == "ok"


def test_without_openmp_or_the_frame_hook(tmp_path):
    machine, compiler = environment(tmp_path), tmp_path / "plain-c++"
    compiler.write_text('#!/bin/sh\nfor flag; do [ "$flag" = -fopenmp ] && exit 1; done\nexec g++ "$@"\n')
    compiler.chmod(0o755)
    machine.variables |= {"CXX": str(compiler), "CC": str(tmp_path / "no-such-compiler")}
    facts, doctor = machine.examine()
    assert facts["ran"] and facts["ptx"] and "are not captured" in facts["notes"]
    assert doctor["OpenMP"][0] == "absent" and "libomp" in doctor["OpenMP"][1]
    assert doctor["Frame hook"][0] == "absent" and "set CC" in doctor["Frame hook"][1]


@pytest.mark.slow
def test_without_any_compiler(tmp_path):
    machine = environment(tmp_path)
    machine.hide_programs("g++", "gcc", "c++", "cc", "clang")
    facts, doctor = machine.examine()
    assert not facts["ran"] and facts["ptx"] and "apt install g++" in facts["notes"]
    assert doctor["C++ on the CPU"][0] == "absent" and doctor["Capture"][0] == "ok"
