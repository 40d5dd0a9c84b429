"""Starts the command under mpirun, on this machine alone."""

import json
import os
import re
import subprocess
from pathlib import Path

from helpers import TAPER

# Shared memory and no ssh, more ranks than cores, and root, as in a container.
SETTINGS = {
    "OMPI_MCA_plm": "isolated",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}


def module_is_installed():
    """In the folder that this build takes as its last resort."""
    cache = TAPER.parent / "CMakeCache.txt"
    text = cache.read_text() if cache.exists() else ""
    folders = dict(re.findall(r"^CMAKE_INSTALL_(PREFIX|LIBDIR):\w+=(.*)$", text, re.M))
    return Path(folders.get("PREFIX", ""), folders.get("LIBDIR", ""), "taper/taper-mpi.so").exists()


def start(commands, env=None):
    """One rank for each command."""
    words = ["mpirun", "--oversubscribe", "--bind-to", "none"]
    for index, command in enumerate(commands):
        words += [*([":"] if index else []), "-n", "1", *map(str, command)]
    variables = os.environ | SETTINGS | {name: str(value) for name, value in (env or {}).items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "stdin": subprocess.DEVNULL}
    return subprocess.Popen(words, env=variables, text=True, **pipes)


def finish(job, status=0):
    """None takes any failure. The limit only turns a hang into a failure."""
    try:
        stdout, stderr = job.communicate(timeout=600)
    finally:
        job.terminate()
    assert job.returncode != 0 if status is None else job.returncode == status, stderr
    return subprocess.CompletedProcess(job.args, job.returncode, stdout, stderr)


def each(*arguments, status=0, env=None):
    """A rank for each list of arguments."""
    return finish(start([[TAPER, *words] for words in arguments], env), status)


def mpirun(count, *arguments, **options):
    return each(*[arguments] * count, **options)


def mpirun_json(count, *arguments):
    return json.loads(mpirun(count, *arguments, "--threads", 1, "--json").stdout)


def messages(result):
    """taper's own failures, among mpirun's words."""
    return [line for line in result.stderr.splitlines() if line.startswith("taper: ")]
