"""Prepares one model in one runtime, and times it once a line on standard input says that the
machine is quiet. Each result is a line of JSON, and the log goes to standard error."""

import json
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import with_pytorch
import with_taper


def main() -> None:
    options = Namespace(**json.loads(sys.argv[1]))
    options.work, options.output = Path(options.work), Path(options.output)
    runtime, name, *precisions = sys.argv[2:]
    results = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def report(precision: str, action: Callable[[], dict[str, Any]]) -> bool:
        try:
            result = action()
        except Exception as error:
            traceback.print_exc()
            result = {"failure": f"{error}" or repr(error)}
        print(json.dumps({"precision": precision} | result), file=results)
        return "failure" not in result

    def diagnose(precision: str, case: with_taper.Inference | with_taper.Qat) -> None:
        report(precision, lambda: {"diagnosis": case.diagnose()})

    prepared: dict[str, Any] = {}
    for precision in precisions:
        case: Any
        if runtime == "taper":
            case = (with_taper.Qat if name == "qat" else with_taper.Inference)(
                options, name, precision
            )
        else:
            case = with_pytorch.Peer(options, name, precision, runtime)
        if report(precision, case.prepare):
            prepared[precision] = case
        elif runtime == "taper":
            diagnose(precision, case)
    print(json.dumps({"ready": True}), file=results)
    if sys.stdin.readline():
        for precision, case in prepared.items():
            report(precision, case.time)


if __name__ == "__main__":
    main()
