"""An object that lives in a process of its own, so that a hang or a crash there costs only a time limit."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, cast

PROCESSES = multiprocessing.get_context("forkserver")
TIMED_OUT, CRASHED = "timed out", "crashed"


def _serve(label: str, build: Callable[[], Any], pipe: Connection) -> None:
    os.setpgid(0, 0)  # So that the compilers which it starts end with it.
    served = None
    while True:
        method = pipe.recv()
        try:
            served = served or build()
            pipe.send((getattr(served, method)(), ""))
        except Exception as error:
            print(f"{label}: {traceback.format_exc(-4)}", file=sys.stderr, flush=True)
            pipe.send((None, f"raised {type(error).__name__}"))


class Worker:
    """`build` makes the object. It must be picklable, and runs at the first request."""

    def __init__(self, label: str, build: Callable[[], Any], limit: float) -> None:
        self.limit, self.problem = limit, ""
        self._pipe, theirs = PROCESSES.Pipe()
        self._process = PROCESSES.Process(target=_serve, args=(label, build, theirs))
        self._process.start()
        theirs.close()

    def ask(self, method: str) -> Any:
        """What that method returns. After a failure the process is gone, `problem` says why, and answers are None."""
        if self.problem:
            return None
        try:
            self._pipe.send(method)
            answer, self.problem = self._pipe.recv() if self._pipe.poll(self.limit) else (None, TIMED_OUT)
        except (EOFError, OSError):
            answer, self.problem = None, CRASHED
        if self.problem:
            self.close()
        return answer

    def close(self) -> None:
        if self._pipe.closed:
            return
        with suppress(ProcessLookupError):
            os.killpg(cast(int, self._process.pid), signal.SIGKILL)
        self._process.kill()  # It may not have made its group yet.
        self._process.join()
        self._pipe.close()


def in_a_new_process(call: partial[Any], limit: float) -> Any:
    with closing(Worker(call.func.__name__, partial(partial, call), limit)) as worker:
        answer = worker.ask("__call__")
    if worker.problem:
        raise SystemExit(f"{call.func.__name__} {worker.problem}.")
    return answer
