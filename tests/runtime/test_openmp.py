"""Asking a compiler for threads must never end the process."""

import os
import shutil
import subprocess
import sys

import pytest

from compiler_lab.runtime import cpp_build, openmp


@pytest.mark.skipif(sys.platform != "darwin" and not shutil.which("g++"), reason="needs a compiler that has OpenMP")
def test_kernels_have_threads_from_pytorchs_own_runtime():
    assert cpp_build.has_openmp() and os.path.isfile(openmp.library_with("omp_get_max_threads"))
    assert openmp.library_with("no_such_function") == ""


def compiler_in(folder, script):
    (path := folder / "c++").write_text(f'#!/bin/sh\n{script}\nexec c++ "$@"\n')
    path.chmod(0o700)
    return (str(path),)


def test_a_runtime_that_aborts_is_left_out(tmp_path):
    (tmp_path / "second.h").write_text('extern "C" void abort();\nstatic int second_copy = (abort(), 0);\n')
    script = f'for flag; do [ "$flag" = -fopenmp ] && exec c++ -include {tmp_path}/second.h "$@"; done'
    flags = cpp_build._flags(compiler_in(tmp_path, script))
    assert flags and "-fopenmp" not in flags


# All of LLVM's runtime that the probe needs, for one thread.
RUNTIME = """
#include <stdarg.h>
int omp_get_max_threads(void) { return 1; }
void __kmpc_for_static_init_4(void) {}
void __kmpc_for_static_fini(void) {}
void __kmpc_fork_call(void *place, int count, void (*body)(int *, int *, void *), ...) {
    int thread = 0;
    va_list rest;
    va_start(rest, body);
    body(&thread, &thread, va_arg(rest, void *));
}
"""


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang")
def test_apples_clang_links_the_runtime_that_pytorch_has(tmp_path, monkeypatch):
    runtime = str(tmp_path / "libomp.so")
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", runtime], input=RUNTIME.encode(), check=True)
    monkeypatch.setattr(openmp, "library_with", lambda symbol: runtime)
    refuses = 'for flag; do [ "$flag" = -fopenmp ] && [ "$last" != -Xclang ] && exit 1; last=$flag; done'
    flags = cpp_build._flags(compiler_in(tmp_path, f'{refuses}\nexec clang++ "$@"'))
    assert f"-Xclang -fopenmp -Xlinker {runtime}" in " ".join(flags)
