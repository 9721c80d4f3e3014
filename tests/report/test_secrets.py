"""A string that the source shown does not spell out enters no saved report and no notebook's output."""

import json
import re
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import compiler_lab as lab
from compiler_lab.report import packing
from compiler_lab.report.report import MIME_TYPE
from tests.notebook.conftest import notebook  # noqa: F401

SECRETS = {
    "word": "zqxjkvwy",
    "key": "sk-Zqxj_kvwy.77",
    "prompt": 'Tell zqxj\'s "friend" kvwy\nabout ' + "the zqxj plan " * 30 + "'\"" * 7 + "kvwy zqxj",
}


def shared(report):
    """All that leaves the process, unpacked."""
    bundle = report._repr_mimebundle_()
    return f"{report.to_json()} {report!r} {unpacked(bundle)}"


def unpacked(bundle):
    output = dict(bundle.get(MIME_TYPE, {}))
    packed = packing.unpack(output.pop("packed").encode()).decode() if output else ""
    return f"{packed} {output} {[value for kind, value in bundle.items() if kind != MIME_TYPE]}"


def assert_hidden(text):
    for piece in ("zqxj", "kvwy"):
        at = text.lower().find(piece)
        assert at < 0, text[max(at - 150, 0) : at + 80]


@torch.library.custom_op("secrets::tagged", mutates_args=())
def tagged(x: torch.Tensor, tag: str) -> torch.Tensor:
    return x + len(tag)


@tagged.register_fake
def _(x, tag):
    return torch.empty_like(x)


USES = {  # The body of `f(x, s, d, o, m)`: a string, and a dictionary, an object and a module that have it as a key.
    "folded": "return x + 1, 'Bearer ' + s",
    "environment": "return x + 1, 'Bearer ' + os.environ['TOKEN']",
    "truth": "return x + 1 if s else x",
    "passed through": "return x + 1, s",
    "transformed": "return x + 1, s.upper(), s[3:], s.encode(), f'<{s}>', s.split('x')",
    "in a tuple": "return x + 1, (s, s) * 9",
    "key": "return x * d[s]",
    "keys": "return sum(x * v for k, v in d.items()), {k: x + 1 for k in d}",
    "absent key": "return x + (s + '!' in d)",
    "attribute": "return x * getattr(o, s)",
    "new attribute": "setattr(o, s + '2', x + 1)",
    "keywords": "return (lambda **given: x * sum(given.values()))(**d)",
    "submodule": "return m[s.replace('.', '')](x)",
    "submodules": "return sum(layer(x) for layer in m.values())",
    "operator's argument": "return torch.ops.secrets.tagged(x, s).sin()",
    "assertion": "torch._assert(x.sum() > -99, s); return x + 1",
    "assert": "y = x + 1; assert y.sum() > -99, s; return y * 2",
    "across a break": "y = x + 1; t = s + '!'; y.tolist(); return y * len(t), t",
    "caught": "try:\n        return F.pad(x + 1, (1, 1), mode=s.upper())\n    except Exception:\n        return x",
    "pattern": "return x + bool(PATTERN.match('a')), PATTERN",
    "function's arguments": "return Scale.apply(x.requires_grad_(), {'tag': s}, s.encode(), Settings(s))",
    "hooks of a keyed module": "return {s: m[s.replace('.', '')]}[s](x), [m][0][s.replace('.', '')](x)",
    "global": "return x + (globals().get(s) is None)",
    "printed": "y = x + 1; print(end=s[:0]); warnings.warn(s); return y * 2",
    "raised": "try:\n        raise KeyError(s)\n    except KeyError as error:\n        return x + 1, str(error), error",
    "label": "with torch.profiler.record_function(s):\n        return x + 1",
}


PRELUDE = """import collections, warnings
Settings = collections.namedtuple("Settings", "tag")
class Scale(torch.autograd.Function):
    forward = staticmethod(lambda context, x, *rest: x * 2)
    backward = staticmethod(lambda context, gradient: (gradient * 2, None, None, None))
"""


def explained(define, monkeypatch, use, secret, **options):
    monkeypatch.setenv("TOKEN", secret)
    f = define(f"{PRELUDE}def f(x, s, d, o, m):\n    {USES[use]}\n", PATTERN=re.compile(secret))["f"]
    keyed = {secret: torch.ones(4)}, SimpleNamespace(**{secret: torch.ones(4)})
    module = nn.ModuleDict({secret.replace(".", ""): nn.Linear(4, 4)})
    report = lab.explain(f, **options)(torch.ones(4, 4), secret, *keyed, module)
    assert report.errors == [] and (report.graphs or (use, options.get("engine")) == ("caught", "torch"))
    return report


@pytest.mark.filterwarnings("ignore::UserWarning:model")
@pytest.mark.parametrize("use", USES)
def test_ours(define, monkeypatch, use):
    for secret in SECRETS.values():
        report = explained(define, monkeypatch, use, secret, dynamic=True, backend="prims")
        assert_hidden(shared(report))


@pytest.mark.parametrize("use", ["key", "submodules", "operator's argument", "assertion", "assert"])
def test_kernels_and_the_calling_code(define, monkeypatch, use):
    report = explained(define, monkeypatch, use, SECRETS["word"], target="sm_90")
    assert report.kernels
    assert_hidden(shared(report))
    assert ", ".join(map(str, b"zqxj")) not in report.to_json()  # As PTX spells a string.


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use", USES)
def test_torch_compile(define, monkeypatch, use):
    for name in ("word", "prompt"):
        assert_hidden(shared(explained(define, monkeypatch, use, SECRETS[name], engine="torch", backend="aot_eager")))


