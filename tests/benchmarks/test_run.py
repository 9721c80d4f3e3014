"""The benchmark command, on workloads that take no time."""

import time
from functools import partial

import psutil
import pytest

from benchmarks import results, run
from benchmarks.timing import race
from benchmarks.worker import Worker

# An earlier commit that is eager under another name, and that writes down which caches it was given.
EARLIER = """
import os, pathlib, torch, types

def compile(fn):
    names = ("COMPILER_LAB_CACHE_DIR", "TRITON_CACHE_DIR")
    with open(pathlib.Path(__file__).parents[1] / "caches", "a") as log:
        print(*(f"{os.environ[name]} {os.path.exists(os.environ[name])}" for name in names), sep="\\n", file=log)
    {act}
    return fn

def report_of(fn):
    return types.SimpleNamespace(errors={errors}, kernels=[])
"""


def earlier_tree(tmp_path, act="", errors="[]"):
    package = tmp_path / "abc1234" / "compiler_lab"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(EARLIER.replace("{act}", act).replace("{errors}", errors))
    return str(package.parent)


@pytest.fixture
def command(tmp_path):
    def call(*words, device="cpu"):
        path = tmp_path / "results.jsonl"
        common = ["--workloads", "tests.benchmarks.tiny", "--device", device, "--results", str(path), "--rounds", "2"]
        status = run.main([*words, *common, *["--commit", "first"] * ("--commit" not in words)])
        return status, {(f.workload, f.measure, f.rival): f for f in results.read(path)}

    return call


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_run_saves_every_comparison_and_a_subset_replaces_only_its_own(command, tmp_path, device):
    against = ["--against", earlier_tree(tmp_path), "--jobs", "4"]
    status, first = command("tiny/*", "--skip", "tiny/wrong", *against, device=device)
    assert status == 0
    for name in ("tiny/waves", "tiny/dropout_train"):
        for rival in ("eager", "commit abc1234"):
            step, cold = first[name, "milliseconds", rival], first[name, "compile_seconds", rival]
            assert step.ours > 0 and step.theirs > 0 and step.kernels > 0 and cold.ours > 0
            assert step.run.commit == "first" and step.run.hardware and "torch 2." in step.run.software
    caches = (tmp_path / "abc1234" / "caches").read_text().splitlines()
    assert len(set(caches)) == 4 and all(line.endswith(" False") for line in caches)

    status, second = command("tiny/waves", "--commit", "second", "--warm", device=device)
    replaced = {key for key in second if second[key] != first.get(key)}
    assert status == 0 and first.keys() < second.keys()
    assert {key[::2] for key in replaced} == {("tiny/waves", "eager")}
    assert {second[key].run.commit for key in replaced} == {"second"}
    assert second["tiny/waves", "warm_compile_seconds", "eager"].ours > 0


@pytest.mark.parametrize(
    "fault, problem", [({"act": "os._exit(3)"}, "crashed"), ({"errors": "['a bug']"}, "raised RuntimeError")]
)
def test_a_rival_that_fails_leaves_the_others_to_report(command, tmp_path, fault, problem):
    status, figures = command("tiny/waves", "--against", earlier_tree(tmp_path, **fault))
    assert status == 0 and figures["tiny/waves", "milliseconds", "eager"].ratio > 0
    assert figures["tiny/waves", "milliseconds", "commit abc1234"].theirs == problem
    assert ("tiny/waves", "compile_seconds", "commit abc1234") not in figures


def test_a_workload_that_runs_out_of_memory_in_a_batch_is_tried_again_alone(command, tmp_path):
    marker = str(tmp_path / "has run")
    act = f"if not os.path.exists({marker!r}): open({marker!r}, 'w'); raise torch.OutOfMemoryError"
    words = ["tiny/waves", "tiny/dropout_train", "--jobs", "3", "--against", earlier_tree(tmp_path, act)]
    status, figures = command(*words)
    assert status == 0 and all(figures[name, "milliseconds", "commit abc1234"].ratio for name in words[:2])
    assert len((tmp_path / "abc1234" / "caches").read_text().splitlines()) > 4


def test_a_wrong_result_gets_no_time_and_fails_the_command(command):
    status, figures = command("tiny/wrong")
    assert status == 1 and [figure.ours for figure in figures.values()] == ["raised WrongResult"]


@pytest.mark.parametrize(
    "words, complaint",
    [
        (["tiny/nothing"], "no workload matches 'tiny/nothing'"),
        (["tiny/waves", "--against", "no such commit"], "is neither a commit"),
        (["tiny/waves", "--jobs", "0"], "invalid positive value"),
        (["tiny/waves", "--profile"], "needs --device cuda"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(command, tmp_path, capsys, words, complaint):
    with pytest.raises(SystemExit):
        command(*words)
    assert complaint in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.skipif(not (results.ROOT / ".git").exists(), reason="this tree has no history")
def test_an_earlier_commit_is_taken_from_git(tmp_path):
    contender = run.earlier(run.make_parser(), "HEAD", tmp_path)
    assert results.git("rev-parse", "HEAD").decode().startswith(contender.name.removeprefix("commit "))
    taken = (contender.tree / "compiler_lab" / "__init__.py").read_bytes()
    assert taken == results.git("show", "HEAD:compiler_lab/__init__.py")


class Sleeper:
    def start_child(self):
        return psutil.Popen(["sleep", "600"]).pid

    def hang(self):
        time.sleep(600)


def test_a_hang_ends_at_the_limit_with_all_that_it_started():
    worker = Worker("sleeper", Sleeper, limit=300)
    child = psutil.Process(worker.ask("start_child"))
    worker.limit = 0.2
    assert worker.ask("hang") is None and worker.problem == "timed out"
    assert worker.ask("start_child") is None
    psutil.wait_procs([child], timeout=2)
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE


def test_contenders_take_turns_in_a_rotating_order_and_one_that_fails_drops_out():
    order, samples = [], {"a": iter([1.0, 9.0, 2.0]), "b": iter([5.0, None]), "c": iter([3.0, 3.0, 3.0])}

    def turn(name):
        order.append(name)
        return next(samples[name])

    assert race({name: partial(turn, name) for name in samples}, 3) == {"a": 2.0, "c": 3.0}
    assert "".join(order) == "abcbcaac"
