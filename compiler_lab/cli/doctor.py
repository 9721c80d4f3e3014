"""`compiler-lab doctor`: really compile and run a kernel on each back end, and say how to mend what fails."""

from __future__ import annotations

import json
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import torch

import compiler_lab
from compiler_lab.capture import hook
from compiler_lab.capture.bytecode import decode
from compiler_lab.explaining.entry import explain
from compiler_lab.report import Report, pages
from compiler_lab.runtime import cpp_build


class Absent(Exception):
    """Something optional is not on this machine. Compiler Lab works without it."""


class Broken(Exception):
    """Something is here, or is needed, and does not work."""


def doctor() -> int:
    print(f"compiler-lab {compiler_lab.__version__}, torch {torch.__version__}, Python {platform.python_version()}")
    failed = False
    for name, check in _CHECKS:
        try:
            state, finding = "ok", check()
        except Absent as reason:
            state, finding = "absent", str(reason)
        except Exception as error:
            state, finding, failed = "FAILED", str(error) if isinstance(error, Broken) else repr(error), True
        print(f"{state:<7}{name:<22}{finding}")
    return int(failed)


def _sample(x: torch.Tensor) -> torch.Tensor:
    return torch.sin(torch.cos(x))


def _compile_sample(device: str, backend: str = "lab", target: str | None = None) -> Report:
    x = torch.linspace(-3, 3, 1000, device=device)
    report = explain(_sample, backend=backend, target=target)(x)
    if report.errors:
        raise Broken(report.errors[0])
    if len(report.graphs) != 1 or not torch.allclose(report.result, _sample(x), atol=1e-5):
        raise Broken("sin(cos(x)) was not captured, or its result is wrong. Please report this.")
    return report


def _run_kernel(device: str) -> str:
    report = _compile_sample(device)
    if not any(kernel.runs for kernel in report.kernels):
        raise Broken(" ".join(report.notes) or "No kernel ran.")
    return "built and ran a kernel, which matches eager"


def _capture() -> str:
    if decode.VERSION not in decode.SUPPORTED:
        raise Broken(
            "This Python's bytecode is unknown, so all code runs eagerly. Use Python {}.{}.".format(
                *max(decode.SUPPORTED)
            )
        )
    _compile_sample("cpu", backend="eager")
    return "captured a graph"


def _frame_hook() -> str:
    if reason := hook.unavailable_reason():
        raise Absent(reason)
    return "built"


def _cpp() -> str:
    if reason := cpp_build.unavailable_reason():
        raise Absent(reason)
    return _run_kernel("cpu")


def _openmp() -> str:
    if cpp_build.unavailable_reason():
        raise Absent("It needs the C++ compiler.")
    if not cpp_build.has_openmp():
        raise Absent("Kernels use one thread. Use g++, or give clang libomp (apt install libomp-dev).")
    return f"kernels may use {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"


def _triton() -> str:
    if find_spec("triton") is None:
        raise Absent("Triton's source still shows, but not its PTX. On Linux: pip install triton")
    report = _compile_sample("cpu", target="sm_90")
    if not any("ptx" in kernel.assembly for kernel in report.kernels):
        raise Broken(" ".join(report.notes) or "Triton gave no PTX. Install the version that your torch asks for.")
    return "compiled a kernel to PTX for sm_90"


def _gpu() -> str:
    if not torch.cuda.is_available() and torch.version.cuda is None and shutil.which("nvidia-smi"):
        raise Absent("There is an NVIDIA driver, but this PyTorch is built for the CPU. Install a CUDA build of torch.")
    if not torch.cuda.is_available():
        _check_driver()
        raise Absent("PyTorch sees no CUDA device. Triton kernels show, marked as not run.")
    return f"{torch.cuda.get_device_name()}: {_run_kernel('cuda')}"


def _check_driver() -> None:
    """A driver runs any CUDA up to the major version that it names."""
    if not (torch.version.cuda and shutil.which("nvidia-smi")):
        return
    said = subprocess.run(["nvidia-smi"], capture_output=True, text=True, check=False).stdout
    found = re.search(r"Driver Version: *([\d.]+).*?CUDA Version: *((\d+)[\d.]*)", said)
    if found and int(found[3]) < int(torch.version.cuda.partition(".")[0]):
        raise Broken(
            f"The NVIDIA driver {found[1]} is too old: it runs CUDA {found[2]}, and this PyTorch needs "
            f"{torch.version.cuda}. Update the driver, or install a build of torch for CUDA {found[3]}."
        )


def _viewer() -> str:
    if not all(pages.bundle(name) for name in ("page.js", "widget.js", "layout.js")):
        raise Broken("It has not been built. Run `make extension` in the checkout, or install the wheel.")
    if find_spec("anywidget") is None:
        raise Absent("Times will not stream into a notebook. Run: pip install anywidget")
    return "built"


def _extension() -> str:
    if find_spec("jupyterlab") is None:
        raise Absent("JupyterLab is not in this environment. Run: pip install jupyterlab")
    from jupyter_core.paths import jupyter_path

    for folder in jupyter_path("labextensions"):
        manifest = Path(folder, "compiler-lab", "package.json")
        if manifest.is_file():
            version = json.loads(manifest.read_text(encoding="utf-8"))["version"]
            if version != compiler_lab.__version__:
                raise Broken(f"It is version {version}. Reinstall Compiler Lab, then reload JupyterLab's page.")
            if _is_disabled():
                raise Broken("It is switched off. Run: jupyter labextension enable compiler-lab")
            return f"installed in {manifest.parent}"
    raise Broken(f"It is not under {sys.prefix}. Run `make setup` in the checkout, or reinstall the wheel.")


def _is_disabled() -> bool:
    from jupyterlab_server.config import get_static_page_config

    return bool(get_static_page_config(level="all").get("disabledExtensions", {}).get("compiler-lab"))


_CHECKS: tuple[tuple[str, Callable[[], str]], ...] = (
    ("Capture", _capture),
    ("Frame hook", _frame_hook),
    ("C++ on the CPU", _cpp),
    ("OpenMP", _openmp),
    ("Triton compiler", _triton),
    ("Triton on the GPU", _gpu),
    ("Viewer", _viewer),
    ("JupyterLab extension", _extension),
)