@pytest.mark.parametrize("engine", ["lab", "torch"])
def test_recompiles_and_their_warning(define, engine):
    f = define("def f(x, s, d):\n    return x * d[s] + len(s.split('-'))")["f"]
    with warnings.catch_warnings(record=True, action="always") as warned, lab.watch() as watched:
        fast = (lab if engine == "lab" else torch).compile(f, backend="eager")
        for n in range(20 if engine == "lab" else 4):
            key = f"zqxj{n // 2}"
            fast(torch.ones(1), key, {key: torch.ones(n + 2)})
    report = lab.report_of(fast) if engine == "lab" else watched
    assert any("zqxj" in recompile.reason for recompile in report.recompiles)
    assert bool(warned) or engine == "torch"
    assert_hidden(shared(report) + str([str(warning.message) for warning in warned]))


def test_a_string_that_is_a_word_of_our_own_is_left_in_our_sentences(define):
    f = define("def f(x, kind):\n    y = x + len(kind)\n    return y * 2 if y.sum() > 0 else y")["f"]
    saved = lab.explain(f, backend="eager")(torch.ones(2), "function").to_json()
    assert "outside the compiled function" in saved and "kind == <string 1>" in saved


def test_a_short_string_is_hidden_only_as_a_whole_word(define):
    report = lab.explain(define("def f(x, s):\n    return x + len(s)")["f"], backend="eager")(torch.ones(2), "_drop")
    report._document.notes.append("gelu_dropout raised _drop.")
    assert "gelu_dropout raised <string 1>." in report.to_json()


def test_the_strings_of_a_namespace_that_capture_looks_into_are_not_gathered(define):
    f = define("def f(x):\n    return F.relu(x) * SCALE", SCALE=2, TABLE={str(n): n for n in range(1000)})["f"]
    assert len(lab.explain(f, backend="eager")(torch.ones(2))._document.strings.values) < 20


def test_what_the_source_spells_out_is_shown(define):
    f = define("def f(d, mode, act):\n    return act(d['pixels']) * (mode == 'bright light')")["f"]
    report = lab.explain(f, backend="eager")({"pixels": torch.ones(2)}, "bright light", nn.GELU("tanh"))
    saved = report.to_json()
    assert "mode == 'bright light'" in saved and "d_pixels" in saved and "approximate='tanh'" in saved
    assert "<string" not in saved


@pytest.mark.parametrize("engine", ["lab", "both"])
def test_a_cell_shows_none_and_a_live_explorer_can_fetch_them(notebook, engine):  # noqa: F811
    notebook.run("key = 'sk-zqxj'\nx = torch.ones(4)\nf = lambda x: (x.sin(), 'Bearer ' + key)")
    report = notebook.compile("y, header = f(x)", f"--no-timing --target none --engine {engine} --backend eager")
    assert report.graphs
    assert_hidden(shared(report) + " ".join(map(unpacked, notebook.last.bundles)))
    number = notebook.ask("strings").index("sk-zqxj") + 1
    assert f"key == <string {number}>" in report.to_json()


@pytest.mark.parametrize("asked", [False, True])
def test_the_previous_run_is_saved_only_when_asked_for(notebook, asked):  # noqa: F811
    def run(body):
        source = f"%%compile -o report --no-timing --target none {'--show compare' * asked}\n{body}"
        assert notebook.shell.run_cell(source, cell_id="one").success
        return notebook.names["report"]

    notebook.run("x = torch.ones(4)")
    run("y = x.sin() * len('zqxj')\nz = y.cos()")
    report = run("z = x.cos()")
    assert report.kernels and ("zqxj" in shared(report)) == asked == ("comparison" in json.loads(report.to_json()))
    assert "zqxj" in json.dumps(notebook.ask("comparison"))
    assert ('"has_previous":true' in unpacked(report._repr_mimebundle_())) != asked


@pytest.mark.parametrize("entry", ["%%compile --fullgraph\nf(x)", "lab.explain(f, fullgraph=True)(x)"])
def test_nor_does_the_error_of_a_graph_break(notebook, entry):  # noqa: F811
    notebook.run("import compiler_lab as lab\nkey, x = 'sk-zqxj', torch.ones(4)")
    notebook.run("def f(x):\n    setattr(x.sin(), key, len('shown'))")
    with pytest.raises(lab.GraphBreakError, match="zqxj"):
        lab.compile(notebook.names["f"], fullgraph=True)(torch.ones(4))
    ran = notebook.run(entry)
    assert isinstance(ran.error, lab.GraphBreakError) and "<string 1>" in ran.stdout and "'shown'" in str(ran.error)
    assert_hidden(ran.stdout + ran.stderr)


@pytest.mark.parametrize("entry", ["%%compile -o report --target none\nf(x)", "report = lab.explain(f)(x)"])
def test_nor_does_the_warning_of_a_fault(notebook, monkeypatch, entry):  # noqa: F811
    def failing(*args):
        raise RuntimeError("no layout for sk-zqxj")

    monkeypatch.setattr("compiler_lab.fuse.fuse.fuse", failing)
    notebook.run("import compiler_lab as lab\nkey, x = 'sk-zqxj', torch.ones(4)")
    notebook.run("def f(x):\n    return x + len(key)")
    with pytest.warns(UserWarning, match="failed on it.*no layout for <string 1>$"):
        assert notebook.run(entry).error is None
    assert "sk-zqxj" in notebook.names["report"].errors[0]
