"""The wheel, the sdist and the git repository each install into a new environment, with the extension enabled."""

import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.install.support import ROOT, Environment

pytestmark = pytest.mark.slow  # They fetch the build's requirements, and two of them build the extension.


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a repository of its own, with nothing built."""
    folder = tmp_path_factory.mktemp("clone")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "The working tree"]):
        subprocess.run(["git", *command], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def distributions(clone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, clone], check=True)
    return folder


def assert_works(machine):
    facts, doctor = machine.examine()
    assert facts["home"].startswith(str(machine.packages)) and facts["ran"] and facts["ptx"] and not facts["notes"]
    assert {state for subject, (state, _) in doctor.items() if "GPU" not in subject} == {"ok"}, doctor
    assert str(machine.folder) in doctor["JupyterLab extension"][1]
    assert machine.run("compiler-lab", "--version").startswith("compiler-lab ")
    listed = machine.run("python", "-c", "from jupyterlab.labextensions import main; main()", "list")
    assert any("compiler-lab" in line and "enabled" in line and "OK" in line for line in listed.splitlines()), listed
    machine.run("python", "-c", "import torch; torch.compile(torch.sin, backend='compiler_lab')(torch.ones(2))")


@pytest.mark.parametrize("pattern", ["*.whl", "*.tar.gz"])
def test_a_distribution_installs_with_no_node(distributions, pattern, tmp_path):
    machine = Environment(tmp_path)
    machine.hide_programs("node", "npm", "npx", "jlpm")
    machine.run("python", "-m", "pip", "install", *distributions.glob(pattern))
    assert_works(machine)


def test_the_doctor_sees_a_disabled_extension(distributions, tmp_path):
    machine = Environment(tmp_path)
    machine.run("python", "-m", "pip", "install", *distributions.glob("*.whl"))
    machine.run("python", "-c", "from jupyterlab.labextensions import main; main()", "disable", "compiler-lab")
    assert "jupyter labextension enable compiler-lab" in machine.run("compiler-lab", "doctor", status=1)


def test_the_wheel_holds_only_the_package(distributions):
    (wheel,) = distributions.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert all(name.startswith("compiler_lab") for name in names) and wheel.stat().st_size < 5 << 20
    assert {f"compiler_lab/{path.relative_to(ROOT / 'compiler_lab')}" for path in ROOT.glob("compiler_lab/**/*.c")} <= {
        *names
    }


def test_the_repository_installs(clone, tmp_path):
    machine = Environment(tmp_path)
    machine.run("python", "-m", "pip", "install", f"git+{clone.as_uri()}")
    assert_works(machine)
