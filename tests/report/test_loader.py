"""The loader's limits, and a fuzzer: whatever a file holds, it is refused in words or it opens and can be used."""

import base64
import copy
import gzip
import json
import lzma
import pickle
import random
from pathlib import Path

import pytest

import compiler_lab as lab
from compiler_lab.report import codec, packing
from compiler_lab.report.codec import ReportError

HERE = Path(__file__).parent
HEADER = '{"format": "compiler-lab-report", "version": 1, '
ODD_VALUES = [None, -1, 0, 3, 10**18, 10**30, 1e-320, 1e300, float("nan"), True, "", "\ud800", "(", [], [[]], [0], {}]


def as_page(packed):
    return b'<script type="text/plain" id="report">' + packed + b"</script>"


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "given").write_bytes(content if isinstance(content, bytes) else content.encode())
        return lab.load(tmp_path / "given")

    return load


@pytest.fixture(scope="module")
def samples():
    """A report with breaks, recompiles and Triton, and one on both engines."""
    cells = json.loads((HERE / "version-1.ipynb").read_text(encoding="utf-8"))["cells"]
    packed = next(data["packed"] for out in cells[-1]["outputs"] for data in out["data"].values() if "packed" in data)
    return [json.loads((HERE / "version-1.json").read_text()), json.loads(packing.unpack(packed.encode()))]


def test_nesting_is_limited_outside_strings_only(load):
    title = json.dumps('\\"' + "[{" * 500 + "\\")

    def nested(depth):
        return HEADER + f'"title": {title}, "later": ' + "[" * depth + "]" * depth + "}"

    assert load(nested(codec.MAX_DEPTH - 1))._document.title.count("[") == 500
    for depth in (codec.MAX_DEPTH, 256, 1_000_000):
        with pytest.raises(ReportError, match="32 levels"):
            load(nested(depth))


def test_the_number_of_values_is_limited(load):
    with pytest.raises(ReportError, match="10,000,000"):
        load(HEADER + '"later": [' + "0," * codec.MAX_VALUES + "0]}")


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress])
def test_the_size_is_limited_however_well_it_packs(load, monkeypatch, pack):
    for module in (codec, packing):
        monkeypatch.setattr(module, "MAX_BYTES", 16 << 20)
    text = (HEADER + '"title": "' + " " * (17 << 20) + '"}').encode()
    with pytest.raises(ReportError, match="larger than a report may be, which is 16 MiB"):
        load(text if pack is bytes else as_page(base64.b64encode(pack(text))))


def test_a_report_holds_two_engines_at_most(load):
    assert load(HEADER + '"other": {"engine": "torch"}}').other.other is None
    with pytest.raises(ReportError, match="more than two engines"):
        load(HEADER + '"other": {"other": {}}}')


def test_a_pickle_is_not_run(load, tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    content = pickle.dumps(Touches())
    for given in (content, as_page(base64.b64encode(content)), as_page(base64.b64encode(gzip.compress(content)))):
        with pytest.raises(ReportError):
            load(given)
    assert not (tmp_path / "touched").exists()


def changed_fields(rng, original):
    fields = copy.deepcopy(original)
    for _ in range(rng.choice([1, 1, 2, 4])):
        node = fields
        while True:
            key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not (node[key] and isinstance(node[key], dict | list) and rng.random() < 0.85):
                break
            node = node[key]
        alike = [value for value in ODD_VALUES if type(value) is type(node[key])] or ODD_VALUES
        if len(node) > 1 and rng.random() < 0.3:
            del node[key]
        else:
            node[key] = copy.deepcopy(rng.choice(rng.choice([alike, ODD_VALUES])))
    return json.dumps(fields).encode()


def changed_bytes(rng, original):
    text = json.dumps(original)
    content = bytearray(text.encode() if rng.random() < 0.7 else as_page(packing.pack(text).encode()))
    start = rng.randrange(len(content))
    end = rng.choice([start, start + 1, start + rng.randrange(50), len(content)])
    content[start:end] = rng.choice(
        [b"", rng.randbytes(2), b'"', b"\\", b"9" * 5000, content[max(start - 40, 0) : start]]
    )
    return bytes(content)


@pytest.mark.parametrize("seeds", [range(300), pytest.param(range(300, 5000), marks=pytest.mark.slow)], ids=str)
def test_any_change_to_a_file_is_refused_or_harmless(load, samples, tmp_path, seeds):
    outcomes, sound = set(), lab.load(HERE / "version-1.json")
    for seed in seeds:
        rng = random.Random(seed)
        try:
            report = load(rng.choice([changed_fields, changed_fields, changed_bytes])(rng, rng.choice(samples)))
        except ReportError:
            outcomes.add("refused")
            continue
        outcomes.add("opened")
        for each in filter(None, (report, report.other)):
            assert repr(each) and len(each.graphs) >= len({id(graph) for graph in each._document.graphs})
            assert all(isinstance(kernel.source, str) for kernel in each.kernels)
            assert repr(lab.diff(each, sound)) and repr(lab.diff(sound, each)), seed
        assert load(report.to_json()).to_json() == report.to_json(), seed
        if seed % 10 == 0:
            assert report._repr_mimebundle_()["text/html"]
    assert outcomes == {"refused", "opened"}
