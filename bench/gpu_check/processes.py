"""The GPU check's child processes. Each has a group of its own, so that it can be ended whole."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).resolve().parent


def end(process: subprocess.Popen[str]) -> None:
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


@contextlib.contextmanager
def ended_at(process: subprocess.Popen[str], deadline: float) -> Iterator[None]:
    timer = threading.Timer(deadline - time.monotonic(), end, [process])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def describe_end(status: int) -> str:
    if status == -signal.SIGKILL:
        return "it ran out of time"
    return (
        f"it ended by {signal.Signals(-status).name}" if status < 0 else f"it ended with {status}"
    )


def run(deadline: float, *words: object) -> tuple[int, str]:
    """The status, and both streams as one."""
    process = subprocess.Popen(
        [str(word) for word in words],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        start_new_session=True,
    )
    with ended_at(process, deadline):
        output = process.communicate()[0]
    return process.returncode, output


class Worker:
    """See worker.py."""

    def __init__(self, options: Namespace, runtime: str, name: str, precisions: list[str]) -> None:
        self.options, self.runtime, self.name = options, runtime, name
        self.results: dict[str, dict[str, Any]] = {precision: {} for precision in precisions}
        self.log = options.output / f"{name}-{runtime}-{'-'.join(precisions)}.log"
        self.process: subprocess.Popen[str] | None = None

    def read(self, deadline: float) -> None:
        """Until the worker is ready or has ended."""
        assert self.process and self.process.stdout
        with ended_at(self.process, deadline):
            for line in self.process.stdout:
                result = json.loads(line)
                if "ready" in result:
                    return
                self.results[result.pop("precision")] |= result
            status = self.process.wait()
        last_words = "\n".join(self.log.read_text(errors="replace").strip().splitlines()[-3:])
        for result in self.results.values():
            if "ms" not in result:
                result.setdefault("failure", f"{describe_end(status)}\n{last_words}")

    def prepare(self, deadline: float) -> None:
        settings = json.dumps(vars(self.options), default=str)
        worker = sys.executable, "-B", str(FOLDER / "worker.py")
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*worker, settings, self.runtime, self.name, *self.results],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        self.read(deadline)

    def time(self, deadline: float) -> None:
        assert self.process and self.process.stdin
        with contextlib.suppress(BrokenPipeError):
            print(file=self.process.stdin, flush=True)
        self.read(deadline)

    def end(self) -> None:
        if self.process:
            end(self.process)
