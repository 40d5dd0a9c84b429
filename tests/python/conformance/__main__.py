"""Compares `taper run` with eager PyTorch on the samples of PyTorch's own operator tests."""

import argparse
import collections
import fnmatch
import functools
import multiprocessing
import os
import sys

import torch

from conformance.backward import BackwardSuite
from conformance.judge import FAULTS, is_ordinary, judge
from conformance.samples import Suite, operators
from helpers import ROOT

LEAST_SHARE = 0.97  # of the ordinary operators' samples, in the default run


def judge_operator(options, name):
    choice = name, options.dtype, options.form, options.extreme
    suite = BackwardSuite(*choice, options.ties) if options.backward else Suite(*choice)
    flags = ["--threads", 1, *(["--target", options.target] if options.target else [])]
    return judge(suite, options.samples, options.seed, flags, options.fraction)


def share(verdicts):
    accepted = [v for v in verdicts if v.outcome in ("right", "wrong")]
    names = {v.operator for v in verdicts}
    whole = names - {v.operator for v in verdicts if v.outcome != "right"}
    return (
        f"{len(accepted)} of {len(verdicts)} samples accepted "
        f"({100 * len(accepted) / max(len(verdicts), 1):.1f}%); "
        f"{len(whole)} of {len(names)} operators with every sample right"
    )


def print_operator(verdicts, verbose):
    counts = collections.Counter(v.outcome for v in verdicts)
    faults = [v for v in verdicts if v.outcome in FAULTS]
    if faults or (verbose and counts["refused"]):
        print(f"{verdicts[0].operator}:", ", ".join(f"{n} {what}" for what, n in counts.items()))
    for verdict in faults[:3]:
        print(f"  {verdict.outcome}, sample {verdict.number}: {verdict.detail}")
    if verbose:
        reasons = collections.Counter(v.detail for v in verdicts if v.outcome == "refused")
        for reason, count in reasons.most_common(3):
            print(f"  {count} refused: {reason}")
    sys.stdout.flush()


def parse_arguments():
    parser = argparse.ArgumentParser(prog="conformance", description=__doc__)
    parser.add_argument("names", nargs="*", default=["*"], help="op_db's names; * and ? match")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--form", choices=["plain", "decomposed", "dynamic"], default="plain")
    parser.add_argument("--extreme", action="store_true", help="PyTorch's longer list of samples")
    parser.add_argument("--backward", action="store_true", help="gradients, from taper train")
    parser.add_argument("--ties", action="store_true", help="the same, at a few whole numbers")
    parser.add_argument("--samples", type=int, help="at most this many for each operator")
    parser.add_argument("--fraction", type=float, help="of all samples, each equally likely")
    parser.add_argument("--seed", type=int, default=0, help="for choosing those")
    parser.add_argument("--target", help="as for taper run")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--verbose", action="store_true", help="also say what is refused, and why")
    options = parser.parse_args()
    options.backward |= options.ties
    if options.backward and (options.dtype, options.form) != ("float32", "plain"):
        parser.error("gradients are compared only in float32 and the plain form")
    for pattern in options.names:
        if not fnmatch.filter(operators(), pattern):
            parser.error(f"op_db has no operator {pattern}")
    return options


def main():
    options = parse_arguments()
    os.environ.setdefault("TAPER_CACHE", str(ROOT / "build" / "test-cache"))
    torch.set_num_threads(1)
    names = [name for name in operators() if any(fnmatch.fnmatch(name, p) for p in options.names)]
    verdicts = []
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for found in pool.imap_unordered(functools.partial(judge_operator, options), names):
            print_operator(found, options.verbose)
            verdicts += found
    counts = collections.Counter(v.outcome for v in verdicts)
    exportable = [v for v in verdicts if v.outcome != "unexportable"]
    print(f"\ntorch {torch.__version__}, {options.dtype}; {counts['unexportable']} do not export")
    print(f"Wrong answers: {counts['wrong']}")
    print(f"Failures other than refusals: {counts['failed']}")
    for how, count in collections.Counter(
        v.detail for v in verdicts if v.outcome == "right"
    ).items():
        if how:
            print(f"Right only {how}: {count}")
    ordinary = [v for v in exportable if is_ordinary(v.operator) and not v.random]
    print(f"Ordinary operators: {share(ordinary)}")
    print(f"All operators: {share(exportable)}")
    is_default = (options.names, options.dtype, options.form) == (["*"], "float32", "plain")
    is_part = options.samples or options.fraction
    is_whole = is_default and not (is_part or options.extreme or options.backward)
    too_few = is_whole and sum(v.outcome == "right" for v in ordinary) < LEAST_SHARE * len(ordinary)
    return too_few or any(counts[fault] for fault in FAULTS)


if __name__ == "__main__":
    sys.exit(main())
