"""New environments outside the checkout. They borrow this one's packages, since PyTorch takes gigabytes."""

import json
import os
import subprocess
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]

# A forward and a backward with a break in a callee, against eager. It prints what the report says.
PROGRAM = """
import json, warnings, torch, compiler_lab as lab
warnings.filterwarnings("error", ".*Compiler Lab")

def model(x):
    y = sorted([x.sin(), x.cos()], key=lambda y: y.tanh().sum().item())[0]
    return y.softmax(-1).square().sum()

x = torch.randn(300, 300, requires_grad=True)
report = lab.explain(model, target="sm_90")(x)
torch.testing.assert_close(*(torch.autograd.grad(y, x) for y in (report.result, model(x))))
report.save("report.html")
kernels = {name: [k for k in report.kernels if k.language == name and k.source] for name in ("cpp", "triton")}
print(json.dumps({
    "home": lab.__file__, "errors": report.errors, "notes": " ".join(report.notes),
    "shown": [language for language in kernels if kernels[language]], "ran": any(k.runs for k in kernels["cpp"]),
    "ptx": any("ptx" in k.assembly for k in kernels["triton"]),
}))
"""


class Environment:
    """`without` names the packages that it must not see."""

    def __init__(self, folder, without=()):
        self.folder, self.bin = folder, folder / "venv" / "bin"
        venv.create(folder / "venv", symlinks=True)
        (borrowed := folder / "borrowed").mkdir()
        for package in Path(sysconfig.get_path("purelib")).iterdir():
            if not package.name.lstrip("_").startswith(("compiler_lab", "editable", *without)):
                (borrowed / package.name).symlink_to(package)
        self.packages = next(folder.glob("venv/lib/*/site-packages"))
        (self.packages / "borrowed.pth").write_text(f"{borrowed}\n")
        self.variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CC", "CXX")}
        self.variables["COMPILER_LAB_CACHE_DIR"] = str(folder / "cache")

    def use_checkout(self):
        (self.packages / "checkout.pth").write_text(f"{ROOT}\n")

    def hide_programs(self, *prefixes):
        """A PATH with all the same programs but these."""
        (tools := self.folder / "tools").mkdir()
        for folder in map(Path, os.get_exec_path()):
            for program in folder.iterdir() if folder.is_dir() else ():
                if not program.name.startswith(prefixes) and not (tools / program.name).is_symlink():
                    (tools / program.name).symlink_to(program)
        self.variables["PATH"] = f"{self.bin}{os.pathsep}{tools}"

    def run(self, program, *arguments, status=0):
        command = [self.bin / program, *arguments]
        done = subprocess.run(command, cwd=self.folder, env=self.variables, capture_output=True, text=True, check=False)
        assert status is None or done.returncode == status, (done.stdout + done.stderr)[-4000:]
        return done.stdout + done.stderr

    def examine(self):
        """What the program's report says, and each line of the doctor's by its subject."""
        (self.folder / "program.py").write_text(PROGRAM + "from compiler_lab.cli import main\nmain(['doctor'])\n")
        first, _, *lines = self.run("python", "program.py").splitlines()
        facts = json.loads(first)
        assert facts["errors"] == [] and facts["shown"] == ["cpp", "triton"]
        return facts, {line[7:29].strip(): (line[:7].strip(), line[29:]) for line in lines}
