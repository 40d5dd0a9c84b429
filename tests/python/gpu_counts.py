"""What can be known of a GPU kernel's speed with no GPU: the emulator's counts of its accesses, and
the instructions of its inner loop. As a script, it prints them for the GPU check's models."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

from gpus import STAND_IN, require_compiler, require_program
from helpers import ROOT, export, taper, taper_json

# As taper takes them to be with no GPU, so that the emulator and the binary have the same kernels.
UNITS = {"sm_80": 108, "sm_90": 132, "sm_120": 170, "gfx90a": 104, "gfx942": 304, "gfx1100": 48}
TARGETS = list(UNITS)
MATRIX = re.compile(r"\b[HI]MMA\.|v_mfma_|v_wmma_")


def output_of(*command, env=None):
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
    assert result.returncode == 0, result.stderr
    return result.stdout


def kernels_in(binary, target):
    """Each kernel's instructions, by its number."""
    if target.startswith("sm_"):
        listing = output_of(require_program("nvdisasm"), "--print-code", binary)
    else:
        listing = output_of(require_program("llvm-objdump-19"), "-d", binary)
    parts = re.split(r"^(?:\.text\.|\w+ <)kernel_(\d+)>?:$", listing, flags=re.M)
    return {int(number): text for number, text in zip(parts[1::2], parts[2::2], strict=True)}


def spilling(binary, target, kernels):
    """The kernels that keep anything in a thread's own memory, spilled or not."""
    if target.startswith("sm_"):
        return [number for number, text in kernels.items() if re.search(r"\b(STL|LDL)\b", text)]
    notes = output_of(require_program("llvm-readelf-19"), "--notes", binary)
    found = re.findall(
        r"\.name: +kernel_(\d+)\s+\.private_segment_fixed_size: (\d+).*?vgpr_spill_count: (\d+)",
        notes,
        re.S,
    )
    assert len(found) == len(kernels)
    return [int(number) for number, memory, spills in found if int(memory) or int(spills)]


def inner_loop(text):
    """The instructions of the shortest loop that holds every matrix instruction, or else those from
    the first of these to the last."""
    lines, places, jumps, start = [], {}, [], 0
    for line in text.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            places[label[1]] = len(lines)
        elif address := re.search(r"^\s+/\*\w{4,}\*/|// (\w+):", line):
            start = start if lines else int(address[1] or "0", 16)
            places[hex(int(address[1] or "0", 16) - start)] = len(lines)
            lines.append(line)
            if jump := re.search(r"BRA.*`\((\S+)\)|s_c?branch.*\+(0x\w+)>", line):
                jumps.append((jump[1] or jump[2], len(lines)))
    found = [index for index, line in enumerate(lines) if MATRIX.search(line)]
    loops = [
        lines[places[to] : end] for to, end in jumps if places[to] <= found[0] and found[-1] < end
    ]
    return min(loops, key=len, default=lines[found[0] : found[-1] + 1])


def count_accesses(path, inputs, target, folder, *flags, samples=1):
    """A run's launches, each with the passes of shared memory, their conflicts and global bytes."""
    log = folder / "log"
    env = STAND_IN | {"STAND_IN_GPUS": target, "STAND_IN_COUNTS": samples, "STAND_IN_LOG": log}
    env |= {"TAPER_CACHE": folder / "counting", "STAND_IN_UNITS": UNITS[target]}
    words = path, "--target", target, *flags
    launches = taper_json("inspect", *words, "--stage", "kernels", env=env)["launches"]
    launches = [launch for launch in launches if not launch["prepares"]]
    files = [folder / f"input{index}.npy" for index in range(len(inputs))]
    for file, tensor in zip(files, inputs, strict=True):
        np.save(file, tensor.numpy())
    taper("run", *words, *files, "-o", folder / "output.npz", env=env)
    counts = re.findall(r"^counts passes (\d+) conflicts (\d+) bytes (\d+)", log.read_text(), re.M)
    for launch, numbers in zip(launches, counts[-len(launches) :], strict=True):
        launch |= dict(zip(("passes", "conflicts", "moved"), map(int, numbers), strict=True))
    return launches


def describe(path, inputs, target, folder, flags, samples, verbose):
    launches = count_accesses(path, inputs, target, folder, *flags, samples=samples)
    words = path, "--target", target, *flags, "--stage", "binary", "-o", folder
    binary = taper_json("inspect", *words, env=require_compiler(target))["files"][1]["path"]
    kernels = kernels_in(binary, target)
    for kind in ("contract", "attention"):
        chosen = [each for each in launches if each["schedule"].startswith("tile")]
        chosen = [
            each for each in chosen if ("attention" in each["summary"]) == (kind == "attention")
        ]
        if not chosen:
            continue
        loops = [line for each in chosen for line in inner_loop(kernels[each["kernel"]])]
        total = {
            key: sum(each[key] for each in chosen)
            for key in ("passes", "conflicts", "moved", "bytes")
        }
        share = sum(bool(MATRIX.search(line)) for line in loops) / len(loops)
        conflicts = f"{total['conflicts'] / total['passes']:.1%}" if total["conflicts"] else "none"
        spills = len(spilling(binary, target, kernels))
        yield kind, conflicts, f"{total['moved'] / total['bytes']:.1f}", f"{share:.0%}", spills
    for each in launches if verbose else []:
        print(each["conflicts"], "of", each["passes"], each["summary"], each["schedule"])


def main():
    sys.path.append(str(ROOT / "bench" / "gpu_check"))
    import networks

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["resnet50", "bert", "product", "attention"])
    parser.add_argument("--targets", nargs="+", default=TARGETS)
    parser.add_argument("--verbose", action="store_true", help="each launch's conflicts too")
    options = parser.parse_args()
    print("| Model | Target | Kernels | Conflicts | Bytes over least | Matrix share | Spills |")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            model, inputs = networks.make(name, False)
            path = export(model, inputs, Path(folder) / "model.pt2")
            flags = [] if "half" in networks.precisions_of(name) else ["--autocast", "fp16"]
            samples = 16 if name == "attention" else 1  # a causal mask makes blocks differ
            for target in options.targets:
                for row in describe(
                    path, inputs, target, Path(folder), flags, samples, options.verbose
                ):
                    print("|", " | ".join(map(str, (name, target, *row))), "|", flush=True)


if __name__ == "__main__":
    main()
